"""Linear algebra that the fits share: rotations and principal axes."""

import numpy as np

_POWER_ITERATION_COUNT = 2
_ROTATION_BATCH_SIZE = 4096


def solve_procrustes(cross_product: np.ndarray) -> np.ndarray:
    """Return the R with orthonormal rows or columns that maximizes tr(R' cross_product).

    With `cross_product = X.T @ Y`, X @ R is the rotation of X that is nearest to Y.
    """
    left, _, right = np.linalg.svd(cross_product, full_matrices=False)
    return left @ right


def generate_rotation(row_count: int, column_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return a random float32 matrix whose rows or columns, whichever are fewer, are orthonormal."""
    tall_shape = (max(row_count, column_count), min(row_count, column_count))
    tall = np.linalg.qr(rng.standard_normal(tall_shape))[0]
    return np.ascontiguousarray(tall if row_count >= column_count else tall.T, np.float32)


def fit_itq_rotation(
    vectors: np.ndarray, bits: int, iteration_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return float32 (dimension, bits) that rotates centered `vectors` toward the corners of the hypercube.

    Each iteration quantizes a random batch, and solves for the rotation nearest to those signs.
    """
    rotation = generate_rotation(vectors.shape[1], bits, rng)
    for _ in range(iteration_count):
        batch = vectors[rng.permutation(len(vectors))[:_ROTATION_BATCH_SIZE]]
        rotation = solve_procrustes(batch.T @ np.sign(batch @ rotation))
    return rotation


def compute_principal_axes(covariance: np.ndarray, count: int) -> np.ndarray:
    """Return float32 (dimension, count): the eigenvectors, by decreasing variance."""
    return np.linalg.eigh(covariance)[1][:, ::-1][:, :count].astype(np.float32)


def estimate_principal_axes(centered: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Approximate the principal axes by randomized subspace iteration, without a covariance matrix."""
    axes = rng.standard_normal((centered.shape[1], count), np.float32)
    for _ in range(_POWER_ITERATION_COUNT):
        axes = np.linalg.qr(centered.T @ (centered @ axes))[0]
    projected = centered @ axes
    return axes @ compute_principal_axes(projected.T @ projected, count)
