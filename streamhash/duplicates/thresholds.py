"""The default threshold: a copy is much nearer than a row's unrelated neighbors.

Each row gets its own threshold from its neighbors. Robust statistics of a sample only bound it, so outliers,
heavy-tailed norms and the order of insertion have no effect. docs/duplicates.md states the rule.
"""

from typing import NamedTuple

import numpy as np

from streamhash.core.metric import Metric
from streamhash.duplicates.features import compute_norms
from streamhash.kernels.graph.row_hashes import hash_rows

SAMPLE_SIZE = 1024
_QUERY_COUNT = 256
_REFERENCE_RANK = 12
_LARGE_GROUP_RANK = 64
_SCALE_QUANTILE = 0.9
_MAX_RATIO = 0.5
_FALSE_MATCH_PROBABILITY = 1e-5  # per row, if its neighbors are a Poisson process
_MAX_FLOOR_RATIO = 0.05
_MAX_NORM_FRACTION = 0.5
_MAX_FLOOR_NORM_FRACTION = 0.08
# Rounding error relative to the norm. A float32 cosine of 1 - 5e-7 is a length of 1e-3.
_RESOLUTIONS = {Metric.L2: 1e-6, Metric.COSINE: 1e-3}


class NeighborScale(NamedTuple):
    """What a sample of distinct rows shows about the lengths between unrelated neighbors."""

    metric: Metric
    length: float  # a high quantile of the length to the 64th neighbor in the sample
    median_length: float  # to the 12th neighbor in the sample
    ratio: float  # a neighbor within this fraction of the length to the 12th is not there by chance

    @property
    def max_threshold(self) -> float:
        return self.ratio * self.length

    @property
    def max_floor(self) -> float:
        return min(_MAX_FLOOR_RATIO, self.ratio**2) * self.length

    def compute_thresholds(self, vectors: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each normalized vector's threshold, and whether more neighbors would leave it unchanged.

        `lengths` (n, k) are ascending, to the vector's nearest rows.
        """
        norms = compute_norms(vectors)
        floors = np.minimum(self.max_floor, _MAX_FLOOR_NORM_FRACTION * norms)
        floors = np.maximum(floors, _RESOLUTIONS[self.metric] * norms)
        # Rows that are as near as the nearest one may be its copies, so they are no reference.
        tied_counts = (lengths <= (lengths[:, 0] + floors)[:, None]).sum(axis=1)
        ranks = tied_counts[:, None] + np.array([_REFERENCE_RANK, _LARGE_GROUP_RANK]) - 1
        near, far = np.take_along_axis(lengths, np.minimum(ranks, lengths.shape[1] - 1), axis=1).T
        large_group_thresholds = self.ratio / 2 * np.minimum(far, self.length)
        thresholds = np.where(near <= large_group_thresholds, large_group_thresholds, self.ratio * near)
        thresholds = np.minimum(thresholds, np.minimum(self.max_threshold, _MAX_NORM_FRACTION * norms))

        has_near, has_far = (ranks < lengths.shape[1]).T
        is_final = has_far | (has_near & (near > self.max_threshold / 2))
        is_final |= lengths[:, 0] > np.maximum(self.max_threshold, floors)
        return np.maximum(thresholds, floors), is_final


def estimate_scale(sample: np.ndarray, metric: Metric) -> NeighborScale:
    """Measure a sample of normalized rows."""
    sample = sample[np.unique(hash_rows(sample), return_index=True)[1]].astype(np.float64)
    if len(sample) < 3:
        return NeighborScale(metric, 0.0, 0.0, 0.0)
    sample -= np.median(sample[:_QUERY_COUNT], axis=0)
    squared_norms = np.einsum("ij,ij->i", sample, sample)
    squares = squared_norms[:_QUERY_COUNT, None] + squared_norms - 2 * sample[:_QUERY_COUNT] @ sample.T
    lengths = np.sqrt(np.sort(np.maximum(squares, 0), axis=1))  # column i is the i-th neighbor
    # In a small sample, a higher rank would reach its outliers.
    max_rank = min(_LARGE_GROUP_RANK, max(2, len(sample) // 2))

    # Doubling the rank multiplies the length by 2^(1 / intrinsic dimension), or by more across a gap.
    intrinsic_dimension = sample.shape[1] / 2
    if ranks := [rank for rank in (4, 8, 16, 32) if 4 * rank <= max_rank * 2 and max_rank >= 16]:
        growths = [np.median(lengths[:, 2 * rank] / np.maximum(lengths[:, rank], 1e-300)) for rank in ranks]
        intrinsic_dimension = min(sample.shape[1], 1 / np.log2(max(min(growths), 1.001)))
    ratio = min(_MAX_RATIO, (_FALSE_MATCH_PROBABILITY / _REFERENCE_RANK) ** (1 / intrinsic_dimension))
    length = np.quantile(lengths[:, max_rank], _SCALE_QUANTILE, method="lower")
    median_length = np.median(lengths[:, min(_REFERENCE_RANK, max_rank)])
    return NeighborScale(metric, float(length), float(median_length), float(ratio))
