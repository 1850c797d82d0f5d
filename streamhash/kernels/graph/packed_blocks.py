"""Blocks of 32 int8 residuals, and their dot products with four quantized queries.

Rows and queries are taken relative to a list's centroid, scaled to a fixed norm and rounded at random. A
dot product then fits 16 bits, and its rounding error is a sum of independent, bounded terms. By Hoeffding's
inequality, the error exceeds `error_bound_factor` error units with a probability of at most
exp(-error_bound_factor^2 / 8), for any data.

A block is a header, followed by columns i and i + dimension / 2 of every row, for each i below dimension / 2.
"""

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from streamhash.kernels.intrinsics import (
    I32,
    Lowering,
    bitcast_to_float,
    bitcast_to_int,
    call_function,
    get_address,
    has_cpu_feature,
    lower,
    make_pointer,
)
from streamhash.kernels.jit import Bytes1, Floats1, Floats2, Longs1, OutBytes2, inline, kernel
from streamhash.kernels.simd import I16x32, Vector, VectorType, load, reinterpret, splat

BLOCK_ROWS = 32
TILE_QUERIES = 4
# Byte offsets in the header, which starts with a 64-bit mask of the searchable rows.
BIASES_OFFSET = 64  # int16: cancels the 128 that is added to each query value
ERROR_UNITS_OFFSET = 128  # int16
STEPS_OFFSET = 192  # float32: the quantization step
SQUARED_NORMS_OFFSET = 320  # float32
HEADER_BYTES = 448
NORM_SHRINK_FACTOR = np.float32(1 - 1e-5)  # covers the float32 rounding error of a squared norm
# With these limits, no sum of two byte products saturates, and no dot product overflows.
_QUERY_NORM = 124.0
_ROW_NORM = 240.0
_MAX_ROW_VALUE = 62.0
_MIN_STEP = np.float32(1e-30)
_I32x16 = VectorType(types.int32, 16)


def create_dither(dimension: int) -> np.ndarray:
    """Return float32 (2, dimension): what is added to rows and to queries before they are rounded down."""
    return (128 + np.random.default_rng(dimension).random((2, dimension))).astype(np.float32)


@inline
def compute_residual(vector: np.ndarray, centroid: np.ndarray, residual: np.ndarray) -> np.float32:
    """Write `vector - centroid` to `residual`, and return its squared norm."""
    squared_norm = np.float32(0)
    for i in range(len(residual)):
        residual[i] = vector[i] - centroid[i]
        squared_norm += residual[i] * residual[i]
    return squared_norm


@kernel
def pack_blocks(
    vectors: Floats2,
    is_searchable: Bytes1,
    list_ids: Longs1,
    centroids: Floats2,
    dither: Floats1,
    blocks: OutBytes2,
) -> None:
    """Fill the zeroed `blocks` from 32 `vectors` each. Block b belongs to the list `list_ids[b]`."""
    dimension = vectors.shape[1]
    half = dimension // 2
    residual = np.empty(dimension, np.float32)
    pairs = np.empty(half, np.int16)
    upper_residual, upper_dither = residual[half:], dither[half:]
    for row in range(len(vectors)):
        if not is_searchable[row]:
            continue
        block_index, lane = divmod(row, BLOCK_ROWS)
        block = get_address(blocks[block_index])
        squared_norm = compute_residual(vectors[row], centroids[list_ids[block_index]], residual)
        max_bits = 0
        for i in range(dimension):
            max_bits = max(max_bits, bitcast_to_int(residual[i]) & 0x7FFFFFFF)
        step = max(np.sqrt(squared_norm) / _ROW_NORM, bitcast_to_float(max_bits) / _MAX_ROW_VALUE, _MIN_STEP)
        scale = np.float32(1 / step)
        total = np.int16(0)
        for i in range(half):
            low = np.int32(residual[i] * scale + dither[i]) - 128
            high = np.int32(upper_residual[i] * scale + upper_dither[i]) - 128
            pairs[i] = (low & 0xFF) | (high << 8)
            total = np.int16(total + low + high)
        lane_pairs = make_pointer(block + HEADER_BYTES + 2 * lane, np.int16)
        for i in range(half):
            lane_pairs[i * BLOCK_ROWS] = pairs[i]
        error_unit = np.ceil(np.sqrt(squared_norm / step**2 + _QUERY_NORM**2 + dimension / 4) / 4)
        make_pointer(block, np.int64)[0] |= 1 << lane
        make_pointer(block + BIASES_OFFSET, np.int16)[lane] = -128 * total
        make_pointer(block + ERROR_UNITS_OFFSET, np.int16)[lane] = error_unit
        make_pointer(block + STEPS_OFFSET, np.float32)[lane] = step
        make_pointer(block + SQUARED_NORMS_OFFSET, np.float32)[lane] = squared_norm * NORM_SHRINK_FACTOR


@inline
def quantize_query(
    residual: np.ndarray, squared_norm: np.float32, dither: np.ndarray, words: np.ndarray
) -> np.float32:
    """Write each pair of columns twice into an int32 of `words`, and return twice the quantization step."""
    step = max(np.sqrt(squared_norm) * np.float32(1 / _QUERY_NORM), _MIN_STEP)
    scale = np.float32(1) / step
    upper_residual, upper_dither = residual[len(words) :], dither[len(words) :]
    for i in range(len(words)):
        low = np.int32(residual[i] * scale + dither[i])
        high = np.int32(upper_residual[i] * scale + upper_dither[i])
        pair = low | (high << 8)
        words[i] = pair | (pair << 16)
    return step + step


def _emit_byte_pair_products(builder: ir.IRBuilder, unsigned: ir.Value, signed: ir.Value) -> ir.Value:
    shorts = unsigned.type
    if not has_cpu_feature("avx2"):
        eight, low_byte = shorts([8] * 32), shorts([0xFF] * 32)
        lows = builder.mul(builder.and_(unsigned, low_byte), builder.ashr(builder.shl(signed, eight), eight))
        return builder.add(lows, builder.mul(builder.lshr(unsigned, eight), builder.ashr(signed, eight)))
    half_type = ir.VectorType(shorts.element, 16)
    byte_type = ir.VectorType(ir.IntType(8), 32)
    halves = []
    for start in (0, 16):
        lanes = ir.VectorType(I32, 16)(list(range(start, start + 16)))
        operands = [
            builder.bitcast(builder.shuffle_vector(x, x, lanes), byte_type) for x in (unsigned, signed)
        ]
        halves.append(call_function(builder, "llvm.x86.avx2.pmadd.ub.sw", half_type, operands))
    return builder.shuffle_vector(*halves, ir.VectorType(I32, 32)(list(range(32))))


@intrinsic
def _multiply_byte_pairs(_: object, unsigned: VectorType, signed: VectorType) -> Lowering:
    """Treat each int16 lane as two bytes, and return the dot product of each pair of lanes."""
    return lower(I16x32(I16x32, I16x32), _emit_byte_pair_products)


@inline
def multiply_block(block: int, words: np.ndarray, error_bound_factor: int) -> tuple[Vector, ...]:
    """Return upper bounds of the quantized dot products of the rows at `block` with each of four queries."""
    error_bounds = load(I16x32, block + ERROR_UNITS_OFFSET) * error_bound_factor
    first = second = third = fourth = load(I16x32, block + BIASES_OFFSET) + error_bounds
    for i in range(words.shape[1]):
        pairs = load(I16x32, block + HEADER_BYTES + 2 * BLOCK_ROWS * i)
        first += _multiply_byte_pairs(reinterpret(I16x32, splat(_I32x16, words[0, i])), pairs)
        second += _multiply_byte_pairs(reinterpret(I16x32, splat(_I32x16, words[1, i])), pairs)
        third += _multiply_byte_pairs(reinterpret(I16x32, splat(_I32x16, words[2, i])), pairs)
        fourth += _multiply_byte_pairs(reinterpret(I16x32, splat(_I32x16, words[3, i])), pairs)
    return first, second, third, fourth
