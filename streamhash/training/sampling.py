"""Subsets and uniform samples of the training rows."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from streamhash.core.metric import Metric
from streamhash.core.source import Source
from streamhash.runtime.executor import map_blocks
from streamhash.runtime.memory import get_block_row_count, split_range
from streamhash.runtime.scratch_array import create_mapped_array

_BLOCKS_PER_TASK = 8
_MEDIAN_SAMPLE_SIZE = 255
_MIN_FILTERED_ROW_COUNT = 10
# An outlier is over _OUTLIER_FACTOR times as far from the median as this quantile of the rows.
_INLIER_QUANTILE = 0.9
_OUTLIER_FACTOR = 5


class _RowSubset(Source):
    """The rows of a source at ascending indices."""

    def __init__(self, source: Source, row_indices: np.ndarray) -> None:
        self._source = source
        self._row_indices = row_indices
        self.name = source.name
        self.row_count = len(row_indices)
        self.dimension = source.dimension

    def read_raw(self, start: int, stop: int) -> np.ndarray:
        return self._source.take_rows(self._row_indices[start:stop])

    def take_rows(self, row_indices: np.ndarray) -> np.ndarray:
        return self._source.take_rows(self._row_indices[row_indices])


def select_rows(views: Mapping[str, Source], row_indices: np.ndarray) -> Mapping[str, Source]:
    """Return the rows of every view at ascending, distinct `row_indices`."""
    if len(row_indices) == next(iter(views.values())).row_count:
        return views
    return {name: _RowSubset(source, row_indices) for name, source in views.items()}


def split_sample(sample: np.ndarray) -> list[slice]:
    """Return row slices small enough that float64 temporaries fit in one block."""
    return [slice(*bounds) for bounds in split_range(len(sample), get_block_row_count(8 * sample.shape[1]))]


def find_inliers(sample: np.ndarray) -> np.ndarray:
    """Return a Boolean mask without the rows that would dominate a mean or a variance.

    Those are corrupt rows and rows with a missing-value marker such as -9999, up to a tenth of the sample.
    """
    if len(sample) < _MIN_FILTERED_ROW_COUNT:
        return np.ones(len(sample), bool)
    median = np.median(sample[:: 1 + len(sample) // _MEDIAN_SAMPLE_SIZE], axis=0)
    distances = np.concatenate(
        [_compute_squared_norms(sample[rows] - median) for rows in split_sample(sample)]
    )
    threshold = _OUTLIER_FACTOR**2 * np.quantile(distances, _INLIER_QUANTILE, method="lower")
    return distances <= (threshold or np.inf)


def draw_sample(source: Source, max_row_count: int, metric: Metric, rng: np.random.Generator) -> np.ndarray:
    """Return a writable sample of inliers, normalized for `metric`. The pass validates every row."""
    row_indices = np.sort(rng.choice(source.row_count, min(source.row_count, max_row_count), replace=False))
    block_size = get_block_row_count(source.dimension)
    # A task returns at most about one block of sampled rows.
    blocks_per_task = min(_BLOCKS_PER_TASK, source.row_count // len(row_indices))
    tasks = [
        (start, stop, row_indices[slice(*np.searchsorted(row_indices, [start, stop]))])
        for start, stop in split_range(source.row_count, blocks_per_task * block_size)
    ]
    sample = create_mapped_array((len(row_indices), source.dimension), np.float32)
    row_count = 0
    for vectors in map_blocks(partial(_read_sample_rows, source, metric), tasks, label="Sampling"):
        sample[row_count : row_count + len(vectors)] = vectors
        row_count += len(vectors)
    inliers = np.flatnonzero(find_inliers(sample))
    if len(inliers) < len(sample):
        for rows in split_sample(sample[: len(inliers)]):
            sample[rows] = sample[inliers[rows]]
    return sample[: len(inliers)]


def compute_statistics(sample: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the float32 mean, and the root-mean-square distance from it."""
    mean = sample.mean(axis=0, dtype=np.float64).astype(np.float32)
    squared_sum = sum(_compute_squared_norms(sample[rows] - mean).sum() for rows in split_sample(sample))
    return mean, float(np.sqrt(squared_sum / len(sample)))


def _compute_squared_norms(vectors: np.ndarray) -> np.ndarray:
    precise = vectors.astype(np.float64)  # float32 squares underflow below 1e-19
    return np.vecdot(precise, precise)


def _read_sample_rows(source: Source, metric: Metric, task: tuple[int, int, np.ndarray]) -> np.ndarray:
    task_start, task_stop, row_indices = task
    blocks = [
        source.read(start, stop)[row_indices[(start <= row_indices) & (row_indices < stop)] - start]
        for start, stop in split_range(task_stop, get_block_row_count(source.dimension), task_start)
    ]
    return metric.normalize(np.concatenate(blocks))
