"""CodeSearcher: chooses the algorithm for each search by code, and owns its caches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np

from streamhash.kernels.hamming.scan import HammingScan
from streamhash.kernels.heap import create_heaps, unpack_keys
from streamhash.runtime.memory import get_memory_budget
from streamhash.runtime.threads import fork_lock
from streamhash.search.hamming.block_table import BlockTable, update_block_table
from streamhash.search.hamming.scan import Scan, scan_nearest, scan_radius
from streamhash.store.row_filter import RowFilter
from streamhash.store.snapshot import Snapshot

if TYPE_CHECKING:
    from streamhash.search.hamming.list_searcher import ListSearcher, ListSearchParameters
    from streamhash.search.hamming.multi_index import MultiIndex

_MIN_LIST_SEARCH_ROWS = 50_000
_MAX_LIST_SEARCH_K = 1000
_REPLAN_GROWTH = 4
_MAX_RADIUS_BATCH = 16_384
_BUDGET_BYTES_PER_HIT = 512  # a hit and its temporaries take up to 128 bytes


@dataclass
class _RadiusWorkload:
    """The queries so far for one filter and radius, and the hash tables that they have justified."""

    row_filter: RowFilter
    radius: int
    query_count: int = 0
    planned_query_count: int = 0
    multi_index: MultiIndex | None = None


class CodeSearcher:
    """The searches by code of one snapshot. Results are (row addresses, distances), nearest first."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._block_tables: WeakKeyDictionary[RowFilter, BlockTable] = WeakKeyDictionary()
        self._radius_workload: _RadiusWorkload | None = None
        self._list_searcher: ListSearcher | None = None
        self._list_plans: dict[tuple[int, float], tuple[ListSearcher, ListSearchParameters] | None] = {}

    def find_nearest(
        self, codes: np.ndarray, k: int, row_filter: RowFilter, threads: int, recall: float | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Search by Hamming distance, exactly unless `recall` is below 1."""
        plan = (
            None if recall is None or recall == 1 else self._plan_list_search(row_filter, k, recall, threads)
        )
        if plan is None:
            return self._scan_codes(codes, k, row_filter, threads)
        list_searcher, parameters = plan
        row_addresses, distances = unpack_keys(
            list_searcher.search(codes, k, parameters, threads)[0], np.int32
        )
        if len(outliers := (distances[:, -1] > parameters.max_kth_distance).nonzero()[0]):
            exact_hits = self._scan_codes(codes[outliers], k, row_filter, threads)
            row_addresses[outliers], distances[outliers] = exact_hits
        return row_addresses, distances

    def _scan_codes(
        self, codes: np.ndarray, k: int, row_filter: RowFilter, threads: int
    ) -> tuple[np.ndarray, np.ndarray]:
        def create_scan(queries: slice, heaps: np.ndarray) -> Scan:
            return HammingScan(codes[queries], self._snapshot.bits, heaps)

        return self._scan_nearest(create_scan, len(codes), k, row_filter, threads, np.int32)

    def find_nearest_weighted(
        self, weights: np.ndarray, scales: np.ndarray, k: int, row_filter: RowFilter, threads: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Search exactly by the float32 distance max(0, 1 - scales[|x|] * (weights @ x)), scales >= 0."""
        with fork_lock:
            from streamhash.kernels.hamming.weighted import WeightedScan

        weights = np.asarray(weights, np.float32)
        scales = np.ascontiguousarray(scales, np.float32)

        def create_scan(queries: slice, heaps: np.ndarray) -> Scan:
            return WeightedScan(weights[queries], scales, heaps)

        return self._scan_nearest(create_scan, len(weights), k, row_filter, threads, np.float32)

    def iter_within(
        self, codes: np.ndarray, radius: int, row_filter: RowFilter, threads: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield every row within `radius`, inclusive, as CSR arrays (offsets, row addresses, distances).

        Each item covers the next batch of queries, which is one query or has hits that fit the budget.
        """
        multi_index = self._update_multi_index(row_filter, radius, len(codes), threads)
        batch_size = _MAX_RADIUS_BATCH
        start = 0
        while start < len(codes):
            batch = codes[start : start + batch_size]
            max_hits = get_memory_budget() // _BUDGET_BYTES_PER_HIT if len(batch) > 1 else inf
            hits = self._find_radius_hits(batch, radius, row_filter, multi_index, max_hits, threads)
            if hits is None:
                batch_size = max(1, len(batch) // 8)
                continue
            if 4 * len(hits) < max_hits:
                batch_size = min(2 * batch_size, _MAX_RADIUS_BATCH)
            start += len(batch)
            offsets = np.cumulative_sum(np.bincount(hits[:, 0], minlength=len(batch)), include_initial=True)
            yield offsets, *_sort_hits(hits, len(batch))

    def find_within(
        self, codes: np.ndarray, radius: int, row_filter: RowFilter, threads: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the batches of `iter_within` as one."""
        empty = np.zeros(1, np.int64), np.empty(0, np.int64), np.empty(0, np.int32)
        batches = [empty, *self.iter_within(codes, radius, row_filter, threads)]
        offsets, row_addresses, distances = zip(*batches, strict=True)
        hit_counts = np.concatenate([np.diff(batch_offsets) for batch_offsets in offsets])
        joined_offsets = np.cumulative_sum(hit_counts, include_initial=True)
        return joined_offsets, np.concatenate(row_addresses), np.concatenate(distances)

    def _find_radius_hits(
        self,
        codes: np.ndarray,
        radius: int,
        row_filter: RowFilter,
        multi_index: MultiIndex | None,
        max_hits: float,
        threads: int,
    ) -> np.ndarray | None:
        hits = np.empty((0, 3), np.int64)
        remaining = np.arange(len(codes))
        if multi_index is not None:
            if (result := multi_index.search(codes, radius, max_hits, threads)) is None:
                return None
            hits, remaining = result
        if not len(remaining):
            return hits
        table = self._get_block_table(row_filter, len(remaining))
        scanned_hits = scan_radius(table, codes[remaining], self._snapshot.bits, radius, max_hits, threads)
        if scanned_hits is None:
            return None
        scanned_hits[:, 0] = remaining[scanned_hits[:, 0]]
        return np.concatenate([hits, scanned_hits]) if len(hits) else scanned_hits

    def _plan_list_search(
        self, row_filter: RowFilter, k: int, recall: float, threads: int
    ) -> tuple[ListSearcher, ListSearchParameters] | None:
        """Return None where the exact scan is faster: for few rows, a large k or a filter beyond deletes."""
        if row_filter.row_count < max(len(self._snapshot), _MIN_LIST_SEARCH_ROWS) or k > _MAX_LIST_SEARCH_K:
            return None
        if (k, recall) in self._list_plans:
            return self._list_plans[k, recall]
        with fork_lock:
            from streamhash.search.hamming.list_searcher import ListSearcher

        if self._list_searcher is None:
            self._list_searcher = ListSearcher(self._snapshot, row_filter, threads)
        search_exactly = partial(self._scan_codes, row_filter=row_filter, threads=threads)
        parameters = self._list_searcher.calibrate(k, recall, search_exactly, threads)
        plan = None if parameters is None else (self._list_searcher, parameters)
        self._list_plans[k, recall] = plan
        return plan

    def _get_block_table(self, row_filter: RowFilter, query_count: int) -> BlockTable:
        table = update_block_table(
            self._block_tables.get(row_filter), self._snapshot, row_filter, query_count
        )
        self._block_tables[row_filter] = table
        return table

    def _scan_nearest(
        self,
        create_scan: Callable[[slice, np.ndarray], Scan],
        query_count: int,
        k: int,
        row_filter: RowFilter,
        threads: int,
        distance_type: type,
    ) -> tuple[np.ndarray, np.ndarray]:
        k = min(k, row_filter.row_count)
        if not k or not query_count:
            return unpack_keys(create_heaps(query_count, k), distance_type)
        table = self._get_block_table(row_filter, query_count)
        keys = scan_nearest(table, create_scan, query_count, self._snapshot.bits, k, threads)
        table_rows, distances = unpack_keys(keys, distance_type)
        return table.to_row_addresses(table_rows), distances

    def _update_multi_index(
        self, row_filter: RowFilter, radius: int, query_count: int, threads: int
    ) -> MultiIndex | None:
        """Build hash tables once the queries so far would have been cheaper with them than with scans."""
        with fork_lock:
            from streamhash.search.hamming.multi_index import MultiIndex, choose_masks

        workload = self._radius_workload
        if workload is None or workload.row_filter is not row_filter or workload.radius != radius:
            workload = self._radius_workload = _RadiusWorkload(row_filter, radius)
        workload.query_count += query_count
        if workload.query_count > _REPLAN_GROWTH * workload.planned_query_count:
            workload.planned_query_count = workload.query_count
            masks = choose_masks(self._snapshot, row_filter.row_count, radius, workload.query_count)
            table_count = len(workload.multi_index.masks) if workload.multi_index else 0
            if masks is not None and len(masks) != table_count:
                workload.multi_index = None  # frees its share of the budget
                workload.multi_index = MultiIndex.build(self._snapshot, row_filter, masks, threads)
        return workload.multi_index


def _sort_hits(hits: np.ndarray, query_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return row addresses and distances, sorted by query, distance and row address."""
    keys = (hits[:, 2] << 32) | hits[:, 1]
    key_bits = 32 + int(hits[:, 2].max(initial=0)).bit_length()
    if key_bits + query_count.bit_length() < 64:  # sorting one column is ten times as fast as sorting two
        return unpack_keys(np.sort((hits[:, 0] << key_bits) | keys) & ((1 << key_bits) - 1), np.int32)
    return unpack_keys(keys[np.lexsort((keys, hits[:, 0]))], np.int32)
