"""Rescoring the rows whose estimates may beat the threshold.

Candidates wait as whole leaves, so that the scan never handles a single row. Rows that are likely to be
hits are rescored after each round, which lowers the threshold. The others wait until it is final.
"""

import numpy as np

from streamhash.kernels.flat.rows import (
    ROW_INDEX_MASK,
    compute_distance,
    decode_row,
    get_row_address,
    get_shard,
    prefetch_row,
    request_rows,
)
from streamhash.kernels.heap import (
    ADDRESS_MASK,
    pack_float_key,
    replace_heap_top,
)
from streamhash.kernels.intrinsics import count_trailing_zeros, get_address, make_pointer, popcount
from streamhash.kernels.ivf.codes import LANE_BYTES, LANE_COUNT
from streamhash.kernels.ivf.routing import get_segment
from streamhash.kernels.ivf.state import CandidateLeaf, SearchState
from streamhash.kernels.ivf.termination import expand_lane_masks, update_threshold
from streamhash.kernels.jit import inline, outline
from streamhash.kernels.records import get_record, get_record_size
from streamhash.kernels.simd import (
    F32x8,
    F32x32,
    Vector,
    load,
    mask_less_equal,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    splat,
    store,
)

_LIKELY_ERROR_BOUND = -0.5  # an estimate this many standard errors below the threshold is rescored early
_CANDIDATE_BYTES = get_record_size(CandidateLeaf)
_PREFETCH_BYTES = 4096
_MAX_PREFETCH_ROWS = 16


@inline
def _get_row_reference(state: SearchState, candidate: CandidateLeaf, lane: int) -> int:
    """Return -1 if the entry's shard is gone, or if a corrupt entry points outside it."""
    segment = get_segment(state, candidate.segment_index)
    entry_id = np.int64(make_pointer(candidate.entry_ids, np.uint32)[lane])
    row_index = entry_id & ((1 << segment.row_bits) - 1)
    shard_index = np.int64(segment.shard_indices[min(entry_id >> segment.row_bits, segment.slot_count)])
    return (
        shard_index << 32 | row_index
        if row_index < get_shard(state.scorer, shard_index << 32).row_count
        else -1
    )


@outline
def filter_candidates(state: SearchState, candidate_index: int, lanes: int) -> int:
    """Reject those of a leaf's `lanes` that are deleted or not selected. Return the remaining lanes."""
    candidate = get_record(CandidateLeaf, state.candidates, candidate_index)
    selected_lanes = 0
    unchecked_lanes = lanes
    while unchecked_lanes:  # without a store or a branch on the bitmap, so that its cache misses overlap
        lane = count_trailing_zeros(unchecked_lanes)
        unchecked_lanes &= unchecked_lanes - 1
        row_reference = _get_row_reference(state, candidate, lane)
        if row_reference >= 0:
            mask = get_shard(state.scorer, row_reference).mask
            word = make_pointer(mask, np.int64)[(row_reference & ROW_INDEX_MASK) >> 6] if mask else -1
            selected_lanes |= (word >> (row_reference & 63) & 1) << lane
    rejected_lanes = lanes & ~selected_lanes if selected_lanes else 0
    while rejected_lanes:
        state.estimates[LANE_COUNT * candidate_index + count_trailing_zeros(rejected_lanes)] = np.nan
        rejected_lanes &= rejected_lanes - 1
    return selected_lanes


@outline
def _rescore_chosen(state: SearchState, count: int, error_bound_factor: float) -> None:
    """Rescore the first `count` of `state.rescore_queue`, except those now beyond the threshold."""
    scorer, rescore_queue, row_references = state.scorer, state.rescore_queue, state.row_references
    # Each step misses the cache, so the steps are separate loops in which the misses overlap.
    valid_count = 0
    for index in range(count):
        candidate = get_record(CandidateLeaf, state.candidates, rescore_queue[index] >> 5)
        row_reference = _get_row_reference(state, candidate, rescore_queue[index] & 31)
        rescore_queue[valid_count] = rescore_queue[index]
        row_references[valid_count] = row_reference
        valid_count += row_reference >= 0
    lead = min(_MAX_PREFETCH_ROWS, 2 + _PREFETCH_BYTES // (2 * scorer.dimension))
    for index in range(valid_count):
        if index < lead:
            prefetch_row(scorer, row_references[index])
        request_rows(
            scorer, get_shard(scorer, row_references[index]), row_references[index] & ROW_INDEX_MASK, 1
        )
    for index in range(valid_count):
        if index + lead < valid_count:
            prefetch_row(scorer, row_references[index + lead])
        bound = (
            state.estimates[rescore_queue[index]] - error_bound_factor * state.errors[rescore_queue[index]]
        )
        if bound > state.threshold:
            continue
        state.estimates[rescore_queue[index]] = np.nan
        state.rescored_count += 1
        decode_row(scorer, row_references[index])
        key = pack_float_key(compute_distance(scorer), get_row_address(scorer, row_references[index]))
        if key < state.results[0]:
            replace_heap_top(state.results, state.result_count, key)
        if key >> 32 < state.hits[0] >> 32:
            slot = state.hits[0] & ADDRESS_MASK
            replace_heap_top(state.hits, state.hit_count, key & ~ADDRESS_MASK | slot)
            evidence = load(F32x8, state.candidates + _CANDIDATE_BYTES * (rescore_queue[index] >> 5))
            store(state.hit_evidence + 32 * slot, evidence)
            update_threshold(state)


@inline
def _load_bounds(state: SearchState, candidate_index: int, error_bound_factor: float) -> Vector:
    estimates = load(F32x32, get_address(state.estimates) + LANE_BYTES * candidate_index)
    return (
        estimates
        - load(F32x32, get_address(state.errors) + LANE_BYTES * candidate_index) * error_bound_factor
    )


@outline
def _choose_rows(state: SearchState, first_candidate: int, error_bound_factor: float, limit: float) -> int:
    """Fill `state.rescore_queue` with the rows whose bound is within `limit`, and return their count."""
    mask_count = 0
    for candidate_index in range(first_candidate, state.candidate_count):
        lanes = mask_less_equal(_load_bounds(state, candidate_index, error_bound_factor), limit)
        state.lane_masks[mask_count] = LANE_COUNT * candidate_index << 32 | lanes
        mask_count += lanes != 0
    return expand_lane_masks(state, mask_count, state.rescore_queue)


@outline
def rescore_within_bound(state: SearchState, first_candidate: int, error_bound_factor: float) -> None:
    """Rescore the rows whose estimate, less that many standard errors, is within the threshold."""
    _rescore_chosen(
        state, _choose_rows(state, first_candidate, error_bound_factor, state.threshold), error_bound_factor
    )


@outline
def rescore_likely_hits(state: SearchState, first_candidate: int) -> None:
    """Rescore the rows that are more likely than not to be hits, starting with the best estimates."""
    error_bound_factor = np.float32(_LIKELY_ERROR_BOUND)
    limit = state.threshold
    count = _choose_rows(state, first_candidate, error_bound_factor, limit)
    max_count = state.hit_count + state.hit_count // 2
    if count <= max_count:
        _rescore_chosen(state, count, error_bound_factor)
        return
    # Bisect for a lower limit that leaves about as many rows as the heap holds.
    minima = splat(F32x32, np.inf)
    maxima = splat(F32x32, -np.inf)
    for candidate_index in range(first_candidate, state.candidate_count):
        bounds = _load_bounds(state, candidate_index, error_bound_factor)
        minima = minimum(bounds, minima)
        maxima = maximum(bounds, maxima)
    low, high = reduce_min(minima), min(limit, reduce_max(maxima))
    limit = low + np.float32(0.4) * (high - low)
    while low < limit < high:
        count = 0
        for candidate_index in range(first_candidate, state.candidate_count):
            count += popcount(
                mask_less_equal(_load_bounds(state, candidate_index, error_bound_factor), limit)
            )
        if count < state.hit_count:
            low = limit
        else:
            high = limit
            if count <= max_count:
                break
        limit = low + np.float32(0.4) * (high - low)
    _rescore_chosen(state, _choose_rows(state, first_candidate, error_bound_factor, high), error_bound_factor)
    rescore_within_bound(state, first_candidate, error_bound_factor)
