"""The inverted-list search, fused from routing to rescoring so that Python costs nothing per query.

A query runs in rounds of growing size. Each round probes more lists, scans the best leaves of all probed
lists and rescores the likely hits. The termination rule then uses those hits to size the next round.
"""

import numpy as np

from streamhash.kernels.flat.rows import (
    INCOMPLETE,
    INNER_PRODUCT,
    INVALID_QUERY,
    L2,
    convert_to_score,
    prefetch_range,
    request_pages,
    set_query,
)
from streamhash.kernels.heap import ADDRESS_MASK, EMPTY_KEY, unpack_float_distance
from streamhash.kernels.intrinsics import get_address, make_pointer, prefetch
from streamhash.kernels.ivf.candidates import filter_candidates, rescore_likely_hits, rescore_within_bound
from streamhash.kernels.ivf.codes import (
    ERROR_FACTOR,
    LANE_BYTES,
    compute_squared_l2,
    get_block_size,
    load_factors,
    sum_plane,
)
from streamhash.kernels.ivf.encoding import HEADER_PLANES, MEAN_LEAF_ROWS, RADII, SQUARED_NORMS
from streamhash.kernels.ivf.routing import bound_lists, get_segment, probe_lists
from streamhash.kernels.ivf.state import (
    CANDIDATE_CAPACITY,
    LISTS_PROBED,
    ROWS_RESCORED,
    ROWS_SCANNED,
    CandidateLeaf,
    ProbedHeader,
    SearchParameters,
    SearchState,
)
from streamhash.kernels.ivf.termination import (
    compute_error_bound_factor,
    find_score_limit,
    select_scores,
    update_budgets,
)
from streamhash.kernels.jit import Floats2, OutLongs1, OutLongs2, inline, kernel, outline
from streamhash.kernels.records import get_record
from streamhash.kernels.simd import mask_less_equal, store

_PREFETCH_BYTES = 4096
_MIN_SINGLE_PASS_Z_SCORE = 1.0  # below it, a first pass lowers the threshold enough to repay its cost
_MIN_SQUARED_QUERY_NORM = 1e-20  # below it, inner-product estimates underflow
_QUERY_ROUNDING = 0.144  # rounding v adds a standard error of this * slope * |x| to 2 v.x
_FACTOR_PER_RADIUS = 1.25  # f is about this * |r| / sqrt(dimension)


@inline
def _get_header(state: SearchState, leaf_index: int) -> ProbedHeader:
    return get_record(ProbedHeader, state.headers, leaf_index >> 5)


@inline
def _scan_leaf(state: SearchState, parameters: SearchParameters, index: int, rank: float, lead: int) -> None:
    """Estimate the rows of selected leaf `index`, and keep it if any of them may be a hit."""
    padded_dimension = state.padded_dimension
    leaf_index = np.int64(state.selected[index])
    header = _get_header(state, leaf_index)
    block, next_block = state.addresses[index], state.addresses[index + lead]
    base = state.leaf_bases[leaf_index]

    # A row's standard error is about f * error_slope + error_intercept.
    leaf_factors = header.address + HEADER_PLANES * 4 * padded_dimension + 4 * (leaf_index & 31)
    radius = make_pointer(leaf_factors + RADII, np.float32)[0]
    rounding = np.float32(_QUERY_ROUNDING) * header.slope
    leaf_error = rounding * np.sqrt(make_pointer(leaf_factors + SQUARED_NORMS, np.float32)[0])
    squared_norm = state.noisy_squared_norms[header.segment_index] if state.uses_inner_product else abs(base)
    error_slope = np.sqrt(
        np.float32(ERROR_FACTOR**2) * squared_norm + rounding * rounding * np.float32(padded_dimension)
    )
    row_error = (
        error_slope * radius * (np.float32(_FACTOR_PER_RADIUS) / np.sqrt(np.float32(padded_dimension)))
    )
    error_intercept = leaf_error * (leaf_error / (row_error + row_error + leaf_error + np.float32(1e-37)))

    products = sum_plane(block, next_block, padded_dimension, header.tables) * header.slope + header.intercept
    additive_terms, factors = load_factors(block, padded_dimension)
    estimates = additive_terms * np.float32(not state.uses_inner_product) + base - factors * products
    errors = factors * error_slope + error_intercept
    lanes = mask_less_equal(estimates - errors * state.error_bound_factor, state.threshold)
    if parameters.is_filtered:
        prefetch_range(next_block + 4 * padded_dimension + LANE_BYTES, LANE_BYTES)
    # The candidate is written even if no lane passes, which costs less than a mispredicted branch.
    candidate_index = state.candidate_count
    store(get_address(state.estimates) + LANE_BYTES * candidate_index, estimates)
    store(get_address(state.errors) + LANE_BYTES * candidate_index, errors)
    candidate = get_record(CandidateLeaf, state.candidates, candidate_index)
    candidate.entry_ids = block + 4 * padded_dimension + LANE_BYTES
    candidate.segment_index = header.segment_index
    prefetch(candidate.entry_ids if lanes & 0xFFFF else block)
    prefetch(candidate.entry_ids + 64 if lanes >> 16 else block)
    if parameters.is_filtered and lanes and not filter_candidates(state, candidate_index, lanes):
        state.empty_leaf_count += 1
        return
    evidence = candidate.evidence
    evidence.leaf_score = state.selected_scores[index]
    evidence.leaf_rank = rank
    evidence.leaf_radius = radius
    evidence.leaf_error = leaf_error
    evidence.list_score = header.list_score
    evidence.list_rank = header.list_rank
    evidence.list_radius = header.list_radius
    evidence.row_error = row_error + error_intercept
    state.candidate_count += lanes != 0


@outline
def _scan_leaves(state: SearchState, parameters: SearchParameters) -> int:
    """Run one round: scan the next leaves and rescore their likely hits. Return the number scanned."""
    leaves = state.leaves
    first_rank = leaves.visited_count
    count = select_scores(state, leaves, find_score_limit(leaves, 2 + state.hit_count // 8 + 2 * first_rank))
    if not count:
        return 0
    block_size = get_block_size(state.padded_dimension)
    lead = 1 + _PREFETCH_BYTES // block_size
    for index in range(count):
        header = _get_header(state, state.selected[index])
        block = header.first_leaf + (state.selected[index] & 31) * block_size
        state.addresses[index] = block
        request_pages(state.scorer, get_segment(state, header.segment_index).file, block, block_size)
        if index < lead:
            prefetch_range(block, block_size - LANE_BYTES)
    for index in range(count, count + lead):
        state.addresses[index] = state.addresses[count - 1]
    first_candidate = state.candidate_count
    for index in range(count):
        _scan_leaf(state, parameters, index, first_rank + 0.5 * (count + 1), lead)
        if state.candidate_count == CANDIDATE_CAPACITY:
            rescore_likely_hits(state, first_candidate)
            _rescore_remaining(state, parameters)
            first_candidate = 0
    if state.candidate_count > first_candidate:
        rescore_likely_hits(state, first_candidate)
    return count


@outline
def _rescore_remaining(state: SearchState, parameters: SearchParameters) -> None:
    """Rescore every waiting row that may still be a hit, which empties the candidate buffer."""
    z_score = 0.0
    if state.threshold < np.inf and state.mean_row_error > 0:
        for index in range(state.hit_count):
            z_score += state.threshold - convert_to_score(
                state.scorer, unpack_float_distance(state.hits[index])
            )
        z_score /= state.hit_count * state.mean_row_error
    error_bound_factor = np.float32(compute_error_bound_factor(parameters.max_rescoring_miss_rate, z_score))
    if z_score < _MIN_SINGLE_PASS_Z_SCORE:
        rescore_within_bound(state, 0, np.float32(0.4) * error_bound_factor)
    rescore_within_bound(state, 0, error_bound_factor)
    state.candidate_count = 0


@inline
def _reset_query(state: SearchState, parameters: SearchParameters) -> None:
    for index in range(state.hit_count):
        state.hits[index] = EMPTY_KEY - ADDRESS_MASK + state.hit_count - 1 - index
    state.threshold = np.inf
    state.unmeasured.visited_count = 0
    for frontier in (state.lists, state.leaves):
        frontier.count = frontier.visited_count = 0
        frontier.center = 0
        frontier.budget = np.inf
    state.candidate_count = state.empty_leaf_count = state.rescored_count = state.projection_count = 0
    state.projection_sum = state.mean_row_error = 0
    state.termination_factor = parameters.termination_factor
    if state.sample_squared_radius > 0:
        squared_distance = compute_squared_l2(
            get_address(state.scorer.query), state.sample_mean, state.padded_dimension
        )
        if squared_distance <= state.sample_squared_radius:
            state.termination_factor = parameters.sample_termination_factor


@inline
def _run_rounds(state: SearchState, parameters: SearchParameters) -> bool:
    """Search for the current query. Return False if an exhaustive search should take over."""
    bound_lists(state)
    while probe_lists(state) + _scan_leaves(state, parameters):
        if state.leaves.visited_count > parameters.max_leaf_count:
            return False
        if state.scorer.metric != INNER_PRODUCT and unpack_float_distance(state.hits[0]) == 0:
            return True
        if state.threshold < np.inf:
            update_budgets(state)
    _rescore_remaining(state, parameters)
    return not state.omits_zero_rows or unpack_float_distance(state.results[0]) < 1


@kernel
def search_lists(
    state_address: int, parameters_address: int, queries: Floats2, heaps: OutLongs2, counters: OutLongs1
) -> int:
    """Fill each query's heap from the segments, and add to the counters. Return the status.

    If the status has INCOMPLETE, the queries whose heaps are not full need an exhaustive search.
    """
    state = get_record(SearchState, state_address, 0)
    parameters = get_record(SearchParameters, parameters_address, 0)
    scorer = state.scorer
    scorer.status = 0
    state.error_bound_factor = compute_error_bound_factor(parameters.max_rescoring_miss_rate, 0.0)
    for query_index in range(len(queries)):
        heap = heaps[query_index]
        for index in range(len(heap)):
            heap[index] = EMPTY_KEY
        squared_norm = set_query(scorer, queries[query_index])
        if scorer.status & INVALID_QUERY:
            break
        state.query_norm = np.sqrt(squared_norm)
        _reset_query(state, parameters)
        state.results = make_pointer(get_address(heap), np.int64)
        state.result_count = len(heap)
        if (scorer.metric == L2 or squared_norm > _MIN_SQUARED_QUERY_NORM) and not _run_rounds(
            state, parameters
        ):
            heap[0] = EMPTY_KEY
        if heap[0] == EMPTY_KEY:
            scorer.status |= INCOMPLETE
        counters[LISTS_PROBED] += state.lists.visited_count
        counters[ROWS_SCANNED] += MEAN_LEAF_ROWS * state.leaves.visited_count
        counters[ROWS_RESCORED] += state.rescored_count
    return scorer.status
