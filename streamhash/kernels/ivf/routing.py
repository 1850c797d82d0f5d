"""Choosing the lists that a query probes, and scoring their leaves.

Centroids are encoded like rows, as residuals from the segment's origin. Their estimates bound the score of
every list from below, and a centroid is read only once its bound comes within the score limit.
"""

import numpy as np

from streamhash.kernels.flat.rows import COSINE, INNER_PRODUCT, prefetch_range, request_pages
from streamhash.kernels.intrinsics import get_address, make_pointer, popcount
from streamhash.kernels.ivf.codes import (
    ERROR_FACTOR,
    LANE_BYTES,
    LANE_COUNT,
    build_tables,
    compute_dot_product,
    compute_squared_l2,
    get_block_size,
    load_factors,
    rotate_vector,
    sum_plane,
)
from streamhash.kernels.ivf.encoding import (
    BIASES,
    HEADER_PLANES,
    RADII,
    RADIUS_WEIGHT,
    SCALES,
    SQUARED_NORMS,
    get_header_size,
)
from streamhash.kernels.ivf.state import ProbedHeader, SearchState, SegmentRecord
from streamhash.kernels.ivf.termination import find_score_limit, get_max_score, select_scores
from streamhash.kernels.jit import inline, outline
from streamhash.kernels.records import get_record
from streamhash.kernels.simd import (
    F32x32,
    Vector,
    load,
    mask_less_equal,
    maximum,
    minimum,
    reduce_min,
    reduce_sum,
    splat,
    store,
)

_CENTROID_ERROR_BOUND = 1.0  # standard errors; a centroid beyond it is probed late, not lost
_INNER_PRODUCT_RADIUS_WEIGHT = 0.27  # of |q| * radius: a wide cluster can hold a larger product
_NOISE_SUPPRESSION = 0.88  # the fraction of the error variance that is removed along a query direction
_ROTATION_ERROR = 1e-6  # relative to the norm of the rotated vector
_MIN_MEASURED_COUNT = 8
_PREFETCH_BYTES = 4096


@inline
def get_segment(state: SearchState, segment_index: int) -> SegmentRecord:
    return get_record(SegmentRecord, state.segments, segment_index)


@inline
def _get_point(state: SearchState, segment_index: int) -> int:
    return state.points + 4 * state.padded_dimension * segment_index


@inline
def _add_radius_term(state: SearchState, bases: Vector, radii: Vector) -> Vector:
    """Works on scalars too."""
    if state.uses_inner_product:
        return bases - radii * (np.float32(_INNER_PRODUCT_RADIUS_WEIGHT) * state.query_norm)
    return bases + radii * radii * np.float32(RADIUS_WEIGHT)


@outline
def _bound_segment_lists(state: SearchState, segment_index: int) -> float:
    """Rotate the query for a segment, and bound the score of each of its lists. Return the lowest bound."""
    segment = get_segment(state, segment_index)
    padded_dimension = state.padded_dimension
    query = get_address(state.scorer.query)
    point = _get_point(state, segment_index)
    origin = state.zeros if state.uses_inner_product else segment.origin
    rotate_vector(query, origin, segment.rotation, padded_dimension, point, state.scratch)
    base = squared_norm = compute_dot_product(point, point, padded_dimension)
    tables = state.root_tables + 5 * padded_dimension * segment_index
    slope, intercept = build_tables(point, state.zeros, squared_norm, padded_dimension, tables)
    if state.uses_inner_product:
        base = np.float32(2 * (state.scorer.metric == COSINE))
        base -= np.float32(2) * compute_dot_product(query, segment.origin, padded_dimension)
        state.origin_terms[segment_index] = base
        state.root_slopes[segment_index] = slope
        state.root_intercepts[segment_index] = intercept
        shaped_part = np.float32(0)
        for index in range(segment.direction_count):
            direction = segment.directions + 4 * padded_dimension * index
            shaped_part += compute_dot_product(point, direction, padded_dimension) ** 2
        state.noisy_squared_norms[segment_index] = squared_norm - _NOISE_SUPPRESSION * shaped_part
    else:
        state.rounding_error = max(state.rounding_error, _ROTATION_ERROR * np.sqrt(squared_norm))
    intercept += np.float32(_CENTROID_ERROR_BOUND * ERROR_FACTOR) * np.sqrt(squared_norm)
    additive_weight = np.float32(not state.uses_inner_product)
    block_size = get_block_size(padded_dimension)
    out = get_address(state.unmeasured.scores) + 4 * segment.first_list
    minima = splat(F32x32, np.inf)
    for index in range((segment.list_count + 31) >> 5):
        block = segment.centroid_blocks + index * block_size
        products = sum_plane(block, block + 2 * block_size, padded_dimension, tables) * slope + intercept
        additive_terms, factors = load_factors(block, padded_dimension)
        bases = additive_terms * additive_weight + base - factors * products
        bounds = _add_radius_term(state, bases, load(F32x32, block + block_size - LANE_BYTES))
        store(out + LANE_BYTES * index, bounds)
        minima = minimum(bounds, minima)
    return reduce_min(minima)


@inline
def bound_lists(state: SearchState) -> None:
    """Choose how to estimate the query's scores, and bound the score of every list."""
    state.uses_inner_product = state.scorer.metric == INNER_PRODUCT
    while True:
        state.rounding_error = 0
        lowest_bound = np.float32(np.inf)
        for segment_index in range(state.segment_count):
            lowest_bound = min(lowest_bound, _bound_segment_lists(state, segment_index))
        # Errors are proportional to |q - centroid| in one mode and to |q| = 1 in the other.
        if state.uses_inner_product or state.scorer.metric != COSINE or lowest_bound <= 1:
            return
        state.uses_inner_product = True


@inline
def _locate_list(state: SearchState, list_number: int) -> tuple[int, int]:
    """Return the segment index of a list, and its index within that segment."""
    segment_index = np.int64(state.segment_of_block[list_number >> 5])
    return segment_index, list_number - get_segment(state, segment_index).first_list


@inline
def _get_list_radius(state: SearchState, segment: SegmentRecord, list_index: int) -> float:
    block_end = segment.centroid_blocks + ((list_index >> 5) + 1) * get_block_size(state.padded_dimension)
    return make_pointer(block_end - LANE_BYTES, np.float32)[list_index & 31]


@outline
def _measure_lists(state: SearchState, limit: float) -> int:
    """Compute the exact score of the lists whose bound is within `limit`. Return their count."""
    unmeasured, lists = state.unmeasured, state.lists
    unmeasured.center = limit  # and its budget is always 0
    max_count = _MIN_MEASURED_COUNT + 3 * unmeasured.visited_count
    count = select_scores(state, unmeasured, find_score_limit(unmeasured, max_count))
    centroid_size = 4 * state.padded_dimension
    for index in range(count):
        segment_index, list_index = _locate_list(state, state.selected[index])
        segment = get_segment(state, segment_index)
        centroid = segment.centroids + centroid_size * list_index
        request_pages(state.scorer, segment.file, centroid, centroid_size)
        state.addresses[index] = centroid
    lead = 1 + _PREFETCH_BYTES // centroid_size
    for index in range(-lead, count):
        if index + lead < count:
            prefetch_range(state.addresses[index + lead], centroid_size)
        if index < 0:
            continue
        segment_index, list_index = _locate_list(state, state.selected[index])
        point, centroid = _get_point(state, segment_index), state.addresses[index]
        if state.uses_inner_product:
            product = compute_dot_product(point, centroid, state.padded_dimension)
            base = state.origin_terms[segment_index] - np.float32(2) * product
        else:
            base = compute_squared_l2(point, centroid, state.padded_dimension)
        radius = _get_list_radius(state, get_segment(state, segment_index), list_index)
        lists.scores[lists.count] = _add_radius_term(state, base, radius)
        state.list_bases[lists.count] = base
        state.list_indices[lists.count] = state.selected[index]
        lists.count += 1
    store(get_address(lists.scores) + 4 * lists.count, splat(F32x32, np.nan))
    return count


@inline
def _score_leaves(
    state: SearchState, header: ProbedHeader, list_base: float, leaf_count: int, next_header: int
) -> None:
    """Add the first `leaf_count` leaves of a header, at most 32, to the frontier."""
    padded_dimension = state.padded_dimension
    plane_size = 4 * padded_dimension
    sums = splat(F32x32, 0)
    for offset in range(0, HEADER_PLANES * plane_size, plane_size):
        sums += sums + sum_plane(
            header.address + offset, next_header + offset, padded_dimension, header.tables
        )
    prefetch_range(next_header + HEADER_PLANES * plane_size + LANE_BYTES, 3 * LANE_BYTES)
    factors = header.address + HEADER_PLANES * plane_size
    products = (sums * header.slope + np.float32(2**HEADER_PLANES - 1) * header.intercept) * load(
        F32x32, factors + SCALES
    )
    squared_norms = load(F32x32, factors + SQUARED_NORMS)
    bases = splat(F32x32, list_base) - products
    if state.uses_inner_product:
        scores = _add_radius_term(state, bases, load(F32x32, factors + RADII))
    else:
        bases += squared_norms
        scores = bases + load(F32x32, factors + BIASES)
    store(get_address(state.leaf_bases) + 4 * state.leaves.count, bases)
    store(get_address(state.leaves.scores) + 4 * state.leaves.count, scores)
    # The header may not be verified yet, so it cannot be trusted to mark its own unused lanes.
    unused_scores = get_address(state.leaves.scores) + 4 * (state.leaves.count + min(leaf_count, LANE_COUNT))
    store(unused_scores, splat(F32x32, np.nan))
    state.leaves.count += LANE_COUNT
    projections = products / squared_norms * products  # NaN in unused lanes
    state.projection_sum += np.float32(0.25) * reduce_sum(maximum(projections, splat(F32x32, 0)))
    state.projection_count += popcount(mask_less_equal(projections, np.inf))


@outline
def probe_lists(state: SearchState) -> int:
    """Run one round: score the leaves of the next lists. Return 0 if the termination rule adds none."""
    lists = state.lists
    max_count = 2 + lists.visited_count + lists.visited_count // 2
    limit = find_score_limit(lists, max_count)
    measured_count = _measure_lists(state, get_max_score(lists) if limit == -np.inf else limit)
    if measured_count:
        limit = find_score_limit(lists, max_count)
    first_rank = lists.visited_count
    count = select_scores(state, lists, limit)
    padded_dimension = state.padded_dimension
    header_size, block_size = get_header_size(padded_dimension), get_block_size(padded_dimension)
    for index in range(count):
        segment_index, list_index = _locate_list(state, state.list_indices[state.selected[index]])
        segment = get_segment(state, segment_index)
        address = segment.list_data + segment.list_offsets[list_index]
        request_pages(
            state.scorer, segment.file, address, ((segment.leaf_counts[list_index] + 31) >> 5) * header_size
        )
        state.addresses[index] = state.addresses[index + 1] = address
    if count:
        prefetch_range(state.addresses[0], header_size)
    for index in range(count):
        segment_index, list_index = _locate_list(state, state.list_indices[state.selected[index]])
        segment = get_segment(state, segment_index)
        base = state.list_bases[state.selected[index]]
        if state.uses_inner_product:
            tables = state.root_tables + 5 * padded_dimension * segment_index
            slope, intercept = state.root_slopes[segment_index], state.root_intercepts[segment_index]
        else:
            tables = state.tables + 4 * padded_dimension * (first_rank + index)
            centroid = segment.centroids + 4 * padded_dimension * list_index
            slope, intercept = build_tables(
                _get_point(state, segment_index), centroid, base, padded_dimension, tables
            )
        header_count = (segment.leaf_counts[list_index] + 31) >> 5
        address = state.addresses[index]
        for header_index in range(header_count):
            header = get_record(ProbedHeader, state.headers, state.leaves.count >> 5)
            header.address = address + header_index * header_size
            header.first_leaf = address + header_count * header_size + LANE_COUNT * header_index * block_size
            header.segment_index = segment_index
            header.tables = tables
            header.slope = slope
            header.intercept = intercept
            header.list_score = state.selected_scores[index]
            header.list_rank = first_rank + 0.5 * (count + 1)
            header.list_radius = _get_list_radius(state, segment, list_index)
            is_last = header_index + 1 == header_count
            next_header = state.addresses[index + 1] if is_last else header.address + header_size
            leaf_count = segment.leaf_counts[list_index] - LANE_COUNT * header_index
            _score_leaves(state, header, base, leaf_count, next_header)
    return count + measured_count
