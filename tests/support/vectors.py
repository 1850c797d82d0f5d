"""Seeded vectors, and the float64 oracle that searches by vector are compared with."""

import numpy as np
from scipy.spatial.distance import cdist


def generate_low_rank_vectors(row_count, dimension=40, rank=10, seed=0):
    random = np.random.default_rng(seed)
    mixing = np.random.default_rng(rank).normal(size=(rank, dimension))
    noise = 0.1 * random.normal(size=(row_count, dimension))
    return (random.normal(size=(row_count, rank)) @ mixing + noise).astype(np.float32)


def generate_clustered_vectors(row_count, dimension=48, cluster_count=12, seed=0):
    """Return vectors and their clusters. Each cluster spans its own subspace of 8 dimensions."""
    random = np.random.default_rng(seed)
    shared = np.random.default_rng(dimension)
    means = 1 + 2 * shared.normal(size=(cluster_count, dimension))
    bases = shared.normal(size=(cluster_count, 8, dimension)) / 2
    clusters = random.integers(0, cluster_count, row_count)
    offsets = np.einsum("ij,ijk->ik", random.normal(size=(row_count, 8)), bases[clusters])
    vectors = means[clusters] + offsets + 0.2 * random.normal(size=(row_count, dimension))
    return vectors.astype(np.float32), clusters


def compute_exact_distances(queries, vectors, metric="l2"):
    queries, vectors = np.asarray(queries, np.float64), np.asarray(vectors, np.float64)
    if metric == "l2":
        return cdist(queries, vectors)
    products = queries @ vectors.T
    if metric == "cosine":
        norms = np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(vectors, axis=1))
        products /= np.where(norms > 0, norms, 1)
    return 1 - products


def compute_recall(hits, exact_distances):
    """A hit counts if it is no farther than the true k-th neighbor."""
    k = hits.ids.shape[1]
    assert (np.diff(np.sort(hits.ids)) > 0).all()
    kth_distances = np.partition(exact_distances, k - 1, axis=1)[:, k - 1 : k]
    distances = np.take_along_axis(exact_distances, hits.ids, axis=1)
    return (distances <= kth_distances + 1e-6 * np.abs(kth_distances)).mean()
