"""Named scalar feature columns are matched by name between calls."""

import pickle

import numpy as np
import pandas as pd
import pytest

import streamhash as sh
from streamhash.readers.features import open_source


@pytest.fixture
def frame():
    return pd.DataFrame(np.random.default_rng(0).normal(size=(20, 3)).astype("f4"), columns=["x", "y", "z"])


@pytest.fixture
def index(tmp_path, frame):
    return sh.build(tmp_path / "index", frame)


@pytest.mark.parametrize("names", [["z", "x", "y"], ["Z", "X", "Y"]])
def test_search_matches_reordered_columns(index, frame, names):
    queries = frame[["z", "x", "y"]].set_axis(names, axis=1)
    assert sh.open(index.path).search(queries, k=1).ids.ravel().tolist() == list(range(20))


def test_add_matches_reordered_file_and_keeps_its_metadata(tmp_path, index, frame):
    frame[["z", "x", "y"]].assign(id=range(100, 120), color="red").to_parquet(tmp_path / "new.parquet")
    with index.writer() as writer:
        writer.add(tmp_path / "new.parquet")
    rows = index.get(range(100, 120))
    np.testing.assert_array_equal(rows.vectors, frame.to_numpy())
    assert set(rows.columns["color"]) == {"red"}


def test_first_add_defines_column_order_of_empty_index(tmp_path, frame):
    index = sh.create(tmp_path / "index", dimension=3)
    with index.writer() as writer:
        writer.add(frame)
        writer.add(frame[["y", "z", "x"]])
    np.testing.assert_array_equal(index.get(range(20, 40)).vectors, frame.to_numpy())


def test_failed_add_stores_no_feature_names(tmp_path, frame):
    index = sh.create(tmp_path / "index", dimension=3)
    with index.writer() as writer, pytest.raises(sh.InputError):
        writer.add(frame.assign(z=np.inf))
    assert index.user_metadata == {}


def test_search_rejects_partly_matching_columns(index, frame):
    with pytest.raises(sh.InputError, match="no feature column 'z'"):
        index.search(frame.rename(columns={"z": "w"}))


def test_search_matches_unrelated_names_by_position(index, frame):
    assert index.search(frame.set_axis(["c", "b", "a"], axis=1), k=1).ids.ravel().tolist() == list(range(20))


def test_reordered_slice_keeps_its_order_when_pickled(tmp_path, frame):
    frame.to_parquet(tmp_path / "rows.parquet")
    source = open_source(tmp_path / "rows.parquet").slice_rows(2, 5).reorder_features(["z", "x", "y"])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(source)).read(0, 3), frame[["z", "x", "y"]][2:5])


def test_evaluate_matches_reordered_columns(tmp_path, frame):
    labels = (frame["x"] > 0).to_numpy(int)
    index = sh.build(tmp_path / "index", frame, labels=labels)
    expected = sh.evaluate(index, frame, labels)
    assert sh.evaluate(index, frame[["z", "x", "y"]], labels)["map"] == expected["map"]


def test_copies_of_rejects_index_with_reordered_columns(tmp_path, index, frame):
    assert len(index.copies_of(sh.build(tmp_path / "same", frame), max_distance=0).to_arrow()) == 20
    with pytest.raises(sh.InputError, match="different order"):
        index.copies_of(sh.build(tmp_path / "reordered", frame[["z", "x", "y"]]))
