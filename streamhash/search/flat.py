"""FlatSearcher: the exact search that considers every selected row."""

from collections.abc import Iterable
from functools import cached_property
from threading import get_ident

import numpy as np

from streamhash.kernels.flat.scan import scan_rows
from streamhash.kernels.flat.tiles import create_tiles, quantize_rows, scan_tiles
from streamhash.kernels.heap import create_heaps
from streamhash.kernels.ivf.state import ROWS_RESCORED, ROWS_SCANNED
from streamhash.runtime.memory import get_memory_budget, split_range
from streamhash.runtime.threads import run_threads
from streamhash.search.shard_table import ShardTable

MAX_FLAT_ROWS = 10_000  # an index of this size is always searched exactly
_MIN_TILED_QUERIES = 6  # fewer do not repay quantizing the rows
_QUANTIZATION_COST = 16  # of one row, in products with a query
_QUERY_BATCH_VALUES = 1 << 15  # queries * dimension in one kernel call, so that they stay in the L2 cache
_MAX_TASK_VALUES = 1 << 29  # queries * rows * dimension in one task: about 10 ms
_MIN_TASK_VALUES = 1 << 22  # a smaller task ends before another thread has started
_MAX_TILE_VALUES = 1 << 21
_MAX_TASK_ROWS = 1 << 20

type _RowRange = tuple[int, int, int]  # shard index, start, stop


class FlatSearcher:
    """Safe to share between threads."""

    def __init__(self, table: ShardTable) -> None:
        self._table = table
        self._live_row_count = sum(shard.live_row_count for shard in table.shards)
        tile_bytes = 2 * self._live_row_count * table.dimension
        self.keeps_tiles = self._live_row_count <= MAX_FLAT_ROWS and tile_bytes <= get_memory_budget() // 4

    @cached_property
    def live_tiles(self) -> tuple[np.ndarray, np.ndarray]:
        """The row references and int16 tiles of all live rows. Only if `keeps_tiles`."""
        row_references = self.list_live_rows(range(len(self._table.shards)))
        with self._table.borrow_scorer(self._table.live_records) as scorer:
            return row_references, self._quantize(scorer, row_references)

    def list_live_rows(self, shard_indices: Iterable[int]) -> np.ndarray:
        table = self._table
        parts = [table.list_rows(table.live_records, i, 0, table.shards[i].row_count) for i in shard_indices]
        return np.concatenate([np.empty(0, np.int64), *parts])

    def search_tiles(self, queries: np.ndarray, k: int, threads: int, counters: np.ndarray) -> np.ndarray:
        """Return a heap of the k nearest live rows for each query, from `live_tiles`."""
        row_references, tiles = self.live_tiles
        heaps = create_heaps(len(queries), k)
        task_counters = []

        def scan_batch(query_range: tuple[int, int]) -> None:
            batch = slice(*query_range)
            task_counters.append(own_counters := np.zeros_like(counters))
            with self._table.borrow_scorer(self._table.live_records) as scorer:
                status = scan_tiles(scorer, row_references, tiles, queries[batch], heaps[batch], own_counters)
            self._table.check_status(status)

        min_size = _MIN_TASK_VALUES // (len(row_references) * self._table.dimension) + 2
        batch_size = min(self._get_batch_size(), max(min_size, -(-len(queries) // threads)))
        run_threads(scan_batch, split_range(len(queries), batch_size), threads)
        counters += sum(task_counters)
        return heaps

    def search(
        self,
        queries: np.ndarray,
        heaps: np.ndarray,
        shard_records: np.ndarray,
        shard_indices: Iterable[int],
        selectivity: float,
        threads: int,
        counters: np.ndarray,
    ) -> np.ndarray:
        """Return `heaps` after pushing the selected rows of some shards, about `selectivity` of them all."""
        thread_states = {get_ident(): (heaps, counters)}

        def scan_range(row_range: _RowRange) -> None:
            if get_ident() not in thread_states:
                thread_states[get_ident()] = create_heaps(*heaps.shape), np.zeros_like(counters)
            row_references = self._table.list_rows(shard_records, *row_range)
            with self._table.borrow_scorer(shard_records) as scorer:
                self._scan(scorer, row_references, queries, *thread_states[get_ident()])

        run_threads(scan_range, self._split_rows(shard_indices, len(queries), selectivity, threads), threads)
        if len(thread_states) == 1:
            return heaps
        all_heaps, all_counters = zip(*thread_states.values(), strict=True)
        counters[:] = sum(all_counters)
        # In descending order, keys form a heap again.
        return np.sort(np.concatenate(all_heaps, axis=1))[:, heaps.shape[1] - 1 :: -1].copy()

    def _get_batch_size(self) -> int:
        return 2 * max(1, _QUERY_BATCH_VALUES // self._table.dimension // 2)

    def _split_rows(
        self, shard_indices: Iterable[int], query_count: int, selectivity: float, threads: int
    ) -> list[_RowRange]:
        row_counts = {index: self._table.shards[index].row_count for index in shard_indices}
        values_per_row = 1 + (query_count + _QUANTIZATION_COST) * self._table.dimension * selectivity
        task_values = max(_MIN_TASK_VALUES * 8, values_per_row * sum(row_counts.values()) / threads)
        step = min(_MAX_TASK_ROWS, 256 + int(min(task_values, _MAX_TASK_VALUES) / values_per_row))
        return [(index, *rows) for index, count in row_counts.items() for rows in split_range(count, step)]

    def _quantize(self, scorer: int, row_references: np.ndarray) -> np.ndarray:
        tiles = create_tiles(len(row_references), self._table.dimension)
        self._table.check_status(quantize_rows(scorer, row_references, tiles))
        return tiles

    def _scan(
        self,
        scorer: int,
        row_references: np.ndarray,
        queries: np.ndarray,
        heaps: np.ndarray,
        counters: np.ndarray,
    ) -> None:
        for start, stop in split_range(len(row_references), 1 + _MAX_TILE_VALUES // self._table.dimension):
            part = row_references[start:stop]
            if len(queries) < _MIN_TILED_QUERIES:
                self._table.check_status(scan_rows(scorer, part, queries, heaps))
                counters[[ROWS_SCANNED, ROWS_RESCORED]] += len(queries) * len(part)
                continue
            tiles = self._quantize(scorer, part)
            for first, last in split_range(len(queries), self._get_batch_size()):
                status = scan_tiles(scorer, part, tiles, queries[first:last], heaps[first:last], counters)
                self._table.check_status(status)
