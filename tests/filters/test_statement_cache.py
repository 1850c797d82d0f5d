import numpy as np
import pyarrow as pa
import pytest

from streamhash import InputError
from streamhash.filters.compiler import compile_sql
from streamhash.filters.predicate import compute_match_flags
from streamhash.filters.statement_cache import find_cached_statement

TABLE = pa.table(
    {
        "x": [1, 2, 0.5],
        "size 1": [1, 2, 3],
        "size 0": [0, 0, 0],
        "é1": [3, 2, 1],
        "name": ["it's", "a 1", "a\\"],
    }
)


def test_filters_that_differ_in_literals_share_one_tree():
    first = find_cached_statement("x < 1 and name = 'a'")
    second = find_cached_statement("x < 22.5 and name = 'b or 3'")
    assert first.tree is second.tree
    assert list(second.literal_texts.values()) == ["22.5", "b or 3"]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ('"size 1" = 2', [1]),
        ("é1 = 3", [0]),
        ("name = 'it''s' or x = 2", [0, 1]),
        ("name = 'a\\' or name = 'a 1'", [1, 2]),
        ("x = .5 or x = 2", [1, 2]),
        ("x = 1e0 or x = 2.", [0, 1]),
        ("x = 20e-1", [1]),
        ("x = 1 /* it's 2 */ or name = 'a 1'", [0, 1]),
        ("x = 2 -- or x = 1", [1]),
    ],
)
def test_text_that_only_resembles_a_simple_literal_keeps_its_meaning(where, expected):
    flags = compute_match_flags(compile_sql(where, TABLE.schema), TABLE.column, len(TABLE))
    assert np.flatnonzero(flags).tolist() == expected


def test_error_position_refers_to_the_original_text():
    with pytest.raises(InputError, match="position 16 "):
        compile_sql("x < 123456 and y = 1", TABLE.schema)
