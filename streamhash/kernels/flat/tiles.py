"""Exhaustive search with an int16 prefilter.

Rows and queries are scaled to one norm and rounded to int16, whose products are twice as fast as those of
floats and need half the memory. The rounding error has a strict bound, so only the rows that could enter a
heap are read in full, and the result is exact.

A tile holds 32 rows: their float32 biases, their float32 steps, then their values, interleaved in pairs.
"""

import numpy as np

from streamhash.kernels.flat.rows import (
    COSINE,
    L2,
    Scorer,
    convert_to_score,
    decode_row,
    normalize_in_place,
    set_query,
)
from streamhash.kernels.flat.scan import decode_next_row, push_decoded_row, request_row_runs
from streamhash.kernels.heap import unpack_float_distance
from streamhash.kernels.intrinsics import count_trailing_zeros, get_address, make_pointer, popcount
from streamhash.kernels.jit import (
    Floats2,
    Ints2,
    Longs1,
    OutInts2,
    OutLongs1,
    OutLongs2,
    inline,
    kernel,
    outline,
)
from streamhash.kernels.records import get_record
from streamhash.kernels.simd import (
    F32x32,
    I16x32,
    I32x32,
    Vector,
    convert,
    load,
    mask_less_equal,
    multiply_pairs,
    splat,
    store,
)

TILE_ROWS = 32
_HEADER_WORDS = 2 * TILE_ROWS
_QUANTIZED_NORM = 32_000  # so that a value fits in 16 bits and a dot product in 32
_ROUNDING_OFFSET = _QUANTIZED_NORM + 100  # makes every value positive, so that truncation rounds down
_FLOAT_TOLERANCE = 2e-4  # covers the rounding of float32 itself, at the maximum dimension too
_MIN_NORM = 1e-15


def create_tiles(row_count: int, dimension: int) -> np.ndarray:
    """Return uninitialized, cache-aligned tiles for `row_count` rows."""
    shape = (-(-row_count // TILE_ROWS), _HEADER_WORDS + TILE_ROWS * ((dimension + 1) // 2))
    memory = np.empty(shape[0] * shape[1] + 16, np.int32)
    return memory[-memory.ctypes.data % 64 // 4 :][: shape[0] * shape[1]].reshape(shape)


@outline
def _quantize_vector(scorer: Scorer, vector: int, squared_norm: float, out: int) -> tuple[float, float]:
    """Write a padded vector as int16. Return a lower bound of its additive term in a score, and the step."""
    step = max(np.sqrt(squared_norm), _MIN_NORM) / _QUANTIZED_NORM
    for column in range(0, scorer.dimension, 32):
        shifted = load(F32x32, vector + 4 * column) * (1 / step) + (_ROUNDING_OFFSET + 0.5)
        store(out + 2 * column, convert(I16x32, convert(I32x32, shifted) - _ROUNDING_OFFSET))
    bias = squared_norm if scorer.metric == L2 else np.float64(scorer.metric == COSINE)
    return np.float32(bias * (1 - _FLOAT_TOLERANCE)), np.float32(step)


@kernel
def quantize_rows(scorer_address: int, row_references: Longs1, tiles: OutInts2) -> int:
    """Fill `tiles` with the referenced rows. Return the status."""
    scorer = get_record(Scorer, scorer_address, 0)
    scorer.status = 0
    request_row_runs(scorer, row_references)
    pairs = make_pointer(get_address(scorer.row), np.int32)  # quantized in place
    for index in range(len(row_references)):
        decode_next_row(scorer, row_references, index)
        squared_norm = normalize_in_place(scorer, scorer.row)
        tile = tiles[index >> 5]
        lane = index & 31
        header = make_pointer(get_address(tile), np.float32)
        bias, step = _quantize_vector(scorer, get_address(scorer.row), squared_norm, get_address(pairs))
        header[lane] = bias
        header[TILE_ROWS + lane] = step
        for pair in range((scorer.dimension + 1) >> 1):
            tile[_HEADER_WORDS + TILE_ROWS * pair + lane] = pairs[pair]
    return scorer.status


@inline
def _compute_products(
    tile: int, pair_count: int, first_query: int, second_query: int
) -> tuple[Vector, Vector]:
    first = second = splat(I32x32, 0)
    for pair in range(pair_count):
        values = load(I32x32, tile + 4 * (_HEADER_WORDS + TILE_ROWS * pair))
        first += multiply_pairs(values, splat(I32x32, make_pointer(first_query, np.int32)[pair]))
        second += multiply_pairs(values, splat(I32x32, make_pointer(second_query, np.int32)[pair]))
    return first, second


@outline
def _rescore_lanes(
    scorer: Scorer, row_references: np.ndarray, first: int, lanes: int, heap: np.ndarray
) -> None:
    while lanes:
        row_reference = row_references[first + count_trailing_zeros(lanes)]
        lanes &= lanes - 1
        decode_row(scorer, row_reference)
        push_decoded_row(scorer, row_reference, heap)


@kernel
def scan_tiles(
    scorer_address: int,
    row_references: Longs1,
    tiles: Ints2,
    queries: Floats2,
    heaps: OutLongs2,
    counters: OutLongs1,
) -> int:
    """Push the rows of `tiles` to every query's heap, and add to the counters. Return the status."""
    scorer = get_record(Scorer, scorer_address, 0)
    scorer.status = 0
    dimension, query_count = scorer.dimension, len(queries)
    padded_dimension = (dimension + 31) & -32
    # Per query: float32 values, int16 values, then its bias and step.
    prepared = np.zeros((query_count, 2 * padded_dimension), np.float32)
    original_query = scorer.query
    for query_index in range(query_count):
        scorer.query = make_pointer(get_address(prepared[query_index]), np.float32)
        squared_norm = set_query(scorer, queries[query_index])
        address = get_address(scorer.query)
        bias, step = _quantize_vector(scorer, address, squared_norm, address + 4 * padded_dimension)
        prepared[query_index, -2] = bias
        prepared[query_index, -1] = step
    max_error = int(
        1.05 * _QUANTIZED_NORM * np.sqrt(dimension) + dimension + _FLOAT_TOLERANCE * _QUANTIZED_NORM**2
    )
    stride = 8 * padded_dimension
    for tile_index in range(0 if scorer.status else len(tiles)):
        tile = get_address(tiles[tile_index])
        valid_lanes = (1 << min(TILE_ROWS, len(row_references) - TILE_ROWS * tile_index)) - 1
        for first in range(0, query_count, 2):
            second = min(first + 1, query_count - 1)
            quantized = get_address(prepared) + 4 * padded_dimension
            products = _compute_products(
                tile, (dimension + 1) >> 1, quantized + stride * first, quantized + stride * second
            )
            for query_index in range(first, second + 1):
                query = make_pointer(get_address(prepared) + stride * query_index, np.float32)
                bias, step = query[2 * padded_dimension - 2], query[2 * padded_dimension - 1]
                max_products = convert(
                    F32x32, (products[0] if query_index == first else products[1]) + max_error
                )
                bounds = (
                    load(F32x32, tile) + bias - max_products * load(F32x32, tile + 4 * TILE_ROWS) * (2 * step)
                )
                threshold = convert_to_score(scorer, unpack_float_distance(heaps[query_index, 0]))
                lanes = mask_less_equal(bounds, threshold) & valid_lanes
                if lanes:
                    scorer.query = query
                    counters[2] += popcount(lanes)
                    _rescore_lanes(scorer, row_references, TILE_ROWS * tile_index, lanes, heaps[query_index])
    scorer.query = original_query
    counters[1] += query_count * len(row_references)
    return scorer.status
