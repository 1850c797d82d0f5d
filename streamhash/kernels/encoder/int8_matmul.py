"""Matrix multiplication on block-quantized int8 operands, for the linear layers of image encoders.

Each block of 64 consecutive values has its own scale, so an outlier costs precision only in its block and
no calibration data is needed. A uint8 x int8 multiplication sums adjacent pairs of products into int16
lanes. Those lanes accumulate over a whole block before they are widened, which takes two instructions per
vector of products where the usual int32 accumulation takes three.

The lanes cannot overflow. A lane receives 32 products: those at positions 0 and 1 modulo 4 (the even half
of the block) or 2 and 3 (the odd half). The scales bound the L2 norm of each half, and by the
Cauchy-Schwarz inequality the lane's sum is at most (210 + 2.9) x (150 + 2.9) < 2**15, rounding included.
Intermediate sums may wrap, which is harmless in modular arithmetic.
"""

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from streamhash.kernels.intrinsics import (
    I32,
    Lowering,
    call_function,
    get_address,
    has_cpu_feature,
    lower,
    make_pointer,
)
from streamhash.kernels.jit import Bytes2, Floats1, Floats2, OutBytes2, OutFloats2, inline, kernel
from streamhash.kernels.simd import (
    F32x8,
    I32x8,
    U8x8,
    Vector,
    VectorType,
    convert,
    load,
    maximum,
    multiply_pairs,
    reduce_max,
    reduce_sum,
    reinterpret,
    splat,
    store,
)

BLOCK_SIZE = 64
TILE_ROWS = 6  # 6 x 2 accumulators, 2 weight vectors and 2 temporaries fill the 16 AVX2 registers
VECTOR_BYTES = 64 if has_cpu_feature("avx512bw") else 32
PANEL_COLUMNS = VECTOR_BYTES // 2  # two vectors, with 4 weights of each output column
_STEP_BYTES = 2 * VECTOR_BYTES
_STEP_COUNT = BLOCK_SIZE // 4
# A packed block holds the weights of each step, then the zero-point corrections, then the scales.
_CORRECTION_OFFSET = _STEP_COUNT * _STEP_BYTES
_SCALE_OFFSET = _CORRECTION_OFFSET + _STEP_BYTES
_PACKED_BLOCK_BYTES = _SCALE_OFFSET + _STEP_BYTES
# A tile block holds one block of each of TILE_ROWS rows, then their scales, so one register addresses all.
_TILE_SCALE_OFFSET = TILE_ROWS * BLOCK_SIZE
_TILE_BLOCK_BYTES = _TILE_SCALE_OFFSET + 32
_ZERO_POINT = 128
_MAX_INPUT, _MAX_INPUT_NORM = 127.0, 210.0
_MAX_WEIGHT, _MAX_WEIGHT_NORM = 64.0, 150.0  # 2 x 255 x 64 < 2**15, so no pair of products saturates
_EVEN_HALF_MASK = np.array([1, 1, 0, 0, 1, 1, 0, 0], np.float32)
_INT16_ONES = 0x0001_0001

_Bytes = VectorType(types.uint8, VECTOR_BYTES)
_Shorts = VectorType(types.int16, VECTOR_BYTES // 2)
_Ints = VectorType(types.int32, VECTOR_BYTES // 4)
_Floats = VectorType(types.float32, VECTOR_BYTES // 4)
type _SumPair = tuple[Vector, Vector]  # the int16 sums of one row, for both vectors of a panel


class QuantizedWeights:
    """The weights (output_count, input_count) and bias of a linear layer, packed for `multiply`."""

    def __init__(self, weights: np.ndarray, bias: np.ndarray) -> None:
        output_count, input_count = weights.shape
        assert is_supported_shape(output_count, input_count)
        panel_bytes = input_count // BLOCK_SIZE * _PACKED_BLOCK_BYTES
        self._bias = bias
        self._panels = allocate_aligned(output_count // PANEL_COLUMNS, panel_bytes)
        _pack_weights(_quantize(weights, _MAX_WEIGHT, _MAX_WEIGHT_NORM), self._panels)

    def multiply(self, inputs: np.ndarray) -> np.ndarray:
        """Return `inputs @ weights.T + bias` for C-ordered float32 `inputs`."""
        tiles = _quantize(inputs, _MAX_INPUT, _MAX_INPUT_NORM)
        outputs = allocate_aligned(len(tiles) * TILE_ROWS, self._bias.nbytes).view(np.float32)
        _multiply_panels(tiles, self._panels, self._bias, allocate_aligned(TILE_ROWS, _STEP_BYTES), outputs)
        return outputs[: len(inputs)]


def is_supported_shape(output_count: int, input_count: int) -> bool:
    return output_count % PANEL_COLUMNS == 0 and input_count % BLOCK_SIZE == 0


def allocate_aligned(row_count: int, row_bytes: int) -> np.ndarray:
    buffer = np.empty(row_count * row_bytes + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    return buffer[start : start + row_count * row_bytes].reshape(row_count, row_bytes)


def _quantize(values: np.ndarray, max_magnitude: float, max_norm: float) -> np.ndarray:
    """Return one row of tile blocks per TILE_ROWS rows, with uint8 values around the zero point."""
    tiles = allocate_aligned(-(-len(values) // TILE_ROWS), values.shape[1] // BLOCK_SIZE * _TILE_BLOCK_BYTES)
    tiles[-1] = 0  # the padding rows
    _quantize_blocks(values, max_magnitude, max_norm, _EVEN_HALF_MASK, tiles)
    return tiles


@inline
def _locate_block(tiles: Bytes2, row: int, block: int) -> tuple[int, int]:
    """Return the addresses of a block's values and of its scale."""
    address = get_address(tiles) + row // TILE_ROWS * tiles.shape[1] + block * _TILE_BLOCK_BYTES
    return address + row % TILE_ROWS * BLOCK_SIZE, address + _TILE_SCALE_OFFSET + row % TILE_ROWS * 4


@kernel
def _quantize_blocks(
    values: Floats2, max_magnitude: float, max_norm: float, even_half_mask: Floats1, tiles: OutBytes2
) -> None:
    is_even = load(F32x8, get_address(even_half_mask))
    magnitude_weight = np.float32(max_magnitude**-2)
    norm_weight = np.float32(max_norm**-2)
    for row in range(len(values)):
        for block in range(values.shape[1] // BLOCK_SIZE):
            source = get_address(values) + 4 * (row * values.shape[1] + block * BLOCK_SIZE)
            square_sums = splat(F32x8, 0)
            max_squares = splat(F32x8, 0)
            for offset in range(0, BLOCK_SIZE, 8):
                vector = load(F32x8, source + 4 * offset)
                square_sums += vector * vector
                max_squares = maximum(max_squares, vector * vector)
            even_sum = reduce_sum(square_sums * is_even)
            odd_sum = reduce_sum(square_sums) - even_sum
            squared_scale = max(
                reduce_max(max_squares) * magnitude_weight, max(even_sum, odd_sum) * norm_weight
            )
            # The second term is 0 unless the block has a NaN or an infinity, which must reach the output.
            scale = np.sqrt(squared_scale) + np.float32(0) * odd_sum
            inverse_scale = np.float32(1) / scale if scale > 0 else np.float32(0)
            target, scale_address = _locate_block(tiles, row, block)
            make_pointer(scale_address, np.float32)[0] = scale
            for offset in range(0, BLOCK_SIZE, 8):
                shifted = load(F32x8, source + 4 * offset) * inverse_scale + (_ZERO_POINT + 0.5)
                store(target + offset, convert(U8x8, convert(I32x8, shifted)))


@kernel
def _pack_weights(tiles: Bytes2, panels: OutBytes2) -> None:
    for column in range(len(panels) * PANEL_COLUMNS):
        panel_address = get_address(panels) + column // PANEL_COLUMNS * panels.shape[1]
        for block in range(panels.shape[1] // _PACKED_BLOCK_BYTES):
            source, scale_address = _locate_block(tiles, column, block)
            target = panel_address + block * _PACKED_BLOCK_BYTES + 4 * (column % PANEL_COLUMNS)
            even_sum = odd_sum = -2 * _STEP_COUNT * _ZERO_POINT
            for step in range(_STEP_COUNT):
                word = np.int64(make_pointer(source, np.uint32)[step])
                make_pointer(target + step * _STEP_BYTES, np.uint32)[0] = word ^ 0x8080_8080  # to int8
                even_sum += (word & 0xFF) + (word >> 8 & 0xFF)
                odd_sum += (word >> 16 & 0xFF) + (word >> 24)
            corrections = make_pointer(target + _CORRECTION_OFFSET, np.int16)
            corrections[0] = -_ZERO_POINT * even_sum
            corrections[1] = -_ZERO_POINT * odd_sum
            make_pointer(target + _SCALE_OFFSET, np.float32)[0] = make_pointer(scale_address, np.float32)[0]


@intrinsic
def _multiply_byte_pairs(_: object, unsigned: VectorType, signed: VectorType) -> Lowering:
    """Multiply uint8 by int8 lanes, and sum adjacent products into int16 lanes (x86 `pmaddubsw`)."""

    def emit(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
        if has_cpu_feature("avx2"):
            name = "llvm.x86.avx2.pmadd.ub.sw" if VECTOR_BYTES == 32 else "llvm.x86.avx512.pmaddubs.w.512"
            return call_function(
                builder, name, ir.VectorType(ir.IntType(16), VECTOR_BYTES // 2), [left, right]
            )
        wide_type = ir.VectorType(ir.IntType(16), VECTOR_BYTES)
        products = builder.mul(builder.zext(left, wide_type), builder.sext(right, wide_type))
        index_type = ir.VectorType(I32, VECTOR_BYTES // 2)
        indices = (ir.Constant(index_type, list(range(first, VECTOR_BYTES, 2))) for first in (0, 1))
        return builder.add(*(builder.shuffle_vector(products, products, index) for index in indices))

    return lower(_Shorts(unsigned, signed), emit)


@inline
def _accumulate_step(sums: _SumPair, input_address: int, weights_address: int) -> _SumPair:
    """Add the products of 4 inputs of one row with their weights in each column of the panel."""
    inputs = reinterpret(_Bytes, splat(_Ints, make_pointer(input_address, np.int32)[0]))
    return (
        sums[0] + _multiply_byte_pairs(inputs, load(_Bytes, weights_address)),
        sums[1] + _multiply_byte_pairs(inputs, load(_Bytes, weights_address + VECTOR_BYTES)),
    )


@inline
def _add_scaled_sums(sums: _SumPair, input_scale: float, scales_address: int, output_address: int) -> None:
    """Widen one row's int16 sums, apply both scales, and add the result to the output."""
    ones = splat(_Ints, _INT16_ONES)
    for half in range(2):
        offset = half * VECTOR_BYTES
        products = convert(_Floats, multiply_pairs(reinterpret(_Ints, sums[half]), ones))
        scaled = products * load(_Floats, scales_address + offset) * input_scale
        store(output_address + offset, load(_Floats, output_address + offset) + scaled)


@inline
def _multiply_block(inputs: int, weights: int, totals: int) -> None:
    """Add the product of the tile block and the packed block at these addresses to the float32 `totals`."""
    corrections = weights + _CORRECTION_OFFSET
    sums0 = (load(_Shorts, corrections), load(_Shorts, corrections + VECTOR_BYTES))
    sums1 = sums2 = sums3 = sums4 = sums5 = sums0
    for step in range(_STEP_COUNT):
        step_inputs = inputs + 4 * step
        step_weights = weights + step * _STEP_BYTES
        sums0 = _accumulate_step(sums0, step_inputs, step_weights)
        sums1 = _accumulate_step(sums1, step_inputs + BLOCK_SIZE, step_weights)
        sums2 = _accumulate_step(sums2, step_inputs + 2 * BLOCK_SIZE, step_weights)
        sums3 = _accumulate_step(sums3, step_inputs + 3 * BLOCK_SIZE, step_weights)
        sums4 = _accumulate_step(sums4, step_inputs + 4 * BLOCK_SIZE, step_weights)
        sums5 = _accumulate_step(sums5, step_inputs + 5 * BLOCK_SIZE, step_weights)
    input_scales = make_pointer(inputs + _TILE_SCALE_OFFSET, np.float32)
    weight_scales = weights + _SCALE_OFFSET
    _add_scaled_sums(sums0, input_scales[0], weight_scales, totals)
    _add_scaled_sums(sums1, input_scales[1], weight_scales, totals + _STEP_BYTES)
    _add_scaled_sums(sums2, input_scales[2], weight_scales, totals + 2 * _STEP_BYTES)
    _add_scaled_sums(sums3, input_scales[3], weight_scales, totals + 3 * _STEP_BYTES)
    _add_scaled_sums(sums4, input_scales[4], weight_scales, totals + 4 * _STEP_BYTES)
    _add_scaled_sums(sums5, input_scales[5], weight_scales, totals + 5 * _STEP_BYTES)


@inline
def _copy_tile(source: int, source_stride: int, target: int, target_stride: int) -> None:
    for row in range(TILE_ROWS):
        for offset in range(0, _STEP_BYTES, VECTOR_BYTES):
            store(target + row * target_stride + offset, load(_Floats, source + row * source_stride + offset))


@kernel
def _multiply_panels(
    tiles: Bytes2, panels: Bytes2, bias: Floats1, scratch: OutBytes2, outputs: OutFloats2
) -> None:
    totals = get_address(scratch)
    output_stride = 4 * outputs.shape[1]
    for panel in range(len(panels)):
        weights = get_address(panels) + panel * panels.shape[1]
        for tile in range(len(tiles)):
            inputs = get_address(tiles) + tile * tiles.shape[1]
            _copy_tile(get_address(bias) + panel * _STEP_BYTES, 0, totals, _STEP_BYTES)
            for block in range(tiles.shape[1] // _TILE_BLOCK_BYTES):
                _multiply_block(
                    inputs + block * _TILE_BLOCK_BYTES, weights + block * _PACKED_BLOCK_BYTES, totals
                )
            output = get_address(outputs) + tile * TILE_ROWS * output_stride + panel * _STEP_BYTES
            _copy_tile(totals, _STEP_BYTES, output, output_stride)
