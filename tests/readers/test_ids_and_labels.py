import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import streamhash as sh
from streamhash.core.labels import concatenate_labels
from streamhash.readers.ids import open_ids
from streamhash.readers.labels import apply_class_names, open_labels


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (range(5, 8), [5, 6, 7]),
        (np.array([[3], [1]], ">u2"), [3, 1]),
        (np.array([2.0, -5.0]), [2, -5]),
        ([np.int8(4), 2**63 - 1], [4, 2**63 - 1]),
        (7, [7]),
        (np.array(["007", "5"]), ["007", "5"]),
        ([" a\n", "b\0", Path("c/d"), b"\xa4"], [" a\n", "b\0", "c/d", "\udca4"]),
        ([], []),
    ],
)
def test_open_ids_preserves_values(ids, expected):
    column = open_ids(ids, len(expected))[:]
    assert column.tolist() == expected
    assert column.dtype == (object if expected and isinstance(expected[0], str) else np.int64)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1, "2"], "row 1.*all integers or all strings"),
        ([1, None], "row 1: None"),
        ([True, False], "row 0: True"),
        (np.array([1, 2.5]), "row 1: 2.5"),
        (np.array([1, 2.0**60]), "row 1"),
        (np.array([1, 2**63], np.uint64), "row 1"),
        ([1, 2**63], "row 1"),
        (["a", "é" * 2049], "row 1.*4096 bytes"),
        (np.ones((2, 2), int), "shape"),
        ([1, 2, 3], "3 ids for 2 rows"),
        ("photo.jpg", "put it in a list"),
    ],
)
def test_invalid_ids_are_rejected(ids, message):
    with pytest.raises(sh.InputError, match=message):
        open_ids(ids, 2)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("5\n-12\n0\n9223372036854775807", [5, -12, 0, 2**63 - 1]),
        ("5\n007", ["5", "007"]),
        ("5\n9223372036854775808", ["5", "9223372036854775808"]),
        ("1e3\n+5\n1.0", ["1e3", "+5", "1.0"]),
        ('a, b.jpg\nc, d.jpg\n"e', ["a, b.jpg", "c, d.jpg", '"e']),
        ("photo 1\nphoto 2", ["photo 1", "photo 2"]),
        ("ID\nNA\nnull", ["NA", "null"]),
        ("name\nclass", ["name", "class"]),
    ],
)
def test_text_ids_are_integers_only_if_they_round_trip(tmp_path, text, expected):
    (tmp_path / "ids.txt").write_text(text)
    assert open_ids(tmp_path / "ids.txt")[:].tolist() == expected


def test_text_ids_take_the_id_type_of_the_index(tmp_path):
    (tmp_path / "ids.txt").write_text("5\n6\n")
    assert open_ids(tmp_path / "ids.txt", id_type=str)[:].tolist() == ["5", "6"]
    (tmp_path / "ids.txt").write_text("5\n007\n")
    with pytest.raises(sh.InputError, match="'007' is not an integer"):
        open_ids(tmp_path / "ids.txt", id_type=int)[:]


@pytest.mark.parametrize("line", ["{}\r\n", '"é,\n{}",x\n'])
def test_id_file_is_parsed_in_blocks_and_pickles_as_its_path(tmp_path, monkeypatch, line):
    monkeypatch.setattr("streamhash.readers.formats.text.get_text_block_size", lambda: 50_000)
    monkeypatch.setattr("streamhash.readers.formats.table.get_memory_budget", lambda: 1 << 20)
    (tmp_path / "a.csv").write_bytes(
        ("id,note\n" + "".join(map(line.format, range(20_000)))).encode("utf-8-sig")
    )
    pickled = pickle.dumps(open_ids(tmp_path / "a.csv", 20_000))
    expected = [f"é,\n{row}" if "," in line else row for row in range(7_000, 19_000)]
    assert len(pickled) < 20_000 and pickle.loads(pickled)[7_000:19_000].tolist() == expected


@pytest.mark.parametrize(
    ("labels", "classes", "rows"),
    [
        ([3, 1, 3], (1, 3), [[3], [1], [3]]),
        (np.array([[2.0], [np.nan], [-1.0]]), (-1, 2), [[2], [], [-1]]),
        (np.array(["b", "", "a"]), ("a", "b"), [["b"], [], ["a"]]),
        ([["b", "a", "b"], None, "c"], ("a", "b", "c"), [["a", "b"], [], ["c"]]),
        ([[0, 2], [1, 2], {5}], (0, 1, 2, 5), [[0, 2], [1, 2], [5]]),
        ([[0], [1], []], (0, 1), [[0], [1], []]),
        ([[0, 1, 0], [1, 1, 0], [0, 0, 0]], (0, 1, 2), [[1], [0, 1], []]),
        (np.array([[-1, 1, 0], [1, 1, -1], [0, -1, -1]]), (0, 1, 2), [[1], [0, 1], []]),
        (scipy.sparse.eye_array(3), (0, 1, 2), [[0], [1], [2]]),
        ([None, None, None], (), [[], [], []]),
        ({2: "a", 0: ["b"], 1: None}, ("a", "b"), [["b"], [], ["a"]]),
    ],
)
def test_open_labels_accepts_every_form(labels, classes, rows):
    opened = open_labels(labels, 3)
    assert (opened.classes, opened.to_lists()) == (classes, rows)
    assert opened.to_csr().sum(axis=1).tolist() == list(map(len, rows))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([1, 2, 3], "labels for 3 rows, but there are 2"),
        ([1, "a"], "all numbers or all names"),
        (np.array([[0.0, 1.0], [0.3, 0.7]]), "row 1: 0.3 is not a class"),
        ([1, {"a": 1}], "row 1"),
        (np.ones((2, 2, 2)), "shape"),
    ],
)
def test_invalid_labels_are_rejected(labels, message):
    with pytest.raises(sh.InputError, match=message):
        open_labels(labels, 2)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.sets(st.sampled_from("abcd")), max_size=9), st.integers(0, 9))
def test_labels_slice_and_concatenate_like_lists(rows, cut):
    cut, expected = min(cut, len(rows)), list(map(sorted, rows))
    float16_values = [open_labels(half, len(half)) for half in (rows[:cut], rows[cut:])]
    whole = concatenate_labels(float16_values)
    assert whole.to_lists() == expected and whole.slice_rows(cut, len(rows)).to_lists() == expected[cut:]
    assert whole.take_rows(np.arange(len(rows))[::-1]).to_lists() == expected[::-1]


def test_label_table_is_joined_by_id(tmp_path):
    (tmp_path / "a.csv").write_text("id,label\n7,cat\n5,dog\n7,pet\n9,owl\n")
    pq.write_table(
        pa.table({"id": [7, 5, 9], "cat": [1, 0, 0], "dog": [0, 1, 0], "pet": [1, -1, 0]}),
        tmp_path / "a.parquet",
    )
    for path in (tmp_path / "a.csv", tmp_path / "a.parquet"):
        assert open_labels(path, 2, [5, 7]).to_lists() == [["dog"], ["cat", "pet"]]
        with pytest.warns(UserWarning, match="lacks 1 of the rows' ids, such as '05'"):
            assert open_labels(path, 2, ["05", "7"]).to_lists() == [[], ["cat", "pet"]]
        with pytest.raises(sh.InputError, match="none of the rows' ids"):
            open_labels(path, 2, ["x", "y"])
        with pytest.raises(sh.InputError, match="no ids to join"):
            open_labels(path, 2)


def test_rows_without_ids_are_joined_by_row_number_or_position(tmp_path):
    (tmp_path / "a.csv").write_text("id,label\n1,cat\n0,dog\n")
    assert open_labels(tmp_path / "a.csv", 2).to_lists() == [["dog"], ["cat"]]
    (tmp_path / "a.csv").write_text("id,label\nb,cat\na,dog\n")
    with pytest.warns(UserWarning, match="table's order"):
        assert open_labels(tmp_path / "a.csv", 2).to_lists() == [["cat"], ["dog"]]


def test_apply_class_names_counts_from_0_or_1():
    assert apply_class_names(open_labels([2, 0], 2), ["c", "b", "a"]).to_lists() == [["a"], ["c"]]
    assert apply_class_names(open_labels([3, 1], 2), ["c", "b", "a"]).to_lists() == [["a"], ["c"]]
    with pytest.raises(sh.InputError, match="from 0 to 2 or from 1 to 3"):
        apply_class_names(open_labels([1, 2], 2), ["c", "b", "a"])
