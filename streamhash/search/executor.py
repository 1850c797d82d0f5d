"""Searcher: the k-nearest searches of one snapshot. Each kind loads its kernels on first use."""

from collections.abc import Callable
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from streamhash.models.base import ViewBatch
from streamhash.runtime.blas import limit_blas_threads
from streamhash.runtime.memory import split_range
from streamhash.runtime.threads import fork_lock, run_threads
from streamhash.search.results import Hits, Neighbors
from streamhash.store.recall_ceiling import resolve_recall
from streamhash.store.row_filter import RowFilter
from streamhash.store.snapshot import Snapshot

if TYPE_CHECKING:
    from streamhash.search.hamming.searcher import CodeSearcher
    from streamhash.search.vector_searcher import SingleSearch, VectorSearcher

_MAX_SINGLE_SEARCHES = 64
_ENCODING_BATCH_SIZE = 256
_LENGTH_CHECK_INTERVAL = 200e-6  # seconds per file, about 100 times the cost of checking it


class SearchRequest(NamedTuple):
    k: int
    row_filter: RowFilter
    recall: float
    threads: int


class Searcher:
    """Safe to share between threads. It pickles as its snapshot."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._single_searches: dict[tuple[int, float], SingleSearch | None] = {}
        self._next_length_check = 0.0

    def __reduce__(self) -> tuple[type[Searcher], tuple[Snapshot]]:
        return Searcher, (self.snapshot,)

    @cached_property
    def vector_searcher(self) -> VectorSearcher:
        with fork_lock:
            from streamhash.search.vector_searcher import VectorSearcher
        return VectorSearcher(self.snapshot)

    @cached_property
    def code_searcher(self) -> CodeSearcher:
        with fork_lock:
            from streamhash.search.hamming.searcher import CodeSearcher
        return CodeSearcher(self.snapshot)

    def check_file_lengths(self) -> None:
        """Raise if an open file was truncated, because reading a page that it lost would kill the process."""
        if (now := monotonic()) > self._next_length_check:
            for file in self.snapshot.files.values():
                file.verify_length()
            self._next_length_check = now + _LENGTH_CHECK_INTERVAL * len(self.snapshot.files)

    def search_single(self, query: object, k: object, recall: object) -> Hits | None:
        """Search all live rows for one query, with arguments as the user gave them.

        Validating them would take longer than the search, so this handles only a `k` and `recall` that
        `search_vectors` has already seen. None leaves the call to the general path.
        """
        if type(query) is not np.ndarray or type(k) is not int or type(recall) is not float:
            return None
        if (search := self._single_searches.get((k, recall))) is None:
            return None
        if monotonic() > self._next_length_check:
            self.check_file_lengths()
        return search(query)

    def search_vectors(self, vectors: np.ndarray, request: SearchRequest) -> Neighbors:
        """Search with vectors of the kind that the index stores. They need not be normalized."""
        k, row_filter, recall, threads = request
        queries = np.require(vectors, np.float32, ["C_CONTIGUOUS", "ALIGNED"])
        stored_recall = resolve_recall(self.snapshot, k, recall)
        if len(queries) == 1 and row_filter.row_count == len(self.snapshot):
            self._prepare_single_search(k, recall, stored_recall)
        return self.vector_searcher.search(queries, k, row_filter, stored_recall, threads)

    def search_features(self, batch: ViewBatch, request: SearchRequest, rescore: bool) -> Neighbors:
        """Search with the inputs of the model: by vector if `rescore`, and otherwise by code."""
        model = self.snapshot.model
        assert model is not None
        k, row_filter, _, threads = request
        if rescore and self.snapshot.has_vectors:
            if model.derives_vectors:
                return self.search_vectors(_encode(model.compute_query_vectors, batch, threads), request)
            return self.search_vectors(next(iter(batch.values())), request)
        if not model.has_query_weights:
            return self.search_codes(
                _encode(model.encode_batch, batch, threads), request._replace(recall=1.0)
            )
        weights = _encode(model.compute_query_weights, batch, threads)
        scales = model.compute_code_scales()
        return Neighbors(*self.code_searcher.find_nearest_weighted(weights, scales, k, row_filter, threads))

    def search_codes(self, codes: np.ndarray, request: SearchRequest) -> Neighbors:
        k, row_filter, recall, threads = request
        return Neighbors(*self.code_searcher.find_nearest(codes, k, row_filter, threads, recall))

    def _prepare_single_search(self, k: int, recall: float, stored_recall: float) -> None:
        model, searches = self.snapshot.model, self._single_searches
        if (k, recall) not in searches and not (model and model.derives_vectors):
            if len(searches) >= _MAX_SINGLE_SEARCHES:
                searches.clear()
            searches[k, recall] = self.vector_searcher.prepare_single_search(k, stored_recall)


def _encode(
    encode_batch: Callable[[ViewBatch], np.ndarray | None], batch: ViewBatch, threads: int
) -> np.ndarray:
    """Return `encode_batch(batch)`, computed on the threads of the search rather than those of BLAS."""
    row_count = len(next(iter(batch.values())))
    ranges = split_range(row_count, _ENCODING_BATCH_SIZE) or [(0, 0)]
    parts: list[np.ndarray] = [np.empty(0)] * len(ranges)

    def encode_range(index: int) -> None:
        parts[index] = np.asarray(
            encode_batch({view: rows[slice(*ranges[index])] for view, rows in batch.items()})
        )

    if row_count <= 1:
        encode_range(0)
    else:
        with limit_blas_threads():
            run_threads(encode_range, range(len(ranges)), threads)
    return np.concatenate(parts)
