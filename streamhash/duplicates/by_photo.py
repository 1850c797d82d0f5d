"""Groups of photos that verification confirms as copies of the kept one.

Each photo's nearest neighbors, by embedding and by a descriptor of its signature, are the candidates. Only
stored columns are read, never the files.
"""

import logging
from enum import IntEnum
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from streamhash.core.source import ArraySource, Source
from streamhash.duplicates.by_code import find_equal_records
from streamhash.duplicates.features import (
    FeatureSource,
    collect_row_addresses,
    compute_hamming_distances,
    compute_lengths,
    convert_to_distances,
    get_feature_metric,
    share_array,
)
from streamhash.duplicates.groups import Groups, KeepOrder, create_groups, split_clusters
from streamhash.duplicates.signature import PHOTO_COLUMNS, SIGNATURE_BYTES
from streamhash.duplicates.verification import DESCRIPTOR_DIMENSION, compute_descriptors, verify_pairs
from streamhash.graph.build import build_knn_graph
from streamhash.kernels.graph.row_hashes import hash_rows
from streamhash.kernels.hamming.components import list_components, union_pairs
from streamhash.runtime.executor import map_blocks
from streamhash.runtime.memory import split_range
from streamhash.runtime.scratch import Scratch
from streamhash.runtime.scratch_array import ScratchArray
from streamhash.store.row_filter import RowFilter
from streamhash.store.snapshot import Snapshot

if TYPE_CHECKING:
    import pyarrow as pa

_EMBEDDING_NEIGHBOR_COUNT = 12
_DESCRIPTOR_NEIGHBOR_COUNT = 6
_PAIRS_PER_TASK = 1024
_PHOTOS_PER_TASK = 2048


class Match(IntEnum):
    SIMILAR = 0  # not confirmed
    COPY = 1
    IDENTICAL = 2  # the same bytes


class PhotoRecords(NamedTuple):
    """What verification needs of n photos."""

    signatures: np.ndarray  # uint8 (n, SIGNATURE_BYTES)
    has_signature: np.ndarray  # bool (n,)
    aspect_ratios: np.ndarray  # float32 (n,): width / height
    content_hashes: np.ndarray  # objects (n,): str, or None
    capture_times: np.ndarray  # datetime64 (n,), or NaT

    def take_rows(self, row_indices: np.ndarray) -> PhotoRecords:
        return PhotoRecords(*(array[row_indices] for array in self))


class _CodeSource(FeatureSource):
    """The bits of an index of codes only, in place of its features."""

    def __init__(self, snapshot: Snapshot, row_addresses: ScratchArray) -> None:
        super().__init__(snapshot, row_addresses)
        self.dimension = snapshot.bits

    def read_raw(self, start: int, stop: int) -> np.ndarray:
        return self.take_rows(np.arange(start, stop))

    def take_rows(self, row_indices: np.ndarray) -> np.ndarray:
        codes = self.snapshot.read_codes(self.row_addresses[row_indices])
        return np.unpackbits(codes, axis=1, count=self.dimension).astype(np.float32)


def read_photo_records(snapshot: Snapshot, row_addresses: np.ndarray) -> PhotoRecords:
    names = [name for name in (*PHOTO_COLUMNS, "taken_at") if name in snapshot.column_names]
    return convert_photo_table(snapshot.take_columns(row_addresses, names))


def convert_photo_table(table: pa.Table) -> PhotoRecords:
    """Convert the columns of a photo index. `taken_at` is optional."""
    values = table["signature"].to_pylist()
    has_signature = np.array([len(value or b"") == SIGNATURE_BYTES for value in values], bool)
    signatures = np.zeros((len(table), SIGNATURE_BYTES), np.uint8)
    valid_bytes = b"".join(value for value, is_valid in zip(values, has_signature, strict=True) if is_valid)
    signatures[has_signature] = np.frombuffer(valid_bytes, np.uint8).reshape(-1, SIGNATURE_BYTES)
    widths, heights = (table[name].fill_null(1).to_numpy().clip(1) for name in ("width", "height"))
    capture_times = np.full(len(table), np.datetime64("NaT", "us"))
    if "taken_at" in table.column_names:
        capture_times = table["taken_at"].to_numpy()
    content_hashes = np.array(table["content_hash"].to_pylist(), object)
    return PhotoRecords(
        signatures, has_signature, (widths / heights).astype(np.float32), content_hashes, capture_times
    )


def match_photos(first: PhotoRecords, second: PhotoRecords) -> np.ndarray:
    """Return the `Match` of each pair of rows, as int8."""
    is_identical = (first.content_hashes == second.content_hashes) & first.content_hashes.astype(bool)
    # Two exposures are not copies, however alike they are. A comparison with NaT is false.
    is_other_exposure = (first.capture_times < second.capture_times) | (
        first.capture_times > second.capture_times
    )
    rows = np.flatnonzero(first.has_signature & second.has_signature & ~is_identical & ~is_other_exposure)
    matches = np.where(is_identical, Match.IDENTICAL, Match.SIMILAR).astype(np.int8)
    if len(rows):
        signatures = np.concatenate([first.signatures[rows], second.signatures[rows]])
        aspect_ratios = np.concatenate([first.aspect_ratios[rows], second.aspect_ratios[rows]])
        matches[rows] = verify_pairs(signatures, aspect_ratios, np.arange(len(signatures)).reshape(2, -1).T)
    return matches


def match_stored_photos(snapshot: Snapshot, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the `Match` of each pair of row addresses."""
    tasks = [
        (first[start:stop], second[start:stop]) for start, stop in split_range(len(first), _PAIRS_PER_TASK)
    ]
    results = map_blocks(partial(_match_addresses, snapshot), tasks, label="Verifying copies")
    return np.concatenate([np.empty(0, np.int8), *results])


def convert_matches_to_arrow(matches: np.ndarray, is_null: np.ndarray | None = None) -> pa.Array:
    import pyarrow as pa

    return pa.array([match.name.lower() for match in Match]).take(pa.array(matches, mask=is_null))


def group_by_photo(
    snapshot: Snapshot, row_filter: RowFilter, keep_order: KeepOrder | None, threads: int, scratch: Scratch
) -> Groups:
    """Without a `keep_order`, each group is formed around the photo that has the most verified copies."""
    row_addresses = collect_row_addresses(snapshot, row_filter, scratch)
    hash_records, descriptors = _describe_photos(snapshot, row_addresses, scratch)
    forest = find_equal_records(hash_records, threads)
    distinct = np.flatnonzero(forest == 0)
    edges = distinct[_find_edges(snapshot, row_addresses[distinct], descriptors[distinct], scratch)]
    union_pairs(forest, edges)
    cluster_ids, row_indices = list_components(forest)
    members = row_addresses[row_indices]
    edges = np.searchsorted(row_indices, edges)
    edge_keys = np.concatenate([edges @ [len(members), 1], edges @ [1, len(members)]])
    hashes = hash_records[row_indices, 0]

    def compare_pairs(kept: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        distances = _compute_distances(snapshot, members[kept], members[others])
        is_match = np.isin(kept * len(members) + others, edge_keys)
        is_match |= (hashes[kept] == hashes[others]) & (distances == 0)
        unknown = np.flatnonzero(~is_match)
        is_match[unknown] = (
            match_stored_photos(snapshot, members[kept[unknown]], members[others[unknown]]) > 0
        )
        return is_match, distances

    if keep_order is None:
        order = np.argsort(-np.bincount(edges.ravel(), minlength=len(members)), kind="stable")
    else:
        order = keep_order(members)
    kept_indices, distances = split_clusters(cluster_ids, order, compare_pairs)
    return create_groups(
        members[kept_indices], members, distances, float(distances.astype(np.float32).max(initial=0))
    )


def _open_embeddings(snapshot: Snapshot, row_addresses: ScratchArray) -> Source:
    return (FeatureSource if snapshot.has_features else _CodeSource)(snapshot, row_addresses)


def _compute_distances(snapshot: Snapshot, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    if not snapshot.has_features:
        return compute_hamming_distances(snapshot, first, second)
    return convert_to_distances(snapshot.metric, compute_lengths(snapshot, first, second))


def _match_addresses(snapshot: Snapshot, pairs: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    return match_photos(*(read_photo_records(snapshot, addresses) for addresses in pairs))


def _describe_photos(
    snapshot: Snapshot, row_addresses: ScratchArray, scratch: Scratch
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (content hash, row index) record and the descriptor of each row."""
    hash_records = scratch.create_mapped_array((len(row_addresses), 2), np.int64)
    descriptors = scratch.create_mapped_array((len(row_addresses), DESCRIPTOR_DIMENSION), np.float32)
    row_ranges = split_range(len(row_addresses), _PHOTOS_PER_TASK)
    results = map_blocks(
        partial(_describe_range, snapshot, row_addresses), row_ranges, label="Reading photos"
    )
    missing_count = 0
    for (start, stop), (hashes, range_descriptors, count) in zip(row_ranges, results, strict=True):
        hash_records[start:stop] = np.column_stack([hashes, np.arange(start, stop)])
        descriptors[start:stop] = range_descriptors
        missing_count += count
    if missing_count:
        logging.getLogger("streamhash").warning(
            "%s rows of %s have no signature, so only their exact copies are found. Run sync to add it.",
            f"{missing_count:,}",
            snapshot.path,
        )
    return hash_records, descriptors


def _describe_range(
    snapshot: Snapshot, row_addresses: ScratchArray, row_range: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray, int]:
    """A row without a content hash is identified by its embedding."""
    records = read_photo_records(snapshot, row_addresses[slice(*row_range)])
    hashes = np.array(
        [xxh3_64_intdigest((text or "").encode()) for text in records.content_hashes], np.uint64
    )
    hashes = hashes.view(np.int64)
    if len(unhashed := np.flatnonzero(~records.content_hashes.astype(bool))):
        hashes[unhashed] = hash_rows(
            _open_embeddings(snapshot, row_addresses).take_rows(row_range[0] + unhashed)
        )
    return hashes, compute_descriptors(records.signatures), int((~records.has_signature).sum())


def _find_edges(
    snapshot: Snapshot, row_addresses: np.ndarray, descriptors: np.ndarray, scratch: Scratch
) -> np.ndarray:
    """Return the verified pairs (n, 2), as indices of `row_addresses`."""
    shared_addresses = share_array(row_addresses, scratch)
    metric = get_feature_metric(snapshot) if snapshot.has_features else "l2"
    embeddings = _open_embeddings(snapshot, shared_addresses)
    graphs = (
        build_knn_graph(embeddings, _EMBEDDING_NEIGHBOR_COUNT, metric=metric),
        build_knn_graph(ArraySource(descriptors, "descriptors"), _DESCRIPTOR_NEIGHBOR_COUNT),
    )
    column_count = sum(graph.neighbours.shape[1] for graph in graphs)
    candidates = scratch.create_array((len(row_addresses), column_count), np.uint32)
    for start, stop in split_range(len(row_addresses), 1 << 16):
        candidates[start:stop] = np.hstack([graph.neighbours[start:stop] for graph in graphs])
    row_ranges = split_range(len(row_addresses), _PAIRS_PER_TASK // 16)
    work = partial(_verify_candidates, snapshot, shared_addresses, candidates)
    return np.concatenate(list(map_blocks(work, row_ranges, label="Verifying copies")))


def _verify_candidates(
    snapshot: Snapshot, row_addresses: ScratchArray, candidates: ScratchArray, row_range: tuple[int, int]
) -> np.ndarray:
    rows = np.arange(*row_range).repeat(candidates.shape[1])
    pairs = np.unique(np.column_stack([rows, candidates[slice(*row_range)].ravel()]), axis=0)
    is_mutual = (candidates[pairs[:, 1]] == pairs[:, :1]).any(axis=1)
    pairs = pairs[~is_mutual | (pairs[:, 0] < pairs[:, 1])]
    return pairs[_match_addresses(snapshot, (row_addresses[pairs[:, 0]], row_addresses[pairs[:, 1]])) > 0]
