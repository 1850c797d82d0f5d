import json

import numpy as np
import pytest
import zarr
from support.cli import CLASS_INDICES, ROW_COUNT, VECTORS, invoke_command, run_command, write_lines

import streamhash as sh


@pytest.mark.parametrize(
    ("options", "keywords"), [("--recall 1 --threads 1", {"recall": 1}), ("--no-rescore", {"rescore": False})]
)
def test_search_in_batches_matches_the_api(index, monkeypatch, options, keywords):
    zarr.create_array("rows.zarr", data=VECTORS, chunks=(70, 5))
    monkeypatch.setattr("streamhash.cli.queries._MAX_BATCH_SIZE", 150)

    records = run_command(f"search a.idx rows.zarr -k 4 {options}")

    expected = index.search(VECTORS, 4, **keywords)
    assert [list(record) for record in records] == [["query", "ids", "distances"]] * ROW_COUNT
    assert [record["query"] for record in records] == list(range(ROW_COUNT))
    assert [record["ids"] for record in records] == expected.ids.tolist()
    assert np.allclose([record["distances"] for record in records], expected.distances, atol=1e-5)


def test_label_matches_in_either_unicode_normalization(index):
    (record,) = run_command("search a.idx --id 5 -k 1000 --label cat --label be\u0301e")
    assert sorted(record["ids"]) == np.flatnonzero(np.isin(CLASS_INDICES, (1, 2))).tolist()


def test_unknown_label_gives_no_hits_and_a_warning(index):
    result = invoke_command("search a.idx --id 5 --label owl")
    assert json.loads(result.stdout)["ids"] == []
    assert "no row has the label 'owl'" in result.stderr


def test_among_restricts_hits_to_the_ids_in_a_file(index):
    write_lines("some.txt", [7, 9])
    assert sorted(run_command("search a.idx --id 5 --among some.txt")[0]["ids"]) == [7, 9]


def test_id_argument_is_a_string_in_an_index_of_strings():
    sh.build("a.idx", VECTORS, ["007", *map(str, range(1, ROW_COUNT))])
    assert [record["ids"] for record in run_command("search a.idx --id 007 --id 5 -k 1")] == [["007"], ["5"]]


def test_where_filters_and_columns_are_json_values(shop_index):
    (record,) = run_command(
        "search shop.idx --id SKU-1 --where 'price < 2' --columns 'title, price' --columns added"
    )
    assert record["ids"] == ["SKU-1", "SKU-0"]
    assert record["columns"] == {
        "title": [None, "Item 0"],
        "price": [1.99, 0.99],
        "added": ["2024-01-02", "2024-01-01"],
    }


def test_csv_appends_the_columns_to_each_hit(shop_index):
    result = invoke_command("search shop.idx --id SKU-2 -k 1 --columns '*' --format csv")
    assert (
        result.stdout
        == 'query,rank,distance,id,price,title,added\n0,1,0.0,"SKU-2",2.99,"Item 2","2024-01-03"\n'
    )


def test_statistics_are_summed_over_batches(index, monkeypatch):
    monkeypatch.setattr("streamhash.cli.queries._MAX_BATCH_SIZE", 2)
    expected = index.search(VECTORS[:3], recall=1).statistics
    result = invoke_command("search a.idx queries.npy --recall 1 --statistics")
    assert "queries: 3," in result.stderr
    assert f"rows scanned: {expected.rows_scanned:,}," in result.stderr


def test_standard_input_gets_one_record_per_line_despite_errors(index):
    queries = [
        VECTORS[7].tolist(),
        {"id": 9},
        [1, 2],
        "rows.npy",
        {"features": "rows.npy"},
        {"features": VECTORS[3].tolist()},
    ]
    result = invoke_command("search a.idx - -k 1", input="\n\n".join(map(json.dumps, queries)) + "\n{oops\n")

    records = [json.loads(line) for line in result.stdout.splitlines()]
    assert [record["query"] for record in records] == list(range(7))
    assert [record.get("ids") for record in records] == [[7], [9], None, None, None, [3], None]
    assert result.exit_code == 1
    assert "line 5: the query" in result.stderr


@pytest.mark.parametrize(
    ("options", "search_codes"),
    [
        ("-k 5", lambda index, codes: index.search_codes(codes, 5)),
        ("-k 5 --recall 0.9", lambda index, codes: index.search_codes(codes, 5, recall=0.9)),
        ("--radius 2", lambda index, codes: index.within(codes, 2)),
    ],
)
def test_search_by_codes_matches_the_api(index, options, search_codes):
    codes = index.model.encode(VECTORS[:3])
    np.save("codes.npy", codes)
    records = run_command(f"search a.idx codes.npy --codes {options}")
    assert [record["ids"] for record in records] == [ids.tolist() for ids in search_codes(index, codes).ids]


def test_html_page_has_a_section_per_query(index, tmp_path):
    run_command("search a.idx queries.npy --html hits.html")
    assert "Query 2" in (tmp_path / "hits.html").read_text(encoding="utf-8")
