"""Encodes and decodes the vectors of an index with `vector_bits`.

    vector = norm * (centroid + signs * inverse_rotation(scale * level(codes)))

The rotation is a Walsh-Hadamard transform, which makes the values of a residual nearly Gaussian. `level`
is an odd polynomial that approximates the Lloyd-Max quantizer of a Gaussian, so decoding needs no table.

A row is float32 `scale` and `norm`, an int32 centroid index, then the codes. Values come in blocks of 32,
each stored as one uint32 per bit of the codes, most significant first.

A codebook is float32: a header of 32 values, the signs, then the centroids, each padded to whole blocks.
"""

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from streamhash.kernels.intrinsics import I32, Lowering, get_address, lower, make_pointer
from streamhash.kernels.jit import (
    Bytes1,
    Bytes2,
    Floats1,
    Floats2,
    Longs1,
    OutBytes2,
    OutFloats1,
    OutFloats2,
    inline,
    kernel,
    outline,
)
from streamhash.kernels.simd import (
    F32x32,
    I32x32,
    U8x32,
    VectorType,
    convert,
    load,
    mask_less_equal,
    splat,
    store,
)

BLOCK_SIZE = 32
ROW_HEADER_BYTES = 12
BITS, BLOCK_COUNT, CENTROID_COUNT, LINEAR_TERM, CUBIC_TERM, QUINTIC_TERM = range(6)  # the codebook's header
CODE_TABLE_RANGE = 6.0  # the table of nearest codes spans this many standard deviations on each side
_BLOCK_BYTES = 4 * BLOCK_SIZE
_HADAMARD_GAIN = BLOCK_SIZE**-0.5


@intrinsic
def apply_hadamard(_: object, vector_type: VectorType) -> Lowering:
    """Return the Walsh-Hadamard transform of the lanes of a float vector, not normalized."""
    lanes = range(vector_type.count)

    def emit(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
        for stride in (1 << stage for stage in range(len(lanes).bit_length() - 1)):
            partner_lanes = ir.VectorType(I32, len(lanes))([lane ^ stride for lane in lanes])
            partners = builder.shuffle_vector(values, values, partner_lanes)
            signs = vector_type.vector([-1.0 if lane & stride else 1.0 for lane in lanes])
            values = builder.fadd(
                builder.fmul(values, signs, flags=["contract"]), partners, flags=["contract"]
            )
        return values

    return lower(vector_type(vector_type), emit)


@intrinsic
def expand_bits(_: object, word: types.Integer) -> Lowering:
    """Return 32 bytes: byte i is 255 if bit i of the uint32 `word` is set, and otherwise 0."""

    def emit(builder: ir.IRBuilder, word: ir.Value) -> ir.Value:
        return builder.sext(builder.bitcast(word, ir.VectorType(ir.IntType(1), 32)), U8x32.vector)

    return lower(U8x32(types.uint32), emit)


@inline
def _mix_blocks(values: int, block_count: int, stride: int) -> None:
    """Apply one orthogonal, self-inverse butterfly stage. A block without a partner is unchanged."""
    for block in range(block_count - stride):
        if not block & stride:
            first_address = values + _BLOCK_BYTES * block
            second_address = first_address + _BLOCK_BYTES * stride
            first = load(F32x32, first_address) * np.float32(0.5**0.5)
            second = load(F32x32, second_address) * np.float32(0.5**0.5)
            store(first_address, first + second)
            store(second_address, first - second)


@outline
def decode_quantized_row(codebook: int, row: int, output: int) -> None:
    """Write the row at address `row` to `output` as float32, padded to whole blocks with arbitrary values."""
    header = make_pointer(codebook, np.float32)
    bits = np.int64(header[BITS])
    block_count = np.int64(header[BLOCK_COUNT])
    scale = make_pointer(row, np.float32)[0] * np.float32(_HADAMARD_GAIN)
    linear, cubic, quintic = (
        scale * header[LINEAR_TERM],
        scale * header[CUBIC_TERM],
        scale * header[QUINTIC_TERM],
    )
    midpoint = np.float32(((1 << bits) - 1) / 2)
    planes = make_pointer(row + ROW_HEADER_BYTES, np.uint32)
    for block in range(block_count):
        codes = splat(U8x32, 0)
        for plane in range(block * bits, (block + 1) * bits):
            codes = codes + codes - expand_bits(planes[plane])
        centered = convert(F32x32, convert(I32x32, codes)) - midpoint
        squared = centered * centered
        levels = ((squared * quintic + cubic) * squared + linear) * centered
        store(output + _BLOCK_BYTES * block, apply_hadamard(levels))
    stride = 1
    while stride < block_count:
        _mix_blocks(output, block_count, stride)
        stride *= 2
    norm = make_pointer(row, np.float32)[1]
    # The row may not be verified yet, so its centroid index is clamped.
    centroid_index = min(np.int64(make_pointer(row, np.uint32)[2]), np.int64(header[CENTROID_COUNT]) - 1)
    signs = codebook + _BLOCK_BYTES
    centroid = signs + _BLOCK_BYTES * block_count * (1 + centroid_index)
    for offset in range(0, _BLOCK_BYTES * block_count, _BLOCK_BYTES):
        residual = load(F32x32, output + offset) * load(F32x32, signs + offset)
        store(output + offset, (residual + load(F32x32, centroid + offset)) * norm)


@kernel
def decode_rows(codebook: Floats1, rows: Bytes2, buffer: OutFloats1, vectors: OutFloats2) -> None:
    """`buffer` holds one padded row."""
    for index in range(len(rows)):
        decode_quantized_row(get_address(codebook), get_address(rows[index]), get_address(buffer))
        vector = vectors[index]
        for column in range(len(vector)):
            vector[column] = buffer[column]


@inline
def _rotate_residual(
    codebook: np.ndarray, vector: np.ndarray, centroid_index: int, buffer: np.ndarray
) -> None:
    signs = codebook[BLOCK_SIZE:]
    centroid = signs[len(buffer) * (1 + centroid_index) :]
    for column in range(len(vector)):
        buffer[column] = (vector[column] - centroid[column]) * signs[column]
    for column in range(len(vector), len(buffer)):
        buffer[column] = 0
    values = get_address(buffer)
    block_count = len(buffer) // BLOCK_SIZE
    stride = 1
    while 2 * stride < block_count:
        stride *= 2
    while stride:
        _mix_blocks(values, block_count, stride)
        stride //= 2
    for address in range(values, values + _BLOCK_BYTES * block_count, _BLOCK_BYTES):
        store(address, apply_hadamard(load(F32x32, address)) * np.float32(_HADAMARD_GAIN))


@kernel
def encode_rows(
    codebook: Floats1,
    levels: Floats1,
    code_table: Bytes1,
    vectors: Floats2,
    norms: Floats1,
    centroid_indices: Longs1,
    buffer: OutFloats1,
    rows: OutBytes2,
) -> None:
    """Fill `rows`. `vectors` are already divided by `norms`, and `buffer` holds one padded row."""
    bits = np.int64(codebook[BITS])
    table_center = len(code_table) / 2
    for index in range(len(rows)):
        _rotate_residual(codebook, vectors[index], centroid_indices[index], buffer)
        squared_norm = 0.0
        for column in range(len(buffer)):
            squared_norm += np.float64(buffer[column]) ** 2
        table_scale = table_center / CODE_TABLE_RANGE / max(np.sqrt(squared_norm / len(buffer)), 1e-300)
        product = 0.0
        for column in range(len(buffer)):
            value = np.float64(buffer[column])
            code = code_table[max(0, min(int(value * table_scale + table_center), len(code_table) - 1))]
            product += value * levels[code]
            buffer[column] = code
        row = get_address(rows[index])
        planes = make_pointer(row + ROW_HEADER_BYTES, np.uint32)
        for block in range(len(buffer) // BLOCK_SIZE):
            codes = convert(I32x32, load(F32x32, get_address(buffer) + _BLOCK_BYTES * block))
            for plane in range(bits):
                digits = convert(F32x32, codes >> (bits - 1 - plane) & 1)
                planes[block * bits + plane] = ~mask_less_equal(digits, 0)
        # As in RaBitQ, this scale makes the error orthogonal to the residual, and inner products unbiased.
        make_pointer(row, np.float32)[0] = squared_norm / product if product > 0 else 0
        make_pointer(row, np.float32)[1] = norms[index]
        make_pointer(row, np.int32)[2] = centroid_indices[index]
