"""Answers search requests in batches, from the latest commit."""

from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from streamhash.api.index import Index
from streamhash.errors import InputError
from streamhash.search.results import Hits
from streamhash.server.batching import Batcher
from streamhash.server.columns import UnknownIdError, convert_columns, resolve_column_names, resolve_row_id
from streamhash.server.messages import convert_ids_for_client
from streamhash.server.schemas import RowId, SearchRequest, Vector, ViewVectors

_MAX_BATCH_SIZE = 128
_MAX_HITS_PER_BATCH = 16_384

type Query = Vector | ViewVectors | RowId
type SearchResult = dict[str, object]


class _BatchKey(NamedTuple):
    """The parameters that all queries of one library call share."""

    shape: int | tuple[tuple[str, int], ...] | None  # the dimension, that of each view, or None for ids
    k: int
    recall: float | None
    where: str | None
    columns: tuple[str, ...] | str | None


class SearchService:
    def __init__(self, index: Index, executor: Executor, thread_count: int | None) -> None:
        self._index = index
        self._thread_count = thread_count
        self._batcher: Batcher[_BatchKey, Query, SearchResult] = Batcher(
            self._search_batch, _get_max_batch_size, executor
        )

    async def search(self, query: Query, request: SearchRequest) -> SearchResult:
        """Return the fields of a SearchResponse. `request` supplies the parameters other than the query."""
        shape: int | tuple[tuple[str, int], ...] | None = None
        if isinstance(query, list):
            shape = len(query)
        elif isinstance(query, dict):
            shape = tuple((view, len(vector)) for view, vector in query.items())
        key = _BatchKey(shape, request.k, request.recall, request.where or None, request.columns)
        return await self._batcher.submit(key, query)

    def _search_batch(self, key: _BatchKey, queries: list[Query]) -> list[SearchResult | Exception]:
        self._index.refresh()
        try:
            hits = self._call_index(key, queries)
        except InputError, UnknownIdError:
            if len(queries) == 1:
                raise
            return [self._search_alone(key, query) for query in queries]
        columns = hits.columns
        return [
            {
                "ids": convert_ids_for_client(ids),
                "distances": distances,
                "columns": convert_columns(columns, row),
            }
            for row, (ids, distances) in enumerate(
                zip(hits.ids.tolist(), hits.distances.tolist(), strict=True)
            )
        ]

    def _search_alone(self, key: _BatchKey, query: Query) -> SearchResult | Exception:
        """Keep an invalid query from failing the other requests of its batch."""
        try:
            return self._search_batch(key, [query])[0]
        except (InputError, UnknownIdError) as error:
            return error

    def _call_index(self, key: _BatchKey, queries: list[Any]) -> Hits:
        index = self._index
        options: dict[str, Any] = {
            "where": key.where,
            "columns": resolve_column_names(index, key.columns),
            "threads": self._thread_count,
        }
        if key.recall is not None:
            options["recall"] = key.recall
        if key.shape is None:
            return index.search_ids([resolve_row_id(index, query) for query in queries], key.k, **options)
        if isinstance(key.shape, int):
            return index.search(_stack_vectors(queries), key.k, **options)
        views = {view: _stack_vectors([query[view] for query in queries]) for view, _ in key.shape}
        return index.search(views, key.k, **options)


def _stack_vectors(vectors: list[Vector]) -> np.ndarray:
    with np.errstate(over="ignore"):  # the index rejects the infinite values that result
        return np.array(vectors, np.float32)


def _get_max_batch_size(key: _BatchKey) -> int:
    return max(1, min(_MAX_BATCH_SIZE, _MAX_HITS_PER_BATCH // key.k))
