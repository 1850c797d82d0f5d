"""A fast pass over all rows that finds exact copies, and the few rows that may have near copies.

Rows are projected onto their principal components and joined with the rows of a few inverted lists. A
projection never increases a length, so near copies stay near.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from streamhash.core.metric import Metric, normalize_vectors
from streamhash.core.source import Source
from streamhash.duplicates.features import FeatureSource, compute_lengths, compute_norms, get_feature_metric
from streamhash.duplicates.thresholds import NeighborScale
from streamhash.graph.inverted_lists import ESTIMATED, InvertedLists, build_inverted_lists
from streamhash.graph.self_join import JoinParameters, iter_forward_neighbors
from streamhash.kernels.graph.row_hashes import hash_rows
from streamhash.runtime.executor import map_blocks
from streamhash.runtime.memory import split_range
from streamhash.runtime.scratch import Scratch
from streamhash.runtime.scratch_array import ScratchArray

MIN_SCREENED_ROWS = 4096  # fewer rows are searched directly
_PROJECTED_DIMENSION = 48
_SAMPLE_SIZE = 2048
_MAX_PROJECTED_VALUE = 1e12  # squares of outliers must stay within float32
_NPROBE = 2
_LONG_RANGE_NPROBE = 6
_CACHE_BLOCK_VALUES = 1 << 18
_NEIGHBOR_COUNT = 6
_FIXED_NEIGHBOR_COUNT = 3
_RATIO_MARGIN = 1.05  # the screen compares with a nearer neighbor than the threshold does


class Candidates(NamedTuple):
    row_indices: np.ndarray  # int64 (n,): rows whose copies must be searched for
    pairs: np.ndarray  # int64 (m, 2): complete groups of two


class _Projection(NamedTuple):
    metric: Metric
    matrix: np.ndarray  # float32 (dimension, projected dimension)
    offset: np.ndarray  # float32 (projected dimension,)
    unit_length: float  # the length that becomes 1


class _RowSubset(Source):
    """The rows of `vectors` at `row_indices`."""

    name = "projected rows"

    def __init__(self, vectors: ScratchArray, row_indices: ScratchArray) -> None:
        self._vectors = vectors
        self._row_indices = row_indices
        self.row_count = len(row_indices)
        self.dimension = vectors.shape[1]

    def read_raw(self, start: int, stop: int) -> np.ndarray:
        return self.take_rows(np.arange(start, stop))

    def take_rows(self, row_indices: np.ndarray) -> np.ndarray:
        return self._vectors.array.take(self._row_indices[row_indices], axis=0)


class Screen:
    """Reads every row of `source` once, on construction.

    Attributes:
        hash_records: int64 (row_count, 2), the hash of each row followed by its index.
    """

    def __init__(self, source: FeatureSource, scratch: Scratch) -> None:
        self._source = source
        self._scratch = scratch
        self._projection = _fit_projection(source) if source.row_count >= MIN_SCREENED_ROWS else None
        dimension = 0 if self._projection is None else self._projection.matrix.shape[1]
        self._projected = scratch.create_array((source.row_count, dimension), np.float32)
        self.hash_records = scratch.create_mapped_array((source.row_count, 2), np.int64)
        row_ranges = source.split_blocks()
        work = partial(_hash_and_project, source, self._projection, self._projected)
        for (start, stop), hashes in zip(
            row_ranges, map_blocks(work, row_ranges, label="Reading rows"), strict=True
        ):
            self.hash_records[start:stop] = np.column_stack([hashes, np.arange(start, stop)])

    def find_candidates(
        self, row_indices: ScratchArray, scale: NeighborScale, max_length: float | None
    ) -> Candidates:
        """Screen the distinct rows `row_indices`, for a fixed `max_length` or the default thresholds."""
        no_pairs = np.empty((0, 2), np.int64)
        # Beyond this length, a pair is too often outside the few lists that are probed.
        is_too_long = max_length is not None and max_length > scale.median_length / 3
        if self._projection is None or len(row_indices) < MIN_SCREENED_ROWS or is_too_long:
            return Candidates(row_indices.array, no_pairs)
        unit_length = self._projection.unit_length
        rows = _RowSubset(self._projected, row_indices)
        if max_length is None:
            return Candidates(row_indices[self._find_gaps(rows, scale, unit_length)], no_pairs)
        nprobe = _NPROBE if max_length <= scale.median_length / 8 else _LONG_RANGE_NPROBE
        candidates, pairs = self._find_pairs(rows, row_indices, nprobe, max_length, unit_length)
        return Candidates(row_indices[candidates], row_indices[pairs])

    def _find_gaps(self, rows: Source, scale: NeighborScale, unit_length: float) -> np.ndarray:
        """Return the rows whose nearest neighbors are much nearer than the next ones."""
        lists = build_inverted_lists(rows, _NEIGHBOR_COUNT, _NPROBE, 0, self._scratch)
        list_spacings = _compute_list_spacings(lists) * unit_length
        ratio = _RATIO_MARGIN * scale.ratio
        is_candidate = self._scratch.create_mapped_array((rows.row_count,), bool)
        for batch in iter_forward_neighbors(lists, _NEIGHBOR_COUNT, JoinParameters(_NPROBE, ESTIMATED)):
            nearest, farthest = np.sqrt(batch.squared_distances[:, [0, -1]].T, dtype=np.float64) * unit_length
            is_large_group = farthest <= ratio / 2 * list_spacings[lists.get_list_ids(batch.slots)]
            has_gap = nearest <= np.maximum(ratio * farthest, scale.max_floor)
            is_candidate[batch.row_indices[has_gap | is_large_group]] = True
        return np.flatnonzero(is_candidate)

    def _find_pairs(
        self, rows: Source, row_indices: ScratchArray, nprobe: int, max_length: float, unit_length: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that may be in larger groups, and the pairs that are near no third row."""
        lists = build_inverted_lists(rows, _FIXED_NEIGHBOR_COUNT, nprobe, 0, self._scratch)
        max_square = (max_length / unit_length + 1e-3) ** 2
        keys = []
        for batch in iter_forward_neighbors(lists, _FIXED_NEIGHBOR_COUNT, JoinParameters(nprobe, ESTIMATED)):
            near_rows, ranks = np.nonzero(batch.squared_distances <= max_square)
            ends = np.sort([batch.row_indices[near_rows], batch.neighbors[near_rows, ranks]], axis=0)
            keys.append(ends[0].astype(np.uint64) << 32 | ends[1].astype(np.uint64))
        pairs = np.column_stack(np.divmod(np.unique(np.concatenate(keys)), 1 << 32)).astype(np.int64)
        row_addresses = self._source.row_addresses[row_indices[pairs]]
        pairs = pairs[compute_lengths(self._source.snapshot, *row_addresses.T) <= max_length]
        _, inverse, degrees = np.unique(pairs, return_inverse=True, return_counts=True)
        is_isolated = (degrees[inverse] == 1).all(axis=1)
        return np.unique(pairs[~is_isolated]), pairs[is_isolated]


def _fit_projection(source: FeatureSource) -> _Projection:
    metric = get_feature_metric(source.snapshot)
    sample = metric.normalize(source.sample_rows(_SAMPLE_SIZE, 0))
    sample = sample[np.unique(hash_rows(sample), return_index=True)[1]]
    origin = np.median(sample[:256], axis=0)
    residuals = sample - origin
    unit_length = float(np.median(compute_norms(residuals))) or float(np.abs(origin).max()) or 1.0
    if source.dimension <= _PROJECTED_DIMENSION:
        basis = np.eye(source.dimension, -(-source.dimension // 8) * 8)
    else:
        # Subspace iteration on directions alone, so that outliers do not choose the components.
        directions = normalize_vectors(residuals)
        basis = (
            np.random.default_rng(0).normal(size=(source.dimension, _PROJECTED_DIMENSION)).astype(np.float32)
        )
        for _ in range(3):
            basis = np.linalg.qr(directions.T @ (directions @ basis) + basis)[0]
    matrix = basis.astype(np.float64) / unit_length
    return _Projection(metric, matrix.astype(np.float32), (origin @ matrix).astype(np.float32), unit_length)


def _hash_and_project(
    source: FeatureSource, projection: _Projection | None, output: ScratchArray, row_range: tuple[int, int]
) -> np.ndarray:
    """Write the projections of a range of rows, and return their hashes."""
    start, stop = row_range
    hashes = np.empty(stop - start, np.int64)
    projected = np.empty((stop - start, output.shape[1]), np.float32)
    for first, last in split_range(stop - start, max(1, _CACHE_BLOCK_VALUES // source.dimension)):
        features = source.read(start + first, start + last)
        hashes[first:last] = hash_rows(features)
        if projection is not None:
            with np.errstate(over="ignore", invalid="ignore"):  # extreme outliers are clipped below
                projected[first:last] = (
                    projection.metric.normalize(features) @ projection.matrix - projection.offset
                )
    if not np.abs(projected).max(initial=0) <= _MAX_PROJECTED_VALUE:
        projected = np.nan_to_num(projected).clip(-_MAX_PROJECTED_VALUE, _MAX_PROJECTED_VALUE)
    output[start:stop] = projected
    return hashes


def _compute_list_spacings(lists: InvertedLists) -> np.ndarray:
    """Return the length from each centroid to its third nearest other, as a scale above any small group."""
    list_ids = lists.find_nearest_lists(lists.centroids, min(4, lists.nlist))[:, -1]
    return compute_norms(lists.centroids - lists.centroids[list_ids])
