"""Measures the miss rate of each termination factor, with held-out rows and sample queries as the queries.

Users also search with combinations of vectors, which are harder than plain rows. A curve is therefore the
worst of several query families. The reference is the same search at a factor beyond which it finds next to
nothing more.
"""

from collections.abc import Sequence

import numpy as np

from streamhash.core.metric import Metric
from streamhash.indexing.segment_builder import read_sample_queries, sample_rows
from streamhash.kernels.flat.rows import ROW_INDEX_MASK
from streamhash.kernels.heap import EMPTY_KEY
from streamhash.kernels.ivf.state import ROWS_RESCORED, ROWS_SCANNED
from streamhash.limits import MAX_ROWS, MAX_VECTOR_NORM
from streamhash.runtime.memory import get_block_row_count
from streamhash.runtime.progress import track_progress
from streamhash.runtime.threads import get_core_count
from streamhash.search.calibration_curves import Calibration, MissRateCurve
from streamhash.search.ivf import IvfParameters, IvfSearcher, SampleDistribution
from streamhash.search.shard_table import ShardTable
from streamhash.store.inverted_lists import resolve_segments
from streamhash.store.snapshot import Snapshot

# Each family is a weighted sum of random vectors: (weights, queries per batch).
_FAMILIES = (([1.0], 100), ([0.5] * 2, 24), ([0.1] * 10, 24), ([1.0, -1.0, 1.0], 12))
_BATCH_COUNT = 12
_BATCH_FRACTION_BY_K = {10: 1.0, 100: 0.125}  # more neighbors per query give a steadier mean
_MAX_QUERY_COUNT = _BATCH_COUNT * _FAMILIES[0][1]
# Standard errors that are added to a family's miss rate, and the ratio by which it may exceed the target.
_PLAIN_STANDARD_ERRORS, _COMBINED_STANDARD_ERRORS = 0.5, 0.25
_COMBINED_TOLERANCE = 1.15

_MIN_FACTOR = 0.75
_STEPS_PER_DOUBLING = 2
_MIN_STEP_COUNT, _MAX_STEP_COUNT = 6, 18
_CONVERGED_MISS_RATE = 0.015  # at half the reference factor
_MIN_DECAY_RATIO, _MAX_DECAY_RATIO = 0.15, 0.5
_RESCORING_MISS_RATE = 0.002
# The work of one curve is limited to this many rows scanned per row of the index, beyond a fixed allowance.
_WORK_PER_ROW = 100
_MIN_WORK = 20_000_000
_RESCORING_COST = 30  # in rows scanned
_SAMPLE_QUANTILE = 0.99


class _Calibrator:
    def __init__(self, snapshot: Snapshot) -> None:
        self._table = table = ShardTable.from_snapshot(snapshot)
        self._searcher = IvfSearcher(table, resolve_segments(snapshot)[0])
        self._max_work = _MIN_WORK + _WORK_PER_ROW * len(snapshot)
        self._random = np.random.default_rng(0)
        count = min(_MAX_QUERY_COUNT, 2 * get_block_row_count(snapshot.dimension))
        row_references = sample_rows(table, count, 0, held_out=True)
        if not len(row_references):  # every held-out row was deleted
            row_references = sample_rows(table, count, 0)
        self.held_out_vectors = table.read_rows(row_references)[:, : snapshot.dimension]
        # A new query would not find itself.
        self._masks = [
            shard.delete_rows(row_references[row_references >> 32 == index] & ROW_INDEX_MASK).live_bitmap
            for index, shard in enumerate(snapshot.shards)
        ]
        self._shard_records = table.apply_masks(self._masks)

    def _combine_queries(self, vectors: np.ndarray, plain: np.ndarray, counts: Sequence[int]) -> np.ndarray:
        families = [plain]
        for (weights, _), count in zip(_FAMILIES[1:], counts[1:], strict=True):
            families.append(
                np.array(weights, np.float32) @ self._random.choice(vectors, (count, len(weights)))
            )
        if self._table.metric is Metric.INNER_PRODUCT:
            # The other metrics widen the search by themselves for a query outside the data's subspace.
            families[-1] = self._random.normal(0, vectors.std(dtype=np.float64), families[-1].shape).astype(
                np.float32
            )
        queries = np.concatenate(families)
        queries[np.linalg.norm(queries, axis=1) > 0.9 * MAX_VECTOR_NORM] /= 4
        return queries

    def _search(self, queries: np.ndarray, k: int, step: int, counters: np.ndarray) -> np.ndarray:
        """Return the distances of each query's hits, as integers in the same order, with the worst first."""
        factor = _get_factor(step)
        parameters = IvfParameters(True, MAX_ROWS, factor, factor, _RESCORING_MISS_RATE)
        return (
            self._searcher.search(queries, k, self._shard_records, parameters, get_core_count(), counters)
            >> 32
        )

    def measure_curve(self, vectors: np.ndarray, k: int) -> MissRateCurve:
        counts = [max(1, round(count * _BATCH_FRACTION_BY_K[k])) for _, count in _FAMILIES]
        counters = np.zeros(3, np.int64)
        step_count = _MIN_STEP_COUNT
        batches: list[np.ndarray] = []
        plain_batches = np.resize(self._random.permutation(len(vectors)), (_BATCH_COUNT, counts[0]))
        for plain in plain_batches:
            queries = self._combine_queries(vectors, vectors[plain], counts)
            results = [self._search(queries, k, step, counters) for step in range(step_count)]
            while not batches and step_count < _MAX_STEP_COUNT and not _has_converged(results):
                results.append(self._search(queries, k, step_count, counters))
                step_count += 1
            batches.append(_compute_miss_rates(results))
            if counters[ROWS_SCANNED] + _RESCORING_COST * counters[ROWS_RESCORED] > self._max_work:
                break
        families = np.split(np.stack(batches, axis=1), np.cumsum(counts[:-1]), axis=2)
        miss_rates = np.max(
            [
                _compute_upper_bound(families[0], _PLAIN_STANDARD_ERRORS),
                *(
                    _compute_upper_bound(family, _COMBINED_STANDARD_ERRORS) / _COMBINED_TOLERANCE
                    for family in families[1:]
                ),
            ],
            axis=0,
        )
        miss_rates += _estimate_reference_miss_rate(miss_rates) + 1 / (2 * k * counts[0] * len(batches))
        return MissRateCurve(k, list(map(_get_factor, range(step_count))), miss_rates.round(6).tolist())


def _get_factor(step: int) -> float:
    return round(_MIN_FACTOR * 2 ** (step / _STEPS_PER_DOUBLING), 4)


def _compute_miss_rates(results: Sequence[np.ndarray]) -> np.ndarray:
    """Return (step_count, query_count): the fraction of hits that are worse than the last step's worst."""
    kth_distances = results[-1][:, :1]
    return np.array(
        [((result > kth_distances) & (result != EMPTY_KEY >> 32)).mean(axis=1) for result in results]
    )


def _estimate_reference_miss_rate(miss_rates: np.ndarray) -> float:
    """Return what another doubling of the factor would find, from the decay of the last two doublings."""
    last_gain = miss_rates[-1 - _STEPS_PER_DOUBLING]
    previous_gain = max(miss_rates[-1 - 2 * _STEPS_PER_DOUBLING] - last_gain, 1e-9)
    return float(last_gain * np.clip(last_gain / previous_gain, _MIN_DECAY_RATIO, _MAX_DECAY_RATIO))


def _has_converged(results: Sequence[np.ndarray]) -> bool:
    return bool(_compute_miss_rates(results)[-1 - _STEPS_PER_DOUBLING].mean() <= _CONVERGED_MISS_RATE)


def _compute_upper_bound(miss_rates: np.ndarray, standard_errors: float) -> np.ndarray:
    """Reduce (step_count, batch_count, query_count) to an upper bound of each step's mean."""
    miss_rates = miss_rates.reshape(len(miss_rates), -1)
    return miss_rates.mean(axis=1) + standard_errors * miss_rates.std(axis=1) / np.sqrt(miss_rates.shape[1])


def calibrate_snapshot(snapshot: Snapshot) -> Calibration:
    """Measure a snapshot that has at least one segment."""
    calibrator = _Calibrator(snapshot)

    def measure_curves(vectors: np.ndarray) -> list[MissRateCurve]:
        ks = track_progress(_BATCH_FRACTION_BY_K, "Calibrating", len(_BATCH_FRACTION_BY_K))
        return [calibrator.measure_curve(vectors, k) for k in ks]

    # Rows outside the segments are not measured, so they count as added afterward.
    segments = resolve_segments(snapshot)[0]
    row_count = sum(segment.live_row_count for segment in segments)
    rows_added = snapshot.rows_added - (len(snapshot) - row_count)
    common_fields = row_count, rows_added, len(segments), measure_curves(calibrator.held_out_vectors)
    if (file := snapshot.sample_queries) is None:
        return Calibration(*common_fields)
    queries = read_sample_queries(snapshot, _MAX_QUERY_COUNT)
    mean = queries.mean(axis=0)
    squared_radius = float(np.quantile(((queries - mean) ** 2).sum(axis=1), _SAMPLE_QUANTILE))
    return Calibration(
        *common_fields, file.name, SampleDistribution(mean, squared_radius), measure_curves(queries)
    )
