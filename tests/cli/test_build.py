import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.cli import CLASS_INDICES, ROW_COUNT, VECTORS, invoke_command, run_command, write_lines

import streamhash as sh


def test_build_prints_rows_and_bits():
    records = run_command("build a.idx rows.npy --metric cosine --bits 24")
    assert records == [{"index": "a.idx", "rows": ROW_COUNT, "bits": 24}]
    assert sh.open("a.idx").metric == "cosine"


def test_build_keeps_the_columns_of_a_table_and_names_them(products_file):
    result = invoke_command("build shop.idx products.parquet")
    assert sh.open("shop.idx").column_names == ["price", "title", "added"]
    assert all(name in result.stderr for name in ("embedding", "price", "title"))


def test_no_columns_keeps_none(products_file):
    run_command("build shop.idx products.parquet --no-columns")
    assert sh.open("shop.idx").column_names == []


def test_columns_file_is_joined_by_id_on_build_and_add():
    write_lines("ids.txt", ["a", "b", "c"])
    write_lines("prices.csv", ["id,price", "c,3", "a,1", "b,2"])
    write_lines("new_ids.txt", ["d", "e", "f"])
    write_lines("new_prices.csv", ["id,price", "f,6", "e,5", "d,4"])

    run_command("build a.idx queries.npy --ids ids.txt --columns prices.csv")
    run_command("add a.idx queries.npy --ids new_ids.txt --columns new_prices.csv")

    assert sh.open("a.idx").get(list("abcdef")).columns["price"].tolist() == [1, 2, 3, 4, 5, 6]


def test_metric_ip_ranks_by_dot_product():
    run_command("build a.idx rows.npy --metric ip")
    records = run_command("search a.idx queries.npy -k 1 --recall 1")
    products = VECTORS[:3] @ VECTORS.T
    assert [record["ids"][0] for record in records] == products.argmax(axis=1).tolist()
    assert np.allclose([record["distances"][0] for record in records], 1 - products.max(axis=1), rtol=1e-4)


def test_vector_bits_and_sample_queries_match_the_api():
    run_command("build a.idx rows.npy --vector-bits 4 --sample-queries rows.npy")
    expected = sh.build("b.idx", VECTORS, vector_bits=4, sample_queries=VECTORS).get([0, 1]).vectors
    assert np.array_equal(sh.open("a.idx").get([0, 1]).vectors, expected)
    assert not np.array_equal(expected, VECTORS[:2])


def test_created_index_is_filled_by_add():
    assert run_command("create a.idx --dimension 16 --metric cosine")[0]["rows"] == 0
    assert run_command("add a.idx rows.npy") == [{"index": "a.idx", "rows": ROW_COUNT}]
    assert [record["ids"] for record in run_command("search a.idx queries.npy -k 1")] == [[0], [1], [2]]


def test_add_replaces_a_row_with_a_known_id(index):
    write_lines("new.txt", [500, 501, 2])
    assert run_command("add a.idx queries.npy --ids new.txt")[0]["rows"] == ROW_COUNT + 2


def test_build_reports_rows_replaced_by_repeated_ids():
    write_lines("ids.txt", [0, 0, *range(ROW_COUNT - 2)])
    assert "2 rows were replaced" in invoke_command("build a.idx rows.npy --ids ids.txt").stderr


def test_numbered_files_are_read_in_numeric_order():
    for day, vectors in ((2, VECTORS[:100]), (10, VECTORS[100:])):
        os.mkdir(f"day={day}")
        pq.write_table(pa.table({"embedding": list(vectors)}), f"day={day}/a.parquet")
    run_command("build a.idx day=10/a.parquet day=2/a.parquet")
    assert [record["ids"] for record in run_command("search a.idx queries.npy -k 1")] == [[0], [1], [2]]


def test_build_uses_a_fitted_model_and_an_ingested_store():
    assert run_command("fit m.model rows.npy --bits 40 --metric cosine")[0]["metric"] == "cosine"
    assert run_command("ingest rows.zarr rows.npy --memory 200MB")[0]["rows"] == ROW_COUNT
    run_command("build a.idx rows.zarr --model m.model --codes-only")
    index = sh.open("a.idx")
    assert not index.has_vectors
    assert np.array_equal(index.get([5]).codes, sh.load_model("m.model").encode(VECTORS[5:6]))


def test_paths_expand_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    run_command("fit ~/m.model ~/rows.npy")
    run_command("build ~/a.idx ~/rows.npy --model=~/m.model")
    run_command("search ~/a.idx ~/queries.npy --html=~/hits.html")
    run_command("export ~/a.idx ~/a.npz")
    assert set(os.listdir()) == {"rows.npy", "queries.npy", "m.model", "a.idx", "hits.html", "a.npz"}


def test_cross_modal_index_is_built_searched_and_evaluated():
    np.savez("views.npz", image=VECTORS, text=VECTORS[:, :5] ** 3, label=CLASS_INDICES + 1)
    write_lines("names.txt", ["ant", "bee", "cat", "dog"])
    write_lines("words.txt", ["ant 1 0", "bee 1 1", "cat 0 1", "dog -1 1"])
    labels = "--labels views.npz --class-names names.txt"

    run_command(
        f"build a.idx image=views.npz:image text=views.npz:text {labels} --method mesh --bits 16",
        "--class-vectors=words.txt",
    )

    records = run_command("search a.idx image=queries.npy")
    assert [set(CLASS_INDICES[record["ids"]]) for record in records] == [{0}, {1}, {2}]
    assert run_command(f"evaluate a.idx image=rows.npy {labels} --top 20")[0]["map"] > 0.9
    assert "'image', 'text'" in invoke_command("search a.idx sound=queries.npy").stderr


@pytest.fixture
def scheduler_option(local_cluster):
    with local_cluster(1, processes=False, protocol="tcp") as cluster:
        yield f"--scheduler {cluster.scheduler_address}"


def test_scheduler_gives_the_same_results_and_warns_only_if_unused(index, scheduler_option):
    build = invoke_command(f"build b.idx rows.npy --bits 32 {scheduler_option}")
    records = run_command(f"search b.idx queries.npy --no-rescore {scheduler_option}")
    delete = invoke_command(f"delete b.idx 1 {scheduler_option}")

    assert [record["ids"] for record in records] == index.search(VECTORS[:3], rescore=False).ids.tolist()
    assert "--scheduler has no effect" not in build.stderr
    assert "--scheduler has no effect" in delete.stderr
