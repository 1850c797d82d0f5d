"""Scalar machine operations that Numba does not expose. All are portable LLVM."""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.codegen import get_host_cpu_features
from numba.core.typing import Signature
from numba.extending import intrinsic

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)

type Arguments = Sequence[ir.Value]
type Lowering = tuple[Signature, Callable[[BaseContext, ir.IRBuilder, Signature, Arguments], ir.Value | None]]


def lower(signature: Signature, emit: Callable[..., ir.Value | None]) -> Lowering:
    """Build the return value of an `@intrinsic` whose code is `emit(builder, *arguments)`."""
    return signature, lambda _context, builder, _signature, arguments: emit(builder, *arguments)


def call_function(builder: ir.IRBuilder, name: str, return_type: ir.Type, arguments: Arguments) -> ir.Value:
    """Emit a call to an LLVM intrinsic or a C library function."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def has_cpu_feature(name: str) -> bool:
    """Return whether kernels are compiled for an extension such as "avx2". Follows NUMBA_ENABLE_AVX."""
    features = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    return f"+{name}" in features.split(",")


@intrinsic
def make_pointer(_: object, address: types.Type, dtype: types.NumberClass) -> Lowering:
    """`make_pointer(address, np.float32)[i]` reads or writes memory that the caller keeps alive."""
    pointer_type = types.CPointer(dtype.instance_type)

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Arguments) -> ir.Value:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer_type))

    return pointer_type(types.int64, dtype), generate


@intrinsic
def get_address(_: object, source: types.Type) -> Lowering:
    """Return the address in a pointer, or of the first element of an array that the caller keeps alive."""

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Arguments) -> ir.Value:
        if isinstance(source, types.Array):
            return builder.ptrtoint(context.make_array(source)(context, builder, arguments[0]).data, I64)
        return builder.ptrtoint(arguments[0], I64)

    return types.int64(source), generate


@intrinsic
def prefetch(_: object, address: types.Type) -> Lowering:
    """Start loading a cache line. An invalid address is harmless."""

    def emit(builder: ir.IRBuilder, address: ir.Value) -> None:
        arguments = [builder.inttoptr(address, I8.as_pointer()), I32(0), I32(3), I32(1)]
        call_function(builder, "llvm.prefetch.p0", ir.VoidType(), arguments)

    return lower(types.void(types.int64), emit)


@intrinsic
def madvise(_: object, address: types.Type, byte_count: types.Type, advice: types.Type) -> Lowering:
    """Call madvise(2). `address` must be aligned to a page."""

    def emit(builder: ir.IRBuilder, address: ir.Value, byte_count: ir.Value, advice: ir.Value) -> ir.Value:
        pointer = builder.inttoptr(address, I8.as_pointer())
        return call_function(builder, "madvise", I32, [pointer, byte_count, advice])

    return lower(types.int32(types.int64, types.int64, types.int32), emit)


@intrinsic
def popcount(_: object, word: types.Type) -> Lowering:
    return lower(types.int64(types.int64), lambda builder, word: builder.ctpop(word))


@intrinsic
def count_trailing_zeros(_: object, word: types.Type) -> Lowering:
    """Return the index of the lowest set bit. The result is undefined if `word` is zero."""
    return lower(types.int64(types.int64), lambda builder, word: builder.cttz(word, ir.IntType(1)(1)))


@intrinsic
def bitcast_to_int(_: object, value: types.Type) -> Lowering:
    """Return the bits of a float32 as a signed integer."""
    return lower(types.int64(types.float32), lambda builder, x: builder.sext(builder.bitcast(x, I32), I64))


@intrinsic
def bitcast_to_float(_: object, bits: types.Type) -> Lowering:
    """Return the float32 that has the low 32 bits of an integer."""
    signature = types.float32(types.int64)
    return lower(signature, lambda builder, bits: builder.bitcast(builder.trunc(bits, I32), ir.FloatType()))
