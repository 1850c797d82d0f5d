"""Groups of rows whose original features are within a threshold of the kept row.

Exact copies are merged by hash, and a screen selects the rows that may have near copies. In keep order, each
of those that is not yet in a group then collects its copies.
"""

import numpy as np

from streamhash.core.metric import Metric
from streamhash.duplicates.by_code import find_equal_records
from streamhash.duplicates.copy_finder import BATCH_SIZE, CopyFinder, get_scale
from streamhash.duplicates.features import (
    FeatureSource,
    collect_row_addresses,
    compute_lengths,
    convert_to_distances,
    convert_to_lengths,
    read_features,
    share_array,
)
from streamhash.duplicates.groups import Groups, KeepOrder, create_groups, split_clusters
from streamhash.duplicates.screening import Screen
from streamhash.kernels.hamming.components import list_components
from streamhash.runtime.memory import get_block_row_count, split_range
from streamhash.runtime.progress import track_progress
from streamhash.runtime.scratch import Scratch
from streamhash.runtime.scratch_array import create_mapped_array
from streamhash.search.executor import Searcher
from streamhash.store.row_filter import RowFilter, RowSelector
from streamhash.store.snapshot import Snapshot

_RELATIVE_TOLERANCE = 1e-6
_COSINE_TOLERANCE = 5e-7


def get_search_length(metric: Metric | None, max_distance: float) -> float:
    """Return the length of `max_distance`, widened by the rounding error of float32 distances."""
    tolerance = _COSINE_TOLERANCE if metric is Metric.COSINE else 0
    return float(convert_to_lengths(metric, max_distance * (1 + _RELATIVE_TOLERANCE) + tolerance))


def group_by_vector(
    searcher: Searcher,
    row_filter: RowFilter,
    max_distance: float | None,
    keep_order: KeepOrder,
    threads: int,
    scratch: Scratch,
) -> Groups:
    snapshot = searcher.snapshot
    source = FeatureSource(snapshot, collect_row_addresses(snapshot, row_filter, scratch))
    screen = Screen(source, scratch)
    forest = find_equal_records(screen.hash_records, threads)
    exact_roots, exact_rows = (source.row_addresses[indices] for indices in list_components(forest))
    distinct_indices = share_array(np.flatnonzero(forest == 0), scratch)
    if len(exact_rows):
        row_filter = RowSelector(snapshot.shards).select_addresses(
            source.row_addresses[distinct_indices.array]
        )

    scale = get_scale(snapshot, row_filter)
    max_length = None if max_distance is None else get_search_length(snapshot.metric, max_distance)
    candidates, pairs = (
        source.row_addresses[indices]
        for indices in screen.find_candidates(distinct_indices, scale, max_length)
    )
    # A set of exact copies is represented by its root, at the rank of its best member.
    members, roots = _expand_exact_copies(candidates, exact_roots, exact_rows)
    ordered_roots = roots[keep_order(members)]
    ordered_candidates = ordered_roots[np.sort(np.unique(ordered_roots, return_index=True)[1])]
    finder = CopyFinder(searcher, row_filter, scale if max_length is None else max_length, threads, scratch)
    cluster_numbers, thresholds = _collect_clusters(snapshot, finder, ordered_candidates)

    pairs = pairs[(cluster_numbers[pairs] == 0).all(axis=1)]
    cluster_numbers[pairs] = len(thresholds) + np.arange(len(pairs))[:, None]
    thresholds = np.append(thresholds, np.full(len(pairs), max_length or 0))
    # Exact copies with no near copy form clusters of their own.
    lone_roots = np.unique(exact_roots[cluster_numbers[exact_roots] == 0])
    cluster_numbers[lone_roots] = len(thresholds) + np.arange(len(lone_roots))
    thresholds = np.pad(thresholds, (0, len(lone_roots)))
    members, roots = _expand_exact_copies(np.flatnonzero(cluster_numbers), exact_roots, exact_rows)
    cluster_ids = cluster_numbers[roots].astype(np.int64)

    def compare_pairs(kept: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lengths = compute_lengths(snapshot, members[kept], members[others])
        return lengths <= thresholds[cluster_ids[kept]], convert_to_distances(snapshot.metric, lengths)

    kept_indices, distances = split_clusters(cluster_ids, keep_order(members), compare_pairs)
    if max_distance is None:
        max_distance = convert_to_distances(snapshot.metric, thresholds.max() or scale.max_threshold)
    return create_groups(members[kept_indices], members, np.minimum(distances, max_distance), max_distance)


def _expand_exact_copies(
    roots: np.ndarray, exact_roots: np.ndarray, exact_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the addresses of `roots` and of their exact copies, and the root of each."""
    is_included = np.isin(exact_roots, roots) & (exact_rows != exact_roots)
    return np.concatenate([roots, exact_rows[is_included]]), np.concatenate([roots, exact_roots[is_included]])


def _collect_clusters(
    snapshot: Snapshot, finder: CopyFinder, candidates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the cluster number of each row address, or 0, and the threshold of each cluster number."""
    cluster_numbers = create_mapped_array((int(snapshot.shard_offsets[-1]),), np.uint32)
    thresholds = [0.0]
    batch_ranges = split_range(len(candidates), min(BATCH_SIZE, get_block_row_count(snapshot.dimension)))
    for start, stop in track_progress(batch_ranges, "Grouping copies", len(batch_ranges)):
        batch = candidates[start:stop]
        batch = batch[cluster_numbers[batch] == 0]
        if not len(batch):
            continue

        def is_unassigned(query_index: int, batch: np.ndarray = batch) -> bool:
            return not cluster_numbers[batch[query_index]]

        for copies in finder.iter_copies(read_features(snapshot, batch), 2, is_unassigned):
            unassigned = copies.row_addresses[cluster_numbers[copies.row_addresses] == 0]
            if len(unassigned) > 1:
                cluster_numbers[unassigned] = cluster_numbers[batch[copies.query_index]] = len(thresholds)
                thresholds.append(copies.threshold)
    return cluster_numbers, np.array(thresholds)
