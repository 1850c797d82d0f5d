"""Normalization to unit length, in float64 so that very small and very large rows keep their direction."""

import numpy as np

from streamhash.kernels.jit import Floats2, OutFloats2, inline, kernel, outline


@outline
def compute_squared_norm(vector: np.ndarray, dimension: int) -> float:
    """`vector` may be a pointer."""
    squared_norm = 0.0
    for i in range(dimension):
        squared_norm += np.float64(vector[i]) * np.float64(vector[i])
    return squared_norm


@inline
def normalize_vector(vector: np.ndarray, dimension: int, out: np.ndarray) -> None:
    """A zero vector stays zero. `vector` and `out` may be pointers."""
    squared_norm = compute_squared_norm(vector, dimension)
    factor = 1 / np.sqrt(squared_norm) if squared_norm > 0 else 0.0
    for i in range(dimension):
        out[i] = vector[i] * factor


@kernel
def normalize_rows(rows: Floats2, out: OutFloats2) -> None:
    for row in range(len(rows)):
        normalize_vector(rows[row], rows.shape[1], out[row])
