"""The k-nearest-neighbor graph of any number of rows, at a recall that is calibrated on a sample.

Data without structure therefore costs time, and not recall.
"""

from numbers import Real
from typing import Self

import numpy as np

from streamhash.core.metric import Metric, parse_metric
from streamhash.core.source import Source, convert_to_float32
from streamhash.errors import InputError
from streamhash.graph.inverted_lists import DIMENSION_MULTIPLE, EXACT, build_inverted_lists
from streamhash.graph.self_join import (
    JoinParameters,
    calibrate_parameters,
    iter_neighbors,
    sample_true_neighbors,
)
from streamhash.limits import MAX_K, validate_integer
from streamhash.runtime.scratch import open_scratch

_MAX_EXHAUSTIVE_ROWS = 8192
_MAX_EXHAUSTIVE_OPERATIONS = 1 << 36  # row_count^2 * dimension: a fraction of a second
_SCALE_SAMPLE_SIZE = 64
_MIN_UNSCALED_VALUE, _MAX_UNSCALED_VALUE = 1e-6, 1e9


class KnnGraph(tuple[np.ndarray, np.ndarray]):
    """The pair `(neighbours, distances)`, each (row_count, k) and nearest first.

    Attributes:
        recall: The fraction of the true neighbors that was found, measured on a sample of rows.
        ids: For the graph of an index, the id of each row, so that `ids[neighbours]` gives ids. Else None.
    """

    recall: float
    ids: np.ndarray | None = None

    def __new__(cls, neighbors: np.ndarray, distances: np.ndarray, recall: float) -> Self:
        graph = super().__new__(cls, (neighbors, distances))
        graph.recall = recall
        return graph

    def __getnewargs__(self) -> tuple[np.ndarray, np.ndarray, float]:
        return (*self, self.recall)

    @property
    def neighbours(self) -> np.ndarray:
        return self[0]

    @property
    def distances(self) -> np.ndarray:
        return self[1]


class EuclideanSource(Source):
    """The rows of `source`, transformed so that Euclidean distance ranks them as `metric` does.

    Rows are also padded for the kernels, and scaled by 2**exponent if their squares would leave float32.
    """

    def __init__(self, source: Source, metric: Metric) -> None:
        self._source = source
        self._metric = metric
        self.name = source.name
        self.row_count = source.row_count
        self.dimension = -(-source.dimension // DIMENSION_MULTIPLE) * DIMENSION_MULTIPLE
        self._exponent = 0
        max_values = np.abs(source.sample_rows(_SCALE_SAMPLE_SIZE, 0)).max(axis=1)
        if metric is not Metric.COSINE and max_values.any():
            typical_value = np.median(max_values[max_values > 0])
            if not _MIN_UNSCALED_VALUE < typical_value < _MAX_UNSCALED_VALUE:
                self._exponent = -int(np.frexp(typical_value)[1])
        self._is_identity = metric is not Metric.COSINE and not self._exponent
        self._is_identity &= self.dimension == source.dimension

    @property
    def dtype(self) -> np.dtype:
        return self._source.dtype if self._is_identity else np.dtype(np.float32)

    def read_raw(self, start: int, stop: int) -> np.ndarray:
        return self.read_stored(start, stop)[0]

    def read_stored(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        if self._is_identity:
            return self._source.read_stored(start, stop)
        vectors = self.transform_rows(self._source.read(start, stop))
        return vectors, vectors

    def take_rows(self, row_indices: np.ndarray) -> np.ndarray:
        return self.transform_rows(self._source.take_rows(row_indices))

    def transform_rows(self, vectors: np.ndarray) -> np.ndarray:
        """Transform rows like those of the underlying source."""
        vectors = self._metric.normalize(np.ldexp(vectors, self._exponent) if self._exponent else vectors)
        padding = self.dimension - vectors.shape[1]
        return convert_to_float32(np.pad(vectors, [(0, 0), (0, padding)]) if padding else vectors)

    def convert_distances(self, squared_distances: np.ndarray) -> np.ndarray:
        """Convert squared distances between transformed rows to the metric."""
        distances = self._metric.convert_from_squared_l2(squared_distances)
        return np.ldexp(distances, -self._exponent) if self._exponent else distances


def build_knn_graph(
    source: Source, k: int = 10, *, metric: str = "l2", recall: float = 0.9, seed: int = 0
) -> KnnGraph:
    """Return each row's `min(k, row_count - 1)` nearest other rows. See `streamhash.knn_graph`."""
    if parse_metric(metric) is Metric.INNER_PRODUCT:
        raise InputError("metric must be 'l2' or 'cosine' for a neighbor graph, got 'ip'.")
    validate_integer("seed", seed, 0, 2**64 - 1)
    if not isinstance(recall, Real) or not 0 < recall <= 1:
        raise InputError(f"recall must be above 0 and at most 1, got {recall!r}.")
    row_count = source.row_count
    k = min(validate_integer("k", k, 1, MAX_K), max(row_count - 1, 0))
    if k == 0:
        return KnnGraph(np.empty((row_count, 0), np.int64), np.empty((row_count, 0), np.float32), 1.0)

    rows = EuclideanSource(source, Metric(metric))
    operation_count = row_count**2 * max(rows.dimension, 128)
    is_small = row_count <= _MAX_EXHAUSTIVE_ROWS or operation_count <= _MAX_EXHAUSTIVE_OPERATIONS
    with open_scratch("graph") as scratch:
        lists = build_inverted_lists(rows, k, 1, seed, scratch)
        graph = KnnGraph(
            scratch.create_mapped_array((row_count, k), np.int64),
            scratch.create_mapped_array((row_count, k), np.float32),
            1.0,
        )

        def fill_graph(parameters: JoinParameters) -> None:
            for batch in iter_neighbors(lists, k, parameters, scratch):
                graph.neighbours[batch.row_indices] = batch.neighbors
                graph.distances[batch.row_indices] = rows.convert_distances(batch.squared_distances)

        if recall < 1 and not is_small:
            sample = sample_true_neighbors(lists, k, seed)
            # A row that is tied with the true k-th neighbor counts as found.
            kth_distances = rows.convert_distances(sample.squared_distances.max(axis=1) * (1 + 1e-6))
            nprobe, precision = calibrate_parameters(lists, sample, recall)
            while nprobe < lists.nlist:
                fill_graph(JoinParameters(nprobe, precision))
                is_found = graph.distances[lists.row_indices[sample.slots]] <= kth_distances[:, None]
                if is_found.mean() >= recall:
                    graph.recall = float(is_found.mean())
                    return graph
                nprobe *= 2  # calibration cannot foresee reverse edges that are dropped for capacity
        fill_graph(JoinParameters(lists.nlist, EXACT))
        return graph
