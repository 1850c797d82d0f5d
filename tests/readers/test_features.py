import pickle
import threading
import tracemalloc

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import streamhash as sh
from streamhash.readers.features import open_source, open_views
from streamhash.readers.formats import row_groups
from streamhash.readers.formats.zarr import _ZarrArray

VECTORS = np.random.default_rng(0).integers(1, 100, (300, 12)).astype(np.float32)


def read_vectors(features):
    source = open_source(features)
    return np.concatenate([source.read(*span) for span in source.split_blocks()])


@pytest.mark.parametrize("dtype", ["u1", "i1", ">i2", "<u4", ">i8", "f2", ">f4", "f8", "g"])
@pytest.mark.parametrize("order", "CF")
def test_read_converts_any_dtype_and_order_to_float32(tmp_path, dtype, order):
    array = np.asarray(VECTORS, dtype, order)
    np.save(tmp_path / "a.npy", array)
    for features in (array, tmp_path / "a.npy"):
        block = open_source(features).read(3, 200)
        assert block.dtype == np.float32 and block.flags.c_contiguous
        assert np.array_equal(block, VECTORS[3:200])


def test_read_converts_every_float16_value_exactly():
    float16_values = np.tile(np.arange(1 << 16, dtype=np.uint16).view(np.float16), 3)
    finite = float16_values[np.isfinite(float16_values)].reshape(-1, 64)
    for rows in (finite, np.asfortranarray(finite)):
        assert open_source(rows).read(0, len(rows)).tobytes() == finite.astype(np.float32).tobytes()
    with pytest.raises(sh.InputError, match="row 496: NaN or infinity"):
        read_vectors(float16_values.reshape(-1, 64))


def test_open_source_accepts_lists_sparse_and_dask_arrays():
    unknown_lengths = da.from_array(VECTORS, (70, 5))[da.ones(300, chunks=70) > 0]
    for features in (
        VECTORS.tolist(),
        scipy.sparse.coo_matrix(VECTORS),
        da.from_array(VECTORS, 7),
        unknown_lengths,
    ):
        assert np.array_equal(read_vectors(features), VECTORS)
    assert np.array_equal(read_vectors(VECTORS[5]), VECTORS[5:6])
    assert open_source(VECTORS[:0]).read(0, 0).shape == (0, 12)
    assert not open_source(np.zeros((2, 3))).read(0, 2).any()


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(20, 400), st.integers(3, 14), st.sampled_from(["2", "3", "shards"]), st.data())
def test_zarr_rows_do_not_depend_on_chunking(height, width, layout, data):
    options = {"shards": (2 * height, width)} if layout == "shards" else {"zarr_format": int(layout)}
    source = open_source(zarr.create_array({}, data=VECTORS, chunks=(height, width), **options))
    start = data.draw(st.integers(0, 300))
    stop = data.draw(st.integers(start, 300))
    assert np.array_equal(source.read(start, stop), VECTORS[start:stop])
    assert np.array_equal(source.sample_rows(9, seed=1), open_source(VECTORS).sample_rows(9, seed=1))


def test_zarr_group_member_is_selected_by_name_path_or_url(tmp_path):
    group = zarr.open_group(tmp_path / "g.zarr", mode="w")
    group.create_array("deep/image", data=VECTORS)
    assert np.array_equal(read_vectors(tmp_path / "g.zarr"), VECTORS)
    group.create_array("text", data=VECTORS[:, :3])
    for name in ("g.zarr:deep/image", "g.zarr/deep/image"):
        assert np.array_equal(read_vectors(f"{tmp_path}/{name}"), VECTORS)
        assert np.array_equal(read_vectors(f"file://{tmp_path}/{name}"), VECTORS)
    with pytest.raises(sh.InputError, match=r"g.zarr:deep/image.*text \(300, 3\)"):
        open_source(tmp_path / "g.zarr")


@pytest.mark.parametrize("options", [{"zarr_format": 2}, {}, {"shards": (100, 12)}, {"fill_value": np.nan}])
def test_missing_zarr_chunk_is_rejected(tmp_path, options):
    path = tmp_path / "a.zarr"
    zarr.create_array(path, data=VECTORS, chunks=(50, 6), **options)
    (path / ("2.0" if "zarr_format" in options else "c/1/0" if "shards" in options else "c/2/0")).unlink()
    for features in (path, zarr.open_array(path), da.from_zarr(str(path))):
        with pytest.raises(sh.InputError, match=r"rows 1[05]0 to 1[49]9 is missing"):
            read_vectors(features)


@pytest.mark.parametrize("shards", [None, (100, 12)])
def test_omitted_zero_chunk_requires_the_fill_setting(monkeypatch, shards):
    rows = VECTORS.copy()
    rows[50:100] = rows[120] = 0
    layout = {"data": rows, "chunks": (50, 12), "shards": shards}
    assert np.array_equal(
        read_vectors(zarr.create_array({}, **layout, config={"write_empty_chunks": True})), rows
    )
    with pytest.raises(sh.InputError, match=r"rows 50 to 99.*STREAMHASH_MISSING_CHUNKS=fill"):
        read_vectors(zarr.create_array({}, **layout))
    monkeypatch.setenv("STREAMHASH_MISSING_CHUNKS", "fill")
    assert np.array_equal(read_vectors(zarr.create_array({}, **layout)), rows)


def test_corrupt_zarr_chunk_is_rejected(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=VECTORS, chunks=(50, 12))
    (tmp_path / "a.zarr/c/1/0").write_bytes(b"half")
    with pytest.raises(sh.InputError, match=r"Could not read .*a.zarr"):
        read_vectors(tmp_path / "a.zarr")


@pytest.mark.parametrize(("chunks", "is_retained"), [((20_000, 128), False), ((160_000, 8), True)])
def test_large_chunks_are_decoded_once_and_within_the_budget(tmp_path, monkeypatch, chunks, is_retained):
    monkeypatch.setattr(row_groups, "_MAX_RETAINED_BUDGETS", 16 * is_retained)
    rows = np.arange(160_000 * 128, dtype=np.float32).reshape(-1, 128) % 251
    zarr.create_array(tmp_path / "a.zarr", data=rows, chunks=chunks, compressors=zarr.codecs.BloscCodec())
    decoded, read_region, sums = [], _ZarrArray.read_region, {}
    monkeypatch.setattr(
        _ZarrArray, "read_region", lambda *call: decoded.append(str(call[1])) or read_region(*call)
    )
    with sh.memory_limit("64MiB"):
        source = open_source(tmp_path / "a.zarr")
    blocks = iter([(start, start + 4000) for start in range(0, 160_000, 4000)])

    def read_blocks():
        sums.update({span: np.array_equal(source.read(*span), rows[slice(*span)]) for span in blocks})

    tracemalloc.start()
    threads = [threading.Thread(target=read_blocks) for _ in range(2)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(sums) == 40 and all(sums.values())
    assert len(decoded) == len(set(decoded))
    assert peak < 64 << 20 < rows.nbytes


def test_chunk_above_the_budget_is_a_warning_on_local_zarr_and_otherwise_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(row_groups, "get_memory_budget", lambda: 8000)
    zarr.create_array(tmp_path / "a.zarr", data=VECTORS, chunks=(170, 7))
    with pytest.warns(UserWarning, match="too large to decode within the memory budget"):
        assert np.array_equal(read_vectors(tmp_path / "a.zarr"), VECTORS)
    with pytest.raises(sh.InputError, match="too large to decode within the memory budget"):
        read_vectors(da.from_array(VECTORS, -1))


def test_slow_row_groups_are_retained_for_the_second_pass(monkeypatch):
    monkeypatch.setattr("streamhash.readers.formats.row_groups.TILE_BYTES", 64)
    monkeypatch.setattr("streamhash.readers.formats.row_groups.get_core_count", lambda: 1)
    computed = []
    rows = da.from_array(VECTORS, (10, 12)).map_blocks(
        lambda block: computed.append(1) or block, meta=VECTORS[:0]
    )
    source = open_source(rows)
    assert np.array_equal(read_vectors(source), VECTORS) and np.array_equal(read_vectors(source), VECTORS)
    assert len(computed) == 30


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (np.nan, "f4", "NaN"),
        (-np.inf, "f2", "infinity"),
        (1e300, "f8", "overflow"),
        (1e20, "f4", "overflow"),
        (2**62, "i8", "overflow"),
    ],
)
def test_invalid_value_error_names_file_and_row(tmp_path, value, dtype, message):
    rows = VECTORS.astype(dtype)
    rows[217, 4] = value
    np.save(tmp_path / "a.npy", rows)
    with pytest.raises(sh.InputError, match=f"a.npy, row 217: .*{message}"):
        open_source(tmp_path / "a.npy").read(200, 300)
    with pytest.raises(sh.InputError, match=f"features, row 217: .*{message}"):
        open_source(rows).take_rows(np.array([3, 217]))


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (VECTORS.astype(complex), "complex"),
        (VECTORS.astype(str), "text"),
        (VECTORS.reshape(300, 3, 4), "Flatten"),
        (np.zeros((1, 65_537), np.uint8), "limits"),
        (np.ma.masked_equal(VECTORS, VECTORS[0, 0]), "row 0: NaN"),
        ([], "empty"),
        ([[1, 2], [3]], "equally long"),
        ([[1, None]], "real numbers"),
        (None, "array or a path"),
        (3.5, "shape"),
        ("absent.zarr", "no file or directory 'absent.zarr'"),
        ("absent-*.npy", "No file matches"),
    ],
)
def test_invalid_features_are_rejected(features, message):
    with pytest.raises(sh.InputError, match=message):
        read_vectors(features)


def test_open_views_requires_equal_row_counts():
    assert list(open_views({"image": VECTORS, "text": VECTORS[:, :2]})) == ["image", "text"]
    with pytest.raises(sh.InputError, match="image has 300 rows, text has 5"):
        open_views({"image": VECTORS, "text": VECTORS[:5]})
    with pytest.raises(sh.InputError, match="one view or more"):
        open_views({})


def test_memmap_pickles_as_its_file_location(tmp_path):
    np.save(tmp_path / "a.npy", VECTORS)
    pickled = pickle.dumps(open_source(np.load(tmp_path / "a.npy", mmap_mode="r")[10::2, 1:]))
    assert len(pickled) < 1000
    assert np.array_equal(read_vectors(pickle.loads(pickled)), VECTORS[10::2, 1:])


def test_fingerprint_changes_with_any_row(tmp_path):
    changed = VECTORS.copy()
    changed[150, 3] += 1
    assert (
        open_source(VECTORS).fingerprint
        == open_source(VECTORS.copy()).fingerprint
        != open_source(changed).fingerprint
    )
    store = zarr.create_array(tmp_path / "a.zarr", data=VECTORS, chunks=(50, 12))
    before = open_source(tmp_path / "a.zarr").fingerprint
    assert before == open_source(tmp_path / "a.zarr").fingerprint
    store[150:200] = 7
    assert before != open_source(tmp_path / "a.zarr").fingerprint


def test_read_supports_offsets_above_4_gib(tmp_path):
    rows = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.float32, (1_100_000, 1024))
    rows[1_099_000] = np.arange(1024)
    assert np.array_equal(open_source(tmp_path / "a.npy").read(1_099_000, 1_099_001)[0], np.arange(1024))
