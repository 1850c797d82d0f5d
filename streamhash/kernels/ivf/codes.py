"""One-bit codes of residuals, and the inner products that are estimated from them.

Let r be a residual and v the query's residual, both randomly rotated. Then

    v.r  ~  f v.sign(r),      f = |r|^2 / sum |r_i|

is unbiased, with a standard error of about 0.6 f |v| on any data (the RaBitQ estimator of Gao and Long).

A *plane* holds the signs of 32 residuals, as 32 bytes of nibbles for each 8 dimensions. v.sign(r) is summed
for all 32 at once by looking the nibbles up in 16-byte tables that are built from v.

A *block* is a plane, 32 factor words (an additive term in the high half and f in the low half, both
bfloat16), and 32 payload words. An unused lane has a NaN additive term, which fails every comparison.
"""

import numpy as np
from numba.extending import register_jitable

from streamhash.kernels.intrinsics import (
    bitcast_to_float,
    bitcast_to_int,
    get_address,
    make_pointer,
    prefetch,
)
from streamhash.kernels.jit import inline, outline
from streamhash.kernels.simd import (
    SHUFFLE_BYTES,
    F32x32,
    I8x32,
    I16x32,
    I32x32,
    I64x4,
    ShuffleVector,
    U8x32,
    U16x16,
    Vector,
    add_halves,
    concatenate,
    convert,
    fold_lanes,
    load,
    mask_less_equal,
    maximum,
    reduce_max,
    reduce_sum,
    reinterpret,
    shuffle_bytes,
    splat,
    store,
)

LANE_COUNT = 32
LANE_BYTES = 4 * LANE_COUNT  # one 32-bit word per lane
ERROR_FACTOR = 1.22  # the standard error of 2 v.r is this times f |v|
_CHUNK_DIMENSIONS = 64  # their table entries can be summed in one byte
_MAX_LEVEL = 7  # v is rounded to -7..7, so that half a chunk sums to at most 8 * 4 * 7
_MAX_SUM = 32_000  # of the levels of a query, which must fit in 16 bits
_UNUSED_FACTORS = 0x7FC00000

# Each half of a table is built from 16 bytes: the positive parts of 8 levels, then their negative parts.
_NEGATION_MASK = np.tile(np.repeat(np.array([0, -1], np.int8), 8), 2)
_TERM_INDICES = np.array(
    [[4 * (i // 16) + bit + (0 if i >> bit & 1 else 8) for i in range(32)] for bit in range(4)], np.uint8
)


def pad_dimension(dimension: int) -> int:
    return dimension + -dimension % _CHUNK_DIMENSIONS


@register_jitable
def get_block_size(padded_dimension: int) -> int:
    return 4 * padded_dimension + 2 * LANE_BYTES


@outline
def multiply_matrices(left: int, row_count: int, column_count: int, right: int, out: int) -> None:
    """Set out (row_count, 32) = left (row_count, column_count) @ right (column_count, 32)."""
    factors = make_pointer(left, np.float32)
    for row in range(0, row_count, 2):
        next_row = min(row + 1, row_count - 1)
        first = second = splat(F32x32, 0)
        for column in range(column_count):
            term = load(F32x32, right + LANE_BYTES * column)
            first += term * factors[row * column_count + column]
            second += term * factors[next_row * column_count + column]
        store(out + LANE_BYTES * row, first)
        store(out + LANE_BYTES * next_row, second)


@outline
def rotate_vector(
    vector: int, origin: int, rotation: int, padded_dimension: int, out: int, scratch: int
) -> None:
    """Write the randomly rotated `vector - origin` to `out`, which may be `vector`.

    `rotation` holds random signs, then two orthogonal matrices, `right` and `left`. The result is
    left @ X @ right, with the vector reshaped to 32 columns, at a tenth of the cost of a dense rotation.
    """
    for offset in range(0, 4 * padded_dimension, LANE_BYTES):
        centered = load(F32x32, vector + offset) - load(F32x32, origin + offset)
        store(out + offset, centered * load(F32x32, rotation + offset))
    row_count = padded_dimension >> 5
    right = rotation + 4 * padded_dimension
    multiply_matrices(out, row_count, 32, right, scratch)
    multiply_matrices(right + 32 * LANE_BYTES, row_count, row_count, scratch, out)


@inline
def compute_squared_l2(first: int, second: int, padded_dimension: int) -> float:
    sums = splat(F32x32, 0)
    for offset in range(0, 4 * padded_dimension, LANE_BYTES):
        difference = load(F32x32, first + offset) - load(F32x32, second + offset)
        sums += difference * difference
    return reduce_sum(sums)


@inline
def compute_dot_product(first: int, second: int, padded_dimension: int) -> float:
    sums = splat(F32x32, 0)
    for offset in range(0, 4 * padded_dimension, LANE_BYTES):
        sums += load(F32x32, first + offset) * load(F32x32, second + offset)
    return reduce_sum(sums)


@inline
def compute_signs(values: Vector) -> Vector:
    """Return +1 or -1 for each float lane, by its sign bit."""
    return reinterpret(F32x32, reinterpret(I32x32, values) & -0x80000000 | 0x3F800000)


@outline
def write_signs(residual: int, padded_dimension: int, plane: int, lane: int) -> None:
    """Write the signs of a residual to one lane of a zeroed plane."""
    # Widening separates even bytes from odd ones, so lanes are interleaved to come back in order.
    column = make_pointer(plane + 2 * (lane & 7) + (lane >> 3 & 1), np.uint8)
    shift = 4 * (lane >> 4)
    for offset in range(0, 4 * padded_dimension, LANE_BYTES):
        is_positive = ~mask_less_equal(compute_signs(load(F32x32, residual + offset)), 0)
        for nibble in range(8):
            column[offset + 16 * nibble] |= (is_positive >> 4 * nibble & 15) << shift


@inline
def _round_to_bfloat16(value: float) -> int:
    return (bitcast_to_int(np.float32(value)) + 0x8000) & 0xFFFF0000


@inline
def clear_block(block: int, padded_dimension: int) -> None:
    """Mark every lane of a zeroed block as unused."""
    store(block + 4 * padded_dimension, splat(I32x32, _UNUSED_FACTORS))


@outline
def encode_residual(
    residual: int, sign_source: int, shift: int, padded_dimension: int, block: int, lane: int
) -> None:
    """Encode r = x - shift in one lane, for estimates of |v - x|^2 - |v - shift|^2 from the tables of v.

    The code is the signs of `sign_source`, which is r or a small perturbation of it.
    """
    squares = magnitudes = shift_products = splat(F32x32, 0)
    for offset in range(0, 4 * padded_dimension, LANE_BYTES):
        values = load(F32x32, residual + offset)
        signs = compute_signs(load(F32x32, sign_source + offset))
        squares += values * values
        magnitudes += values * signs
        shift_products += load(F32x32, shift + offset) * signs
    squared_norm = reduce_sum(squares)
    factor_bits = _round_to_bfloat16(squared_norm / reduce_sum(magnitudes) if squared_norm > 0 else 0)
    additive_term = squared_norm + 2 * bitcast_to_float(factor_bits) * reduce_sum(shift_products)
    factors = make_pointer(block + 4 * padded_dimension, np.int32)
    factors[lane] = _round_to_bfloat16(additive_term) | factor_bits >> 16
    write_signs(sign_source, padded_dimension, block, lane)


@outline
def build_tables(
    point: int, center: int, squared_norm: float, padded_dimension: int, tables: int
) -> tuple[float, float]:
    """Fill 5 * padded_dimension bytes at `tables` for v = point - center, with |v|^2 = `squared_norm`.

    Return (slope, intercept): a lane whose table entries sum to s has 2 v.sign(r) = slope * s + intercept.
    """
    magnitudes = splat(F32x32, 0)
    for offset in range(0, 4 * padded_dimension, LANE_BYTES):
        values = load(F32x32, point + offset) - load(F32x32, center + offset)
        magnitudes = maximum(reinterpret(F32x32, reinterpret(I32x32, values) & 0x7FFFFFFF), magnitudes)
    step = max(
        reduce_max(magnitudes) * np.float32(1 / (_MAX_LEVEL + 0.45)),
        np.sqrt(squared_norm) * np.sqrt(np.float32(padded_dimension)) * np.float32(1 / _MAX_SUM),
        np.float32(1e-30),
    )
    inverse_step = np.float32(1) / step
    quantized = tables + 4 * padded_dimension
    level_sums = splat(I16x32, 0)
    for column in range(0, padded_dimension, 32):
        values = load(F32x32, point + 4 * column) - load(F32x32, center + 4 * column)
        levels = convert(I8x32, convert(I32x32, values * inverse_step + (_MAX_LEVEL + 0.5))) - _MAX_LEVEL
        store(quantized + column, levels)
        level_sums += convert(I16x32, maximum(levels, splat(I8x32, 0) - levels))
    negation_mask = load(I8x32, get_address(_NEGATION_MASK))
    term_indices = get_address(_TERM_INDICES)
    for group in range(padded_dimension >> 3):
        levels = reinterpret(I8x32, splat(I64x4, make_pointer(quantized, np.int64)[group]))
        parts = reinterpret(U8x32, maximum((levels ^ negation_mask) - negation_mask, 0))
        table = shuffle_bytes(parts, load(U8x32, term_indices))
        for bit in range(1, 4):
            table += shuffle_bytes(parts, load(U8x32, term_indices + 32 * bit))
        store(tables + 32 * group, table)
    return np.float32(4) * step, np.float32(-2) * step * np.float32(reduce_sum(level_sums) & 0xFFFF)


@inline
def sum_plane(plane: int, next_plane: int, padded_dimension: int, tables: int) -> Vector:
    """Return the sum of each lane's table entries, and prefetch `next_plane` with the 128 bytes after it."""
    low_sums = low_odd_sums = high_sums = high_odd_sums = splat(U16x16, 0)
    for chunk in range(0, 4 * padded_dimension, 4 * _CHUNK_DIMENSIONS):
        low = high = splat(ShuffleVector, 0)
        for step in range(4 * _CHUNK_DIMENSIONS // SHUFFLE_BYTES):
            offset = chunk + SHUFFLE_BYTES * step
            if SHUFFLE_BYTES * step % 64 == 0:
                prefetch(next_plane + offset)
            nibbles = load(ShuffleVector, plane + offset)
            table = load(ShuffleVector, tables + offset)
            low += shuffle_bytes(table, nibbles & 15)
            high += shuffle_bytes(table, nibbles >> 4)
        low_pairs = reinterpret(U16x16, fold_lanes(U8x32, low))
        high_pairs = reinterpret(U16x16, fold_lanes(U8x32, high))
        low_sums += low_pairs
        low_odd_sums += low_pairs >> 8
        high_sums += high_pairs
        high_odd_sums += high_pairs >> 8
    prefetch(next_plane + 4 * padded_dimension)
    prefetch(next_plane + 4 * padded_dimension + 64)
    low_lanes = add_halves(low_sums - (low_odd_sums << 8), low_odd_sums)
    high_lanes = add_halves(high_sums - (high_odd_sums << 8), high_odd_sums)
    return convert(F32x32, concatenate(low_lanes, high_lanes))


@inline
def load_factors(block: int, padded_dimension: int) -> tuple[Vector, Vector]:
    """Return a block's additive terms and its factors f."""
    words = load(I32x32, block + 4 * padded_dimension)
    return reinterpret(F32x32, words & -0x10000), reinterpret(F32x32, words << 16)
