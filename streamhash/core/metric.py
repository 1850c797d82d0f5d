"""Metric: the distance that an index ranks by."""

from enum import StrEnum

import numpy as np

from streamhash.errors import InputError
from streamhash.runtime.threads import fork_lock


class Metric(StrEnum):
    """Euclidean distance, 1 - cosine similarity, or 1 - dot product.

    Under cosine, a zero vector is at distance 1 from every vector, itself included.
    """

    L2 = "l2"
    COSINE = "cosine"
    INNER_PRODUCT = "ip"

    def normalize(self, vectors: np.ndarray) -> np.ndarray:
        """Return `vectors` scaled to unit norm under cosine, and unchanged under the other metrics."""
        return normalize_vectors(vectors) if self is Metric.COSINE else vectors

    def convert_from_squared_l2(self, squared_distances: np.ndarray) -> np.ndarray:
        """Convert squared Euclidean distances between nonzero normalized vectors. Not for inner product."""
        return squared_distances / 2 if self is Metric.COSINE else np.sqrt(squared_distances)


def parse_metric(metric: object) -> Metric:
    """Validate a `metric` argument."""
    if not isinstance(metric, str) or metric not in Metric:
        raise InputError(f"metric must be 'l2', 'cosine' or 'ip', got {metric!r}.")
    return Metric(metric)


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Return the rows of `vectors` at unit norm, as float32. A zero row stays zero."""
    with fork_lock:
        from streamhash.kernels.norms import normalize_rows

    normalized = np.empty(vectors.shape, np.float32)
    normalize_rows(np.ascontiguousarray(vectors, np.float32), normalized)
    return normalized
