import os

import numpy as np
import pytest
from pyarrow import csv, feather, parquet
from support.cli import invoke_command, run_command

import streamhash as sh

VECTORS = np.random.default_rng(1).normal(size=(300, 64))


@pytest.fixture
def index_with_copy():
    return sh.build("b.idx", np.vstack([VECTORS, VECTORS[5] + 0.125]), columns={"file_size": np.arange(301)})


def test_duplicates_prints_groups_and_copies_of_new_rows():
    vectors = np.random.default_rng(1).normal(size=(401, 64))
    sh.build("a.idx", np.vstack([vectors[:400], vectors[[5]]]), bits=128)
    np.save("new.npy", vectors[[400, 9]])

    assert run_command("duplicates a.idx --radius 0 --html groups.html") == [{"ids": [5, 400]}]
    assert os.path.getsize("groups.html")
    assert invoke_command("duplicates a.idx --format csv").stdout == "group,id\n0,5\n0,400\n"
    assert run_command("duplicates a.idx new.npy") == [{"query": 1, "ids": [9]}]


def test_duplicates_compares_codes_by_radius(index):
    np.save("codes.npy", index.get([7]).codes)
    assert 7 in run_command("duplicates a.idx codes.npy --codes --radius 0")[0]["ids"]


def test_duplicates_prints_a_plan(index_with_copy):
    assert run_command("duplicates b.idx --keep largest") == [
        {"group": 0, "id": 300, "keep": True, "distance": 0},
        {"group": 0, "id": 5, "keep": False, "distance": pytest.approx(1)},
    ]
    assert invoke_command("duplicates b.idx --keep first --format csv").stdout.startswith(
        "group,id,keep,distance\n0,5,True"
    )
    assert (
        run_command("duplicates b.idx --max-distance 0.5")
        == run_command("duplicates b.idx --where 'id > 5'")
        == []
    )


@pytest.mark.parametrize(
    ("name", "read_table"),
    [("plan.parquet", parquet.read_table), ("plan.arrow", feather.read_table), ("plan.csv", csv.read_csv)],
)
def test_duplicates_writes_a_plan_and_never_overwrites(index_with_copy, name, read_table):
    run_command(f"duplicates b.idx --output {name}")
    assert read_table(name).select(["id", "keep"]).to_pydict() == {"id": [5, 300], "keep": [True, False]}
    assert invoke_command(f"duplicates b.idx --output {name}").exit_code == 2


def test_duplicates_checks_another_index(index_with_copy):
    sh.build("test.idx", np.vstack([-VECTORS[0], VECTORS[9]]), ids=["new", "leaked"])
    assert run_command("duplicates b.idx test.idx") == [{"query": 1, "ids": [9], "query_id": "leaked"}]


def test_graph_prints_the_neighbors_of_each_row(index_with_copy):
    assert run_command("graph b.idx -k 1")[5] == {"id": 5, "ids": [300], "distances": [pytest.approx(1)]}
    assert invoke_command("graph b.idx -k 2 --format csv").stdout.count("\n") == 1 + 2 * 301
