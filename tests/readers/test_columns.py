import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamhash as sh
from streamhash.readers.columns import open_columns
from streamhash.readers.features import open_source
from streamhash.readers.metadata import resolve_row_metadata, split_batches

IDS = np.array(["a", "b", "c"], object)
DAY = datetime.date(2024, 1, 13)
TIME = datetime.datetime(2024, 1, 13, 4, 5, 6)
VALUES = {
    "in_stock": [True, None, False],
    "count": [1, None, -3],
    "price": [1.5, 2.0, None],
    "title": ['say "a, b"\nc', None, "é"],
    "zip": ["007", "12", None],
    "day": [DAY, None, DAY],
    "time": [TIME, TIME, None],
    "colors": [["red", "dark blue"], [], None],
}
TABLE = pa.table(VALUES)


def read_all(columns):
    return columns.read(0, len(columns)).to_pydict()


def test_every_input_type_gives_the_same_columns(tmp_path):
    pq.write_table(TABLE, tmp_path / "a.parquet", row_group_size=2)
    frame = pd.DataFrame(VALUES, dtype=object)
    frame.to_csv(tmp_path / "a.csv", index=False)
    paths = [tmp_path / "a.parquet", tmp_path / "a.csv"]
    for value in (
        VALUES,
        TABLE,
        frame,
        TABLE.to_pandas(types_mapper=pd.ArrowDtype),
        pl.DataFrame(VALUES),
        *paths,
    ):
        columns = pickle.loads(pickle.dumps(open_columns(value, 3)))
        assert read_all(columns) == VALUES and columns.schema == TABLE.schema
        assert read_all(columns.slice_rows(1, 3))["count"] == [None, -3]


def test_scalar_is_repeated_for_every_row():
    assert read_all(open_columns({"title": "ab", "price": 8.5}, 2)) == {
        "title": ["ab"] * 2,
        "price": [8.5] * 2,
    }


def test_json_lines_timestamps_may_have_fractions(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"time": "2024-01-13T04:05:06.000", "title": "a"}\n')
    assert read_all(open_columns(tmp_path / "a.jsonl", 1)) == {"time": [TIME], "title": ["a"]}


def test_column_types_are_normalized():
    values = {
        "half": np.ones(3, np.float16),
        "swapped": np.arange(3, dtype=">i2"),
        "category": pl.Series(IDS.tolist(), dtype=pl.Categorical),
        "nanoseconds": np.array([1, 2, 3000], "M8[ns]"),
        "empty": [None] * 3,
    }
    expected = [pa.float32(), pa.int16(), pa.string(), pa.timestamp("us"), pa.null()]
    assert open_columns(values, 3).read(0, 3).schema.types == expected


@pytest.mark.parametrize("text", ["2024/01/13", "13.01.2024", "13/01/2024", "1/13/2024", "13 Jan 2024"])
def test_unambiguous_date_spellings_are_dates(tmp_path, text):
    (tmp_path / "a.csv").write_text(f"day,n\n{text},1\n")
    (tmp_path / "a.jsonl").write_text(f'{{"day": "{text}"}}\n')
    for path in tmp_path.iterdir():
        assert read_all(open_columns(path, 1))["day"] == [DAY]


@pytest.mark.parametrize("line", ['{"a": NaN}', '{"a": 1,}', "[1]"])
def test_invalid_json_error_names_the_line(tmp_path, line):
    (tmp_path / "a.jsonl").write_text(f'{{"a": 1}}\n\n{line}\n')
    with pytest.raises(sh.InputError, match=r"a\.jsonl, line 3"):
        open_columns(tmp_path / "a.jsonl", 2)


@pytest.mark.parametrize(
    ("cells", "message"),
    [("01/02/2024 03/04/2024 01/01/2024", "day/month"), ("1 2 3x", "line 4.*kept as text")],
)
def test_ambiguous_cells_are_kept_as_text_with_a_warning(tmp_path, cells, message):
    (tmp_path / "a.csv").write_text("\n".join(["value", *cells.split()]))
    with pytest.warns(UserWarning, match=message):
        assert read_all(open_columns(tmp_path / "a.csv", 3))["value"] == cells.split()


@pytest.mark.parametrize("cells", ["1,234.5 0.25", "1.234,5 0,25", "1\xa0234,5 0,25", "1'234.50 0.25"])
def test_thousands_separators_are_read_if_the_decimal_mark_is_certain(tmp_path, cells):
    (tmp_path / "a.csv").write_text("price;n\n" + "".join(f"{cell};1\n" for cell in cells.split(" ")))
    assert read_all(open_columns(tmp_path / "a.csv", 2))["price"] == [1234.5, 0.25]


@pytest.mark.parametrize("key", ["id", "sku"])
def test_table_is_joined_on_its_id_column(key):
    table = pa.table({key: ["c", "a", "x"], "price": [3, 1, 9]})
    with pytest.warns(UserWarning, match="lacks 1 of the rows' ids, such as 'b'"):
        columns = open_columns(table, 3, IDS)
    assert read_all(columns)["price"] == [1, None, 3]
    assert columns.read(2, 3)["price"].to_pylist() == [3]


def test_id_column_names_rows_that_have_no_ids():
    metadata = resolve_row_metadata(None, 3, columns=pa.table({"id": IDS, "price": [1, 2, 3]}))
    assert metadata.ids[:].tolist() == ["a", "b", "c"] and metadata.columns.schema.names == ["price"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": [1, 2]}, "has 2 rows; expected 3"),
        ({"a": [1, 2, 3], "b": [1]}, "a has 3, b has 1"),
        ({"a": [1, "x", 3]}, r"columns\['a'\]"),
        ({"a": {1, 2, 3}}, "must map names to sequences"),
        ({"a": np.ones((3, 2))}, "'a' cannot be kept"),
        ({"labels": [1, 2, 3]}, "reserved"),
        (pa.table({"id": ["a", "b", "c", "b"], "n": [1, 2, 3, 4]}), "the id 'b' repeats"),
        (np.ones(3), "must be a mapping"),
        (["price"], "not a table"),
    ],
)
def test_invalid_columns_are_rejected(columns, message):
    with pytest.raises(sh.InputError, match=message):
        resolve_row_metadata(None, 3, IDS, columns=columns)


def test_argument_adds_to_or_selects_from_own_columns():
    source = open_source(pa.table({"v": [[1.0]] * 3, "a": [1, 2, 3], "b": [4, 5, 6]}))

    def resolve_columns(columns):
        return resolve_row_metadata(source, 3, columns=columns).columns

    assert read_all(resolve_columns({"b": IDS})) == {"a": [1, 2, 3], "b": ["a", "b", "c"]}
    assert resolve_columns(["b"]).schema.names == ["b"]
    assert resolve_columns(False) is None
    with pytest.raises(sh.InputError, match="no column 'c' to keep"):
        resolve_columns(["c"])


def test_type_conflict_between_parts_names_both_files(tmp_path):
    pq.write_table(pa.table({"v": [[1.0]], "size": [1]}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"v": [[1.0]], "size": ["XL"]}), tmp_path / "2.parquet")
    with pytest.raises(sh.InputError, match=r"int64 in .*1.parquet, string in .*2.parquet"):
        resolve_row_metadata(open_source(tmp_path), 2)


def test_fingerprint_depends_on_values():
    first, same, other = (open_columns({"a": [1, value]}, 2).fingerprint for value in (2, 2, 3))
    assert first == same != other


def test_split_batches_pads_each_form():
    rows, ids = np.ones((3, 2)), np.arange(3)
    batches = list(split_batches([rows, (rows, ids), [rows], (1.0, 2.0)]))
    assert [sum(value is not None for value in batch) for batch in batches] == [1, 2, 1, 1]


@pytest.mark.parametrize("container", [list, tuple])
def test_split_batches_rejects_labels_in_the_position_of_ids(container):
    with pytest.raises(sh.InputError, match=r"\(features, None, labels\)"):
        list(split_batches([container([np.ones((9, 2)), np.arange(9) % 3])]))
