"""The KSpH encoder: a bit is set if its atom has a positive coefficient in a non-negative lasso."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import TYPE_CHECKING, Self

import numpy as np

from streamhash.core.labels import Labels
from streamhash.core.metric import Metric, normalize_vectors
from streamhash.kernels.training.lasso import SparseCodes, solve_lasso
from streamhash.models import schema
from streamhash.models.anchors import AnchorKernel, apply_transform
from streamhash.models.base import Model, ViewBatch
from streamhash.runtime.memory import get_block_row_count, split_range

if TYPE_CHECKING:
    from streamhash.models.inputs import Features

_MIN_EXTRA_QUERY_ATOMS = 4  # a query weights this many more atoms than a code has, or 50% more


def get_code_capacity(active: float) -> int:
    """Return the maximum atom count of one code, for a mean of `active`."""
    return ceil(4 * active) + 16


@dataclass(frozen=True, eq=False)
class KernelEmbedding:
    """Maps vectors to unit vectors along the leading principal axes of a kernel's feature space."""

    kernel: AnchorKernel
    mean: np.ndarray  # float32 (anchor_count,)
    basis: np.ndarray  # float32 (anchor_count, embedding_dimension)
    transform: str = schema.NO_TRANSFORM

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        return self._project_features(self.kernel(apply_transform(vectors, self.transform)))

    def embed_reproducibly(self, vectors: np.ndarray) -> np.ndarray:
        """Embed row by row and in float64, because BLAS rounds differently for each batch shape."""
        features = [self.kernel(vector[None]) for vector in apply_transform(vectors, self.transform)]
        return self._project_features(np.vstack(features, dtype=np.float64))

    def _project_features(self, features: np.ndarray) -> np.ndarray:
        features -= self.mean
        return normalize_vectors(features @ self.basis)


@dataclass(eq=False, repr=False)
class KsphModel(Model):
    """With z = embedding(x) and p = z @ neighbor_weights + neighbor_intercept, the coefficients of x are

        argmin over y >= 0 of  |z - y atoms|^2 + penalty * sum(y) + graph_weight * |y - p|^2

    p predicts the mean code of the neighbors of x, which replaces the graph for new rows.
    """

    method = schema.KSPH
    has_query_weights = True

    view: str
    metric: Metric
    mean: np.ndarray
    rms_radius: float
    embedding: KernelEmbedding
    atoms: np.ndarray  # float32 (bits, embedding_dimension); no norm is above 1
    neighbor_weights: np.ndarray  # float32 (embedding_dimension, bits)
    neighbor_intercept: np.ndarray  # float32 (bits,)
    graph_weight: float
    penalty: float
    active: float  # the mean popcount that `penalty` was calibrated for
    tie_tolerance: float  # a few times the largest rounding error of a training row's affinities
    objective: list[float]  # per training row, after each iteration of the fit

    def __post_init__(self) -> None:
        self.metric = Metric(self.metric)
        self.view_dimensions = {self.view: len(self.mean)}
        self.bits = len(self.atoms)

    @property
    def batch_size(self) -> int:
        return get_block_row_count(max(len(self.mean), len(self.embedding.kernel), self.bits))

    @cached_property
    def gram(self) -> np.ndarray:
        return self.atoms @ self.atoms.T

    @cached_property
    def _affinity_weights(self) -> np.ndarray:
        return self.atoms.T + np.float32(self.graph_weight) * self.neighbor_weights

    def compute_affinities(self, embedded: np.ndarray) -> np.ndarray:
        """Return the linear term of the lasso before the penalty: (row_count, bits)."""
        affinities = embedded @ self._affinity_weights
        affinities += np.float32(self.graph_weight) * self.neighbor_intercept
        return affinities

    def encode_batch(self, batch: ViewBatch, labels: Labels | None = None) -> np.ndarray:
        codes = self._compute_sparse_codes(self.compute_query_vectors(batch))
        return np.packbits(codes.to_dense(self.bits, np.bool_), axis=1)

    def coefficients(self, features: Features) -> np.ndarray:
        """Return the lasso solution for each row of `features`: float32 (row_count, bits)."""
        (source,) = self.open_views(features).values()
        coefficients = np.empty((source.row_count, self.bits), np.float32)
        for start, stop in split_range(source.row_count, self.batch_size):
            codes = self._compute_sparse_codes(source.read(start, stop))
            coefficients[start:stop] = codes.to_dense(self.bits, np.float32)
        return coefficients

    def compute_vector_activations(self, vectors: np.ndarray) -> np.ndarray:
        """Return the coefficients of stored vectors, in which quantization may have made a zero negative."""
        if self.embedding.kernel.kind == schema.CHI_SQUARED_KERNEL:
            vectors = np.maximum(vectors, 0)
        return self._compute_sparse_codes(vectors).to_dense(self.bits, np.float32)

    def compute_code_activations(self, code_bits: np.ndarray) -> np.ndarray:
        """Return the cosine between each atom and the sum of a code's atoms, for 0/1 (row_count, bits)."""
        sums = code_bits.astype(np.float32) @ self.atoms
        return normalize_vectors(sums) @ normalize_vectors(self.atoms).T

    def compute_query_weights(self, batch: ViewBatch) -> np.ndarray:
        """Return the largest affinities minus the next largest, at unit norm.

        More atoms get a weight than a code has, so that a row with a neighboring atom still scores.
        """
        vectors = self.metric.normalize(self.compute_query_vectors(batch))
        affinities = self.compute_affinities(self.embedding(vectors))
        weighted_count = ceil(self.active + max(_MIN_EXTRA_QUERY_ATOMS, self.active / 2))
        cutoff_rank = max(0, self.bits - 1 - weighted_count)
        cutoffs = np.partition(affinities, cutoff_rank, axis=1)[:, cutoff_rank, None]
        weights = np.maximum(affinities - cutoffs, 0)
        weights[np.arange(len(weights)), affinities.argmax(axis=1)] += np.float32(1e-9)  # if all are equal
        return normalize_vectors(weights)

    def compute_code_scales(self) -> np.ndarray:
        """Make the score a cosine, so that it does not favor a low or a high popcount."""
        return np.maximum(np.arange(self.bits + 1, dtype=np.float32), 1) ** np.float32(-0.5)

    def _compute_sparse_codes(self, vectors: np.ndarray) -> SparseCodes:
        vectors = self.metric.normalize(vectors)
        codes = self._solve_lasso(self.embedding(vectors))
        # Recomputing near ties makes a row's code independent of its batch.
        if len(ambiguous := np.flatnonzero(codes.margins < self.tie_tolerance)):
            precise = self._solve_lasso(self.embedding.embed_reproducibly(vectors[ambiguous]))
            codes.atoms[ambiguous] = precise.atoms
            codes.values[ambiguous] = precise.values
        return codes

    def _solve_lasso(self, embedded: np.ndarray) -> SparseCodes:
        targets = self.compute_affinities(embedded).astype(np.float32, copy=False)
        targets -= np.float32(self.penalty / 2)
        codes = solve_lasso(self.gram, targets, self.graph_weight, get_code_capacity(self.active))
        # An empty code gets the atom that would enter first under a smaller penalty.
        if len(empty := np.flatnonzero(codes.values[:, 0] == 0)):
            top_two = np.sort(targets[empty], axis=1)[:, -2:]
            codes.atoms[empty, 0] = targets[empty].argmax(axis=1)
            codes.values[empty, 0] = 1e-30
            codes.margins[empty] = np.minimum(codes.margins[empty], top_two[:, -1] - top_two[:, 0])
        return codes

    def to_state(self) -> schema.State:
        return (
            schema.encode_fields(self.embedding.kernel, schema.KERNEL_FIELDS)
            | schema.encode_fields(self, schema.KSPH_FIELDS)
            | schema.encode_fields(self.embedding, schema.KSPH_EMBEDDING_FIELDS)
        )

    @classmethod
    def from_state(cls, state: schema.State) -> Self:
        kernel = AnchorKernel(**schema.decode_fields(state, schema.KERNEL_FIELDS))
        embedding = KernelEmbedding(kernel, **schema.decode_fields(state, schema.KSPH_EMBEDDING_FIELDS))
        return cls(embedding=embedding, **schema.decode_fields(state, schema.KSPH_FIELDS))
