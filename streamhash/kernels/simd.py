"""SIMD vectors as Numba values: `load(F32x8, address) * 2` is eight products.

Operations are generic LLVM, which each target lowers to the registers that it has. The few that name an
x86 instruction have a portable equivalent with the same results.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from streamhash.kernels.intrinsics import I32, I64, Arguments, Lowering, call_function, has_cpu_feature, lower

type Vector = Any  # a value of a VectorType; it exists only in compiled code


class VectorType(types.Type):
    """The Numba type of `count` lanes of `dtype`."""

    def __init__(self, dtype: types.Number, count: int) -> None:
        self.dtype = dtype
        self.count = count
        self.is_float = isinstance(dtype, types.Float)
        super().__init__(f"{dtype}x{count}")

    @property
    def vector(self) -> ir.VectorType:
        return ir.VectorType(ir.FloatType() if self.is_float else ir.IntType(self.dtype.bitwidth), self.count)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, vector_type: VectorType) -> None:
        super().__init__(manager, vector_type, vector_type.vector)


type _Emitter = Callable[[ir.IRBuilder, VectorType, ir.Value, ir.Value], ir.Value]

F32x8 = VectorType(types.float32, 8)
F32x32 = VectorType(types.float32, 32)
I8x32 = VectorType(types.int8, 32)
U8x8 = VectorType(types.uint8, 8)
U8x32 = VectorType(types.uint8, 32)
I16x32 = VectorType(types.int16, 32)
U16x16 = VectorType(types.uint16, 16)
U16x32 = VectorType(types.uint16, 32)
I32x8 = VectorType(types.int32, 8)
I32x32 = VectorType(types.int32, 32)
I64x4 = VectorType(types.int64, 4)
SHUFFLE_BYTES = 64 if has_cpu_feature("avx512bw") else 32  # the width of one byte shuffle instruction
ShuffleVector = VectorType(types.uint8, SHUFFLE_BYTES)


def _emit_shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: Iterable[int]) -> ir.Value:
    """Select `lanes` of the concatenation of two vectors."""
    indices = list(lanes)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(indices)), indices))


def _emit_halves(builder: ir.IRBuilder, value: ir.Value) -> tuple[ir.Value, ir.Value]:
    half = value.type.count // 2
    low = _emit_shuffle(builder, value, value, range(half))
    return low, _emit_shuffle(builder, value, value, range(half, 2 * half))


def _emit_broadcast(
    context: BaseContext, builder: ir.IRBuilder, value: ir.Value, source: types.Type, target: VectorType
) -> ir.Value:
    if source == target:
        return value
    scalar = context.cast(builder, value, source, target.dtype)
    first_lane = builder.insert_element(target.vector(None), scalar, I32(0))
    return _emit_shuffle(builder, first_lane, first_lane, [0] * target.count)


def _emit_less(builder: ir.IRBuilder, vector_type: VectorType, left: ir.Value, right: ir.Value) -> ir.Value:
    if vector_type.is_float:
        return builder.fcmp_ordered("<", left, right)
    return (builder.icmp_signed if vector_type.dtype.signed else builder.icmp_unsigned)("<", left, right)


def _emit_minimum(builder: ir.IRBuilder, vector_type: VectorType, x: ir.Value, y: ir.Value) -> ir.Value:
    return builder.select(_emit_less(builder, vector_type, x, y), x, y)


def _emit_maximum(builder: ir.IRBuilder, vector_type: VectorType, x: ir.Value, y: ir.Value) -> ir.Value:
    return builder.select(_emit_less(builder, vector_type, y, x), x, y)


def _select_instruction(integer_name: str, float_name: str = "") -> _Emitter:
    def emit(builder: ir.IRBuilder, vector_type: VectorType, left: ir.Value, right: ir.Value) -> ir.Value:
        if vector_type.is_float:
            return getattr(builder, float_name)(left, right)
        return getattr(builder, integer_name)(left, right)

    return emit


def _define_operator(function: Callable[..., object], emit: _Emitter) -> None:
    """Implement `function(vector, vector or scalar)` lane by lane."""

    def infer_type(left: types.Type, right: types.Type) -> types.Type | None:
        is_supported = isinstance(left, VectorType) and (right == left or isinstance(right, types.Number))
        return left if is_supported else None

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Arguments
    ) -> ir.Value:
        vector_type, right_type = signature.args
        right = _emit_broadcast(context, builder, values[1], right_type, vector_type)
        return emit(builder, vector_type, values[0], right)

    type_callable(function)(lambda _context: infer_type)
    lower_builtin(function, VectorType, VectorType)(generate)
    lower_builtin(function, VectorType, types.Number)(generate)


def minimum(left: Vector, right: Vector) -> Vector:
    """Return the lane-wise minimum, or `right` where either is NaN. For compiled code only."""


def maximum(left: Vector, right: Vector) -> Vector:
    """Return the lane-wise maximum, or `right` where either is NaN. For compiled code only."""


_emit_add = _select_instruction("add", "fadd")
_define_operator(operator.add, _emit_add)
_define_operator(operator.iadd, _emit_add)
_define_operator(operator.sub, _select_instruction("sub", "fsub"))
_define_operator(operator.mul, _select_instruction("mul", "fmul"))
_define_operator(operator.truediv, _select_instruction("sdiv", "fdiv"))
_define_operator(operator.and_, _select_instruction("and_"))
_define_operator(operator.or_, _select_instruction("or_"))
_define_operator(operator.xor, _select_instruction("xor"))
_define_operator(operator.lshift, _select_instruction("shl"))
_define_operator(operator.rshift, _select_instruction("lshr"))
_define_operator(minimum, _emit_minimum)
_define_operator(maximum, _emit_maximum)


def _define_reduction(emit: _Emitter) -> Callable[[Vector], Any]:
    @intrinsic
    def reduce_lanes(_: object, vector_type: VectorType) -> Lowering:
        def emit_tree(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
            while value.type.count > 1:
                value = emit(builder, vector_type, *_emit_halves(builder, value))
            return builder.extract_element(value, I32(0))

        return lower(vector_type.dtype(vector_type), emit_tree)

    return reduce_lanes


reduce_sum = _define_reduction(_emit_add)
reduce_or = _define_reduction(_select_instruction("or_"))
reduce_min = _define_reduction(_emit_minimum)
reduce_max = _define_reduction(_emit_maximum)


@intrinsic
def splat(_: object, type_reference: types.TypeRef, scalar_type: types.Number) -> Lowering:
    """Return a vector with a scalar in every lane."""
    target = type_reference.instance_type

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Arguments) -> ir.Value:
        return _emit_broadcast(context, builder, values[1], scalar_type, target)

    return target(type_reference, scalar_type), generate


@intrinsic
def load(_: object, type_reference: types.TypeRef, address: types.Type) -> Lowering:
    target = type_reference.instance_type

    def emit(builder: ir.IRBuilder, _: ir.Value, address: ir.Value) -> ir.Value:
        return builder.load(builder.inttoptr(address, target.vector.as_pointer()), align=1, typ=target.vector)

    return lower(target(type_reference, types.int64), emit)


@intrinsic
def store(_: object, address: types.Type, vector_type: VectorType) -> Lowering:
    def emit(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
        builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)

    return lower(types.void(types.int64, vector_type), emit)


@intrinsic
def reinterpret(_: object, type_reference: types.TypeRef, source: VectorType) -> Lowering:
    """Return the same bits as another vector type."""
    target = type_reference.instance_type
    return lower(target(type_reference, source), lambda builder, _, x: builder.bitcast(x, target.vector))


@intrinsic
def convert(_: object, type_reference: types.TypeRef, source: VectorType) -> Lowering:
    """Return the same numbers in another type. Floats are truncated toward zero."""
    target = type_reference.instance_type
    if source.is_float:
        name = "fptosi"
    elif target.is_float:
        name = "sitofp" if source.dtype.signed else "uitofp"
    elif target.dtype.bitwidth < source.dtype.bitwidth:
        name = "trunc"
    else:
        name = "sext" if source.dtype.signed else "zext"
    return lower(
        target(type_reference, source), lambda builder, _, x: getattr(builder, name)(x, target.vector)
    )


@intrinsic
def widen_float16(_: object, source: VectorType) -> Lowering:
    """Convert uint16 lanes that hold finite float16 values to float32."""
    target = VectorType(types.float32, source.count)
    words = ir.VectorType(I32, source.count)

    def emit(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
        if has_cpu_feature("f16c") and has_cpu_feature("avx"):
            return builder.fpext(
                builder.bitcast(bits, ir.VectorType(ir.HalfType(), source.count)), target.vector
            )
        # Align the fields with those of float32; the product corrects the exponent bias, of subnormals too.
        shifted = builder.shl(builder.sext(bits, words), words([13] * source.count))
        fields = builder.and_(shifted, words([0x8FFFE000] * source.count))
        return builder.fmul(builder.bitcast(fields, target.vector), target.vector([2.0**112] * source.count))

    return lower(target(source), emit)


@intrinsic
def fold_lanes(_: object, type_reference: types.TypeRef, source: VectorType) -> Lowering:
    """Add the upper half of the lanes to the lower half until the vector has the requested type."""
    target = type_reference.instance_type

    def emit(builder: ir.IRBuilder, _: ir.Value, value: ir.Value) -> ir.Value:
        while value.type.count > target.count:
            value = _emit_add(builder, source, *_emit_halves(builder, value))
        return value

    return lower(target(type_reference, source), emit)


@intrinsic
def add_halves(_: object, first: VectorType, second: VectorType) -> Lowering:
    """Return the sum of the halves of `first`, followed by the sum of the halves of `second`."""
    half = first.count // 2
    low_lanes = [*range(half), *range(2 * half, 3 * half)]

    def emit(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
        lows = _emit_shuffle(builder, first, second, low_lanes)
        return builder.add(lows, _emit_shuffle(builder, first, second, [lane + half for lane in low_lanes]))

    return lower(first(first, first), emit)


@intrinsic
def concatenate(_: object, first: VectorType, second: VectorType) -> Lowering:
    target = VectorType(first.dtype, 2 * first.count)
    return lower(
        target(first, first), lambda builder, x, y: _emit_shuffle(builder, x, y, range(target.count))
    )


@intrinsic
def multiply_pairs(_: object, first: VectorType, second: VectorType) -> Lowering:
    """Treat each int32 lane as two int16 values, and return the dot product of each pair of lanes."""
    count = 2 * first.count

    def emit(builder: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
        shorts = [builder.bitcast(operand, ir.VectorType(ir.IntType(16), count)) for operand in operands]
        products = builder.mul(*(builder.sext(operand, ir.VectorType(I32, count)) for operand in shorts))
        return builder.add(*(_emit_shuffle(builder, products, products, range(i, count, 2)) for i in (0, 1)))

    return lower(first(first, first), emit)


@intrinsic
def mask_less_equal(_: object, left: VectorType, right: types.Type) -> Lowering:
    """Return an integer whose bit i is set if float lane i of `left` is at most `right`."""

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Arguments) -> ir.Value:
        passes = builder.fcmp_ordered(
            "<=", values[0], _emit_broadcast(context, builder, values[1], right, left)
        )
        return builder.zext(builder.bitcast(passes, ir.IntType(left.count)), I64)

    return types.int64(left, right), generate


@intrinsic
def shuffle_bytes(_: object, tables: VectorType, indices: VectorType) -> Lowering:
    """Look up each 16 bytes of `indices`, all below 16, in the corresponding 16 bytes of `tables`."""
    instruction = "llvm.x86.avx2.pshuf.b" if tables == U8x32 else "llvm.x86.avx512.pshuf.b.512"

    def emit(builder: ir.IRBuilder, tables: ir.Value, indices: ir.Value) -> ir.Value:
        if has_cpu_feature("avx2"):
            return call_function(builder, instruction, tables.type, [tables, indices])
        halves = []
        for table, index in zip(_emit_halves(builder, tables), _emit_halves(builder, indices), strict=True):
            half = table  # LLVM matches this pattern to one table instruction, on Arm too
            for lane in map(I32, range(16)):
                entry = builder.extract_element(table, builder.extract_element(index, lane))
                half = builder.insert_element(half, entry, lane)
            halves.append(half)
        return _emit_shuffle(builder, halves[0], halves[1], range(32))

    return lower(tables(tables, tables), emit)
