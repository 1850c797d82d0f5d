"""Connected components of codes within a Hamming radius, exactly and without listing the pairs.

Equal codes are merged first, and one of each goes on. Then, for each mask of a covering, the codes are
partitioned by their hash under the mask, and those that share a bucket are compared. Every pass reads and
writes sequentially, so the arrays may be mapped from scratch files that are larger than memory.
"""

import threading
from functools import partial
from math import ceil

import numpy as np

from streamhash.kernels.hamming.components import list_components, list_root_pairs, union_pairs
from streamhash.kernels.hamming.covering import choose_covering, choose_sample_rows
from streamhash.kernels.hamming.multi_index import link_members, list_shared_buckets, partition_records
from streamhash.runtime.executor import get_client, map_blocks
from streamhash.runtime.memory import split_range
from streamhash.runtime.progress import track_progress
from streamhash.runtime.scratch_array import create_mapped_array
from streamhash.runtime.threads import run_threads
from streamhash.search.hamming.code_ranges import CodeRange, split_code_ranges
from streamhash.store.row_filter import RowFilter
from streamhash.store.snapshot import Snapshot

_PARTITION_WORDS = 1 << 16  # a partition should fit in the L2 cache
_MAX_PARTITIONS = 4096
_TASK_WORDS = 1 << 21
_MAX_TASKS = 256
_MAX_COMPARISONS_PER_CALL = 4_000_000  # bounds the latency of Ctrl-C
# Measured nanoseconds for one row under one mask and for one pair, each fixed and per 64-bit word.
_ROW_NS, _ROW_WORD_NS = 14, 5
_PAIR_NS, _PAIR_WORD_NS = 2, 0.5
_DEFAULT_RADIUS_FRACTION = 1 / 8  # of the expected distance between unrelated codes
_PROGRESS_LABEL = "Finding duplicates"


def choose_default_radius(snapshot: Snapshot) -> int:
    """Return 3 for balanced codes of 64 bits, 15 for 256 bits, and less for sparse codes."""
    if not len(snapshot):
        return 0
    sample = snapshot.read_codes(snapshot.get_live_addresses(choose_sample_rows(len(snapshot))))
    mean_popcount = np.bitwise_count(sample).sum() / len(sample)
    unrelated_distance = 2 * mean_popcount * (1 - mean_popcount / snapshot.bits)
    return max(0, ceil(_DEFAULT_RADIUS_FRACTION * unrelated_distance) - 1)


def find_code_components(
    snapshot: Snapshot, row_filter: RowFilter, radius: int, threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return (root addresses, row addresses) of the components, as `list_components` does."""
    forest = _create_forest(snapshot)
    if (client := get_client()) is None:
        _join_codes(forest, snapshot, row_filter, radius, threads, slice(None))
    else:
        worker_threads = client.nthreads()
        task_count = max(1, len(worker_threads)) if radius else 1
        work = partial(
            _find_root_pairs, snapshot, row_filter, radius, min(worker_threads.values(), default=1)
        )
        mask_slices = [slice(task_index, None, task_count) for task_index in range(task_count)]
        for pairs in map_blocks(work, mask_slices, label=_PROGRESS_LABEL):
            union_pairs(forest, pairs)
    return list_components(forest)


def find_equal_records(records: np.ndarray, threads: int) -> np.ndarray:
    """Return the forest that merges equal records. Record i is some int64 words followed by i."""
    forest = create_mapped_array((len(records),), np.uint32)
    _RecordJoiner(forest, records.shape, threads).join_equal_records(records)
    return forest


def _create_forest(snapshot: Snapshot) -> np.ndarray:
    return create_mapped_array((int(snapshot.shard_offsets[-1]),), np.uint32)


def _find_root_pairs(
    snapshot: Snapshot, row_filter: RowFilter, radius: int, threads: int, mask_slice: slice
) -> np.ndarray:
    forest = _create_forest(snapshot)
    _join_codes(forest, snapshot, row_filter, radius, threads, mask_slice)
    return list_root_pairs(forest)


def _join_codes(
    forest: np.ndarray,
    snapshot: Snapshot,
    row_filter: RowFilter,
    radius: int,
    threads: int,
    mask_slice: slice,
) -> None:
    """Join under a slice of the masks. Every task chooses the same covering, since the sample is seeded."""
    word_count = -(-snapshot.bits // 64)
    records = create_mapped_array((row_filter.row_count, word_count + 1), np.int64)

    def read_range(code_range: CodeRange) -> None:
        records[code_range.output_slice, :-1], records[code_range.output_slice, -1] = code_range.read_codes()

    run_threads(read_range, split_code_ranges(snapshot.shards, row_filter.masks, snapshot.bits), threads)
    joiner = _RecordJoiner(forest, records.shape, threads)
    joiner.join_equal_records(records)
    if not radius:
        return
    roots = _compact_roots(records, forest)
    mask_cost = len(roots) * (_ROW_NS + _ROW_WORD_NS * word_count)
    all_pairs_cost = len(roots) ** 2 / 2 * (_PAIR_NS + _PAIR_WORD_NS * word_count)
    sample = roots[choose_sample_rows(len(roots)), :-1]
    masks = choose_covering(sample, snapshot.bits, radius, mask_cost, all_pairs_cost).masks[mask_slice]
    for mask in track_progress(masks, _PROGRESS_LABEL, len(masks)):
        joiner.join_records(roots, mask, radius)


def _compact_roots(records: np.ndarray, forest: np.ndarray) -> np.ndarray:
    """Move the records that are roots to the start of `records`, and return them."""
    root_count = 0
    for start, stop in split_range(len(records), _TASK_WORDS // records.shape[1]):
        is_root = forest[records[start:stop, -1]] == 0
        count = int(np.count_nonzero(is_root))
        if root_count + count < stop:
            records[root_count : root_count + count] = records[start:stop].compress(is_root, axis=0)
        root_count += count
    return records[:root_count]


class _RecordJoiner:
    """Merges records in a forest. A record is the words of a code, followed by its row in the forest."""

    def __init__(self, forest: np.ndarray, records_shape: tuple[int, ...], threads: int) -> None:
        self._forest = forest
        self._partitioned = create_mapped_array(records_shape, np.int64)
        self._threads = threads
        self._lock = threading.Lock()
        self._is_cancelled = False

    def join_equal_records(self, records: np.ndarray) -> None:
        self.join_records(records, np.full(records.shape[1] - 1, -1, np.int64), 0)

    def join_records(self, records: np.ndarray, mask: np.ndarray, radius: int) -> None:
        """Merge the records that agree under `mask` and are within `radius`."""
        partitions = self._partition_records(records, mask)
        run_threads(partial(self._join_partition, mask, radius), partitions, self._threads)

    def _partition_records(self, records: np.ndarray, mask: np.ndarray) -> list[np.ndarray]:
        task_count = min(_MAX_TASKS, -(-records.size // _TASK_WORDS) * self._threads)
        chunks = np.array_split(records, task_count if records.size > _PARTITION_WORDS else 1)
        partition_count = min(_MAX_PARTITIONS, -(-records.size // _PARTITION_WORDS))
        cursors = np.zeros((len(chunks), partition_count), np.int64)

        def scatter_chunk(only_count: bool, chunk_index: int) -> None:
            chunk_cursors = cursors[chunk_index].copy()  # rows of `cursors` would share cache lines
            partition_records(chunks[chunk_index], mask, chunk_cursors, self._partitioned, only_count)
            cursors[chunk_index] = chunk_cursors

        run_threads(partial(scatter_chunk, True), range(len(chunks)), self._threads)
        cursors[:] = np.cumsum(cursors.T).reshape(cursors.T.shape).T - cursors
        run_threads(partial(scatter_chunk, False), range(len(chunks)), self._threads)
        return np.split(self._partitioned, cursors[-1])[:-1]

    def _allocate_zeros(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        if shape[0] <= _TASK_WORDS:
            return np.zeros(shape, dtype)
        with self._lock:  # many similar codes can make one partition as large as the index
            return create_mapped_array(shape, dtype)

    def _join_partition(self, mask: np.ndarray, radius: int, records: np.ndarray) -> None:
        heads = self._allocate_zeros((2 << len(records).bit_length(),), np.int32)
        chain, members, ends = (self._allocate_zeros((len(records) + 1,), np.int32) for _ in range(3))
        members = members[: list_shared_buckets(records, mask, heads, chain, members, ends)]
        pairs = self._allocate_zeros((len(members), 2), np.int64)
        state = np.zeros(3, np.int64)
        try:
            while link_members(records, members, ends, radius, pairs, state, _MAX_COMPARISONS_PER_CALL):
                if self._is_cancelled:
                    return
        except BaseException:
            self._is_cancelled = True
            raise
        if pair_count := state[2]:
            with self._lock:
                union_pairs(self._forest, pairs[:pair_count])
