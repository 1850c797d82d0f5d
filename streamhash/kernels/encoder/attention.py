"""Multi-head self-attention and GELU, which dominate once the linear layers run in int8.

Attention multiplies int16 operands with one scale per head. An int32 "pair" holds two consecutive values
along the summed axis, so one instruction does twice the work of a float32 multiplication.
"""

import math

import numpy as np
from numba import types

from streamhash.kernels.encoder.int8_matmul import PANEL_COLUMNS, TILE_ROWS, VECTOR_BYTES, allocate_aligned
from streamhash.kernels.intrinsics import get_address, make_pointer
from streamhash.kernels.jit import Floats2, OutFloats1, OutFloats2, OutInts2, inline, kernel
from streamhash.kernels.simd import (
    Vector,
    VectorType,
    convert,
    load,
    maximum,
    minimum,
    multiply_pairs,
    reduce_max,
    reduce_sum,
    reinterpret,
    splat,
    store,
)

LANE_COUNT = VECTOR_BYTES // 4
_PANEL_BYTES = 2 * VECTOR_BYTES
_Floats = VectorType(types.float32, LANE_COUNT)
_Ints = VectorType(types.int32, LANE_COUNT)
_Shorts = VectorType(types.int16, LANE_COUNT)
MAX_HEAD_SIZE = 128
_MAX_QUERY_LEVEL = 4095  # also of keys: MAX_HEAD_SIZE * 4095**2 < 2**31
_MAX_VALUE_LEVEL = 32_000  # also of probabilities, whose sum is 1
_LOG2_E = math.log2(math.e)
_LN_2 = math.log(2)
_EXPONENT_BIAS, _MANTISSA_BITS = 127, 23
_MAX_EXPONENT = 60.0  # keeps products of the results clear of subnormal numbers, which are slow

type _SumPair = tuple[Vector, Vector]


def is_supported_head_size(head_size: int) -> bool:
    return head_size % PANEL_COLUMNS == 0 and head_size <= MAX_HEAD_SIZE


def compute_attention(
    queries: np.ndarray, keys: np.ndarray, values: np.ndarray, scale: float, query_count: int
) -> np.ndarray:
    """Return softmax(scale * Q K^T) V for each head, for the first `query_count` tokens, and 0 for the rest.

    All arrays are C-ordered (batch, tokens, heads, head size), with a supported head size.
    """
    batch_size, token_count, _, head_size = queries.shape
    assert is_supported_head_size(head_size) and queries.shape == keys.shape == values.shape
    padded_count = -(-token_count // PANEL_COLUMNS) * PANEL_COLUMNS
    shapes = [
        (padded_count // PANEL_COLUMNS * head_size // 2, PANEL_COLUMNS),
        (padded_count // 2, head_size),
        (TILE_ROWS, max(padded_count, head_size) // 2),
        (TILE_ROWS, max(padded_count, head_size)),
    ]
    buffers = [
        allocate_aligned(row_count, 4 * column_count).view(np.int32) for row_count, column_count in shapes
    ]
    for buffer in buffers:
        buffer.fill(0)
    outputs = np.empty_like(queries)
    outputs[:, query_count:] = 0
    for image in range(batch_size):
        query_rows, key_rows, value_rows, output_rows = (
            array[image].reshape(token_count, -1) for array in (queries, keys, values, outputs)
        )
        _attend_to_tokens(
            query_rows, key_rows, value_rows, output_rows, scale * _LOG2_E, query_count, *buffers
        )
    return outputs


@inline
def _compute_exp2(exponents: Vector) -> Vector:
    """Return 2 ** exponents with a relative error under 1e-4, for exponents within _MAX_EXPONENT."""
    clamped = minimum(maximum(exponents, -_MAX_EXPONENT), _MAX_EXPONENT)
    biased = convert(_Ints, clamped + (_EXPONENT_BIAS + 0.5))
    x = (clamped - convert(_Floats, biased - _EXPONENT_BIAS)) * _LN_2
    series = (((x * (1 / 24) + 1 / 6) * x + 0.5) * x + 1) * x + 1
    return series * reinterpret(_Floats, biased << _MANTISSA_BITS)


@kernel
def apply_gelu(values: OutFloats1, linear: float, cubic: float) -> None:
    """Replace each x by x * sigmoid(linear * x + cubic * x**3). The length is a multiple of LANE_COUNT."""
    linear_factor = np.float32(-_LOG2_E * linear)
    cubic_factor = np.float32(-_LOG2_E * cubic)
    for offset in range(0, 4 * len(values), VECTOR_BYTES):
        x = load(_Floats, get_address(values) + offset)
        store(
            get_address(values) + offset, x / (_compute_exp2((x * x * cubic_factor + linear_factor) * x) + 1)
        )


@inline
def _accumulate_step(sums: _SumPair, left_address: int, right_address: int) -> _SumPair:
    pair = splat(_Ints, make_pointer(left_address, np.int32)[0])
    return (
        sums[0] + multiply_pairs(pair, load(_Ints, right_address)),
        sums[1] + multiply_pairs(pair, load(_Ints, right_address + VECTOR_BYTES)),
    )


@inline
def _store_sums(address: int, sums: _SumPair) -> None:
    store(address, sums[0])
    store(address + VECTOR_BYTES, sums[1])


@inline
def _multiply_tile(
    left: OutInts2, depth: int, right_address: int, right_stride: int, product: OutInts2, panel: int
) -> None:
    """Set one panel of `product` to `left[:, :depth]` times the `depth` rows of pairs at `right_address`."""
    sums0 = sums1 = sums2 = sums3 = sums4 = sums5 = (splat(_Ints, 0), splat(_Ints, 0))
    stride = 4 * left.shape[1]
    for step in range(depth):
        left_address = get_address(left) + 4 * step
        right_row = right_address + step * right_stride
        sums0 = _accumulate_step(sums0, left_address, right_row)
        sums1 = _accumulate_step(sums1, left_address + stride, right_row)
        sums2 = _accumulate_step(sums2, left_address + 2 * stride, right_row)
        sums3 = _accumulate_step(sums3, left_address + 3 * stride, right_row)
        sums4 = _accumulate_step(sums4, left_address + 4 * stride, right_row)
        sums5 = _accumulate_step(sums5, left_address + 5 * stride, right_row)
    address = get_address(product) + panel * _PANEL_BYTES
    product_stride = 4 * product.shape[1]
    _store_sums(address, sums0)
    _store_sums(address + product_stride, sums1)
    _store_sums(address + 2 * product_stride, sums2)
    _store_sums(address + 3 * product_stride, sums3)
    _store_sums(address + 4 * product_stride, sums4)
    _store_sums(address + 5 * product_stride, sums5)


@inline
def _find_max_magnitude(rows: Floats2, head: int, head_size: int) -> float:
    """Return the largest magnitude in one head's columns: at least 1e-15, and NaN if any is not finite."""
    max_squares = splat(_Floats, 1e-30)
    zeros = splat(_Floats, 0)
    for row in range(len(rows)):
        start = get_address(rows) + 4 * (row * rows.shape[1] + head * head_size)
        for address in range(start, start + 4 * head_size, VECTOR_BYTES):
            vector = load(_Floats, address)
            max_squares = maximum(max_squares, vector * vector)
            zeros += vector * 0
    return np.sqrt(reduce_max(max_squares)) + reduce_sum(zeros)


@inline
def _round_to_ints(values: Vector) -> Vector:
    """Round values within the int16 range. The offset makes truncation toward zero round to nearest."""
    return convert(_Ints, values + 32_768.5) - 32_768


@inline
def _quantize_row(source: int, factor: float, target: int, value_count: int) -> None:
    """Convert float32 values at `source` to int16 at `target`."""
    for index in range(0, value_count, LANE_COUNT):
        store(
            target + 2 * index, convert(_Shorts, _round_to_ints(load(_Floats, source + 4 * index) * factor))
        )


@inline
def _pack_keys(
    keys: Floats2, head: int, head_size: int, factor: float, scratch: OutInts2, panels: OutInts2
) -> None:
    """Transpose one head's keys into panels of PANEL_COLUMNS tokens."""
    pairs = make_pointer(get_address(scratch), np.int32)
    for token in range(len(keys)):
        source = get_address(keys) + 4 * (token * keys.shape[1] + head * head_size)
        _quantize_row(source, factor, get_address(scratch), head_size)
        panel = get_address(panels) + token // PANEL_COLUMNS * (head_size // 2) * _PANEL_BYTES
        column = make_pointer(panel + 4 * (token % PANEL_COLUMNS), np.int32)
        for index in range(head_size // 2):
            column[index * PANEL_COLUMNS] = pairs[index]


@inline
def _pack_values(values: Floats2, head: int, factor: float, pairs: OutInts2) -> None:
    """Interleave the values of consecutive tokens. An unpaired last token is repeated, and gets weight 0."""
    head_bytes = 4 * pairs.shape[1]
    for token in range(0, len(values), 2):
        first = get_address(values) + 4 * token * values.shape[1] + head * head_bytes
        second = first + (4 * values.shape[1] if token + 1 < len(values) else 0)
        for offset in range(0, head_bytes, VECTOR_BYTES):
            low = _round_to_ints(load(_Floats, first + offset) * factor) & 0xFFFF
            high = _round_to_ints(load(_Floats, second + offset) * factor) << 16
            store(get_address(pairs) + token // 2 * head_bytes + offset, low | high)


@inline
def _apply_softmax(scores: int, token_count: int, scale: float, probabilities: int) -> None:
    """Convert int32 `scores`, which are overwritten, to int16 `probabilities`. `scale` is for base 2."""
    padded_count = -(-token_count // LANE_COUNT) * LANE_COUNT
    stop = scores + 4 * padded_count
    for column in range(token_count, padded_count):
        make_pointer(scores, np.int32)[column] = -(2**31)
    maxima = convert(_Floats, load(_Ints, scores))
    for address in range(scores, stop, VECTOR_BYTES):
        maxima = maximum(maxima, convert(_Floats, load(_Ints, address)))
    max_score = reduce_max(maxima)
    for address in range(scores, stop, VECTOR_BYTES):
        store(address, _compute_exp2((convert(_Floats, load(_Ints, address)) - max_score) * scale))
    for column in range(token_count, padded_count):
        make_pointer(scores, np.int32)[column] = 0
    sums = splat(_Floats, 0)
    for address in range(scores, stop, VECTOR_BYTES):
        sums += load(_Floats, address)
    _quantize_row(scores, np.float32(_MAX_VALUE_LEVEL) / reduce_sum(sums), probabilities, padded_count)


@kernel
def _attend_to_tokens(
    queries: Floats2,
    keys: Floats2,
    values: Floats2,
    outputs: OutFloats2,
    scale: float,
    query_count: int,
    key_panels: OutInts2,
    value_pairs: OutInts2,
    left: OutInts2,
    product: OutInts2,
) -> None:
    """Run all heads of one image. The last four arrays are scratch space.

    For each tile of queries, `left` holds them and then their probabilities, and `product` holds their
    scores and then their results.
    """
    token_count, head_size = len(keys), value_pairs.shape[1]
    row_bytes, head_bytes = 4 * queries.shape[1], 4 * head_size
    left_stride, product_stride = 4 * left.shape[1], 4 * product.shape[1]
    for head in range(queries.shape[1] // head_size):
        query_factor = _MAX_QUERY_LEVEL / _find_max_magnitude(queries, head, head_size)
        key_factor = _MAX_QUERY_LEVEL / _find_max_magnitude(keys, head, head_size)
        value_factor = _MAX_VALUE_LEVEL / _find_max_magnitude(values, head, head_size)
        score_scale = scale / (query_factor * key_factor)
        output_scale = 1 / (value_factor * _MAX_VALUE_LEVEL) + 0 * score_scale  # NaN reaches the output
        _pack_keys(keys, head, head_size, key_factor, left, key_panels)
        _pack_values(values, head, value_factor, value_pairs)
        for first_row in range(0, query_count, TILE_ROWS):
            row_count = min(TILE_ROWS, query_count - first_row)
            tile_offset = first_row * row_bytes + head * head_bytes
            for row in range(row_count):
                source = get_address(queries) + tile_offset + row * row_bytes
                _quantize_row(source, query_factor, get_address(left) + row * left_stride, head_size)
            for panel in range(-(-token_count // PANEL_COLUMNS)):
                panel_address = get_address(key_panels) + panel * (head_size // 2) * _PANEL_BYTES
                _multiply_tile(left, head_size // 2, panel_address, _PANEL_BYTES, product, panel)
            for row in range(row_count):
                scores = get_address(product) + row * product_stride
                _apply_softmax(scores, token_count, score_scale, get_address(left) + row * left_stride)
            for panel in range(head_size // PANEL_COLUMNS):
                panel_address = get_address(value_pairs) + panel * _PANEL_BYTES
                _multiply_tile(left, (token_count + 1) // 2, panel_address, head_bytes, product, panel)
            for row in range(row_count):
                target = get_address(outputs) + tile_offset + row * row_bytes
                for offset in range(0, head_bytes, VECTOR_BYTES):
                    sums = load(_Ints, get_address(product) + row * product_stride + offset)
                    store(target + offset, convert(_Floats, sums) * output_scale)
