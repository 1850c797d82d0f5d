"""The query planner: the only reader of `recall` in a search by vector. It holds all safety factors."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from streamhash.limits import MAX_ROWS
from streamhash.search.calibration_curves import Calibration, interpolate_factor
from streamhash.search.flat import MAX_FLAT_ROWS
from streamhash.search.ivf import IvfParameters
from streamhash.store.inverted_lists import Segment
from streamhash.store.snapshot import Snapshot

# How the permitted miss rate is divided between leaves that are not visited and rows that are not rescored.
# The sum exceeds 1 because the second is an upper bound, about twice the loss that is measured.
_ROUTING_FRACTION = 0.87
_RESCORING_FRACTION = 0.2
# A small index aims higher, which costs microseconds and absorbs the variance of a user's few queries.
_SMALL_INDEX_ROWS = 100_000
_SMALL_INDEX_SAFETY_FACTOR = 0.7
_FILTER_TERMINATION_RATIO = 1.2  # calibration sees no filter
# Each segment has its own clusters near a query, which raises their ranks without adding evidence.
_FRAGMENTATION_EXPONENT = 0.15
# Rows that calibration has not seen may be much harder to search, so the factor rises with their share.
_ALLOWANCE_PER_CHURN = 3
_MAX_CHURN_ALLOWANCE = 0.6
_MIN_MATCHES_PER_HIT = 20
_MIN_MATCHES_PER_ROOT = 4  # times sqrt(row_count); fewer matches cost less to read than to find in the lists
_ROWS_PER_LEAF_COST = 2  # reading this many rows costs about as much as scanning one leaf


class QueryPlan(NamedTuple):
    k: int  # at most the number of matching rows
    ivf_parameters: IvfParameters | None  # None: consider every matching row


class QueryPlanner:
    def __init__(
        self, snapshot: Snapshot, calibration: Calibration | None, segments: Sequence[Segment]
    ) -> None:
        """`calibration` is None if there are no usable inverted lists."""
        self._calibration = calibration
        self._live_row_count = len(snapshot)
        self._has_dead_entries = any(segment.live_row_count < segment.row_count for segment in segments)
        self._staleness_ratio = 1.0
        if calibration is not None:
            fragmentation = max(1, len(segments) / calibration.segment_count) ** _FRAGMENTATION_EXPONENT
            allowance = min(_ALLOWANCE_PER_CHURN * calibration.compute_churn(snapshot), _MAX_CHURN_ALLOWANCE)
            self._staleness_ratio = fragmentation * (1 + allowance)
        self._get_factors = lru_cache(256)(self._compute_factors)

    def create_plan(self, k: int, recall: float, match_count: int) -> QueryPlan:
        """Plan a search for the `k` nearest of `match_count` selected rows."""
        k = min(k, match_count)
        row_count = self._live_row_count
        min_match_count = max(_MIN_MATCHES_PER_HIT * k, _MIN_MATCHES_PER_ROOT * row_count**0.5)
        if (
            recall == 1
            or self._calibration is None
            or row_count <= MAX_FLAT_ROWS
            or match_count <= min_match_count
        ):
            return QueryPlan(k, None)
        max_miss_rate = (1 - recall) * (_SMALL_INDEX_SAFETY_FACTOR if row_count < _SMALL_INDEX_ROWS else 1)
        factor, sample_factor = self._get_factors(k, _ROUTING_FRACTION * max_miss_rate)
        has_filter = match_count < row_count
        ratio = _FILTER_TERMINATION_RATIO if has_filter else 1
        parameters = IvfParameters(
            is_filtered=has_filter or self._has_dead_entries,
            max_leaf_count=match_count // _ROWS_PER_LEAF_COST if has_filter else MAX_ROWS,
            termination_factor=ratio * factor,
            sample_termination_factor=ratio * sample_factor,
            max_rescoring_miss_rate=_RESCORING_FRACTION * max_miss_rate,
        )
        return QueryPlan(k, parameters)

    def _compute_factors(self, k: int, max_miss_rate: float) -> tuple[float, float]:
        calibration = self._calibration
        assert calibration is not None
        factor = interpolate_factor(calibration.curves, k, max_miss_rate)
        sample_factor = interpolate_factor(calibration.sample_curves or calibration.curves, k, max_miss_rate)
        return self._staleness_ratio * factor, self._staleness_ratio * sample_factor
