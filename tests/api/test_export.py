import ml_dtypes
import numpy as np
import pyarrow.parquet as pq
import pytest

import streamhash as sh
from streamhash.io import disk

CODES = np.random.default_rng(0).integers(0, 256, (30, 8), np.uint8)
VECTORS = np.random.default_rng(0).normal(size=(30, 8)).astype(np.float32)
NAMES = [f"row {row}" for row in range(30)]


def create_code_index(path, codes=CODES, ids=None, bits=64):
    index = sh.create(path, bits=bits)
    with index.writer() as writer:
        writer.add_codes(codes, ids=ids)
    return index


def build_product_index(path):
    columns = {"price": np.arange(30.0), "tags": [["a"], [], None] * 10}
    return sh.build(path, VECTORS, ids=NAMES, labels=["x", "y"] * 15, columns=columns, metric="cosine")


@pytest.mark.parametrize("output", ["out", "out.npz", "out.npy"])
@pytest.mark.parametrize("ids", [np.arange(30)[::-1], np.array(["é\udca4", *NAMES[1:]])], ids=["int", "str"])
def test_numpy_export_has_live_rows_in_insertion_order(tmp_path, output, ids):
    index = create_code_index(tmp_path / "index", CODES[:25], ids[:25])
    with index.writer() as writer:
        writer.add_codes(CODES[25:], ids=ids[25:])
        writer.delete(ids[5:20])
    paths = sh.export(index, tmp_path / output)
    exported_codes, exported_ids = (
        np.load(paths[0]).values() if output.endswith(".npz") else map(np.load, paths)
    )
    live_rows = np.r_[:5, 20:30]
    assert exported_codes.tolist() == CODES[live_rows].tolist()
    assert exported_ids.tolist() == ids[live_rows].tolist()


@pytest.mark.parametrize("bit_order", ["big", "little"])
def test_exported_codes_import_again(tmp_path, bit_order):
    bits = np.random.default_rng(0).random((30, 13)) < 0.5
    index = create_code_index(tmp_path / "first", np.packbits(bits, axis=1), NAMES, bits=13)
    codes_path, ids_path = sh.export(index.path, tmp_path / "out", bit_order=bit_order)
    np.testing.assert_array_equal(np.load(codes_path), np.packbits(bits, axis=1, bitorder=bit_order))
    copy = sh.create(tmp_path / "second", bits=13)
    with copy.writer() as writer:
        writer.add_codes(codes_path, ids=ids_path, bit_order=bit_order)
    np.testing.assert_array_equal(copy.get(NAMES).codes, index.get(NAMES).codes)


def test_faiss_returns_the_same_distances_on_exported_codes(tmp_path):
    faiss = pytest.importorskip("faiss")
    index = create_code_index(tmp_path / "index")
    peer = faiss.IndexBinaryFlat(64)
    peer.add(np.load(sh.export(index, tmp_path / "out")[0]))
    np.testing.assert_array_equal(peer.search(~CODES, 7)[0], index.search_codes(~CODES, 7).distances)


def test_empty_selection_exports_typed_empty_arrays(tmp_path):
    index = build_product_index(tmp_path / "index")
    (arrays_path,) = sh.export(index, tmp_path / "out.npz", where="false")
    (table_path,) = sh.export(index, tmp_path / "out.parquet", where="false")
    assert np.load(arrays_path)["vectors"].shape == (0, 8)
    assert pq.read_table(table_path).shape == (0, 5)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.uint8, np.int16])
def test_vectors_are_returned_bit_for_bit(tmp_path, dtype):
    vectors = (np.abs(VECTORS) * 40).astype(dtype)
    index = sh.build(tmp_path / "index", vectors, metric="cosine")
    expected = vectors.astype(np.float32) if dtype is ml_dtypes.bfloat16 else vectors
    table = pq.read_table(*sh.export(index, tmp_path / "out.parquet"))
    np.testing.assert_array_equal(index.get(range(30)).vectors, vectors, strict=True)
    np.testing.assert_array_equal(np.stack(table["vector"].to_numpy()), expected, strict=True)
    np.testing.assert_array_equal(
        np.load(*sh.export(index, tmp_path / "out.npz"))["vectors"], expected, strict=True
    )


def test_parquet_export_builds_an_equal_index(tmp_path):
    index = build_product_index(tmp_path / "index")
    (path,) = sh.export(index, tmp_path / "keep.parquet", where="price >= 10")
    assert pq.read_schema(path).names == ["id", "vector", "labels", "price", "tags"]
    copy = sh.build(tmp_path / "copy", path)
    assert copy.to_arrow() == index.to_arrow("price >= 10")
    assert copy.get(NAMES[10:]).labels == index.get(NAMES[10:]).labels
    np.testing.assert_array_equal(copy.get(NAMES[10:]).vectors, VECTORS[10:])


def test_parquet_export_keeps_undecodable_file_names(tmp_path):
    index = create_code_index(tmp_path / "index", CODES[:2], ["a.jpg", "caf\udce9.jpg"])
    table = pq.read_table(*sh.export(index, tmp_path / "out.parquet"))
    assert table.to_pydict() == {"id": [b"a.jpg", b"caf\xe9.jpg"], "code": CODES[:2].tolist()}


@pytest.mark.parametrize(
    ("output", "existing"),
    [("out.parquet", "out.parquet"), ("out.npz", "out.npz"), ("out.npy", "out.ids.npy"), (".", "ids.npy")],
)
def test_export_refuses_an_existing_file(tmp_path, output, existing):
    index = create_code_index(tmp_path / "index")
    (tmp_path / existing).write_text("keep")
    with pytest.raises(sh.InputError, match="already exists"):
        sh.export(index, tmp_path / output)
    assert {path.name for path in tmp_path.iterdir()} == {"index", existing}
    assert (tmp_path / existing).read_text() == "keep"


def test_export_keeps_a_file_created_while_it_ran(tmp_path, monkeypatch):
    index = create_code_index(tmp_path / "index")
    output = tmp_path / "out.npz"
    monkeypatch.setattr(disk, "sync_file", lambda _: output.write_text("keep"))
    with pytest.raises(sh.StreamhashError, match="exists"):
        sh.export(index, output)
    assert output.read_text() == "keep"


def test_export_detects_corruption_of_pages_that_were_read_before(tmp_path):
    index = build_product_index(tmp_path / "index")
    index.get(NAMES)
    (path,) = (path for path in index.path.iterdir() if VECTORS[7].tobytes() in path.read_bytes())
    offset = path.read_bytes().index(VECTORS[7].tobytes())
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff\xff")
    with pytest.raises(sh.DamageError, match=path.name):
        sh.export(index, tmp_path / "out.parquet")
    assert [path.name for path in tmp_path.iterdir()] == ["index"]


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("out.npz", {"columns": np.array(["price", "tags"])}, "needs Parquet"),
        ("out.csv", {}, "cannot write .csv"),
        ("out.npz", {"bit_order": "middle"}, "bit_order"),
        ("out.parquet", {"where": "prize > 1"}, "unknown column"),
    ],
)
def test_invalid_export_writes_nothing(tmp_path, output, options, message):
    index = build_product_index(tmp_path / "index")
    with pytest.raises(sh.InputError, match=message):
        sh.export(index, tmp_path / output, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["index"]


def test_quantized_vectors_are_marked_as_approximate(tmp_path, caplog):
    index = sh.build(tmp_path / "index", VECTORS, vector_bits=4)
    (path,) = sh.export(index, tmp_path / "out.parquet")
    assert index.get([0]).is_approximate
    assert not build_product_index(tmp_path / "exact").get(NAMES[0]).is_approximate
    assert pq.read_schema(path).metadata[b"vector_bits"] == b"4"
    assert "approximate" in caplog.text
