"""Search by code at a target recall: probes inverted lists, with parameters calibrated on stored codes."""

from collections.abc import Callable
from math import sqrt
from typing import NamedTuple

import numpy as np

from streamhash.kernels.hamming import list_search
from streamhash.kernels.hamming.list_search import BLOCK_SIZE, get_list_search_kernels
from streamhash.kernels.heap import create_heaps, unpack_keys
from streamhash.kernels.planes import pad_to_words
from streamhash.runtime.memory import split_range
from streamhash.runtime.threads import run_threads
from streamhash.search.hamming.code_lists import CodeLists, load_code_lists
from streamhash.store.row_filter import RowFilter
from streamhash.store.snapshot import Snapshot

# Called with (codes, k). Returns exact (row addresses, distances).
type ExactSearch = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]

_CALIBRATION_QUERY_COUNT = 1000
_MAX_CALIBRATION_HITS = 1 << 18
_BISECTION_STEPS = 8
_MAX_TERMINATION_THRESHOLD = 8.0
_MAX_SCANNED_FRACTION = 0.15  # beyond this, the exact scan of bit planes is faster
_MIN_QUERIES_PER_TASK, _MAX_QUERIES_PER_TASK = 64, 2048
_MAX_PROBES = 1 << 18


class ListSearchParameters(NamedTuple):
    termination_threshold: float
    max_kth_distance: int  # a query beyond this is outside the calibrated range, and is searched exactly


class ListSearcher:
    """Searches the lists of every shard of a snapshot together, for the rows of one filter."""

    def __init__(self, snapshot: Snapshot, row_filter: RowFilter, threads: int) -> None:
        shard_lists = load_code_lists(snapshot.shards, threads)
        self._snapshot = snapshot
        self._keep_alive = shard_lists, row_filter.masks  # the tables below hold their addresses
        self._shards = np.empty((len(shard_lists), list_search.SHARD_FIELDS), np.int64)
        self._shards[:, list_search.DUPLICATES] = [lists.duplicates.ctypes.data for lists in shard_lists]
        self._shards[:, list_search.MASK] = [
            0 if mask is None else mask.ctypes.data for mask in row_filter.masks
        ]
        self._shards[:, list_search.FIRST_ADDRESS] = snapshot.shard_offsets[:-1]

        # Empty lists at the last centroid pad the count to whole blocks.
        descriptors = np.concatenate(
            [_describe_lists(lists, shard) for shard, lists in enumerate(shard_lists)]
        )
        padding = ((0, -len(descriptors) % BLOCK_SIZE), (0, 0))
        centroids = np.pad(np.concatenate([lists.centroids for lists in shard_lists]), padding, "edge")
        self._lists = np.pad(descriptors, padding)
        self._centroids = centroids.reshape(-1, BLOCK_SIZE, centroids.shape[1]).swapaxes(1, 2).ravel()
        self._route_queries, self._scan_probes = get_list_search_kernels(centroids.shape[1])

    def search(
        self, codes: np.ndarray, k: int, parameters: ListSearchParameters, threads: int
    ) -> tuple[np.ndarray, int]:
        """Return sorted heap keys (queries, k), and the number of codes scanned beyond each nearest list."""
        queries = pad_to_words(codes)
        heaps = create_heaps(len(queries), k)
        if threads == 1 or len(queries) <= _MIN_QUERIES_PER_TASK:
            scanned_counts = [self._search_batch(queries, parameters, heaps)]
        else:
            scanned_counts = []

            def search_range(query_range: tuple[int, int]) -> None:
                rows = slice(*query_range)
                scanned_counts.append(self._search_batch(queries[rows], parameters, heaps[rows]))

            task_size = min(max(_MIN_QUERIES_PER_TASK, -(-len(queries) // threads)), _MAX_QUERIES_PER_TASK)
            run_threads(search_range, split_range(len(queries), task_size), threads)
        heaps.sort(axis=1)
        return heaps, sum(scanned_counts)

    def _search_batch(self, queries: np.ndarray, parameters: ListSearchParameters, heaps: np.ndarray) -> int:
        lists, shards = self._lists, self._shards
        distances = np.empty(len(lists) + BLOCK_SIZE, np.int32)
        probes = np.empty(len(lists) + min(_MAX_PROBES, 128 * (len(queries) - 1)), np.int64)
        threshold = parameters.termination_threshold
        next_query = block_count = 0
        while next_query < len(queries):
            next_query, probe_count = self._route_queries(
                queries, self._centroids, lists, shards, threshold, next_query, distances, probes, heaps
            )
            if len(queries) > 1:
                probes[:probe_count].sort()
            block_count += self._scan_probes(queries, lists, shards, probes[:probe_count], distances, heaps)
        return BLOCK_SIZE * block_count

    def calibrate(
        self, k: int, recall: float, search_exactly: ExactSearch, threads: int
    ) -> ListSearchParameters | None:
        """Return the cheapest parameters that reach `recall`, or None if the exact scan is faster.

        The queries are stored codes, so each one's own row is searched for too and is not counted. A hit
        counts if it is no farther than the true k-th neighbor.
        """
        row_count = int(self._snapshot.shard_offsets[-1])
        query_count = min(row_count, _CALIBRATION_QUERY_COUNT, _MAX_CALIBRATION_HITS // k)
        row_addresses = np.sort(np.random.default_rng(0).choice(row_count, query_count, replace=False))
        codes = self._snapshot.read_codes(row_addresses)
        kth_distances = search_exactly(codes, k + 1)[1][:, -1:]
        max_kth_distance = int(kth_distances.max() + sqrt(kth_distances.max()))

        best = None
        low, high = 0.0, _MAX_TERMINATION_THRESHOLD
        for _ in range(_BISECTION_STEPS):
            parameters = ListSearchParameters((low + high) / 2, max_kth_distance)
            keys, scanned_count = self.search(codes, k + 1, parameters, threads)
            recalls = (unpack_keys(keys, np.int32)[1][:, 1:] <= kth_distances).mean(axis=1)
            is_too_slow = scanned_count > _MAX_SCANNED_FRACTION * row_count * query_count
            if recalls.mean() - 2 * recalls.std() / sqrt(query_count) >= recall:
                high = parameters.termination_threshold
                best = None if is_too_slow else parameters
            elif is_too_slow:
                return None
            else:
                low = parameters.termination_threshold
        return best


def _describe_lists(lists: CodeLists, shard: int) -> np.ndarray:
    starts = lists.block_offsets[:-1]
    descriptors = np.empty((len(starts), list_search.DESCRIPTOR_FIELDS), np.int64)
    descriptors[:, list_search.BLOCKS] = lists.blocks.ctypes.data + starts * lists.blocks[0].nbytes
    descriptors[:, list_search.BLOCK_COUNT_AND_SHARD] = np.diff(lists.block_offsets) << 32 | shard
    descriptors[:, list_search.ENTRIES] = (
        lists.entries.ctypes.data + starts * BLOCK_SIZE * lists.entries.itemsize
    )
    return descriptors
