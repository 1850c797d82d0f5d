import os

import numpy as np
import pyarrow.parquet as pq
from support.cli import ROW_COUNT, VECTORS, invoke_command, run_command, write_lines

import streamhash as sh


def test_list_prints_the_matching_rows(shop_index):
    records = run_command("list shop.idx --where 'price > 100' --columns price --limit 2")
    assert records == [{"id": "SKU-100", "price": 100.99}, {"id": "SKU-101", "price": 101.99}]


def test_list_prints_all_columns_of_the_given_ids(shop_index):
    assert run_command("list shop.idx SKU-1") == [
        {"id": "SKU-1", "price": 1.99, "title": None, "added": "2024-01-02"}
    ]


def test_list_counts_rows(shop_index):
    assert run_command("list shop.idx --where 'price < 10' --count") == [{"rows": 10}]


def test_update_changes_only_the_given_values(shop_index):
    write_lines("prices.csv", ["id,price", "SKU-7,1.5", "SKU-3,2.5"])

    assert run_command("update shop.idx prices.csv") == [
        {"index": "shop.idx", "updated": 2, "rows": ROW_COUNT}
    ]

    rows = shop_index.refresh().get(["SKU-3", "SKU-4", "SKU-7"])
    assert np.allclose(rows.columns["price"], [2.5, 4.99, 1.5])
    assert rows.columns["title"].tolist() == ["Item 3", "Item 4", "Item 7"]
    assert np.array_equal(rows.vectors, VECTORS[[3, 4, 7]])


def test_update_changes_labels(index):
    write_lines("ids.txt", [0, 1])
    write_lines("labels.txt", ["owl", "fox"])
    run_command("update a.idx --ids ids.txt --labels labels.txt")
    assert index.refresh().get([0, 1, 2]).labels == [["owl"], ["fox"], ["cat"]]


def test_update_never_reads_a_value_column_as_ids(index):
    write_lines("counts.csv", ["count", 3, 4])
    result = invoke_command("update a.idx counts.csv")
    assert result.exit_code == 1
    assert index.refresh().column_names == []


def test_delete_combines_arguments_options_and_a_file(index):
    write_lines("ids.txt", [20, 21])
    assert run_command("delete a.idx 7 --id 8 --ids ids.txt")[0]["deleted"] == 4
    assert not index.refresh().contains([7, 8, 20, 21]).any()


def test_delete_reads_standard_input_with_a_byte_order_mark(shop_index):
    lines = "SKU-9\r\n\nSKU-10\nabsent\n".encode("utf-8-sig")
    records = run_command("delete shop.idx --ids -", input=lines)
    assert records == [{"index": "shop.idx", "deleted": 2, "rows": ROW_COUNT - 2}]


def test_delete_where_removes_the_matching_rows(shop_index):
    assert run_command("delete shop.idx --where 'price > 100'")[0]["deleted"] == 300
    assert shop_index.refresh().count_rows("price <= 100") == len(shop_index) == 100


def test_repeated_delete_never_reads_an_id_as_a_file():
    write_lines("contents.txt", ["a.txt", "b.txt"])
    index = sh.build("a.idx", VECTORS[:3], ["contents.txt", "a.txt", "b.txt"])

    run_command("delete a.idx contents.txt")
    replay = invoke_command("delete a.idx contents.txt")

    assert replay.exit_code == 0
    assert "--ids contents.txt" in replay.stderr
    assert len(index.refresh()) == 2


def test_export_writes_the_filtered_rows_to_one_parquet_file(shop_index):
    records = run_command("export shop.idx cheap.parquet --where 'price < 3' --columns title --no-vectors")
    table = pq.read_table("cheap.parquet")
    assert records == [{"table": "cheap.parquet", "rows": 3}]
    assert table["title"].to_pylist() == ["Item 0", None, "Item 2"]
    assert not {"vector", "price"} & set(table.column_names)


def test_export_names_each_file_of_a_directory(index):
    (record,) = run_command("export a.idx out --vectors")
    assert record == {name: os.path.join("out", f"{name}.npy") for name in ("codes", "ids", "vectors")}
    assert np.array_equal(np.load(record["vectors"]), VECTORS)


def test_exported_codes_round_trip_in_little_bit_order(index):
    assert run_command("export a.idx out.npz --bit-order little") == [{"codes": "out.npz", "ids": "out.npz"}]
    run_command("build b.idx out.npz:codes --ids out.npz --codes --bit-order little")
    np.save("codes.npy", index.get([0, 1, 2]).codes)
    run_command("add b.idx codes.npy --codes")

    assert np.array_equal(sh.open("b.idx").get([5, ROW_COUNT]).codes, index.get([5, 0]).codes)
    assert "with --codes" in invoke_command("search b.idx queries.npy").stderr


def test_export_without_codes_reports_each_file_under_its_array_name():
    with sh.create("vectors.idx", dimension=VECTORS.shape[1]).writer() as writer:
        writer.add(VECTORS)
    (record,) = run_command("export vectors.idx output")
    assert {name: os.path.basename(path) for name, path in record.items()} == {
        "vectors": "vectors.npy",
        "ids": "ids.npy",
    }
