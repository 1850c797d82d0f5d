"""Radius search by multi-index hashing: one hash table of the rows for each mask of a covering."""

from typing import Self

import numpy as np

from streamhash.kernels.hamming.covering import choose_covering, choose_sample_rows
from streamhash.kernels.hamming.multi_index import count_candidates, fill_table, probe_tables
from streamhash.kernels.planes import pad_to_words
from streamhash.runtime.memory import split_range
from streamhash.runtime.scratch_array import create_mapped_array
from streamhash.runtime.threads import run_threads
from streamhash.search.hamming.code_ranges import CodeRange, split_code_ranges
from streamhash.store.row_filter import RowFilter
from streamhash.store.snapshot import Snapshot

# Measured nanoseconds.
_SCAN_BIT_NS = 0.001
_DECODE_BIT_NS = 0.4
_INSERT_NS = 16
_LOOKUP_NS = 40
_COMPARE_NS = 30
_LARGE_BUCKET_COMPARE_NS = 10
_MIN_SAVING_NS = 20e6  # choosing a covering is not free
_LOOKUPS_PER_TASK = 16_384
_MAX_RETAINED_CAPACITY = 1 << 21


def choose_masks(snapshot: Snapshot, row_count: int, radius: int, query_count: int) -> np.ndarray | None:
    """Return the best masks for `query_count` queries, or None if scanning beats building the tables."""
    scan_cost = row_count * max(snapshot.bits, 64) * (query_count * _SCAN_BIT_NS - _DECODE_BIT_NS)
    mask_cost = row_count * _INSERT_NS + query_count * _LOOKUP_NS
    if scan_cost < max(_MIN_SAVING_NS, (radius + 1) * mask_cost):
        return None
    sample = pad_to_words(snapshot.read_codes(choose_sample_rows(int(snapshot.shard_offsets[-1]))))
    pairs_cost = row_count * query_count * _COMPARE_NS
    masks, table_cost = choose_covering(sample, snapshot.bits, radius, mask_cost, pairs_cost)
    return masks if table_cost < scan_cost else None


class MultiIndex:
    """The hash tables of the rows of one filter. Beyond the memory budget they are mapped from files."""

    def __init__(self, words: np.ndarray, row_addresses: np.ndarray, masks: np.ndarray, threads: int) -> None:
        self.masks = masks
        self._words = words
        self._row_addresses = row_addresses
        self._hit_capacity = _LOOKUPS_PER_TASK  # a task that finds more hits runs again
        bucket_count = 1 << max(0, len(words).bit_length() - 1)
        self._offsets = create_mapped_array((len(masks), bucket_count + 1), np.int32)
        self._rows = create_mapped_array((len(masks), len(words)), np.int32)

        def fill_one_table(table: int) -> None:
            fill_table(words, masks[table], self._offsets[table], self._rows[table])

        run_threads(fill_one_table, range(len(masks)), threads)

    @classmethod
    def build(cls, snapshot: Snapshot, row_filter: RowFilter, masks: np.ndarray, threads: int) -> Self:
        words = create_mapped_array((row_filter.row_count, masks.shape[1]), np.int64)
        row_addresses = create_mapped_array((row_filter.row_count,), np.int64)

        def copy_range(code_range: CodeRange) -> None:
            words[code_range.output_slice], row_addresses[code_range.output_slice] = code_range.read_codes()

        run_threads(copy_range, split_code_ranges(snapshot.shards, row_filter.masks, snapshot.bits), threads)
        return cls(words, row_addresses, masks, threads)

    def search(
        self, codes: np.ndarray, radius: int, max_hits: float, threads: int
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return int64 (hits, 3) of query, row address and distance, and the queries left for a scan.

        A query among many near duplicates would meet each again in most tables, so a scan is faster.
        Returns None if there may be more than `max_hits` hits.
        """
        queries = pad_to_words(codes)
        candidate_counts = np.zeros(len(queries), np.int64)
        count_candidates(self.masks, self._offsets, queries, candidate_counts)
        scan_cost = 64 * self._words.size * _SCAN_BIT_NS
        needs_scan = candidate_counts * _LARGE_BUCKET_COMPARE_NS > scan_cost
        query_indices = np.flatnonzero(~needs_scan)
        if candidate_counts[query_indices].sum() > max_hits:
            return None
        hits = self._find_pairs(queries[query_indices], radius, threads)
        hits[:, 0] = query_indices[hits[:, 0]]
        hits[:, 1] = self._row_addresses[hits[:, 1]]
        return hits, np.flatnonzero(needs_scan)

    def _find_pairs(self, queries: np.ndarray, radius: int, threads: int) -> np.ndarray:
        pairs = [np.empty((0, 3), np.int64)]

        def probe_range(query_range: tuple[int, int]) -> None:
            batch = queries[slice(*query_range)]
            buckets = np.empty(len(batch), np.int64)
            arguments = (self._words, self.masks, self._offsets, self._rows, batch, radius, buckets)
            hits = np.empty((self._hit_capacity, 3), np.int64)
            hit_count = probe_tables(*arguments, hits)
            if hit_count > len(hits):
                self._hit_capacity = min(2 * hit_count, _MAX_RETAINED_CAPACITY)
                hits = np.empty((hit_count, 3), np.int64)
                probe_tables(*arguments, hits)
            pairs.append(hits[:hit_count] + np.array([query_range[0], 0, 0]))

        task_size = max(64, _LOOKUPS_PER_TASK // len(self.masks))
        run_threads(probe_range, split_range(len(queries), task_size), threads)
        return np.concatenate(pairs)
