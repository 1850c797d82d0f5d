"""VectorSearcher: plans and runs the searches by vector of one snapshot."""

import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

import numpy as np

from streamhash.kernels.flat.rows import INCOMPLETE, INVALID_QUERY
from streamhash.kernels.flat.scan import scan_rows, unpack_heaps
from streamhash.kernels.flat.tiles import scan_tiles
from streamhash.kernels.heap import EMPTY_KEY, create_heaps
from streamhash.kernels.ivf.search import search_lists
from streamhash.search.calibration_curves import decode_calibration
from streamhash.search.flat import MAX_FLAT_ROWS, FlatSearcher
from streamhash.search.ivf import IvfParameters, IvfSearcher, Workspace
from streamhash.search.planner import QueryPlanner
from streamhash.search.results import Hits, Neighbors
from streamhash.search.shard_table import ShardTable
from streamhash.store.inverted_lists import resolve_segments
from streamhash.store.row_filter import RowFilter
from streamhash.store.snapshot import Snapshot

_logger = logging.getLogger("streamhash")
_COUNTER_COUNT = 3

# From a float32 query of shape (1, dimension), and the heap and counters to fill, to a kernel status.
type _HeapFiller = Callable[[np.ndarray, np.ndarray, np.ndarray], int]
# None leaves the query to the general path, which reports what is wrong with it.
type SingleSearch = Callable[[np.ndarray], Hits | None]


def _get_dispatcher[Function](kernel: Function) -> Function:
    """Return the compiled form of a kernel. Calling it directly saves a Python frame."""
    return cast(Any, kernel).dispatcher


class VectorSearcher:
    """Safe to share between threads."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._table = ShardTable.from_snapshot(snapshot)
        self._flat = FlatSearcher(self._table)
        self._segments, self._unindexed_shards = resolve_segments(snapshot)
        self._calibration = decode_calibration(snapshot.calibration) if self._segments else None
        self._unindexed_count = sum(snapshot.shards[i].live_row_count for i in self._unindexed_shards)
        self._planner = QueryPlanner(snapshot, self._calibration, self._segments)
        if snapshot.format_version == 1 and len(snapshot) > MAX_FLAT_ROWS:
            _logger.warning(
                "%s has format 1, so every search reads all of its rows. "
                "Run `streamhash compact` on it once to rebuild its inverted lists.",
                snapshot.path,
            )

    @cached_property
    def _ivf(self) -> IvfSearcher:
        assert self._calibration is not None
        return IvfSearcher(self._table, self._segments, self._calibration.sample)

    def search(
        self, queries: np.ndarray, k: int, row_filter: RowFilter, recall: float, threads: int
    ) -> Neighbors:
        """Find the nearest selected rows of each of the raw, C-contiguous float32 `queries`."""
        k, parameters = self._planner.create_plan(k, recall, row_filter.row_count)
        counters = np.zeros(_COUNTER_COUNT, np.int64)
        distances = np.empty((len(queries), k), np.float32)
        if not distances.size:
            return Neighbors(np.empty(distances.shape, np.int64), distances, counters)
        has_filter = row_filter.row_count < len(self._snapshot)
        shard_records = self._table.apply_masks(row_filter.masks) if has_filter else self._table.live_records
        selectivity = row_filter.row_count / len(self._snapshot)

        def scan_shards(
            queries: np.ndarray, heaps: np.ndarray, shard_indices: list[int] | range
        ) -> np.ndarray:
            return self._flat.search(
                queries, heaps, shard_records, shard_indices, selectivity, threads, counters
            )

        all_shards = range(len(self._snapshot.shards))
        if parameters is not None:
            heaps = self._ivf.search(queries, k, shard_records, parameters, threads, counters)
            incomplete = np.flatnonzero(heaps[:, 0] == EMPTY_KEY)
            if self._unindexed_shards:
                heaps = scan_shards(queries, heaps, self._unindexed_shards)
            if len(incomplete):
                heaps[incomplete] = scan_shards(
                    queries[incomplete], create_heaps(len(incomplete), k), all_shards
                )
        elif self._flat.keeps_tiles and not has_filter:
            heaps = self._flat.search_tiles(queries, k, threads, counters)
        else:
            heaps = scan_shards(queries, create_heaps(len(queries), k), all_shards)
        unpack_heaps(heaps, self._table.metric_code, heaps, distances)
        return Neighbors(heaps, distances, counters)

    def prepare_single_search(self, k: int, recall: float) -> SingleSearch | None:
        """Bind the plan of an unfiltered search for one query, so that a call runs almost no Python."""
        k, parameters = self._planner.create_plan(k, recall, len(self._snapshot))
        if parameters is not None and self._unindexed_count <= MAX_FLAT_ROWS:
            fill_heap = self._bind_list_search(k, parameters)
        elif k and self._flat.keeps_tiles:
            fill_heap = self._bind_tile_search()
        else:
            return None
        table, read_ids, unpack = self._table, self._snapshot.read_ids, _get_dispatcher(unpack_heaps)
        are_ids_addresses = self._snapshot.id_reader.id_shift == 0
        files = [segment.file for segment in self._segments]
        metric_code, hit_shape = table.metric_code, (1, k)
        query_shapes = (1, table.dimension), (table.dimension,)

        def search_single(query: np.ndarray) -> Hits | None:
            if query.shape not in query_shapes or query.dtype.kind not in "fiu":
                return None
            heap = np.empty(hit_shape, np.int64)
            distances = np.empty(hit_shape, np.float32)
            counters = np.zeros(_COUNTER_COUNT, np.int64)
            if status := fill_heap(np.array(query, np.float32, order="C", ndmin=2), heap, counters):
                if status & (INVALID_QUERY | INCOMPLETE):
                    return None
                table.check_status(status, files)
            unpack(heap, metric_code, heap, distances)
            return Hits(heap if are_ids_addresses else read_ids(heap), distances, counters)

        return search_single

    def _bind_list_search(self, k: int, parameters: IvfParameters) -> _HeapFiller:
        record = parameters.pack()
        record_address = record.ctypes.data
        unindexed_rows = self._flat.list_live_rows(self._unindexed_shards) if self._unindexed_shards else None
        idle_workspaces: list[Workspace] = []
        search, ivf = _get_dispatcher(search_lists), self._ivf

        def fill_heap(query: np.ndarray, heap: np.ndarray, counters: np.ndarray) -> int:
            try:
                workspace = idle_workspaces.pop()
            except IndexError:
                workspace = ivf.create_workspace(k)
                workspace.scorer.select_shards(ivf.table.live_records)
                workspace.parameter_record = record
            status = search(workspace.address, record_address, query, heap, counters)
            if unindexed_rows is not None:
                status |= scan_rows(workspace.scorer.address, unindexed_rows, query, heap)
                counters[1:] += len(unindexed_rows)
            idle_workspaces.append(workspace)
            return status

        return fill_heap

    def _bind_tile_search(self) -> _HeapFiller:
        table, scan = self._table, _get_dispatcher(scan_tiles)
        row_references, tiles = self._flat.live_tiles

        def fill_heap(query: np.ndarray, heap: np.ndarray, counters: np.ndarray) -> int:
            heap.fill(EMPTY_KEY)
            scorer = table.acquire_scorer(table.live_records)
            status = scan(scorer.address, row_references, tiles, query, heap, counters)
            table.release_scorer(scorer)
            return status

        return fill_heap
