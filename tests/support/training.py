"""Synthetic labeled data and code distances for the tests of the fits."""

import numpy as np
from scipy.spatial.distance import cdist


def generate_paired_views(row_count, seed, centers=None, noise=0.3):
    """Return two linear views of items that have a class and a latent position within it, and the classes."""
    projection_rng = np.random.default_rng(0)
    rng = np.random.default_rng([seed, 1])
    centers = 3 * np.eye(5, 8) if centers is None else centers
    labels = np.arange(row_count) % len(centers)
    latent = np.hstack(
        [centers[labels] + noise * rng.normal(size=(row_count, 8)), 0.7 * rng.normal(size=(row_count, 2))]
    )
    views = {
        name: latent @ projection_rng.normal(size=(10, dimension))
        + 0.1 * rng.normal(size=(row_count, dimension))
        for name, dimension in (("image", 24), ("text", 16))
    }
    return views, labels


def generate_clusters(row_count=900, dimension=20, noise=0.4, seed=0, class_count=12):
    """Return float32 vectors and their classes. The cluster centers do not depend on `seed`."""
    centers = np.random.default_rng(0).normal(size=(class_count, dimension))
    rng = np.random.default_rng([seed, 1])
    labels = rng.integers(class_count, size=row_count)
    return (centers[labels] + noise * rng.normal(size=(row_count, dimension))).astype(np.float32), labels


def insert_markers(vectors, marker=-9999.0, step=100):
    """Return a copy in which every `step`-th row has a missing-value marker in one column."""
    marked = np.array(vectors, np.float32)
    row_indices = np.arange(0, len(marked), step)
    marked[row_indices, row_indices // step % marked.shape[1]] = marker
    return marked


def unpack_codes(codes, bits=None):
    return np.unpackbits(codes, axis=1, count=bits)


def compute_hamming_distances(left, right):
    return cdist(unpack_codes(left), unpack_codes(right), "cityblock")


def compute_nearest_code_accuracy(codes, labels, query_codes, query_labels):
    return (labels[compute_hamming_distances(query_codes, codes).argmin(axis=1)] == query_labels).mean()
