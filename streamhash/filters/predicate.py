"""The compiled form of a filter: conjunctions and disjunctions of conditions on Arrow columns.

Negation is pushed down to the conditions. De Morgan's laws hold in SQL's three-valued logic, so above the
conditions only the rows that evaluate to TRUE matter, and those combine as plain bitmaps.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

type Predicate = Condition | Conjunction | Disjunction

_MAX_LISTED_COLUMNS = 100


@dataclass(frozen=True, slots=True)
class Condition:
    """An elementwise function from the arrays of `column_names` to a nullable boolean array.

    `breakpoints`, if known, are the stored values of the one column at which the result may change. The
    result is constant between two consecutive breakpoints, which lets a sorted index answer by binary search.
    """

    column_names: tuple[str, ...]
    function: Callable[..., pa.Array]
    breakpoints: Sequence[int | float] | None = None
    is_negated: bool = False

    def compute_result(self, *columns: pa.Array) -> pa.Array:
        """Evaluate on decoded columns, with SQL's three values."""
        result = self.function(*columns)
        return pc.call_function("invert", [result]) if self.is_negated else result

    def compute_bits(self, *columns: pa.Array | pa.ChunkedArray) -> np.ndarray:
        """Return little-endian packed bits, set where the condition is TRUE. Padding bits are undefined."""
        result = self.compute_result(*map(decode_column, columns))
        if result.offset:
            result = pa.concat_arrays([result])
        validity, values = result.buffers()
        byte_count = -(-len(result) // 8)
        bits = np.frombuffer(values or b"", np.uint8, byte_count)
        return bits & np.frombuffer(validity, np.uint8, byte_count) if result.null_count else bits

    def compute_flags(self, *columns: pa.Array | pa.ChunkedArray) -> np.ndarray:
        """Return a bool array that is True where the condition is TRUE, and False where FALSE or NULL."""
        return np.unpackbits(self.compute_bits(*columns), count=len(columns[0]), bitorder="little").view(bool)


@dataclass(frozen=True, slots=True)
class Conjunction:
    """TRUE where all operands are. Without operands it is the constant TRUE."""

    operands: tuple[Predicate, ...]


@dataclass(frozen=True, slots=True)
class Disjunction:
    """TRUE where any operand is. Without operands it is never TRUE."""

    operands: tuple[Predicate, ...]


def negate_condition(condition: Condition) -> Condition:
    return replace(condition, is_negated=not condition.is_negated)


def combine_predicates(operands: Sequence[Predicate], *, require_all: bool) -> Predicate:
    """Return AND or OR of `operands`. Conditions on the same columns merge: a range is one lookup."""
    groups: dict[tuple[str, ...], list[Condition]] = {}
    combined: list[Predicate] = []
    for operand in operands:
        if isinstance(operand, Condition):
            groups.setdefault(operand.column_names, []).append(operand)
        else:
            combined.append(operand)
    combined += [
        _merge_conditions(group, "and_kleene" if require_all else "or_kleene") for group in groups.values()
    ]
    if len(combined) == 1:
        return combined[0]
    return Conjunction(tuple(combined)) if require_all else Disjunction(tuple(combined))


def _merge_conditions(conditions: list[Condition], function_name: str) -> Condition:
    if len(conditions) == 1:
        return conditions[0]

    def compute_result(*columns: pa.Array) -> pa.Array:
        results = (condition.compute_result(*columns) for condition in conditions)
        return reduce(lambda left, right: pc.call_function(function_name, [left, right]), results)

    known_breakpoints = [
        condition.breakpoints for condition in conditions if condition.breakpoints is not None
    ]
    breakpoints = list(chain(*known_breakpoints)) if len(known_breakpoints) == len(conditions) else None
    return Condition(conditions[0].column_names, compute_result, breakpoints)


def iter_conditions(predicate: Predicate) -> Iterator[Condition]:
    if isinstance(predicate, Condition):
        yield predicate
    else:
        for operand in predicate.operands:
            yield from iter_conditions(operand)


def list_column_names(predicate: Predicate) -> tuple[str, ...]:
    """Return the distinct names of the columns that `predicate` reads."""
    names = (name for condition in iter_conditions(predicate) for name in condition.column_names)
    return tuple(dict.fromkeys(names))


def evaluate_predicate(
    predicate: Predicate,
    evaluate_condition: Callable[[Condition], np.ndarray],
    create_constant: Callable[[bool], np.ndarray],
) -> np.ndarray:
    """Combine the results of `evaluate_condition`, which may be bool arrays or packed bitmaps."""
    if isinstance(predicate, Condition):
        return evaluate_condition(predicate)
    is_conjunction = isinstance(predicate, Conjunction)
    if not predicate.operands:
        return create_constant(is_conjunction)
    results = (
        evaluate_predicate(operand, evaluate_condition, create_constant) for operand in predicate.operands
    )
    return reduce(operator.and_ if is_conjunction else operator.or_, results)


def compute_match_flags(
    predicate: Predicate, read_column: Callable[[str], pa.Array], row_count: int
) -> np.ndarray:
    """Return bool (row_count,): True for each row of the columns where `predicate` is TRUE."""
    return evaluate_predicate(
        predicate,
        lambda condition: condition.compute_flags(*map(read_column, condition.column_names)),
        lambda value: np.full(row_count, value),
    )


def get_value_type(column_type: pa.DataType) -> pa.DataType:
    """Return the type of the values that a condition sees for a column of `column_type`."""
    if isinstance(column_type, pa.DictionaryType):
        return get_value_type(column_type.value_type)
    return pa.float32() if pa.types.is_float16(column_type) else column_type


def describe_columns(schema: pa.Schema) -> str:
    names = ", ".join(schema.names[:_MAX_LISTED_COLUMNS])
    omitted_count = len(schema) - _MAX_LISTED_COLUMNS
    return f"Valid columns: {names}{f' and {omitted_count:,} more' if omitted_count > 0 else ''}."


def decode_column(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    column_type = column.type
    value_type = get_value_type(column_type)
    return column if value_type is column_type else column.cast(value_type)
