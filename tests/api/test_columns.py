"""Columns and `where` filters through the public API."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from support.random_filters import DuckDbOracle, generate_filter, generate_table

import streamhash as sh
from streamhash.filters import scalar_index

ROW_COUNT = 600
TABLE = generate_table(ROW_COUNT).drop_columns("tax")
VECTORS = np.random.default_rng(0).normal(size=(ROW_COUNT, 16)).astype(np.float32)
DELETED_IDS = range(0, ROW_COUNT, 7)
PRICES = TABLE["price"].to_pylist()


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    """Two shards, with deleted rows. Row i has the id i and the label i % 3."""
    labels = np.arange(ROW_COUNT) % 3
    path = tmp_path_factory.mktemp("columns") / "index"
    index = sh.build(path, VECTORS[:500], labels=labels[:500], columns=TABLE[:500], bits=16)
    with index.writer() as writer:
        writer.add(VECTORS[500:], labels=labels[500:], columns=TABLE[500:])
        writer.delete(DELETED_IDS)
    return index


def find_expected_ids(where, oracle=None):
    return [row for row in (oracle or DuckDbOracle(TABLE)).find_rows(where) if row not in DELETED_IDS]


def compute_nearest_ids(queries, candidate_ids, k):
    distances = np.linalg.norm(queries[:, None] - VECTORS[candidate_ids], axis=2)
    return np.array(candidate_ids)[np.argsort(distances, axis=1)[:, :k]]


@pytest.mark.parametrize("min_indexed_rows", [1, 10**9], ids=["scalar index", "scan"])
def test_random_filters_match_duckdb(index, monkeypatch, min_indexed_rows):
    monkeypatch.setattr(scalar_index, "MIN_INDEXED_ROWS", min_indexed_rows)
    oracle = DuckDbOracle(TABLE)
    random = Random(min_indexed_rows)
    for where in (generate_filter(random) for _ in range(120)):
        if "tax" not in where:
            expected = find_expected_ids(where, oracle)
            assert index.to_arrow(where, columns=[])["id"].to_pylist() == expected, where
            assert index.count_rows(where) == len(expected)


@pytest.mark.parametrize("where", ["price < 30 and in_stock", "price < -4.7", "price > 1000"])
def test_search_returns_nearest_matching_rows(index, where):
    expected_ids = find_expected_ids(where)
    hits = index.search(VECTORS[:5], k=10, where=where)
    assert hits.ids.shape == (5, min(10, len(expected_ids)))
    assert hits.ids.tolist() == compute_nearest_ids(VECTORS[:5], expected_ids, 10).tolist()


@pytest.mark.parametrize("where", ["price < 5", pc.field("price") < 5], ids=["text", "expression"])
@pytest.mark.parametrize(
    "search",
    [
        lambda index, **options: index.search(VECTORS[1], 999, **options),
        lambda index, **options: index.search(VECTORS[1], 999, rescore=False, **options),
        lambda index, **options: index.search_ids([1], 999, **options),
        lambda index, **options: index.search_codes(index.get([1]).codes, 999, **options),
        lambda index, **options: index.within(index.get([1]).codes, 16, **options),
    ],
    ids=["search", "search by code", "search_ids", "search_codes", "within"],
)
def test_every_search_takes_where_and_columns(index, search, where):
    hits = search(index, where=where, columns=["price"])
    assert sorted(hits.ids[0]) == find_expected_ids("price < 5")
    assert hits.columns["price"][0].tolist() == [PRICES[row] for row in hits.ids[0]]


def test_where_labels_and_ids_are_intersected(index):
    expected = [row for row in find_expected_ids("in_stock") if row % 3 == 1 and row < 550]
    hits = index.search(VECTORS[0], 999, where="in_stock", labels=[1], ids=range(550))
    assert sorted(hits.ids[0]) == expected


def test_id_and_labels_are_filterable(index):
    table = index.to_arrow("id between 495 and 505 and 2 in labels", columns=[])
    assert table["id"].to_pylist() == [500, 503]


def test_hit_columns_have_the_shape_of_ids_and_keep_nulls(index):
    hits = index.search(VECTORS[:4], k=20, columns="*")
    assert list(hits.columns) == TABLE.column_names
    for name, values in hits.columns.items():
        assert values.shape == hits.ids.shape
        assert values.ravel().tolist() == TABLE[name].take(hits.ids.ravel()).to_pylist(), name


def test_hits_to_arrow_has_one_row_per_hit(index):
    hits = index.search(VECTORS[1:3], k=2, columns=["title", "price"])
    table = hits.to_arrow()
    assert table.column_names == ["query", "rank", "id", "distance", "title", "price"]
    assert table["query"].to_pylist() == [0, 0, 1, 1]
    assert table["rank"].to_pylist() == [1, 2, 1, 2]
    assert table["distance"].to_pylist() == hits.distances.ravel().tolist()
    assert table["price"].to_pylist() == [PRICES[row] for row in table["id"].to_pylist()]


def test_hits_to_arrow_renames_a_colliding_column(tmp_path):
    index = sh.build(tmp_path / "index", VECTORS[:3], columns={"rank": [7, 8, 9], "*": [1, 2, 3]})
    table = index.search(VECTORS[2], k=1, columns="*").to_arrow()
    assert table.select(["rank", "rank_column"]).to_pylist() == [{"rank": 1, "rank_column": 9}]


def test_get_returns_all_columns_in_request_order(index):
    rows = pickle.loads(pickle.dumps(index.get([590, 3, 590])))
    assert rows.columns["price"].tolist() == [PRICES[590], PRICES[3], PRICES[590]]
    assert rows.to_arrow().column_names == ["id", *TABLE.column_names]


@pytest.mark.parametrize(("offset", "limit"), [(0, None), (3, 0), (200, 100), (240, 9999), (9999, 5)])
def test_to_arrow_pages_in_insertion_order(index, offset, limit):
    expected_ids = find_expected_ids("price < 30")[offset:][:limit]
    table = index.to_arrow("price < 30", ["price"], offset=offset, limit=limit)
    assert table.schema == pa.schema({"id": pa.int64(), "price": pa.float64()})
    assert table.to_pydict() == {"id": expected_ids, "price": [PRICES[row] for row in expected_ids]}


def test_cached_filter_follows_updates_and_deletes(tmp_path, monkeypatch):
    monkeypatch.setattr(scalar_index, "MIN_INDEXED_ROWS", 1)
    index = sh.build(tmp_path / "index", VECTORS[:10], columns={"price": range(10)})
    assert [index.count_rows(f"price < {limit}") for limit in range(6)] == list(range(6))
    with index.writer() as writer:
        writer.update([9], columns={"price": [0]})
        writer.delete(where="price between 1 and 2")
    assert index.to_arrow("price < 5")["id"].to_pylist() == [0, 3, 4, 9]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["prize"]}, "unknown column 'prize'. Valid columns: stock, views"),
        ({"columns": 3}, "columns must be"),
        ({"where": "prize < 3"}, "position 1 .*Valid columns: id, stock, views"),
        ({"where": {"price": 3}}, "where must be SQL text"),
    ],
)
def test_invalid_where_or_columns_is_refused(index, options, message):
    with pytest.raises(sh.InputError, match=message):
        index.search(VECTORS[0], **options)


def test_unfiltered_search_imports_no_table_library(index):
    script = (
        "import sys, numpy, streamhash\n"
        "index = streamhash.open(sys.argv[1])\n"
        "index.search(numpy.ones(16)), 1 in index, index.count_rows()\n"
        "print(sorted({'pyarrow', 'sqlglot', 'dask'} & sys.modules.keys()))"
    )
    output = subprocess.run(
        [sys.executable, "-c", script, index.path], capture_output=True, text=True, check=True
    )
    assert output.stdout == "[]\n"


def test_concurrent_new_filters_match_duckdb(index, monkeypatch):
    monkeypatch.setattr(scalar_index, "MIN_INDEXED_ROWS", 1)
    reader = sh.open(index.path)
    filters = [f"price < {limit / 4} and title != 'boot'" for limit in range(60)]
    with ThreadPoolExecutor(6) as pool:
        row_counts = list(pool.map(reader.count_rows, filters))
    oracle = DuckDbOracle(TABLE)
    assert row_counts == [len(find_expected_ids(where, oracle)) for where in filters]


def test_empty_index_accepts_filters_on_id(tmp_path):
    index = sh.create(tmp_path / "index", dimension=16)
    assert index.count_rows("id = 'a' or id = 1") == 0
    assert index.to_arrow(pc.field("id").is_valid()).to_pydict() == {"id": []}
