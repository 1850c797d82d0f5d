"""Locally linear reconstruction: each row as an affine combination of its neighbors."""

import numpy as np

from streamhash.kernels.intrinsics import get_address, prefetch
from streamhash.kernels.jit import Floats2, Longs2, OutFloats2, inline, kernel


@inline
def _solve_for_ones(gram: np.ndarray, solution: np.ndarray) -> None:
    """Solve gram @ solution = 1 by Cholesky, reading and overwriting the lower triangle."""
    k = len(solution)
    for a in range(k):
        for b in range(a + 1):
            remainder = gram[a, b]
            for c in range(b):
                remainder -= gram[a, c] * gram[b, c]
            gram[a, b] = np.sqrt(remainder) if a == b else remainder / gram[b, b]
        remainder = 1.0
        for c in range(a):
            remainder -= gram[a, c] * solution[c]
        solution[a] = remainder / gram[a, a]
    for a in range(k - 1, -1, -1):
        for c in range(a + 1, k):
            solution[a] -= gram[c, a] * solution[c]
        solution[a] /= gram[a, a]


@kernel
def solve_reconstruction_weights(
    vectors: Floats2, first_row: int, neighbors: Longs2, ridge: float, weights: OutFloats2
) -> None:
    """Write weights that sum to one, for the rows from `first_row` on. `ridge` is relative to the trace."""
    k, dimension = neighbors.shape[1], vectors.shape[1]
    differences, gram, solution = np.empty((k, dimension), np.float32), np.empty((k, k)), np.empty(k)
    for i in range(len(neighbors)):
        for a in range(k):
            next_address = get_address(vectors) + 4 * dimension * neighbors[min(i + 1, len(neighbors) - 1), a]
            for offset in range(0, min(4 * dimension, 256), 64):
                prefetch(next_address + offset)
            vector, neighbor = vectors[first_row + i], vectors[neighbors[i, a]]
            for column in range(dimension):
                differences[a, column] = neighbor[column] - vector[column]
        trace = 0.0
        for a in range(k):
            for b in range(a + 1):
                product = np.float32(0)
                for column in range(dimension):
                    product += differences[a, column] * differences[b, column]
                gram[a, b] = product
            trace += gram[a, a]
        for a in range(k):
            gram[a, a] += ridge * trace
        _solve_for_ones(gram, solution)
        total = solution.sum()
        for a in range(k):
            # When all the neighbors coincide with the row, any weights are exact.
            weights[i, a] = solution[a] / total if 0 < total < np.inf else 1 / k
