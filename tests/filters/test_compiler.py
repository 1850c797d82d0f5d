from datetime import UTC, datetime
from random import Random

import numpy as np
import pyarrow as pa
import pytest
from support.random_filters import DuckDbOracle, generate_filter, generate_table

from streamhash import InputError
from streamhash.filters.compiler import compile_sql
from streamhash.filters.parser import MAX_FILTER_DEPTH, MAX_FILTER_LENGTH
from streamhash.filters.predicate import compute_match_flags

TABLE = generate_table(300)


def find_rows(table, where):
    predicate = compile_sql(where, table.schema)
    return np.flatnonzero(compute_match_flags(predicate, table.column, len(table))).tolist()


@pytest.mark.parametrize("seed", range(4))
def test_random_filters_match_duckdb(seed):
    oracle = DuckDbOracle(TABLE)
    random = Random(seed)
    for _ in range(150):
        where = generate_filter(random)
        assert find_rows(TABLE, where) == oracle.find_rows(where), where


@pytest.mark.parametrize(
    ("values", "where", "expected"),
    [
        (pa.array([2**64 - 1, 0], pa.uint64()), "x = 18446744073709551615", [0]),
        (pa.array([2**53, 2**53 + 1]), "x > 9007199254740992.5", [1]),
        (pa.array([19.99, 20], pa.float32()), "x = 19.99", [0]),
        (pa.array(np.array([0.1, 0.2], np.float16)), "x = 0.1", [0]),
        (pa.array([-0.0, 0.0, 1.0]), "x in (0)", [0, 1]),
        (pa.array([np.nan, 1.0, None]), "x != 1", [0]),
        (pa.array([np.nan, 1.0, None]), "x > 0", [1]),
        (pa.array([1.0, np.inf], pa.float32()), "x < 1e300", [0]),
        (pa.nulls(2), "x = 1 or not x like 'a' or not x in (1) or not 'a' in x", []),
        (pa.nulls(2), "x is null", [0, 1]),
        (pa.array([1, None]), "x not in ()", [0, 1]),
        (pa.array([b"a", None]), "x is not null", [0]),
        (pa.array([[1, 2], [3], None]), "3 in x", [1]),
        (pa.array([["a", None], ["b", None], ["b"], None]), "not 'a' = any(x)", [2]),
        (pa.array([0, 1], pa.timestamp("ns")), "x = '1970-01-01T00:00:00.000000001'", [1]),
        (pa.array([0, 1], pa.timestamp("ns")), "x < '9999-01-01'", [0, 1]),
        (pa.array([0, 3600], pa.timestamp("s")), "x = '1970-01-01T02:00:00+01:00'", [1]),
        (pa.array([0, 86_400_000], pa.date64()), "x >= '1970-01-01 00:01'", [1]),
        (
            pa.array(
                [datetime(2020, 7, 1, hour, tzinfo=UTC) for hour in (10, 12)],
                pa.timestamp("us", "Europe/Paris"),
            ),
            "x = '2020-07-01 12:00'",
            [0],
        ),
    ],
)
def test_comparison_at_type_boundaries(values, where, expected):
    assert find_rows(pa.table({"x": values}), where) == expected


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        *(
            (name, name)
            for name in [
                "order",
                "date",
                "end",
                "timestamp",
                "interval",
                "case",
                "left",
                "größe",
                "current_date",
                "from",
            ]
        ),
        ("Price", "price"),
        ("unit price", '"unit price"'),
        ("unit price", "`unit price`"),
        ("exif.iso", "exif.iso"),
    ],
)
def test_column_name_resolves(name, spelling):
    assert find_rows(pa.table({name: [1, 2]}), f"{spelling} = 2 and {spelling} > 0") == [1]


@pytest.mark.parametrize(
    ("where", "position", "reason"),
    [
        ("price < 3 and prize < 30", 15, "unknown column 'prize'"),
        ('category = "boot"', 12, "single quotes"),
        ("in_stock and price < 'cheap'", 14, "needs a number, got 'cheap'"),
        ("title = 3", 1, "needs a string"),
        ("title > date '2020-01-01'", 1, "holds strings"),
        ("day > '01/02/2020'", 1, "is not a date"),
        ("day > 2020-01-01", 7, "expected a number"),
        ("price", 1, "needs a number"),
        ("tags = 'boot'", 1, "list_contains"),
        ("list_contains(title, 'a')", 1, "needs a list column"),
        ("price = title", 1, "cannot compare"),
        ("price like '1%'", 1, "LIKE needs a string column"),
        ("price * 2 > 3", 7, "'*' is not supported"),
        ("in_stock and lower(title) = 'a'", 14, "lower.. is not supported"),
        ("in_stock or starts_with(title, 'a')", 13, "not supported"),
        ("price < 3; drop table items", 10, "';' is not supported"),
        ("price in (select price from items)", 18, "invalid syntax"),
        ("price < 3 in_stock", 11, "expected AND or OR"),
        ("price < 3 and\n(title = 'a'", 24, "invalid syntax"),
        ("title = 'it", 9, "unterminated"),
        ("1 < price < 3", 1, "expected"),
        ("price < 1e999999999", 9, "at most"),
        ("  ", 1, "empty"),
    ],
)
def test_invalid_filter_reports_position_reason_and_valid_names(where, position, reason):
    with pytest.raises(
        InputError,
        match=rf"(?s)position {position} .*({reason.replace('*', '[*]')}).*Valid columns: stock, views",
    ):
        compile_sql(where, TABLE.schema)


@pytest.mark.parametrize(
    "where",
    [
        "in_stock" + " " * MAX_FILTER_LENGTH,
        "(" * (MAX_FILTER_DEPTH + 1) + "in_stock" + ")" * (MAX_FILTER_DEPTH + 1),
        "not " * 5000 + "in_stock",
        "price < " + "- " * 5000 + "1",
    ],
    ids=["length", "parentheses", "negations", "signs"],
)
def test_filter_past_a_limit_is_refused(where):
    with pytest.raises(InputError, match="limit is"):
        compile_sql(where, TABLE.schema)


def test_filter_at_the_limits_is_accepted():
    expected = find_rows(TABLE, "in_stock")
    assert find_rows(TABLE, "not (not " * MAX_FILTER_DEPTH + "in_stock" + ")" * MAX_FILTER_DEPTH) == expected
    assert find_rows(TABLE, " or ".join(["in_stock"] * 2000)) == expected


def test_random_token_sequences_raise_only_input_errors():
    names = ["price", "title", "tags", "day", "1", "'a'", "null", "true", "list_contains", "cast"]
    keywords = ["and", "or", "not", "in", "is", "like", "between", "date", "any", "distinct from", "escape"]
    vocabulary = [*names, *keywords, *"()[],.-=<"]
    random = Random(0)
    refused_count = 0
    for _ in range(3000):
        try:
            find_rows(TABLE[:5], " ".join(random.choices(vocabulary, k=random.randint(1, 6))))
        except InputError:
            refused_count += 1
    assert 0 < refused_count < 3000
