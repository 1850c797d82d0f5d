"""The rows on which MESH learns its codes and hash functions. Each has class weights."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from streamhash.core.labels import Labels
from streamhash.core.source import Source
from streamhash.models.base import ViewBatch
from streamhash.training.sampling import find_inliers


@dataclass(frozen=True, eq=False)
class TrainingSet:
    views: Mapping[str, Source]
    class_weights: csr_array  # float32 (row_count, class_count); each row sums to 1

    def __len__(self) -> int:
        return self.class_weights.shape[0]

    def draw_sample(self, max_row_count: int, rng: np.random.Generator) -> tuple[ViewBatch, csr_array]:
        """Return the features and class weights of random rows that are inliers in every view."""
        row_indices = np.sort(rng.choice(len(self), min(max_row_count, len(self)), replace=False))
        sample = {name: source.take_rows(row_indices) for name, source in self.views.items()}
        is_inlier = np.logical_and.reduce([find_inliers(vectors) for vectors in sample.values()])
        if is_inlier.all() or not is_inlier.any():
            return sample, self.class_weights[row_indices]
        inliers = {name: vectors[is_inlier] for name, vectors in sample.items()}
        return inliers, self.class_weights[row_indices[is_inlier]]


def compute_class_weights(labels: Labels) -> csr_array:
    """Return Y of Eq. 4 with each row divided by its sum. An unlabeled row is empty."""
    weights = labels.to_csr()
    counts = np.diff(weights.indptr)
    weights.data /= np.repeat(counts, counts)
    return weights
