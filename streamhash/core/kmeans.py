"""k-means, for inverted lists and kernel anchors."""

import numpy as np

from streamhash.runtime.executor import map_blocks_locally
from streamhash.runtime.memory import split_range

_MAX_FLAT_CENTROIDS = 64
_SCORES_PER_BLOCK = 1 << 18  # stays in cache between the product and the argmax
_SAMPLES_PER_PARENT = 128


def assign_centroids(vectors: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return the index of the nearest centroid of each of the float32 `vectors`."""
    # Products of centered values keep their precision. Unlike the mean, a median ignores outliers.
    origin = np.median(centroids[:: 1 + len(centroids) // 16], axis=0)
    centroids = centroids - origin
    half_squared_norms = 0.5 * np.einsum("ij,ij->i", centroids, centroids)
    assignments = np.empty(len(vectors), np.int64)
    for start, stop in split_range(len(vectors), max(256, _SCORES_PER_BLOCK // max(centroids.shape))):
        scores = (vectors[start:stop] - origin) @ centroids.T
        scores -= half_squared_norms
        assignments[start:stop] = scores.argmax(axis=1)
    return assignments


def compute_centroids(vectors: np.ndarray, assignments: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return the mean of the vectors in each cluster. An empty cluster keeps its row of `centroids`."""
    from scipy.sparse import csc_array

    membership = csc_array(
        (np.ones(len(vectors), np.float32), assignments, np.arange(len(vectors) + 1)),
        shape=(len(centroids), len(vectors)),
    )
    counts = np.bincount(assignments, minlength=len(centroids)).astype(np.float32)[:, None]
    return np.where(counts > 0, (membership @ vectors) / np.maximum(counts, 1), centroids)


def _run_lloyd(vectors: np.ndarray, centroid_count: int, seed: int, rounds: int) -> np.ndarray:
    random = np.random.default_rng(seed)
    centroids = vectors[random.choice(len(vectors), min(centroid_count, len(vectors)), replace=False)]
    for _ in range(rounds):
        centroids = compute_centroids(vectors, assign_centroids(vectors, centroids), centroids)
    return centroids


def train_kmeans(vectors: np.ndarray, centroid_count: int, seed: int, rounds: int = 6) -> np.ndarray:
    """Return `min(centroid_count, len(vectors))` centroids of the float32 `vectors`.

    Many centroids are trained in two levels: sqrt(centroid_count) parent clusters are each split in
    proportion to their size. That balances the clusters, and keeps near centroids adjacent.
    """
    centroid_count = min(centroid_count, len(vectors))
    if centroid_count <= _MAX_FLAT_CENTROIDS:
        return _run_lloyd(vectors, centroid_count, seed, rounds)
    parent_count = round(centroid_count**0.5)
    sample = vectors[:: max(1, len(vectors) // (_SAMPLES_PER_PARENT * parent_count))]
    parents = assign_centroids(vectors, _run_lloyd(sample, parent_count, seed, rounds))
    child_counts = np.diff(np.cumsum(np.bincount(parents)) * centroid_count // len(vectors), prepend=0)

    def split_parent(parent: int) -> np.ndarray:
        return _run_lloyd(vectors[parents == parent], int(child_counts[parent]), seed, rounds)

    return np.concatenate(list(map_blocks_locally(split_parent, np.flatnonzero(child_counts).tolist())))
