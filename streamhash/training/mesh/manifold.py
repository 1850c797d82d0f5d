"""The Laplacian eigenmap that supplements the class probabilities when labels are few."""

from dataclasses import replace
from math import ceil, sqrt

import numpy as np
from scipy.sparse import csr_array

from streamhash.core.metric import normalize_vectors
from streamhash.graph.laplacian import Laplacian
from streamhash.kernels.training.diffusion import COLUMN_BLOCK_SIZE
from streamhash.models.mesh.manifold import ManifoldEncoder, join_features
from streamhash.runtime.scratch_array import create_mapped_array
from streamhash.training.linalg import compute_principal_axes, fit_itq_rotation, solve_procrustes
from streamhash.training.mesh.blocks import split_rows
from streamhash.training.mesh.initialization import compute_class_means
from streamhash.training.mesh.propagation import create_column_block, step_recurrence

_WEIGHT_AT_ONE_LABEL = 1.8  # per class; it falls with the square root of their count
_MIN_WEIGHT = 0.25
_MIN_DIMENSION = 32
_MAX_DIMENSION = 128
_MIN_ROWS_PER_DIMENSION = 4
_SUBSPACE_ITERATION_COUNT = 5
_MAX_FILTER_DEGREE = 60
_FILTER_EXPONENT = 7  # degree * sqrt(cutoff); the filter gain stays within the precision of float32
_MIN_EIGENVALUE = 1e-5
_MIN_COMPONENT_COUNT = 16
_SAMPLE_SIZE = 8192
_ROTATION_ITERATION_COUNT = 10


def get_manifold_dimension(class_count: int) -> int:
    dimension = COLUMN_BLOCK_SIZE * ceil(2 * class_count / COLUMN_BLOCK_SIZE)
    return min(max(dimension, _MIN_DIMENSION), _MAX_DIMENSION)


def compute_manifold_weight(row_count: int, labeled_count: int, class_count: int) -> float:
    """Return the norm of the manifold coordinates relative to a class, or 0 if they would not help."""
    weight = (
        _WEIGHT_AT_ONE_LABEL * sqrt(min(1, class_count / labeled_count)) * (1 - labeled_count / row_count)
    )
    has_enough_rows = row_count >= _MIN_ROWS_PER_DIMENSION * get_manifold_dimension(class_count)
    return weight if weight >= _MIN_WEIGHT and has_enough_rows and class_count <= _MAX_DIMENSION else 0.0


def compute_eigenvectors(
    graph: Laplacian, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `count` smallest nonconstant solutions of L v = eigenvalue * D v, in ascending order.

    Chebyshev-filtered subspace iteration finds the repeated eigenvalues of a disconnected graph, which
    Lanczos iteration misses. One extra column block separates the last eigenvalue from the rest.
    """
    degrees = graph.degrees[:, None]
    basis = create_mapped_array((len(graph), count + COLUMN_BLOCK_SIZE), np.float32)
    rng.standard_normal(dtype=np.float32, out=basis)
    blocks = split_rows(len(graph), 4096)
    cutoff = 0.5
    for _ in range(_SUBSPACE_ITERATION_COUNT):
        for columns in split_rows(basis.shape[1], COLUMN_BLOCK_SIZE):
            basis[:, columns] = _apply_low_pass_filter(graph, basis[:, columns], cutoff)
        basis -= (graph.degrees @ basis) / graph.degrees.sum()
        # Rayleigh-Ritz: make the basis D-orthonormal, then diagonalize L on it.
        mass = sum(basis[rows].T @ (degrees[rows] * basis[rows].astype(np.float64)) for rows in blocks)
        masses, axes = np.linalg.eigh(mass)
        _transform_rows(basis, axes / np.sqrt(np.maximum(masses, 1e-12 * masses[-1])), blocks)
        stiffness = sum(basis[rows].T @ graph.multiply(basis, rows.start, rows.stop) for rows in blocks)
        eigenvalues, axes = np.linalg.eigh(np.asarray(stiffness, np.float64))
        _transform_rows(basis, axes, blocks)
        cutoff = min(max(eigenvalues[-1], _MIN_EIGENVALUE), 1.0)
    return eigenvalues[:count].clip(0), basis[:, :count]


def compute_manifold_coordinates(
    graph: Laplacian, class_count: int, weight: float, rng: np.random.Generator
) -> np.ndarray:
    """Return centered coordinates of norm about `weight`, whose inner product is high within a cluster."""
    eigenvalues, eigenvectors = compute_eigenvectors(graph, get_manifold_dimension(class_count), rng)
    scales = 1 / (eigenvalues + eigenvalues[class_count - 1] / 2 + _MIN_EIGENVALUE)
    coordinates = create_mapped_array(eigenvectors.shape, np.float32)
    for rows in split_rows(len(graph)):
        coordinates[rows] = weight * normalize_vectors(eigenvectors[rows] * scales.astype(np.float32))
    coordinates -= coordinates.mean(axis=0, dtype=np.float64)
    return coordinates


def fit_manifold_encoder(
    class_weights: csr_array,
    coordinates: np.ndarray,
    weight: float,
    class_gram: np.ndarray,
    bits: int,
    rng: np.random.Generator,
) -> ManifoldEncoder:
    """Fit ITQ on the joined class probabilities and coordinates. `class_gram` relates the classes."""
    class_count = len(class_gram)
    row_indices = np.sort(rng.permutation(len(coordinates))[:_SAMPLE_SIZE])
    joined = join_features(class_weights[row_indices].toarray(), coordinates[row_indices])
    mean = joined.mean(axis=0)
    mixing = np.eye(joined.shape[1], dtype=np.float32)
    mixing[:class_count, :class_count] = np.linalg.cholesky(class_gram)
    centered = (joined - mean) @ mixing
    component_count = min(bits, max(_MIN_COMPONENT_COUNT, 3 * class_count // 2))
    axes = compute_principal_axes(centered.T @ centered, component_count)
    rotation = fit_itq_rotation(centered @ axes, bits, _ROTATION_ITERATION_COUNT, rng)
    return ManifoldEncoder(
        weight, compute_class_means(coordinates, class_weights), mean, mixing @ axes, rotation
    )


def align_manifold_encoder(
    encoder: ManifoldEncoder,
    class_weights: csr_array,
    coordinates: np.ndarray,
    codes: np.ndarray,
    blocks: list[slice],
) -> ManifoldEncoder:
    """Return `encoder` with the rotation that best reproduces the solver's `codes`."""
    cross_product = np.zeros(encoder.rotation.shape)
    for rows in blocks:
        components = encoder.compute_components(class_weights[rows].toarray(), coordinates[rows])
        cross_product += components.T @ codes[rows].astype(np.float32)
    return replace(encoder, rotation=solve_procrustes(cross_product).astype(np.float32))


def _apply_low_pass_filter(graph: Laplacian, signals: np.ndarray, cutoff: float) -> np.ndarray:
    """Apply the Chebyshev polynomial that is bounded by 1 on the eigenvalues from `cutoff` to 2."""
    half_width = 1 - cutoff / 2
    current = create_column_block(len(graph))
    previous = create_column_block(len(graph))
    current[:] = signals
    for degree in range(min(_MAX_FILTER_DEGREE, ceil(_FILTER_EXPONENT / sqrt(cutoff)))):
        scale = (2 if degree else 1) / half_width
        step_recurrence(graph, current, previous, (scale, scale * cutoff / 2, -1))
        current, previous = previous, current
    return current


def _transform_rows(values: np.ndarray, matrix: np.ndarray, blocks: list[slice]) -> None:
    for rows in blocks:
        values[rows] = values[rows] @ matrix
