"""Exhaustive scans of a block table, with query groups and blocks distributed over threads."""

from collections.abc import Callable, Sequence

import numpy as np

from streamhash.kernels.hamming.scan import HIT_COUNT, NEXT_BLOCK, HammingScan
from streamhash.kernels.heap import create_heaps, unpack_keys
from streamhash.runtime.memory import split_range
from streamhash.runtime.threads import run_threads
from streamhash.search.hamming.block_table import BlockTable

# Called with (blocks, shared counters, max_blocks). Returns whether blocks may remain.
type Scan = Callable[[np.ndarray, np.ndarray, int], bool]

# Work is counted in bits * queries * rows, of which a core does about two million per microsecond.
_WORK_PER_CALL = 12e9  # Ctrl-C is handled between kernel calls
_MIN_WORK_PER_THREAD = 250e6
_BLOCK_LOAD_COST = 4  # in queries
_HEAP_ENTRY_WORK = 30_000
_GROUP_BITS = 1 << 16  # the steps of a query group must stay in the processor's cache
_MIN_GROUP_SIZE, _MAX_GROUP_SIZE = 32, 256
_INITIAL_HIT_CAPACITY = 4096


def scan_nearest(
    table: BlockTable,
    create_scan: Callable[[slice, np.ndarray], Scan],
    query_count: int,
    bits: int,
    k: int,
    threads: int,
) -> np.ndarray:
    """Return the sorted heap keys (query_count, k) of `create_scan(query slice, heaps)` over `table`."""
    schedule = ScanSchedule(table, query_count, bits, threads, k)
    heaps = [create_heaps(query_count, k) for _ in range(schedule.workers_per_group)]

    def create_group_scan(group: int, worker: int) -> Scan:
        queries = slice(*schedule.groups[group])
        return create_scan(queries, heaps[worker][queries])

    schedule.run_scans(create_group_scan, range(len(schedule.groups)))
    keys = heaps[0] if len(heaps) == 1 else np.concatenate(heaps, axis=1)
    keys.sort(axis=1)
    return keys[:, :k]


def scan_radius(
    table: BlockTable, codes: np.ndarray, bits: int, radius: int, max_hits: float, threads: int
) -> np.ndarray | None:
    """Return int64 (hits, 3) of query, row address and distance, unordered, or None beyond `max_hits`."""
    schedule = ScanSchedule(table, len(codes), bits, threads, 0)
    buffers = [np.empty((_INITIAL_HIT_CAPACITY, 2), np.int64) for _ in schedule.groups]
    hit_counts = schedule.counters[:, HIT_COUNT]

    def create_group_scan(group: int, _worker: int) -> Scan:
        return HammingScan(codes[slice(*schedule.groups[group])], bits, buffers[group], radius)

    schedule.run_scans(create_group_scan, range(len(buffers)))
    if hit_counts.sum() > max_hits:
        return None
    overflowed_groups = [group for group, buffer in enumerate(buffers) if hit_counts[group] > len(buffer)]
    for group in overflowed_groups:
        buffers[group] = np.empty((hit_counts[group], 2), np.int64)
        schedule.counters[group] = 0
    schedule.run_scans(create_group_scan, overflowed_groups)
    hits = np.concatenate([buffer[:count] for buffer, count in zip(buffers, hit_counts, strict=True)])
    queries = hits[:, 0] + np.repeat([start for start, _ in schedule.groups], hit_counts)
    table_rows, distances = unpack_keys(hits[:, 1], np.int32)
    return np.column_stack([queries, table.to_row_addresses(table_rows), distances])


class ScanSchedule:
    """Splits queries into groups. With fewer groups than threads, several workers share a group's blocks."""

    def __init__(self, table: BlockTable, query_count: int, bits: int, threads: int, k: int) -> None:
        bits = max(bits, 64)
        work_per_query = bits * table.row_count
        total_work = work_per_query * (query_count + _BLOCK_LOAD_COST)
        self._blocks = table.blocks
        self._threads = max(1, min(threads, int(total_work / _MIN_WORK_PER_THREAD)))
        max_group_size = max(_MIN_GROUP_SIZE, min(_MAX_GROUP_SIZE, _GROUP_BITS // bits))
        group_count = max(1, -(-query_count // max_group_size))
        # Each group loads every block, and each worker fills its own heaps: pay the smaller cost.
        if group_count >= self._threads or _HEAP_ENTRY_WORK * k * query_count > work_per_query:
            rounded_count = group_count + -group_count % self._threads
            group_count = max(min(rounded_count, query_count // _MIN_GROUP_SIZE), group_count)
        group_size = max(1, -(-query_count // group_count))
        group_work = 1 + work_per_query * (group_size + _BLOCK_LOAD_COST)
        self._blocks_per_call = max(1, int(_WORK_PER_CALL * len(table.blocks) / group_work))
        self.groups = split_range(query_count, group_size)
        self.workers_per_group = -(-self._threads // group_count)
        self.counters = np.zeros((len(self.groups), 8), np.int64)  # one cache line for each group

    def run_scans(self, create_scan: Callable[[int, int], Scan], groups: Sequence[int]) -> None:
        """Run `create_scan(group, worker)` to completion for every worker of `groups`."""

        def run_task(task: tuple[int, int]) -> None:
            try:
                scan = create_scan(*task)
                counters = self.counters[task[0]]
                while scan(self._blocks, counters, self._blocks_per_call):
                    pass
            except BaseException:
                self.counters[:, NEXT_BLOCK] = len(self._blocks)  # stops the other threads
                raise

        tasks = [(group, worker) for group in groups for worker in range(self.workers_per_group)]
        if self._threads == 1:
            for task in tasks:
                run_task(task)
        else:
            run_threads(run_task, tasks, self._threads)
