"""Emits the logic that adds bit planes to a binary counter, with the fewest operations on this processor.

With AVX-512's three-input logic, a full adder takes 2 operations a plane. Elsewhere it would take 5, and
the modified double full adder of Demenkov, Kojevnikov, Kulikov and Yaroslavtsev (2010) takes 4.5. Both
circuits are emitted depth first, so that few vectors are live at a time.
"""

from collections.abc import Iterator

from llvmlite import ir
from numba.core import cgutils

from streamhash.kernels.intrinsics import I32, has_cpu_feature

_HAS_TERNARY_LOGIC = has_cpu_feature("avx512f")
WORDS = 8 if _HAS_TERNARY_LOGIC else 4
VECTOR = ir.VectorType(I32, 2 * WORDS)
_ODD, _MAJORITY = 0x96, 0xE8  # truth tables
_CARRY_FROM_SUM = 0xD4  # the majority of three bits, from two of them and the sum of all


def _emit_ternary_logic(builder: ir.IRBuilder, table: int, *inputs: ir.Value) -> ir.Value:
    value_type = ir.FunctionType(VECTOR, [VECTOR, VECTOR, VECTOR, I32])
    function = cgutils.get_or_insert_function(builder.module, value_type, "llvm.x86.avx512.pternlog.d.512")
    return builder.call(function, [*inputs, I32(table)])


def emit_majority(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, third: ir.Value) -> ir.Value:
    if _HAS_TERNARY_LOGIC:
        return _emit_ternary_logic(builder, _MAJORITY, first, second, third)
    return builder.or_(builder.and_(second, third), builder.and_(first, builder.or_(second, third)))


def emit_addition(
    builder: ir.IRBuilder, digits: list[ir.Value], planes: Iterator[ir.Value]
) -> list[ir.Value]:
    """Return the counter `digits` plus the sum of `planes`, whose count is a power of two."""
    digit_index, carry = (_emit_full_adders if _HAS_TERNARY_LOGIC else _emit_double_adders)(
        builder, digits, planes
    )
    for higher in range(digit_index, len(digits)):
        digits[higher], carry = builder.xor(digits[higher], carry), builder.and_(digits[higher], carry)
    return digits


def _emit_full_adders(
    builder: ir.IRBuilder, digits: list[ir.Value], planes: Iterator[ir.Value]
) -> tuple[int, ir.Value]:
    pending: dict[int, ir.Value] = {}
    for carry in planes:
        digit_index = 0
        while digit_index in pending:
            earlier = pending.pop(digit_index)
            digits[digit_index] = _emit_ternary_logic(builder, _ODD, digits[digit_index], earlier, carry)
            carry, digit_index = (
                _emit_ternary_logic(builder, _CARRY_FROM_SUM, earlier, carry, digits[digit_index]),
                digit_index + 1,
            )
        pending[digit_index] = carry
    return pending.popitem()


def _emit_double_adders(
    builder: ir.IRBuilder, digits: list[ir.Value], planes: Iterator[ir.Value]
) -> tuple[int, ir.Value]:
    """Bits are encoded in pairs as (x, x ^ y)."""
    pending: dict[int, tuple[ir.Value, ir.Value]] = {}
    for first in planes:
        digit_index, odd = 0, builder.xor(first, next(planes))
        while digit_index in pending:
            earlier, earlier_odd = pending.pop(digit_index)
            middle = builder.xor(digits[digit_index], earlier_odd)
            left = builder.or_(earlier_odd, builder.xor(earlier, digits[digit_index]))
            right = builder.and_(builder.not_(odd), builder.xor(first, middle))
            digits[digit_index] = builder.xor(middle, odd)
            digit_index, first, odd = digit_index + 1, builder.xor(left, middle), builder.xor(left, right)
        pending[digit_index] = first, odd
    digit_index, (first, odd) = pending.popitem()
    carry = builder.xor(first, builder.and_(odd, builder.xor(first, digits[digit_index])))
    digits[digit_index] = builder.xor(digits[digit_index], odd)
    return digit_index + 1, carry
