from random import Random

import numpy as np
import pyarrow as pa
import pytest
from support.random_filters import generate_filter, generate_table

from streamhash import memory_limit
from streamhash.core import bitmap
from streamhash.filters.compiler import compile_sql
from streamhash.filters.predicate import iter_conditions
from streamhash.filters.scalar_index import (
    MAX_INDEX_BYTES_PER_ROW,
    MIN_INDEXED_ROWS,
    SCANS_BEFORE_INDEXING,
    ScalarIndexCache,
    build_scalar_index,
)


def assert_index_matches_scan(index, condition, column):
    expected = bitmap.pack_flags(condition.compute_flags(column))
    np.testing.assert_array_equal(index.find_rows(condition), expected)


def test_find_rows_matches_scan_for_random_conditions():
    table = generate_table(3001)
    indexes = {name: build_scalar_index(table[name]) for name in table.column_names}
    random = Random(0)
    checked_columns = set()
    for _ in range(300):
        for condition in iter_conditions(compile_sql(generate_filter(random), table.schema)):
            name, *other_names = condition.column_names
            if not other_names and indexes[name] is not None:
                assert_index_matches_scan(indexes[name], condition, table[name])
                checked_columns.add(name)
    assert checked_columns == set(table.column_names) - {"tags"}


@pytest.mark.parametrize(
    "where", ["x < 0.5", "not x < 0.5", "x != 0", "x is null", "x > 1e300", "x in (0, 2)"]
)
@pytest.mark.parametrize("special_values", [[], [None], [np.nan], [np.nan, np.nan, None, np.inf, -0.0, 0.0]])
@pytest.mark.parametrize("number_count", [1, 2000])
def test_find_rows_separates_nan_and_null(where, special_values, number_count):
    table = pa.table({"x": [*special_values, *np.random.default_rng(0).random(number_count)]})
    index = build_scalar_index(table["x"])
    assert_index_matches_scan(index, compile_sql(where, table.schema), table["x"])


def test_index_size_is_within_the_stated_bound():
    column = pa.array(np.random.default_rng(0).random(20_000))
    assert build_scalar_index(column).byte_count <= 1.05 * MAX_INDEX_BYTES_PER_ROW * len(column)


def test_cache_indexes_a_column_after_repeated_scans():
    cache = ScalarIndexCache()
    column = pa.array(np.arange(MIN_INDEXED_ROWS))
    *during_scans, first, second = (cache.get_index(column) for _ in range(SCANS_BEFORE_INDEXING + 2))
    assert during_scans == [None] * SCANS_BEFORE_INDEXING
    assert first is second is not None


def test_cache_stays_within_the_memory_budget_and_reuses_freed_space():
    def request_index(column):
        return [cache.get_index(column) for _ in range(SCANS_BEFORE_INDEXING + 1)][-1]

    cache = ScalarIndexCache()
    first, second, third = (pa.array(np.arange(400_000)) for _ in range(3))
    with memory_limit("64MiB"):
        assert request_index(first) is not None
        assert request_index(second) is None
        del first
        assert request_index(third) is not None


def test_column_of_distinct_strings_gets_no_index():
    assert build_scalar_index(pa.array([f"caption {row}" for row in range(1000)])) is None
