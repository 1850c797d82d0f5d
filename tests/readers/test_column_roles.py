"""The rule that selects the vector, id and label columns gives one result in every table format."""

import logging
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

import streamhash as sh
from streamhash.readers.features import open_source
from streamhash.readers.ids import open_ids
from streamhash.readers.metadata import resolve_row_metadata

RNG = np.random.default_rng(0)
VECTORS = RNG.normal(size=(20, 4)).astype(np.float32).round(3)
NAMES = [f"im{row}.jpg" for row in range(20)]
NUMBERS = RNG.permutation(20) * 1000 + 7
SCALARS = pd.DataFrame(VECTORS).add_prefix("f")
LISTS = pd.DataFrame({"clip": VECTORS.tolist()})
FORMATS = {
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "a.csv": lambda frame, path: frame.to_csv(path, index=False),
    "a.tsv.gz": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.feather": lambda frame, path: frame.to_feather(path),
    "pandas": lambda frame, path: frame,
    "arrow": lambda frame, path: pa.table(frame),
    "polars": lambda frame, path: pl.from_pandas(frame),
}


@pytest.fixture(params=FORMATS)
def convert(request, tmp_path):
    def convert_frame(frame):
        table = FORMATS[request.param](frame, tmp_path / request.param)
        return tmp_path / request.param if table is None else table

    return convert_frame


def read_vectors(features):
    source = open_source(features)
    return source.read(0, source.row_count)


@pytest.mark.parametrize("frame", [SCALARS, LISTS], ids=["scalars", "lists"])
def test_numeric_metadata_is_not_a_feature(convert, frame):
    source = open_source(convert(frame.assign(id=NUMBERS, product_id=NUMBERS, score=0.5, label="cat")))
    assert np.array_equal(read_vectors(source), VECTORS)
    assert source.ids[:].tolist() == NUMBERS.tolist() and not source.ids_are_guessed
    assert source.labels.classes == ("cat",)
    assert source.columns.schema.names == ["product_id", "score", "label"]


def test_integer_column_in_a_numbered_series_is_a_feature(convert):
    assert read_vectors(convert(SCALARS.assign(f2=3)))[:, 2].tolist() == [3] * 20


def test_conventional_key_column_gives_guessed_ids(convert):
    source = open_source(convert(LISTS.assign(name="same", filename=NAMES)))
    assert source.ids[:].tolist() == NAMES and source.ids_are_guessed


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (LISTS.assign(dino=LISTS["clip"]), "several candidates.*clip, dino"),
        (SCALARS.assign(box=LISTS["clip"]), r"several candidates.*box, f0\.\.f3"),
        (SCALARS.set_axis(["x", "y", "z", "score"], axis=1), r"column score could be.*FILE:x\.\.z"),
        (SCALARS.set_axis(list("wxyz"), axis=1).assign(article=NUMBERS), "column article could be"),
        (pd.DataFrame({"embedding": "[0.1 0.2 ... 0.3]", "a": VECTORS[:, 0], "b": 1.5}), "'embedding'"),
        (pd.DataFrame({"v": [[1.5, 2.5], [3.5, 4.5], [5.5, 1, 2]]}), "'v' has 3 values, expected 2"),
        (SCALARS.set_axis(list("wxyz"), axis=1).assign(box="(640, 480)"), r"box, w\.\.z"),
        (pd.DataFrame({"id": NAMES, "title": "x"}), "no column of vectors"),
    ],
)
def test_ambiguous_or_invalid_table_is_rejected(convert, frame, message):
    with pytest.raises(sh.InputError, match=message):
        read_vectors(convert(frame))


@pytest.mark.parametrize("selector", ["x..z", "x,y,z", "X, y..z", "2..4"])
def test_selector_resolves_an_ambiguity(tmp_path, selector):
    SCALARS.set_axis(["score", "x", "y", "z"], axis=1).to_csv(tmp_path / "a.csv", index=False)
    assert np.array_equal(read_vectors(f"{tmp_path}/a.csv:{selector}"), VECTORS[:, 1:])


@pytest.mark.parametrize(
    "format_cell",
    [str, lambda row: str(row.tolist()), lambda row: " ".join(map(str, row)), lambda row: repr(list(row))],
)
def test_vectors_written_as_text_are_parsed(convert, format_cell):
    vectors = np.tile(VECTORS, 8)  # NumPy prints these on several lines
    frame = pd.DataFrame({"id": NAMES, "v": list(map(format_cell, vectors)), "width": 3, "height": 4})
    assert np.array_equal(read_vectors(convert(frame)), vectors)


@pytest.mark.parametrize(
    "index", [pd.RangeIndex(5, 25, name="id"), pd.Index(NAMES, name="sku"), NAMES, NUMBERS]
)
def test_pandas_index_gives_the_ids(tmp_path, index):
    frame = SCALARS.set_axis(index)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv")
    inputs = [frame, tmp_path / "a.parquet", tmp_path / "a.csv"]
    for features in inputs:
        source = open_source(features)
        assert source.ids[3:].tolist() == list(index)[3:]
        assert np.array_equal(read_vectors(source), VECTORS)


@pytest.mark.parametrize("save_count", [0, 1, 2])
@pytest.mark.parametrize("extra", [{}, {"label": 3}, {"score": 0.5}])
def test_numbered_header_and_row_numbers_are_not_data(tmp_path, save_count, extra):
    integers, path = RNG.integers(0, 256, (20, 4)), tmp_path / "a.csv"
    pd.DataFrame(integers).assign(**extra).to_csv(path, index=False)
    for _ in range(save_count):
        pd.read_csv(path).to_csv(path)
    assert np.array_equal(read_vectors(path), integers) and open_source(path).ids is None


def test_headerless_id_column_is_reported(tmp_path):
    np.savetxt(tmp_path / "a.csv", np.column_stack([NUMBERS, VECTORS]), "%g", ",")
    with pytest.raises(sh.InputError, match=r"column 1 could be.*FILE:2\.\.5"):
        open_source(tmp_path / "a.csv")


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_parts_are_matched_by_column_name(tmp_path, suffix):
    def write_part(frame, number):
        getattr(frame, f"to_{suffix}")(tmp_path / f"{number}.{suffix}", index=False)

    frame = SCALARS.assign(id=NAMES, price=2)
    write_part(frame[:9], 1)
    write_part(frame[9:].assign(price=2.5, note="new").iloc[:, ::-1], 2)
    source = open_source(tmp_path)
    assert np.array_equal(read_vectors(source), VECTORS) and source.ids[:].tolist() == NAMES
    assert source.columns.read(8, 10).to_pydict() == {"price": [2, 2.5], "note": [None, "new"]}
    write_part(frame.rename(columns={"f3": "f4"}), 3)
    with pytest.raises(sh.InputError, match="'f3' is in only one of"):
        open_source(tmp_path)


def test_numbered_columns_are_ordered_by_number(convert):
    with pytest.warns(UserWarning, match="reordered as f0, f1, f2, f3"):
        assert np.array_equal(read_vectors(convert(SCALARS.iloc[:, ::-1])), VECTORS)


def test_directory_above_the_input_is_not_a_partition(tmp_path):
    (tmp_path / "id=1/label=cat").mkdir(parents=True)
    LISTS.to_parquet(tmp_path / "id=1/label=cat/a.parquet")
    source = open_source(tmp_path / "id=1")
    assert source.ids is None and source.labels.classes == ("cat",)


def test_hive_partitions_are_columns(tmp_path):
    table = pa.table(LISTS.assign(id=NAMES, label=["a/b"] * 10 + [None] * 10, year=2020))
    pq.write_to_dataset(table, tmp_path, partition_cols=["year", "label"])
    for features in (tmp_path, pyarrow.dataset.dataset(tmp_path, partitioning="hive")):
        source = open_source(features)
        assert dict(zip(source.ids[:], source.labels.to_lists(), strict=True))["im0.jpg"] == ["a/b"]
        assert source.labels.classes == ("a/b",) and source.columns.read(0, 1)["year"].to_pylist() == [2020]


def test_hugging_face_dataset_has_class_names_and_image_paths(tmp_path):
    import datasets

    images = [{"bytes": b"x", "path": name} for name in NAMES]
    dataset = datasets.Dataset.from_dict({"emb": VECTORS, "image": images, "label": [-1, 0, 1, 0] * 5})
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=["cat", "dog"])).select(
        range(19, -1, -1)
    )
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "a.parquet")
    for features in (dataset, tmp_path / "saved", tmp_path / "a.parquet"):
        source = open_source(features)
        assert np.array_equal(read_vectors(source), VECTORS[::-1]) and source.ids[:].tolist() == NAMES[::-1]
        assert source.labels.to_lists()[:4] == [["cat"], ["dog"], ["cat"], []]
        with pytest.warns(UserWarning, match="'image.bytes' cannot be kept"):
            assert source.columns.schema.names == ["image.path", "label"]
    assert np.array_equal(read_vectors(dataset["emb"]), VECTORS[::-1])


def test_uuid_ids_become_strings(tmp_path):
    values = [uuid.UUID(int=row) for row in range(20)]
    for data_type in (pa.uuid(), pa.binary(16)):
        ids = pa.array([value.bytes for value in values], data_type)
        pq.write_table(pa.table({"id": ids, "v": VECTORS.tolist()}), tmp_path / "a.parquet")
        assert open_source(tmp_path / "a.parquet").ids[:].tolist() == list(map(str, values))
    assert open_ids(values)[:].tolist() == list(map(str, values))


def test_vector_column_is_read_from_each_library():
    lists = pa.array(list(VECTORS))
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(VECTORS)
    columns = [LISTS["clip"], lists, pa.chunked_array([lists[:3], lists[3:]]), pl.Series(VECTORS), tensors]
    for features in (*columns, pl.from_pandas(LISTS).lazy(), pa.table({"v": tensors}).to_reader()):
        assert np.array_equal(read_vectors(features), VECTORS)


def test_selected_columns_are_logged(caplog):
    source = open_source(LISTS.assign(url=NAMES, category="boot", price=1.5))
    with caplog.at_level(logging.INFO, "streamhash"):
        resolve_row_metadata(source, 20)
    assert (
        "features: clip; ids: url (guessed); labels: category; columns: url, category, price" in caplog.text
    )
