"""Ranks every row for a batch of queries, and scores the rankings against labels.

A ranking is reduced to its table of ties. Hamming distances need only a histogram for that. Real-valued
distances are sorted, at 4 bytes per query and row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import frexp, ldexp
from threading import Lock

import numpy as np

from streamhash.api.row_batch import RowBatch
from streamhash.core.labels import Labels
from streamhash.core.metric import Metric
from streamhash.core.source import convert_to_float32
from streamhash.evaluation.rows import RowSet, convert_to_words, get_thread_count
from streamhash.kernels.training.ranking import (
    center_vectors,
    count_hamming_distances,
    count_relevant_keys,
    find_relevant_ties,
    pack_relevance,
    score_ties,
    write_keys,
)
from streamhash.runtime.memory import get_memory_budget
from streamhash.runtime.scratch_array import create_mapped_array
from streamhash.runtime.threads import run_threads

# Maps a batch to (factors, scales, biases). Distances order like biases - scales * (queries @ factors.T).
type RowTransform = Callable[[RowBatch], tuple[np.ndarray, np.ndarray, np.ndarray]]

_MAX_QUERY_BATCH_SIZE = 128
_ORIGIN_SAMPLE_SIZE = 255
_WEIGHT_PRECISION = 2.0**-22  # relative to a query's L1 norm, so that float32 sums are exact


def get_query_batch_size(row_count: int) -> int:
    """Return how many rankings fit in half of the memory budget."""
    return max(1, min(_MAX_QUERY_BATCH_SIZE, get_memory_budget() // 2 // (4 * row_count)))


@dataclass(frozen=True)
class RankingScorer:
    """Each method returns the expected hits within each of `depths`, and the AP at each of `cutoffs`."""

    row_set: RowSet
    query_labels: Labels
    depths: np.ndarray
    cutoffs: np.ndarray

    def score_hamming(self, query_codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        query_words = convert_to_words(query_codes)
        counts = np.zeros((len(query_words), 2 * (self.row_set.index.bits + 1)), np.int64)
        lock = Lock()

        def count_batch(rows: slice, batch: RowBatch) -> None:
            words = np.ascontiguousarray(convert_to_words(batch.codes).T)
            batch_counts = np.zeros_like(counts)
            count_hamming_distances(query_words, words, self._compute_relevance(rows, batch), batch_counts)
            with lock:
                np.add(counts, batch_counts, out=counts)

        def get_ties(query: int) -> np.ndarray:
            hits = counts[query, 1::2]
            sizes = counts[query, ::2] + hits
            return np.column_stack([np.cumsum(sizes) - sizes, sizes, hits])[hits > 0]

        self.row_set.visit_batches(count_batch)
        return self._score_queries(get_ties)

    def score_weighted_codes(self, weights: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rank by `scales[popcount(code)] * (weights @ code)`. Equal codes tie exactly."""
        steps = _WEIGHT_PRECISION * np.abs(weights).sum(axis=1, keepdims=True, dtype=np.float64)
        integer_weights = np.rint(weights / np.maximum(steps, 1e-300)).astype(np.float32)

        def unpack_codes(batch: RowBatch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            bits = np.unpackbits(batch.codes, axis=1, count=weights.shape[1]).astype(np.float32)
            popcounts = np.bitwise_count(convert_to_words(batch.codes)).sum(axis=1)
            return bits, scales[popcounts], np.zeros(len(bits), np.float32)

        return self._score_products(integer_weights, unpack_codes)

    def score_vectors(self, queries: np.ndarray, metric: Metric) -> tuple[np.ndarray, np.ndarray]:
        """Rank by exact distance. Rows are centered and scaled, so that float32 suffices."""
        first_batch = next(self.row_set.index.iter_rows(self.row_set.where, None, limit=_ORIGIN_SAMPLE_SIZE))
        sample = _read_vectors(first_batch, metric)
        origin = np.quantile(sample, 0.5, axis=0, method="lower")
        scale = _compute_unit_scale(np.quantile(np.abs(sample - origin).max(axis=1), 0.75))
        queries = metric.normalize(queries)
        if metric is Metric.L2:
            queries = (queries - origin) * np.float32(2 * scale)
        else:
            queries = queries * np.float32(_compute_unit_scale(np.abs(queries).max()))

        def center_batch(batch: RowBatch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            vectors = _read_vectors(batch, metric)
            centered = np.empty(vectors.shape, np.float32)
            biases = np.empty(len(vectors), np.float32)
            center_vectors(vectors, origin, scale, centered, biases)
            return centered, np.ones_like(biases), biases if metric is Metric.L2 else np.zeros_like(biases)

        return self._score_products(queries, center_batch)

    def _score_products(self, queries: np.ndarray, transform: RowTransform) -> tuple[np.ndarray, np.ndarray]:
        keys = create_mapped_array((len(queries), self.row_set.row_count), np.uint32)

        def write_batch(rows: slice, batch: RowBatch) -> None:
            factors, scales, biases = transform(batch)
            write_keys(
                queries @ factors.T, scales, biases, self._compute_relevance(rows, batch), keys, rows.start
            )

        def get_ties(query: int) -> np.ndarray:
            keys[query].sort()
            ties = create_mapped_array((count_relevant_keys(keys[query]) + 1, 3), np.int64)
            return ties[: find_relevant_ties(keys[query], ties)]

        self.row_set.visit_batches(write_batch)
        return self._score_queries(get_ties)

    def _score_queries(self, get_ties: Callable[[int], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        hit_counts = np.empty((len(self.query_labels), len(self.depths)))
        average_precisions = np.empty((len(self.query_labels), len(self.cutoffs)))

        def score_query(query: int) -> None:
            score_ties(
                get_ties(query), self.depths, self.cutoffs, hit_counts[query], average_precisions[query]
            )

        run_threads(score_query, range(len(self.query_labels)), get_thread_count())
        return hit_counts, average_precisions

    @cached_property
    def _query_masks(self) -> dict[str, np.ndarray]:
        """The packed set of queries that have each class. Classes match as text, so 3 equals "3"."""
        labels = self.query_labels
        class_indices, columns = np.unique(labels.class_indices, return_inverse=True)
        flags = np.zeros((len(class_indices), len(labels)), bool)
        flags[columns, labels.get_row_indices()] = True
        masks = convert_to_words(np.packbits(flags, axis=1, bitorder="little"))
        return {str(labels.classes[index]): mask for index, mask in zip(class_indices, masks, strict=True)}

    def _compute_relevance(self, rows: slice, batch: RowBatch) -> np.ndarray:
        labels = self.row_set.read_labels(rows, batch)
        word_count = -(-len(self.query_labels) // 64)
        class_masks = np.zeros((word_count, len(labels.classes)), np.uint64)
        for index in np.flatnonzero(np.bincount(labels.class_indices)).tolist():
            class_masks[:, index] = self._query_masks.get(str(labels.classes[index]), 0)
        relevance = np.empty((word_count, len(labels)), np.uint64)
        offsets = np.ascontiguousarray(labels.offsets, np.int64)
        pack_relevance(offsets, np.ascontiguousarray(labels.class_indices, np.int32), class_masks, relevance)
        return relevance


def _read_vectors(batch: RowBatch, metric: Metric) -> np.ndarray:
    assert batch.vectors is not None
    return metric.normalize(convert_to_float32(batch.vectors))


def _compute_unit_scale(magnitude: float) -> float:
    """Return the power of two that brings `magnitude` near 1, within the range of float32."""
    return ldexp(1, min(120, -frexp(magnitude)[1]))
