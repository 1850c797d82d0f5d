"""The rule that decides, for each query, how many lists and leaves to visit.

Lists and leaves are visited in order of score. The evidence is where the query's current hits were found.
The cluster of rank t is visited while

    (its score - the mean score of the hits' clusters) * t^(5/8) / (their mean rank)^(1/4)  <=  factor * scale

so a query whose hits keep arriving late, or whose clusters are hard to tell apart, continues for longer.
`factor` comes from calibration. `scale` is the score of the k-th hit, or less for a query so far from the
data that distances hardly vary, and never less than the uncertainty of the scores themselves.
"""

import numpy as np

from streamhash.kernels.flat.rows import INNER_PRODUCT, convert_to_score
from streamhash.kernels.heap import unpack_float_distance
from streamhash.kernels.intrinsics import get_address, popcount
from streamhash.kernels.ivf.codes import LANE_BYTES, LANE_COUNT
from streamhash.kernels.ivf.state import Evidence, Frontier, SearchState
from streamhash.kernels.jit import inline, outline
from streamhash.kernels.records import get_record
from streamhash.kernels.simd import (
    F32x8,
    F32x32,
    I32x8,
    U8x8,
    convert,
    load,
    mask_less_equal,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    splat,
    store,
)

_LIST_BUDGET_RATIO = 0.45  # lists are larger than leaves, so the same risk is reached at a lower factor
_SPREAD_SCALE = 34.0  # limits the scale to this many standard deviations of v.r
_ERROR_SCALE = 27.0  # leaf_error times this is 8 standard errors of a leaf's score
_MIN_PROJECTION_COUNT = 12
_DEFAULT_PROJECTION = 0.3  # as a fraction of |v|, where too few leaves have been seen to measure it
_MIN_GROWTH_DIVISOR = 12  # a round that would add less than this fraction is not worth its fixed cost
_MAX_BISECTION_STEPS = 48
_MIN_SCORE = 1e-30  # smaller scores may have underflowed
_SET_BIT_INDICES = np.argsort(~np.arange(256)[:, None] >> np.arange(8) & 1, kind="stable").astype(np.uint8)


@inline
def _compute_rank_weight(rank: float) -> float:
    root = np.sqrt(np.float32(rank))
    return root * np.sqrt(np.sqrt(root))


@outline
def _count_scores(frontier: Frontier, limit: float) -> int:
    count = 0
    for offset in range(0, 4 * frontier.count, LANE_BYTES):
        count += popcount(mask_less_equal(load(F32x32, get_address(frontier.scores) + offset), limit))
    return count


@inline
def _is_within_budget(frontier: Frontier, score: float, count: int) -> bool:
    """Return whether the rule visits `count` more clusters, if the last has this score."""
    weight = _compute_rank_weight(frontier.visited_count + count - 0.5)
    return (score - frontier.center) * weight <= frontier.budget


@inline
def get_max_score(frontier: Frontier) -> float:
    """Return the highest score that the rule lets the next cluster have."""
    return frontier.center + frontier.budget / _compute_rank_weight(frontier.visited_count + 0.5)


@outline
def find_score_limit(frontier: Frontier, max_count: int) -> float:
    """Return the score up to which the rule visits clusters, but no more than about `max_count` of them."""
    high = get_max_score(frontier)
    high_count = _count_scores(frontier, high)
    if high_count <= frontier.visited_count // _MIN_GROWTH_DIVISOR:
        return np.float32(-np.inf)
    tolerance = 1 + frontier.visited_count // 8
    if high_count <= tolerance:
        return high
    minima = splat(F32x32, np.inf)
    maxima = splat(F32x32, -np.inf)
    for offset in range(0, 4 * frontier.count, LANE_BYTES):
        scores = load(F32x32, get_address(frontier.scores) + offset)
        minima = minimum(scores, minima)
        maxima = maximum(scores, maxima)
    low, low_count = reduce_min(minima), 0
    high = min(high, reduce_max(maxima))
    if high_count <= 1.5 * max_count and _is_within_budget(frontier, high, high_count):
        return high
    for _ in range(_MAX_BISECTION_STEPS):
        # Counts grow faster than linearly with the score, so this guess is on the low side.
        fraction = (min(max_count, high_count) - low_count) / (high_count - low_count)
        middle = low + (high - low) * np.float32(min(0.6, max(0.1, np.sqrt(fraction))))
        if high_count - low_count <= tolerance + low_count // 10 or not low < middle < high:
            break
        count = _count_scores(frontier, middle)
        if count > 1.5 * max_count or not _is_within_budget(frontier, middle, count):
            high, high_count = middle, count
        elif count >= 0.7 * max_count:
            return middle
        else:
            low, low_count = middle, count
    return high


@outline
def expand_lane_masks(state: SearchState, mask_count: int, out: np.ndarray) -> int:
    """Write `first + lane` for each set bit of each `first << 32 | lanes` in `state.lane_masks`.

    A table replaces the loop over bits, whose branch would be mispredicted once per mask.
    """
    count = 0
    for index in range(mask_count):
        mask = state.lane_masks[index]
        for shift in range(0, LANE_COUNT, 8):
            byte = mask >> shift & 255
            lanes = convert(I32x8, load(U8x8, get_address(_SET_BIT_INDICES) + 8 * byte))
            store(get_address(out) + 4 * count, lanes + ((mask >> 32) + shift))
            count += popcount(byte)
    return count


@outline
def select_scores(state: SearchState, frontier: Frontier, limit: float) -> int:
    """Move the scores up to `limit` to `state.selected_scores`, with their indices. Return their count."""
    if limit == -np.inf:
        return 0
    scores, selected, selected_scores = frontier.scores, state.selected, state.selected_scores
    mask_count = 0
    for first in range(0, frontier.count, LANE_COUNT):
        lanes = mask_less_equal(load(F32x32, get_address(scores) + 4 * first), limit)
        state.lane_masks[mask_count] = first << 32 | lanes
        mask_count += lanes != 0
    count = expand_lane_masks(state, mask_count, selected)
    for index in range(count):
        selected_scores[index] = scores[selected[index]]
        scores[selected[index]] = np.nan
    frontier.visited_count += count
    return count


@inline
def update_threshold(state: SearchState) -> None:
    """Set the threshold to the score of the worst hit, plus the rounding error of estimates."""
    score = convert_to_score(state.scorer, unpack_float_distance(state.hits[0]))
    if score == np.inf:
        return
    rounding = state.rounding_error * (np.float32(2) * np.sqrt(abs(score)) + state.rounding_error)
    state.threshold = score + np.float32(2e-6) * abs(score) + rounding + np.float32(_MIN_SCORE)


@outline
def update_budgets(state: SearchState) -> None:
    """Recompute the rule of both frontiers from the current hits. The heap must be full."""
    sums = splat(F32x8, 0)
    for slot in range(state.hit_count):
        sums += load(F32x8, state.hit_evidence + 32 * slot)
    store(state.scratch, sums * (1 / state.hit_count))
    mean = get_record(Evidence, state.scratch, 0)
    state.mean_row_error = mean.row_error

    # The standard deviation of v.r / |r| shows how much of the query lies in the subspace of the data.
    if state.projection_count >= _MIN_PROJECTION_COUNT:
        projection = np.sqrt(state.projection_sum / state.projection_count)
    else:
        projection = _DEFAULT_PROJECTION * (state.query_norm if state.uses_inner_product else np.inf)
    leaf_scale = _SPREAD_SCALE * projection * (mean.leaf_radius + _MIN_SCORE)
    list_scale = _SPREAD_SCALE * projection * (mean.list_radius + _MIN_SCORE)
    if state.scorer.metric != INNER_PRODUCT:
        distance_scale = max(state.threshold, mean.leaf_radius**2)
        leaf_scale = min(leaf_scale, distance_scale)
        list_scale = min(list_scale, distance_scale)
    rounding = state.threshold - convert_to_score(state.scorer, unpack_float_distance(state.hits[0]))
    min_scale = _ERROR_SCALE * (mean.leaf_error + rounding)

    # Clusters that the filter emptied carry no evidence, so they do not count toward the rank.
    rank_ratio = (state.leaves.visited_count + 1) / (state.leaves.visited_count - state.empty_leaf_count + 1)
    factor = state.termination_factor * np.sqrt(np.sqrt(rank_ratio) * np.sqrt(np.sqrt(rank_ratio)))
    state.leaves.center = mean.leaf_score
    state.leaves.budget = factor * max(leaf_scale, min_scale) * np.sqrt(np.sqrt(mean.leaf_rank))
    state.lists.center = mean.list_score
    state.lists.budget = (
        _LIST_BUDGET_RATIO * factor * max(list_scale, min_scale) * np.sqrt(np.sqrt(mean.list_rank))
    )


@inline
def _invert_normal_tail(probability: float) -> float:
    """Return z with P(Z > z) = `probability`, within 0.003 (Abramowitz and Stegun, 26.2.22)."""
    t = np.sqrt(-2 * np.log(min(probability, 0.5)))
    return t - (2.30753 + 0.27061 * t) / (1 + t * (0.99229 + 0.04481 * t))


@outline
def compute_error_bound_factor(max_miss_rate: float, z_score: float) -> float:
    """Return how many standard errors to subtract from estimates so as to rescore all but that share of hits.

    `z_score` is the mean distance of hits from the threshold, in standard errors. It protects most of them.
    """
    return _invert_normal_tail(max_miss_rate * (1 + 2 * min(z_score, 4.0)))
