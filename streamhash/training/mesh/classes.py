"""Fits the class components of a MESH model from the class vectors."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from streamhash.core.labels import ClassName
from streamhash.core.metric import normalize_vectors
from streamhash.models.base import ViewBatch
from streamhash.models.mesh.classes import ClassModel, ZeroShotModel
from streamhash.training.mesh.initialization import compute_class_means

_MAX_BASIS_DIMENSION = 128
_MAX_EMBEDDING_DIMENSION = 48
_NOVELTY_RADIUS_FACTOR = 0.8  # times the median distance from a class to its nearest other class
_MIN_ALIGNMENT = 0.1
_MIN_ALIGNMENT_Z_SCORE = 4


def compute_class_gram(class_vectors: np.ndarray | None, class_count: int, literal: bool) -> np.ndarray:
    """Return the inner products of the classes, which are one-hot without `class_vectors`."""
    if class_vectors is None:
        return np.eye(class_count)
    if literal:
        return class_vectors @ class_vectors.T
    # A one-hot component lets each class have its own codeword, whatever the rank of the vectors.
    unit_vectors = normalize_vectors(class_vectors)
    return (unit_vectors @ unit_vectors.T + np.eye(class_count)) / 2


def fit_class_model(
    names: Sequence[ClassName],
    class_vectors: np.ndarray | None,
    class_weights: csr_array,
    codewords: np.ndarray,
    split_count: int,
    rng: np.random.Generator,
) -> ClassModel:
    class_count = len(names)
    if class_count <= _MAX_BASIS_DIMENSION:
        basis = np.eye(class_count)
    else:
        basis = normalize_vectors(rng.standard_normal((class_count, _MAX_BASIS_DIMENSION)))
    unit_vectors = np.empty((class_count, 0)) if class_vectors is None else normalize_vectors(class_vectors)
    mean = unit_vectors.mean(axis=0)
    centered = unit_vectors - mean
    axes = np.linalg.svd(centered, full_matrices=False)[2][: min(class_count - 1, _MAX_EMBEDDING_DIMENSION)].T
    priors = class_weights.sum(axis=0) / class_weights.sum()
    arrays = (codewords, priors, basis, centered @ axes, mean, axes)
    return ClassModel(names, split_count, *(np.ascontiguousarray(array, np.float32) for array in arrays))


def fit_zero_shot_model(
    class_vectors: np.ndarray, sample: ViewBatch, class_weights: csr_array
) -> ZeroShotModel:
    """`class_weights` belongs to the rows of `sample`."""
    unit_vectors = normalize_vectors(class_vectors)
    cosines = unit_vectors @ unit_vectors.T
    np.fill_diagonal(cosines, -1)
    nearest_distance = float(np.sqrt(np.median(2 - 2 * cosines.max(axis=1)).clip(1e-6)))
    alignments = {
        name: _measure_alignment(unit_vectors, vectors, class_weights)
        for name, vectors in sample.items()
        if vectors.shape[1] == unit_vectors.shape[1]
    }
    threshold = max(_MIN_ALIGNMENT, _MIN_ALIGNMENT_Z_SCORE / np.sqrt(unit_vectors.size))
    aligned_views = [name for name, alignment in alignments.items() if alignment > threshold]
    aligned_view = max(aligned_views, key=alignments.__getitem__, default=None)
    return ZeroShotModel(unit_vectors, _NOVELTY_RADIUS_FACTOR * nearest_distance, aligned_view)


def _measure_alignment(unit_vectors: np.ndarray, vectors: np.ndarray, class_weights: csr_array) -> float:
    """Return the mean cosine between a centered class vector and the centered mean of that class's rows."""
    is_present = class_weights.sum(axis=0) > 0
    means = compute_class_means(vectors, class_weights)[is_present]
    left = normalize_vectors(means - means.mean(axis=0))
    right = normalize_vectors(unit_vectors[is_present] - unit_vectors[is_present].mean(axis=0))
    return float(np.vecdot(left, right).mean())
