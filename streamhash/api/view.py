"""One commit of an open index with its caches. It resolves arguments to rows, and rows to results."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from streamhash.api.arguments import (
    ColumnNames,
    Filter,
    Ids,
    LabelsArgument,
    resolve_class_names,
    resolve_column_names,
    validate_radius,
    validate_recall,
)
from streamhash.core.ids import IdColumn
from streamhash.errors import InputError, UnknownIdError
from streamhash.limits import MAX_K, validate_integer
from streamhash.readers.codes import open_codes
from streamhash.readers.features import Features
from streamhash.readers.ids import open_id_values, open_ids
from streamhash.runtime.executor import get_client, map_blocks
from streamhash.runtime.memory import get_block_row_count, get_memory_budget, split_range
from streamhash.runtime.progress import track_progress
from streamhash.runtime.threads import fork_lock, resolve_thread_count
from streamhash.search.executor import Searcher, SearchRequest
from streamhash.search.post_filter import search_with_post_filter
from streamhash.search.results import Hits, Neighbors, RadiusHits, concatenate_neighbors
from streamhash.store.row_filter import RowFilter, RowSelector, intersect_masks
from streamhash.store.snapshot import Snapshot

if TYPE_CHECKING:
    import pyarrow as pa

    from streamhash.filters.scalar_index import ScalarIndexCache
    from streamhash.search.column_filter import FilterCompiler

# Searches the queries in a half-open range. It is pickled for a cluster.
type BatchSearch = Callable[[SearchRequest, tuple[int, int]], Neighbors]

_CLUSTER_BATCH_SIZE = 512
_WORKING_BYTES_PER_HIT = 256  # heaps of several threads, their merge, and headroom in the budget


class SnapshotView:
    """Thread-safe. A public call takes one view at its start, so a concurrent refresh cannot affect it."""

    def __init__(self, snapshot: Snapshot, previous: SnapshotView | None = None) -> None:
        self.snapshot = snapshot
        self.searcher = Searcher(snapshot)
        self._scalar_indexes: ScalarIndexCache | None = None if previous is None else previous._scalar_indexes

    @cached_property
    def _row_selector(self) -> RowSelector:
        return RowSelector(self.snapshot.shards)

    @cached_property
    def _filter_compiler(self) -> FilterCompiler:
        with fork_lock:
            from streamhash.filters.scalar_index import ScalarIndexCache
            from streamhash.search.column_filter import FilterCompiler
        self._scalar_indexes = self._scalar_indexes or ScalarIndexCache()
        return FilterCompiler(self.snapshot, self._scalar_indexes)

    @cached_property
    def input_dimension(self) -> int:
        """The number of values per query in the widest form that a search gives it."""
        snapshot = self.snapshot
        view_dimensions = [] if snapshot.model is None else snapshot.model.view_dimensions.values()
        return max(sum(view_dimensions), snapshot.dimension, snapshot.bits)

    def require_codes(self, operation: str) -> int:
        """Return the code length in bits, or refuse `operation` in an index that has no codes."""
        if not self.snapshot.bits:
            raise InputError(
                f"{operation} needs binary codes, but {self.snapshot.path} has no model. Run refit first."
            )
        return self.snapshot.bits

    def select_rows(
        self, where: Filter | None = None, labels: LabelsArgument | None = None, ids: Ids | None = None
    ) -> RowFilter:
        """Return the live rows that match `where`, have any of `labels` and have any of `ids`."""
        row_filters = []
        if where is not None:
            row_filters.append(self._filter_compiler.compile_filter(where).row_filter)
        if labels is not None:
            row_filters.append(self._row_selector.select_labels(resolve_class_names(labels)))
        if ids is not None:
            row_addresses = self.snapshot.find_addresses(open_ids(ids, None, self.snapshot.id_type))
            row_filters.append(self._row_selector.select_addresses(row_addresses[row_addresses >= 0]))
        if not row_filters:
            return self._row_selector.live_rows
        result = row_filters.pop()
        for row_filter in row_filters:
            result = intersect_masks(self.snapshot.shards, result, row_filter.masks)
        return result

    def find_rows(self, ids: Ids) -> tuple[IdColumn, np.ndarray]:
        """Return the ids and their row addresses, with -1 for an unknown id. A `str` is one id."""
        id_column = open_id_values(ids, self.snapshot.id_type)
        return id_column, self.snapshot.find_addresses(id_column)

    def require_rows(self, ids: Ids) -> np.ndarray:
        """Return the row addresses of `ids`, or raise UnknownIdError."""
        id_column, row_addresses = self.find_rows(ids)
        if len(row_addresses) and row_addresses[missing_index := int(row_addresses.argmin())] < 0:
            (missing_id,) = id_column[missing_index : missing_index + 1].tolist()
            raise UnknownIdError(f"{self.snapshot.path} has no row with the id {missing_id!r}.")
        return row_addresses

    def resolve_columns(self, columns: ColumnNames | None) -> tuple[str, ...]:
        return () if columns is None else resolve_column_names(columns, self.snapshot.column_names)

    def read_columns(self, row_addresses: np.ndarray, column_names: tuple[str, ...]) -> pa.Table | None:
        return self.snapshot.take_columns(row_addresses.ravel(), column_names) if column_names else None

    def create_radius_hits(
        self,
        offsets: np.ndarray,
        row_addresses: np.ndarray,
        distances: np.ndarray,
        *,
        column_names: tuple[str, ...] = (),
    ) -> RadiusHits:
        ids = self.snapshot.read_ids(row_addresses)
        return RadiusHits(offsets, ids, distances, self.read_columns(row_addresses, column_names))

    def iter_radius_hits(
        self,
        codes: Features,
        radius: int,
        where: Filter | None,
        columns: ColumnNames | None,
        labels: LabelsArgument | None,
        ids: Ids | None,
        threads: int | None,
    ) -> Iterator[RadiusHits]:
        """Validate the arguments of a radius search now, and return its batches. There is at least one."""
        bit_count = self.require_codes("within")
        column_names = self.resolve_columns(columns)
        packed_codes = open_codes(codes, bit_count)
        batches = self.searcher.code_searcher.iter_within(
            packed_codes,
            validate_radius(radius, bit_count),
            self.select_rows(where, labels, ids),
            resolve_thread_count(threads),
        )
        if not len(packed_codes):
            batches = iter([(np.zeros(1, np.int64), np.empty(0, np.int64), np.empty(0, np.int32))])
        return (self.create_radius_hits(*batch, column_names=column_names) for batch in batches)

    def find_hits(
        self,
        search_batch: BatchSearch,
        query_count: int,
        k: int,
        where: Filter | None,
        columns: ColumnNames | None,
        labels: LabelsArgument | None,
        ids: Ids | None,
        recall: float,
        threads: int | None,
    ) -> Hits:
        """Validate the arguments that every k-nearest search has, and run it in batches."""
        k = validate_integer("k", k, 1, MAX_K)
        recall = validate_recall(recall)
        thread_count = resolve_thread_count(threads)
        column_names = self.resolve_columns(columns)

        def find_neighbors(hit_count: int, row_filter: RowFilter) -> Neighbors:
            request = SearchRequest(hit_count, row_filter, recall, thread_count)
            return _search_in_batches(search_batch, request, query_count, self.input_dimension)

        if where is None or labels is not None or ids is not None:
            neighbors = find_neighbors(k, self.select_rows(where, labels, ids))
        else:
            live_rows = self._row_selector.live_rows
            bound_filter = self._filter_compiler.compile_filter(where)
            neighbors = search_with_post_filter(
                partial(find_neighbors, row_filter=live_rows),
                bound_filter,
                k=k,
                query_count=query_count,
                row_count=live_rows.row_count,
            ) or find_neighbors(k, bound_filter.row_filter)
        row_addresses, distances, counters = neighbors
        column_table = self.read_columns(row_addresses, column_names)
        return Hits(self.snapshot.read_ids(row_addresses), distances, counters, column_table)


def _search_in_batches(
    search_batch: BatchSearch, request: SearchRequest, query_count: int, dimension: int
) -> Neighbors:
    is_local = get_client() is None
    if query_count == 0 or (query_count == 1 and is_local):
        return search_batch(request, (0, query_count))
    k, row_filter, *_ = request
    hit_count = max(1, min(k, row_filter.row_count))
    batch_size = max(
        1, min(get_block_row_count(dimension), get_memory_budget() // (_WORKING_BYTES_PER_HIT * hit_count))
    )
    parts: Iterator[Neighbors]
    if not is_local:
        batches = split_range(query_count, min(batch_size, _CLUSTER_BATCH_SIZE))
        parts = map_blocks(partial(search_batch, request), batches, label="Searching")
    elif query_count <= batch_size:
        return search_batch(request, (0, query_count))
    else:
        batches = split_range(query_count, batch_size)
        parts = map(partial(search_batch, request), track_progress(batches, "Searching", len(batches)))
    return concatenate_neighbors(list(parts))
