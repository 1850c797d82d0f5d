import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from support.random_filters import DuckDbOracle, generate_table

from streamhash import InputError
from streamhash.filters.expression import compile_expression, serialize_expression
from streamhash.filters.predicate import compute_match_flags, list_column_names

TABLE = generate_table(300)


@pytest.mark.parametrize(
    ("expression", "where"),
    [
        (pc.field("title") == "it's", "title = 'it''s'"),
        (pc.field("title") == "' or 1 = 1 or title = '", "false"),
        (~((pc.field("price") < 30) & pc.field("in_stock")), "not (price < 30 and in_stock)"),
        (pc.field("category").isin(["boot", ""]), "category in ('boot', '')"),
        (pc.utf8_lower(pc.field("category")) == "boot", "lower(category) = 'boot'"),
        (pc.field("price") * 2 > pc.field("views"), "price * 2 > views"),
        (pc.scalar(True), "true"),
    ],
)
def test_expression_matches_duckdb(expression, where):
    flags = compute_match_flags(compile_expression(expression, TABLE.schema), TABLE.column, len(TABLE))
    assert np.flatnonzero(flags).tolist() == DuckDbOracle(TABLE).find_rows(where)


def test_expression_keeps_row_order_across_batches():
    table = pa.table({"x": np.arange(200_000)})
    predicate = compile_expression(pc.field("x") < 70_000, table.schema)
    np.testing.assert_array_equal(
        compute_match_flags(predicate, table.column, len(table)), np.arange(200_000) < 70_000
    )


def test_expression_reads_only_referenced_columns():
    predicate = compile_expression(pc.field("in_stock") & (pc.field("title") == "price"), TABLE.schema)
    assert set(list_column_names(predicate)) == {"in_stock", "title"}


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (pc.field("prize") < 3, "prize.*Valid columns: stock, views"),
        (pc.field("price") == "cheap", "no kernel matching"),
        (pc.field("price") + 1, "must be boolean"),
    ],
)
def test_invalid_expression_is_refused(expression, message):
    with pytest.raises(InputError, match=message):
        compile_expression(expression, TABLE.schema)


def test_serialize_expression_distinguishes_long_value_sets():
    values = list(range(1000))
    changed_values = [-1 if value == 500 else value for value in values]
    first, same, changed = (
        serialize_expression(pc.field("views").isin(value_set))
        for value_set in (values, values, changed_values)
    )
    assert first == same != changed


def test_serialize_expression_refuses_positional_fields():
    with pytest.raises(InputError, match="by name"):
        serialize_expression(pc.field(0) > 1)
