"""Builds one segment: trains centroids, assigns the rows to inverted lists and encodes each list."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from streamhash.core.kmeans import compute_centroids, train_kmeans
from streamhash.core.metric import Metric, normalize_vectors
from streamhash.io.sections import SectionFile, SectionWriter
from streamhash.kernels.flat.rows import ROW_INDEX_MASK
from streamhash.kernels.ivf.codes import LANE_COUNT, get_block_size, pad_dimension
from streamhash.kernels.ivf.encoding import (
    MEAN_LEAF_ROWS,
    assign_lists,
    encode_centroids,
    encode_list,
    get_header_size,
    rotate_vectors,
)
from streamhash.runtime.executor import map_blocks, map_blocks_locally
from streamhash.runtime.memory import get_block_row_count, get_memory_budget, split_range
from streamhash.search.shard_table import ShardTable
from streamhash.store import inverted_lists as layout
from streamhash.store import schema
from streamhash.store.shard import Shard
from streamhash.store.snapshot import Snapshot

BYTES_PER_ROW = 32  # of the memory budget; a build holds 14, beside its buffers
_MIN_MEAN_LIST_ROWS = 700
_LIST_ROWS_PER_ROOT = 0.7  # in a large segment, the mean list has this * sqrt(row_count) rows
_SAMPLE_ROWS_PER_LIST = 32
_REFINEMENT_ROWS_PER_LIST = 64
_MAX_SAMPLE_BYTES = 64 << 20
_ORIGIN_SAMPLE_ROWS = 128
_MAX_TASK_ROWS = 8192
_MAX_LIST_RATIO = 8  # a list with more times the mean number of rows is stored as several
_OUTLIER_RATIO = 30  # of a row's squared distance to its list's geometric mean
_HELD_OUT_WEIGHT = 1e-4
_MAX_DIRECTIONS = 24
_DIMENSIONS_PER_DIRECTION = 32
_MAX_DIRECTION_SAMPLES = 512


def is_held_out(row_references: np.ndarray) -> np.ndarray:
    """Flag the one row in 16 that shapes no centroid, so that calibration can use it as a new query."""
    return (row_references & ROW_INDEX_MASK) * 0x61C88647 >> 28 & 15 == 0


@cache
def create_rotation(padded_dimension: int) -> np.ndarray:
    random = np.random.default_rng(0)
    signs = random.choice([-1, 1], padded_dimension)
    matrices = [np.linalg.qr(random.standard_normal((n, n)))[0].ravel() for n in (32, padded_dimension // 32)]
    return np.concatenate([signs, *matrices], dtype=np.float32)


def _encode_centroids(centroids: np.ndarray, radii: np.ndarray) -> np.ndarray:
    block_size = get_block_size(centroids.shape[1])
    blocks = np.zeros((-(-len(centroids) // LANE_COUNT), block_size), np.uint8)
    encode_centroids(centroids, radii, blocks)
    return blocks


@dataclass(frozen=True)
class _RotatedRows:
    """The rows of a segment's shards, in its coordinates. Tasks on other machines receive a copy."""

    table: ShardTable
    origin: np.ndarray
    rotation: np.ndarray
    row_bits: int

    def read(self, row_references: np.ndarray) -> np.ndarray:
        vectors = self.table.read_rows(row_references)
        rotate_vectors(vectors, self.origin, self.rotation)
        return vectors

    def pack_entry_ids(self, row_references: np.ndarray) -> np.ndarray:
        return (row_references >> 32 << self.row_bits | row_references & ROW_INDEX_MASK).astype(np.uint32)

    def unpack_entry_ids(self, entry_ids: np.ndarray) -> np.ndarray:
        entry_ids = entry_ids.astype(np.int64)
        return entry_ids >> self.row_bits << 32 | entry_ids & ((1 << self.row_bits) - 1)


@dataclass(frozen=True)
class _CoarseQuantizer:
    centroids: np.ndarray
    blocks: np.ndarray

    @classmethod
    def from_centroids(cls, centroids: np.ndarray) -> _CoarseQuantizer:
        return cls(centroids, _encode_centroids(centroids, np.zeros(len(centroids), np.float32)))

    def assign(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each vector's list and its squared distance to that list's centroid."""
        assignments = np.empty(len(vectors), np.int32)
        squared_distances = np.empty(len(vectors), np.float32)
        assign_lists(vectors, self.centroids, self.blocks, assignments, squared_distances)
        return assignments, squared_distances


def sample_rows(table: ShardTable, count: int, seed: int, *, held_out: bool = False) -> np.ndarray:
    """Return the ascending references of about `count` live rows: held-out ones, or only the others."""
    random = np.random.default_rng(seed)
    live_row_count = sum(shard.live_row_count for shard in table.shards)
    fraction = min(1, count / live_row_count * (16 if held_out else 16 / 15))
    parts = []
    for index, shard in enumerate(table.shards):
        row_references = table.list_rows(table.live_records, index, 0, shard.row_count)
        sample_size = random.binomial(len(row_references), fraction)
        row_references = np.sort(random.choice(row_references, sample_size, replace=False, shuffle=False))
        parts.append(row_references[is_held_out(row_references) == held_out])
    return np.concatenate(parts)


def _compute_list_means(
    rows: _RotatedRows, quantizer: _CoarseQuantizer, row_references: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    vectors = rows.read(row_references)
    lists, inverse, counts = np.unique(quantizer.assign(vectors)[0], return_inverse=True, return_counts=True)
    return lists, counts, compute_centroids(vectors, inverse, vectors[: len(lists)])


def _train_quantizer(rows: _RotatedRows, list_count: int, task_size: int) -> _CoarseQuantizer:
    """Run k-means on a sample that fits in memory, then one more round on a larger, streamed sample."""
    padded_dimension = len(rows.origin)
    if list_count == 1:
        return _CoarseQuantizer.from_centroids(np.zeros((1, padded_dimension), np.float32))
    max_sample_size = min(_MAX_SAMPLE_BYTES, get_memory_budget() // 8) // (4 * padded_dimension)
    sample_size = min(_SAMPLE_ROWS_PER_LIST * list_count, max_sample_size)
    centroids = train_kmeans(rows.read(sample_rows(rows.table, sample_size, 0)), list_count, seed=0)
    row_references = sample_rows(rows.table, _REFINEMENT_ROWS_PER_LIST * list_count, 1)
    tasks = [row_references[start:stop] for start, stop in split_range(len(row_references), task_size)]
    work = partial(_compute_list_means, rows, _CoarseQuantizer.from_centroids(centroids.copy()))
    totals = np.zeros(len(centroids), np.int64)
    for lists, counts, means in map_blocks_locally(work, tasks):
        totals[lists] += counts
        fractions = (counts / totals[lists])[:, None].astype(np.float32)
        centroids[lists] = centroids[lists] * (1 - fractions) + means * fractions
    return _CoarseQuantizer.from_centroids(centroids[totals > 0])


def _assign_range(
    rows: _RotatedRows, quantizer: _CoarseQuantizer, row_range: tuple[int, int, int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the entry id, list and log squared distance of the live rows in (shard index, start, stop)."""
    row_references = rows.table.list_rows(rows.table.live_records, *row_range)
    vectors = rows.table.read_rows(row_references)
    if rows.table.metric is Metric.COSINE and not (is_nonzero := np.vecdot(vectors, vectors) > 0).all():
        # A zero row is at distance 1 from everything, which no position in a list can express.
        row_references, vectors = row_references[is_nonzero], vectors[is_nonzero]
    rotate_vectors(vectors, rows.origin, rows.rotation)
    assignments, squared_distances = quantizer.assign(vectors)
    log_distances = np.log(squared_distances + np.finfo(np.float32).tiny).astype(np.float16)
    return rows.pack_entry_ids(row_references), assignments, log_distances


def _assign_rows(rows: _RotatedRows, quantizer: _CoarseQuantizer, task_size: int) -> list[np.ndarray]:
    """Return the ascending entry ids of each non-empty list."""
    tasks = [
        (index, *row_range)
        for index, shard in enumerate(rows.table.shards)
        for row_range in split_range(shard.row_count, task_size)
    ]
    parts = list(map_blocks(partial(_assign_range, rows, quantizer), tasks, label="Assigning lists"))
    list_count = len(quantizer.centroids)
    counts = sum(np.bincount(assignments, minlength=list_count) for _, assignments, _ in parts)
    log_sums = sum(np.bincount(assignments, logs, list_count) for _, assignments, logs in parts)
    # Outliers get lists of their own, because they would drag a centroid away from its other rows.
    max_logs = log_sums / np.maximum(counts, 1) + np.log(_OUTLIER_RATIO)
    for _, lists, logs in parts:
        lists[:] = 2 * lists + (logs > max_logs[lists])
    counts = sum(np.bincount(lists, minlength=2 * list_count) for _, lists, _ in parts)
    offsets = np.cumulative_sum(counts, include_initial=True)

    # A counting sort, one part at a time, needs no temporary array of the size of the segment.
    entry_ids = np.empty(offsets[-1], np.uint32)
    next_indices = offsets[:-1].copy()
    for part_ids, lists, _ in parts:
        order = np.argsort(lists.astype(np.min_scalar_type(2 * list_count)), kind="stable")
        part_counts = np.bincount(lists, minlength=2 * list_count)
        next_indices += part_counts
        shifts = np.repeat(next_indices - part_counts.cumsum(), part_counts)
        entry_ids[shifts + np.arange(len(order))] = part_ids[order]
    return [entry_ids[start:stop] for start, stop in pairwise(offsets.tolist()) if start < stop]


def _encode_lists(
    rows: _RotatedRows, directions: np.ndarray, lists: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the concatenated bytes of some lists, their centroids and their radii."""
    padded_dimension = len(rows.origin)
    offsets = _compute_list_offsets(_count_leaves(lists), padded_dimension).tolist()
    data = np.zeros(offsets[-1], np.uint8)
    centroids = np.zeros((len(lists), padded_dimension), np.float32)
    radii = np.empty(len(lists), np.float32)
    for index, entry_ids in enumerate(lists):
        row_references = rows.unpack_entry_ids(entry_ids)
        weights = np.where(is_held_out(row_references), np.float32(_HELD_OUT_WEIGHT), np.float32(1))
        centroid, out = centroids[index : index + 1], data[offsets[index] : offsets[index + 1]]
        radii[index] = encode_list(
            rows.read(row_references), weights, entry_ids.view(np.int32), directions, centroid, out
        )
    return data, centroids, radii


def read_sample_queries(snapshot: Snapshot, max_count: int) -> np.ndarray:
    """Return up to `max_count` evenly spaced sample queries, normalized under cosine."""
    file = snapshot.sample_queries
    assert file is not None and snapshot.metric is not None
    count = len(file.get_unverified_array(schema.SAMPLE_QUERIES))
    row_indices = np.arange(0, count, -(-count // max_count))
    return snapshot.metric.normalize(file.take_rows(schema.SAMPLE_QUERIES, row_indices))


def _compute_query_directions(snapshot: Snapshot) -> np.ndarray:
    """Return the principal directions of the sample queries, rotated, for inner-product estimates."""
    padded_dimension = pad_dimension(snapshot.dimension)
    file = snapshot.sample_queries
    if file is None or snapshot.metric is Metric.L2:
        return np.empty((0, padded_dimension), np.float32)
    if _compute_query_directions not in file.cache:
        queries = normalize_vectors(read_sample_queries(snapshot, _MAX_DIRECTION_SAMPLES))
        count = min(_MAX_DIRECTIONS, padded_dimension // _DIMENSIONS_PER_DIRECTION)
        principal = np.linalg.svd(queries, full_matrices=False).Vh[:count]
        directions = np.zeros((len(principal), padded_dimension), np.float32)
        directions[:, : snapshot.dimension] = principal
        rotate_vectors(directions, np.zeros(padded_dimension, np.float32), create_rotation(padded_dimension))
        file.cache[_compute_query_directions] = directions
    return file.cache[_compute_query_directions]


def _count_leaves(lists: Sequence[np.ndarray]) -> np.ndarray:
    return np.array([-(-len(entry_ids) // MEAN_LEAF_ROWS) for entry_ids in lists], np.int64)


def _compute_list_offsets(leaf_counts: np.ndarray, padded_dimension: int) -> np.ndarray:
    header_bytes = -(-leaf_counts // LANE_COUNT) * get_header_size(padded_dimension)
    return np.cumulative_sum(
        header_bytes + leaf_counts * get_block_size(padded_dimension), include_initial=True
    )


def build_segment(snapshot: Snapshot, shards: Sequence[Shard], path: Path) -> SectionFile:
    """Write the segment of the live rows of `shards`, of which there must be at least one. Does not sync."""
    table = ShardTable.from_snapshot(snapshot, shards)
    padded_dimension = pad_dimension(snapshot.dimension)
    row_count = sum(shard.live_row_count for shard in shards)
    mean_list_size = max(_MIN_MEAN_LIST_ROWS, _LIST_ROWS_PER_ROOT * row_count**0.5)
    task_size = min(_MAX_TASK_ROWS, get_block_row_count(padded_dimension))

    origin = np.zeros(padded_dimension, np.float32)
    rows = _RotatedRows(table, origin, create_rotation(padded_dimension), layout.compute_row_bits(shards))
    if len(origin_sample := sample_rows(table, _ORIGIN_SAMPLE_ROWS, 2)):
        columns = np.sort(table.read_rows(origin_sample).T.copy())
        rows = replace(
            rows, origin=columns[:, len(origin_sample) // 2].copy()
        )  # the median, which ignores outliers
    quantizer = _train_quantizer(rows, max(1, round(row_count / mean_list_size)), task_size)
    max_list_size = max(
        LANE_COUNT, min(_MAX_LIST_RATIO * mean_list_size, get_memory_budget() / (32 * padded_dimension))
    )
    lists = [
        part
        for entry_ids in _assign_rows(rows, quantizer, task_size)
        for part in np.array_split(entry_ids, np.ceil(len(entry_ids) / max_list_size))
    ]

    tasks = [
        lists[start:stop]
        for start, stop in split_range(len(lists), int(2 * _MAX_TASK_ROWS / mean_list_size) + 1)
    ]
    directions = _compute_query_directions(snapshot)
    centroid_parts, radius_parts = [np.empty((0, padded_dimension), np.float32)], [np.empty(0, np.float32)]
    with SectionWriter(path) as writer:
        writer.append(layout.LIST_DATA, np.empty(0, np.uint8))
        for data, centroids, radii in map_blocks(
            partial(_encode_lists, rows, directions), tasks, label="Encoding lists"
        ):
            writer.append(layout.LIST_DATA, data)
            centroid_parts.append(centroids)
            radius_parts.append(radii)
        centroids, leaf_counts = np.concatenate(centroid_parts), _count_leaves(lists)
        writer.append(layout.CENTROIDS, centroids)
        writer.append(layout.CENTROID_BLOCKS, _encode_centroids(centroids, np.concatenate(radius_parts)))
        writer.append(layout.LIST_OFFSETS, _compute_list_offsets(leaf_counts, padded_dimension)[:-1])
        writer.append(layout.LEAF_COUNTS, leaf_counts.astype(np.int32))
        writer.append(layout.QUERY_DIRECTIONS, directions)
        writer.append(layout.ORIGIN, rows.origin)
        writer.append(layout.ROTATION, rows.rotation)
        return writer.finish(
            layout.encode_segment_metadata(snapshot, shards, sum(map(len, lists))), sync=False
        )
