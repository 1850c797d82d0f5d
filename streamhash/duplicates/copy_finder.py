"""Find the stored copies of query vectors, by nearest-neighbor searches with a growing k."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from streamhash.duplicates.features import (
    FeatureSource,
    collect_row_addresses,
    convert_to_lengths,
    get_feature_metric,
    read_features,
)
from streamhash.duplicates.thresholds import SAMPLE_SIZE, NeighborScale, estimate_scale
from streamhash.graph.build import EuclideanSource
from streamhash.graph.inverted_lists import EXACT, InvertedLists, build_inverted_lists
from streamhash.kernels.heap import unpack_keys
from streamhash.runtime.executor import map_blocks_locally
from streamhash.runtime.memory import split_range
from streamhash.runtime.scratch import Scratch
from streamhash.search.executor import Searcher
from streamhash.store.row_filter import RowFilter, iter_row_addresses
from streamhash.store.snapshot import Snapshot

# (features (n, dimension), k) -> (row addresses, distances in the feature metric), each (n, k)
type NeighborSearch = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]

BATCH_SIZE = 4096
_INITIAL_K = 16
_INITIAL_FIXED_K = 6
_MAX_BATCH_K = 128
_K_GROWTH = 8
_RECALL = 0.8  # of all k neighbors; the much nearer ones that matter are found far more often
_FIXED_RECALL = 0.95  # a user's threshold may reach ordinary neighbors
_LIST_NPROBE = 16
_LIST_BATCH_SIZE = 512
_ADDRESS_BATCH_SIZE = 1 << 20
_scales: WeakKeyDictionary[RowFilter, NeighborScale] = WeakKeyDictionary()


class Copies(NamedTuple):
    query_index: int
    row_addresses: np.ndarray  # nearest first
    lengths: np.ndarray
    threshold: float


class _Results(NamedTuple):
    row_addresses: np.ndarray  # (n, k)
    lengths: np.ndarray  # (n, k)
    thresholds: np.ndarray  # (n,)
    is_complete: np.ndarray  # (n,): whether a larger k would find no further copy


class CopyFinder:
    """`threshold` is a fixed length, or the scale from which each query gets its own."""

    def __init__(
        self,
        searcher: Searcher,
        row_filter: RowFilter,
        threshold: float | NeighborScale,
        threads: int,
        scratch: Scratch,
    ) -> None:
        self._metric = get_feature_metric(searcher.snapshot)
        self._row_count = row_filter.row_count
        self._threshold = threshold
        is_local = isinstance(threshold, NeighborScale)
        self._initial_k = _INITIAL_K if is_local else _INITIAL_FIXED_K
        recall = _RECALL if is_local else _FIXED_RECALL
        self._search = create_search(searcher, row_filter, recall, threads, scratch)

    def iter_copies(
        self, features: np.ndarray, min_count: int = 1, is_needed: Callable[[int], bool] = lambda _: True
    ) -> Iterator[Copies]:
        """Yield the copies of each query that has `min_count` or more, in order.

        `is_needed(query_index)` is evaluated just before, so that a caller can skip the costly searches of
        the other members of a large group.
        """
        first = self._search_batch(features, self._initial_k)
        incomplete = np.flatnonzero(~first.is_complete)
        second = self._search_batch(features[incomplete], _MAX_BATCH_K) if len(incomplete) else first
        second_indices = dict(zip(incomplete.tolist(), range(len(incomplete)), strict=True))
        counts = (first.lengths <= first.thresholds[:, None]).sum(axis=1)
        for query_index in np.flatnonzero((counts >= min_count) | ~first.is_complete).tolist():
            if not is_needed(query_index):
                continue
            results, row, count = first, query_index, counts[query_index]
            if query_index in second_indices:
                results, row = second, second_indices[query_index]
                while not results.is_complete[row]:
                    k = _K_GROWTH * results.lengths.shape[1]
                    results, row = self._search_batch(features[query_index, None], k), 0
                count = np.count_nonzero(results.lengths[row] <= results.thresholds[row])
            if count >= min_count:
                row_addresses, lengths = results.row_addresses[row, :count], results.lengths[row, :count]
                yield Copies(query_index, row_addresses.copy(), lengths.copy(), results.thresholds[row])

    def _search_batch(self, features: np.ndarray, k: int) -> _Results:
        k = min(k, self._row_count)
        row_addresses, distances = self._search(features, k)
        lengths = convert_to_lengths(self._metric, distances.astype(np.float64))
        if isinstance(self._threshold, NeighborScale):
            thresholds, is_complete = self._threshold.compute_thresholds(
                self._metric.normalize(features), lengths
            )
        else:
            thresholds = np.full(len(features), self._threshold)
            is_complete = lengths[:, -1] > thresholds
        return _Results(row_addresses, lengths, thresholds, is_complete | (k == self._row_count))


def get_scale(snapshot: Snapshot, row_filter: RowFilter) -> NeighborScale:
    """Return the scale of a sample of `row_filter`, cached for as long as the filter exists."""
    if (scale := _scales.get(row_filter)) is None:
        metric = get_feature_metric(snapshot)
        sample = read_features(snapshot, sample_row_addresses(snapshot, row_filter, SAMPLE_SIZE))
        scale = _scales[row_filter] = estimate_scale(metric.normalize(sample), metric)
    return scale


def sample_row_addresses(snapshot: Snapshot, row_filter: RowFilter, count: int) -> np.ndarray:
    row_count = row_filter.row_count
    ranks = np.sort(np.random.default_rng(0).choice(row_count, min(count, row_count), replace=False))
    if row_count == len(snapshot):
        return snapshot.get_live_addresses(ranks)
    parts = [ranks[:0]]
    for batch in iter_row_addresses(snapshot.shards, row_filter, _ADDRESS_BATCH_SIZE):
        parts.append(batch[ranks[(ranks >= 0) & (ranks < len(batch))]])
        ranks -= len(batch)
    return np.concatenate(parts)


def create_search(
    searcher: Searcher, row_filter: RowFilter, recall: float, threads: int, scratch: Scratch
) -> NeighborSearch:
    """Use the index's own search if it ranks by the feature metric, and else build temporary lists."""
    snapshot = searcher.snapshot
    metric = get_feature_metric(snapshot)
    if snapshot.metric is metric and not (snapshot.model and snapshot.model.derives_vectors):
        return lambda features, k: searcher.vector_searcher.search(features, k, row_filter, recall, threads)[
            :2
        ]
    row_addresses = collect_row_addresses(snapshot, row_filter, scratch)
    rows = EuclideanSource(FeatureSource(snapshot, row_addresses), metric)
    lists = build_inverted_lists(rows, rows.row_count, 1, 0, scratch)
    return partial(_search_lists, lists, rows, row_addresses.array)


def _search_lists(
    lists: InvertedLists, rows: EuclideanSource, row_addresses: np.ndarray, features: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    queries = rows.transform_rows(features)
    batches = [queries[start:stop] for start, stop in split_range(len(queries), _LIST_BATCH_SIZE)]
    search = partial(lists.search, k=k, nprobe=_LIST_NPROBE, precision=EXACT)
    row_indices, squares = unpack_keys(np.concatenate(list(map_blocks_locally(search, batches))), np.float32)
    return row_addresses[row_indices], rows.convert_distances(squares)
