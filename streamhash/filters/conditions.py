"""Build conditions from a typed column and Python literals, with exact comparison semantics.

A literal is never rounded into the column's type: `count < 2.5` becomes `count <= 2`, and `count = 2.5`
matches no row. Floating-point columns are the exception, as in SQL engines: the literal is rounded to the
column's precision, so `price = 19.99` matches a float32 19.99.
"""

import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamhash.errors import InputError
from streamhash.filters.predicate import Condition, get_value_type

type LiteralValue = bool | Decimal | str | None
type Comparison = Literal["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
type TypeFamily = Literal["boolean", "number", "string", "temporal", "list", "null", "other"]

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_SECONDS_PER_DAY = 86_400
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_FRACTIONAL_SECONDS = re.compile(r"(?<=:\d\d)[.,](\d{1,18})")
_LITERAL_TYPES: dict[TypeFamily, tuple[type, str]] = {
    "boolean": (bool, "true or false"),
    "number": (Decimal, "a number"),
    "string": (str, "a string in single quotes"),
    "temporal": (str, "a date such as '2020-01-31' or '2020-01-31 18:30:00'"),
}


def get_type_family(column_type: pa.DataType) -> TypeFamily:
    value_type = get_value_type(column_type)
    if pa.types.is_integer(value_type) or pa.types.is_floating(value_type) or pa.types.is_decimal(value_type):
        return "number"
    if pa.types.is_string(value_type) or pa.types.is_large_string(value_type):
        return "string"
    if pa.types.is_date(value_type) or pa.types.is_timestamp(value_type):
        return "temporal"
    if isinstance(value_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return "list"
    if pa.types.is_boolean(value_type):
        return "boolean"
    return "null" if pa.types.is_null(value_type) else "other"


def build_null_test(field: pa.Field) -> Condition:
    return Condition((field.name,), pc.is_null, ())


def build_literal_comparison(field: pa.Field, comparison: Comparison, literal: LiteralValue) -> Condition:
    """`field <comparison> literal`."""
    if literal is None or get_type_family(field.type) == "null":
        return _build_constant(field, None)
    value_type = get_value_type(field.type)
    value = _convert_literal(field, literal)
    if isinstance(value, Fraction):
        if value.denominator != 1 and comparison in ("equal", "not_equal"):
            return _build_constant(field, comparison == "not_equal")
        value = math.ceil(value) if comparison in ("less", "greater_equal") else math.floor(value)
        if value not in _get_integer_range(field.type):
            is_column_greater = value < 0
            prefix = "greater" if is_column_greater else "less"
            return _build_constant(field, comparison == "not_equal" or comparison.startswith(prefix))
    scalar = pa.scalar(_scale_value(value_type, value), value_type)
    return Condition(
        (field.name,),
        lambda column: pc.call_function(comparison, [column, scalar]),
        _get_breakpoints([value]),
    )


def build_column_comparison(left: pa.Field, comparison: Comparison, right: pa.Field) -> Condition:
    families = {get_type_family(left.type), get_type_family(right.type)}
    if "null" in families:
        return _build_constant(left, None)
    if len(families) > 1 or not families <= _LITERAL_TYPES.keys():
        raise InputError(f"cannot compare {_describe_field(left)} with {_describe_field(right)}.")
    is_floating = any(pa.types.is_floating(get_value_type(field.type)) for field in (left, right))

    def compare_columns(*columns: pa.Array) -> pa.Array:
        if is_floating:
            columns = tuple(column.cast(pa.float64(), safe=False) for column in columns)
        return pc.call_function(comparison, list(columns))

    return Condition((left.name, right.name), compare_columns)


def build_membership_test(field: pa.Field, literals: Sequence[LiteralValue]) -> Condition:
    """`field IN (literals)`: NULL for a null value, and for a miss if `literals` has a NULL."""
    if get_type_family(field.type) == "null":
        return _build_constant(field, None)
    values = _convert_literal_set(field, literals)
    value_type = get_value_type(field.type)
    value_set = pa.array([_scale_value(value_type, value) for value in values], value_type)
    has_null = None in literals

    def test_membership(column: pa.Array) -> pa.Array:
        is_member = pc.is_in(column, value_set)
        if has_null:
            return _mask_result(is_member, is_member)
        return _mask_result(is_member, column.is_valid()) if column.null_count else is_member

    return Condition((field.name,), test_membership, _get_breakpoints(values))


def build_list_test(field: pa.Field, literals: Sequence[LiteralValue], *, propagate_nulls: bool) -> Condition:
    """TRUE where the list has any of `literals`, and NULL for a null list.

    With `propagate_nulls`, a miss in a list that has a null element is NULL, as in `value = ANY(list)`.
    """
    family = get_type_family(field.type)
    if family not in ("list", "null"):
        raise InputError(f"list membership needs a list column, got {_describe_field(field)}. Use = or IN.")
    if family == "null":
        return _build_constant(field, None)
    element_field = pa.field(field.name, field.type.value_type)
    element_test = build_membership_test(element_field, [value for value in literals if value is not None])

    def test_elements(column: pa.Array) -> pa.Array:
        elements = pc.list_flatten(column)
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        row_indices = np.repeat(np.arange(len(column)), lengths)
        is_match = np.zeros(len(column), bool)
        is_match[row_indices[element_test.compute_flags(elements)]] = True
        is_null = column.is_null().to_numpy(zero_copy_only=False)
        if propagate_nulls and elements.null_count:
            is_null[row_indices[elements.is_null().to_numpy(zero_copy_only=False)]] = True
        return pa.array(is_match, mask=is_null & ~is_match)

    return Condition((field.name,), test_elements)


def build_pattern_test(
    field: pa.Field, pattern: LiteralValue, escape: str, *, ignore_case: bool
) -> Condition:
    """`field LIKE pattern ESCAPE escape`. An empty `escape` means none, as in standard SQL."""
    family = get_type_family(field.type)
    if pattern is None or family == "null":
        return _build_constant(field, None)
    if family != "string" or not isinstance(pattern, str):
        raise InputError(
            f"LIKE needs a string column and a string pattern, got {_describe_field(field)} "
            f"and {_describe_literal(pattern)}."
        )
    options = pc.MatchSubstringOptions(_translate_pattern(pattern, escape), ignore_case=ignore_case)
    return Condition((field.name,), lambda column: pc.match_substring_regex(column, options=options))


def _translate_pattern(pattern: str, escape: str) -> str:
    """Return an RE2 expression. pyarrow's match_like would always treat a backslash as an escape."""
    parts = []
    characters = iter(pattern)
    for character in characters:
        if character == escape:
            if (escaped := next(characters, None)) is None:
                raise InputError(f"the pattern {pattern!r} ends with its escape character.")
            parts.append(re.escape(escaped))
        else:
            parts.append({"%": ".*", "_": "."}.get(character) or re.escape(character))
    return rf"(?s)\A{''.join(parts)}\z"


def _build_constant(field: pa.Field, value: bool | None) -> Condition:
    """`value` for every non-null row of the column, and NULL for the others."""
    scalar = pa.scalar(value, pa.bool_())
    return Condition((field.name,), lambda column: _mask_result(scalar, column.is_valid()), ())


def _mask_result(result: pa.Array | pa.Scalar, is_known: pa.Array) -> pa.Array:
    return pc.if_else(is_known, result, pa.scalar(None, pa.bool_()))


def _convert_literal(field: pa.Field, literal: bool | Decimal | str) -> bool | str | float | Fraction:
    """Return a Fraction of the stored integer unit for an integer, decimal or temporal column."""
    family = get_type_family(field.type)
    if family not in _LITERAL_TYPES:
        remedy = f"Use list_contains({field.name}, value)." if family == "list" else "Only IS NULL applies."
        raise InputError(f"cannot compare {_describe_field(field)} with a value. {remedy}")
    literal_type, description = _LITERAL_TYPES[family]
    if not isinstance(literal, literal_type):
        raise InputError(f"{_describe_field(field)} needs {description}, got {_describe_literal(literal)}.")
    value_type = get_value_type(field.type)
    if family == "temporal":
        return _convert_date(str(literal), value_type)
    if not isinstance(literal, Decimal):
        return literal
    if pa.types.is_floating(value_type):
        if value_type.bit_width == 64:
            return float(literal)
        stored_type = field.type if pa.types.is_floating(field.type) else value_type
        return float(pa.scalar(float(literal)).cast(stored_type).as_py())
    return Fraction(literal) * Fraction(10) ** getattr(value_type, "scale", 0)


def _convert_literal_set(field: pa.Field, literals: Sequence[LiteralValue]) -> list[bool | str | float | int]:
    """Convert the non-null `literals`, and drop those that no stored value can equal."""
    values: list[bool | str | float | int] = []
    for literal in literals:
        if literal is None:
            continue
        value = _convert_literal(field, literal)
        if not isinstance(value, Fraction):
            # is_in hashes bit patterns, and the two floating-point zeros differ in theirs.
            values += [0.0, -0.0] if isinstance(value, float) and value == 0 else [value]
        elif value.denominator == 1 and value.numerator in _get_integer_range(field.type):
            values.append(value.numerator)
    return values


def _convert_date(text: str, value_type: pa.DataType) -> Fraction:
    """Text without a UTC offset is in the column's time zone. A column without a zone counts as UTC."""
    try:
        moment = datetime.fromisoformat(text.strip()).replace(microsecond=0)
    except ValueError:
        raise InputError(f"{text!r} is not {_LITERAL_TYPES['temporal'][1]}.") from None
    if moment.tzinfo is None:
        zone = getattr(value_type, "tz", None)
        moment = moment.replace(tzinfo=pa.lib.string_to_tzinfo(zone) if zone else UTC)
    seconds = Fraction((moment - _EPOCH) // timedelta(seconds=1))
    if match := _FRACTIONAL_SECONDS.search(text):
        seconds += Fraction(f"0.{match[1]}")
    if pa.types.is_date32(value_type):
        return seconds / _SECONDS_PER_DAY
    return seconds * _TICKS_PER_SECOND[getattr(value_type, "unit", "ms")]


def _get_integer_range(column_type: pa.DataType) -> range:
    """Return the stored integers that an integer, decimal or temporal type can hold."""
    value_type = get_value_type(column_type)
    if pa.types.is_decimal(value_type):
        return range(1 - 10**value_type.precision, 10**value_type.precision)
    if pa.types.is_unsigned_integer(value_type):
        return range(2**value_type.bit_width)
    return range(-(2 ** (value_type.bit_width - 1)), 2 ** (value_type.bit_width - 1))


def _scale_value(value_type: pa.DataType, value: bool | str | float | int) -> object:
    """pyarrow takes the stored integer of a date or timestamp as it is, but not that of a decimal."""
    return Decimal(f"{value}e{-value_type.scale}") if pa.types.is_decimal(value_type) else value


def _get_breakpoints(values: Sequence[bool | str | float | int]) -> list[int | float] | None:
    numbers = [value for value in values if not isinstance(value, str)]
    return numbers if len(numbers) == len(values) else None


def _describe_field(field: pa.Field) -> str:
    return f"column {field.name!r} of type {get_value_type(field.type)}"


def _describe_literal(literal: LiteralValue) -> str:
    return repr(literal) if isinstance(literal, str) else str(literal).lower()
