"""Compile a pyarrow.compute.Expression to one condition, which Acero evaluates."""

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import acero

from streamhash.errors import InputError
from streamhash.filters.predicate import Condition, Predicate, describe_columns, get_value_type


def serialize_expression(expression: pc.Expression) -> bytes:
    """Return bytes that identify `expression`. Its text does not: str() abbreviates long value sets."""
    try:
        _, (buffer,) = expression.__reduce__()
    except pa.ArrowException as error:
        raise InputError(f"where: {error}. Refer to columns by name, as in pc.field('price').") from None
    return bytes(buffer)


def compile_expression(expression: pc.Expression, schema: pa.Schema) -> Predicate:
    """Bind `expression` to `schema`, or raise an InputError with the valid names."""
    # pyarrow cannot list an expression's fields, but it prints them verbatim. Of the names that occur in
    # the text, one is referenced if the expression does not bind without it.
    text = str(expression)
    fields = [field.with_type(get_value_type(field.type)) for field in schema if field.name in text]
    try:
        result_type = _evaluate_expression(expression, pa.schema(fields).empty_table()).type
    except pa.ArrowException as error:
        reason = str(error).partition("\n")[0].partition(" in ")[0]
        raise InputError(f"where={text:.200}: {reason}. {describe_columns(schema)}") from None
    if not pa.types.is_boolean(result_type):
        raise InputError(f"where={text:.200} must be boolean, got type {result_type}.")
    for field in list(fields) if len(fields) > 1 else ():
        others = [other for other in fields if other is not field]
        if _can_bind(expression, others):
            fields = others
    names = tuple(field.name for field in fields) or (schema.names[0],)

    def evaluate_columns(*columns: pa.Array) -> pa.Array:
        try:
            return _evaluate_expression(expression, pa.table(columns, names))
        except pa.ArrowException as error:
            raise InputError(f"where={text:.200} failed on the stored values: {error}") from None

    return Condition(names, evaluate_columns)


def _can_bind(expression: pc.Expression, fields: list[pa.Field]) -> bool:
    try:
        _evaluate_expression(expression, pa.schema(fields).empty_table())
    except pa.ArrowInvalid:
        return False
    return True


def _evaluate_expression(expression: pc.Expression, table: pa.Table) -> pa.Array:
    source = acero.Declaration("table_source", acero.TableSourceNodeOptions(table))
    projection = acero.Declaration("project", acero.ProjectNodeOptions([expression]), [source])
    return projection.to_table(use_threads=False).column(0).combine_chunks()
