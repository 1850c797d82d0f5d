"""The chi-squared distance between histograms."""

import numpy as np

from streamhash.kernels.jit import Floats2, OutFloats2, kernel


@kernel
def compute_chi_squared_distances(vectors: Floats2, anchors: Floats2, distances: OutFloats2) -> None:
    """Set distances[i, j] to sum((x - a)**2 / (x + a)) for vector i and anchor j. Empty bins add 0."""
    epsilon = np.float32(1e-30)
    for i in range(vectors.shape[0]):
        for j in range(anchors.shape[0]):
            total = np.float32(0)
            for column in range(vectors.shape[1]):
                difference = vectors[i, column] - anchors[j, column]
                total += difference * difference / (vectors[i, column] + anchors[j, column] + epsilon)
            distances[i, j] = total
