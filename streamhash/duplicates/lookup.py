"""The stored copies of new rows, one batch of them at a time."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from streamhash.duplicates.by_photo import PhotoRecords, match_photos, read_photo_records
from streamhash.duplicates.by_vector import get_search_length
from streamhash.duplicates.copy_finder import CopyFinder, NeighborSearch, create_search, get_scale
from streamhash.duplicates.features import convert_to_distances, convert_to_lengths, get_feature_metric
from streamhash.runtime.executor import map_blocks_locally
from streamhash.runtime.memory import split_range
from streamhash.runtime.scratch import Scratch
from streamhash.search.executor import Searcher
from streamhash.store.row_filter import RowFilter

_PHOTO_CANDIDATE_COUNT = 32
_PHOTO_RECALL = 0.95
_K_GROWTH = 4
_PAIRS_PER_TASK = 256


class CopyBatch(NamedTuple):
    """The copies of query q are at [offsets[q], offsets[q + 1]), nearest first."""

    offsets: np.ndarray
    row_addresses: np.ndarray
    distances: np.ndarray
    matches: np.ndarray | None = None  # `Match` values, if photos were verified


class CopyLookup:
    def __init__(
        self,
        searcher: Searcher,
        row_filter: RowFilter,
        max_distance: float | None,
        threads: int,
        scratch: Scratch,
    ) -> None:
        self._searcher = searcher
        self._snapshot = searcher.snapshot
        self._row_filter = row_filter
        self._row_count = row_filter.row_count
        self._max_distance = max_distance
        self._threads = threads
        self._scratch = scratch

    @cached_property
    def _finder(self) -> CopyFinder:
        threshold = (
            get_scale(self._snapshot, self._row_filter)
            if self._max_distance is None
            else get_search_length(self._snapshot.metric, self._max_distance)
        )
        return CopyFinder(self._searcher, self._row_filter, threshold, self._threads, self._scratch)

    @cached_property
    def _photo_search(self) -> NeighborSearch:
        return create_search(self._searcher, self._row_filter, _PHOTO_RECALL, self._threads, self._scratch)

    def find_copies(self, features: np.ndarray, photos: PhotoRecords | None) -> CopyBatch:
        """With `photos`, candidates are verified. With a fixed threshold too, they are only marked."""
        if not self._row_count:
            return CopyBatch(
                np.zeros(len(features) + 1, np.int64), np.empty(0, np.int64), np.empty(0, np.float32)
            )
        matches: np.ndarray | None
        if photos is not None and self._max_distance is None:
            queries, row_addresses, lengths, matches = self._find_verified_copies(features, photos)
        else:
            copies = list(self._finder.iter_copies(features))
            queries = np.array([item.query_index for item in copies], np.int64)
            queries = queries.repeat([len(item.lengths) for item in copies])
            row_addresses = np.concatenate([queries[:0], *(item.row_addresses for item in copies)])
            lengths = np.concatenate([np.empty(0), *(item.lengths for item in copies)])
            matches = None if photos is None else self._match_pairs(photos, queries, row_addresses)
        distances = convert_to_distances(self._snapshot.metric, lengths)
        if self._max_distance is not None:
            distances = np.minimum(distances, self._max_distance)
        offsets = np.searchsorted(queries, np.arange(len(features) + 1))
        return CopyBatch(offsets, row_addresses, distances.astype(np.float32), matches)

    def _find_verified_copies(self, features: np.ndarray, photos: PhotoRecords) -> list[np.ndarray]:
        """Return the query index, row address, length and match of each copy, by query and then by length."""
        parts = []
        pending = np.arange(len(features))
        k = _PHOTO_CANDIDATE_COUNT
        while len(pending):
            k = min(k, self._row_count)
            row_addresses, distances = self._photo_search(features[pending], k)
            lengths = convert_to_lengths(get_feature_metric(self._snapshot), distances)
            queries = np.broadcast_to(pending[:, None], row_addresses.shape)
            matches = self._match_pairs(photos, queries.ravel(), row_addresses.ravel()).reshape(queries.shape)
            is_complete = (np.count_nonzero(matches, axis=1) < k // 2) | (k == self._row_count)
            is_copy = (matches > 0) & is_complete[:, None]
            parts.append([array[is_copy] for array in (queries, row_addresses, lengths, matches)])
            pending = pending[~is_complete]
            k *= _K_GROWTH
        arrays = [np.concatenate(part) for part in zip(*parts, strict=True)]
        order = np.argsort(arrays[0], kind="stable")
        return [array[order] for array in arrays]

    def _match_pairs(
        self, photos: PhotoRecords, queries: np.ndarray, row_addresses: np.ndarray
    ) -> np.ndarray:
        def match_range(pair_range: tuple[int, int]) -> np.ndarray:
            stored = read_photo_records(self._snapshot, row_addresses[slice(*pair_range)])
            return match_photos(photos.take_rows(queries[slice(*pair_range)]), stored)

        results = map_blocks_locally(match_range, split_range(len(queries), _PAIRS_PER_TASK))
        return np.concatenate([np.empty(0, np.int8), *results])
