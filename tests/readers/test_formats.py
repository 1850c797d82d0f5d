import os
import pickle
import struct
from functools import partial

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse
import zarr

import streamhash as sh
from streamhash.api.ingest import ingest
from streamhash.readers.features import open_source, open_views
from streamhash.readers.ids import open_ids
from streamhash.readers.labels import open_labels

VECTORS = np.random.default_rng(0).integers(0, 100, (300, 12)).astype(np.float32)
IDS = [f"{row:03}.jpg" for row in range(300)]


def write_texmex(dtype, path, rows):
    path.write_bytes(b"".join(struct.pack("<i", len(row)) + row.astype(dtype).tobytes() for row in rows))


def write_big_ann(dtype, path, rows):
    path.write_bytes(struct.pack("<II", *rows.shape) + rows.astype(dtype).tobytes())


def write_hdf5(path, rows, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("set/rows", data=rows, **options)


def write_matlab_73(path, write_variables):
    with h5py.File(path, "w", userblock_size=512) as file:
        write_variables(file)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def write_parquet_lists(path, rows, kind=None, **columns):
    table = pa.table({"embedding": pa.array(list(rows), kind), **columns})
    pq.write_table(table, path, row_group_size=70)


WRITERS = {
    "a.npy": np.save,
    "stored.npz": lambda path, rows: np.savez(path, x=np.asfortranarray(rows)),
    "packed.npz": lambda path, rows: np.savez_compressed(path, x=rows),
    "columns.npz": lambda path, rows: np.savez_compressed(path, x=np.asarray(rows, ">f8", "F")),
    "csr.npz": lambda path, rows: scipy.sparse.save_npz(path, scipy.sparse.csr_matrix(rows)),
    "csc.npz": lambda path, rows: scipy.sparse.save_npz(path, scipy.sparse.csc_array(rows)),
    "coo.npz": lambda path, rows: scipy.sparse.save_npz(path, scipy.sparse.coo_array(rows), False),
    "a.mtx": lambda path, rows: scipy.io.mmwrite(path, scipy.sparse.coo_array(rows)),
    "a.fvecs": partial(write_texmex, "<f4"),
    "a.ivecs": partial(write_texmex, "<i4"),
    "A.BVECS": partial(write_texmex, "u1"),
    "a.fbin": partial(write_big_ann, "<f4"),
    "a.u8bin": partial(write_big_ann, "u1"),
    "flat.h5": write_hdf5,
    "gzip.hdf5": partial(write_hdf5, chunks=(64, 5), compression="gzip"),
    "shuffled.h5": partial(write_hdf5, chunks=(64, 5), compression="gzip", shuffle=True),
    "lzf.h5": partial(write_hdf5, chunks=(64, 5), compression="lzf"),
    "v73-gzip.mat": lambda path, rows: write_matlab_73(
        path, lambda file: file.create_dataset("x", data=rows.T, chunks=(5, 64), compression="gzip")
    ),
    "plain.mat": lambda path, rows: scipy.io.savemat(path, {"a_long_name": rows}),
    "packed.mat": lambda path, rows: scipy.io.savemat(path, {"x": rows.astype("u1")}, do_compression=True),
    "sparse.mat": lambda path, rows: scipy.io.savemat(
        path, {"x": scipy.sparse.csc_array(rows.astype(float))}
    ),
    "struct.mat": lambda path, rows: scipy.io.savemat(path, {"s": {"x": rows, "note": "text"}}),
    "v73.mat": lambda path, rows: write_matlab_73(path, lambda file: file.create_dataset("x", data=rows.T)),
    "lists.parquet": write_parquet_lists,
    "fixed.parquet": lambda path, rows: write_parquet_lists(
        path, rows.astype("f2"), pa.list_(pa.float16(), 12)
    ),
    "wide.parquet": lambda path, rows: pq.write_table(
        pa.table(list(rows.T.copy()), list("abcdefghijkl")), path
    ),
    "a.csv": partial(np.savetxt, delimiter=","),
    "a.txt": partial(np.savetxt, header="made by numpy"),
}


def read_vectors(features):
    source = open_source(features)
    return source.read(0, source.row_count)


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_rows(tmp_path, monkeypatch, name):
    WRITERS[name](tmp_path / name, VECTORS)
    monkeypatch.chdir(tmp_path)
    source = open_source(name)
    pickled = pickle.dumps(source)
    assert (source.row_count, source.dimension, source.ids, source.labels) == (300, 12, None, None)
    assert np.array_equal(source.read(65, 215), VECTORS[65:215])
    assert np.array_equal(source.take_rows(np.array([0, 70, 299])), VECTORS[[0, 70, 299]])
    assert source.read(300, 300).shape == (0, 12)
    monkeypatch.chdir("/")
    assert len(pickled) < 2000 and np.array_equal(read_vectors(pickle.loads(pickled)), VECTORS)


@pytest.mark.parametrize("name", [name for name in WRITERS if name[-3:] not in ("csv", "txt")])
@pytest.mark.parametrize("fraction", [0, 0.53])
def test_truncated_file_is_rejected(tmp_path, name, fraction):
    WRITERS[name](tmp_path / name, VECTORS)
    os.truncate(tmp_path / name, int(os.path.getsize(tmp_path / name) * fraction) + (fraction > 0))
    with pytest.raises(sh.InputError, match=name):
        read_vectors(tmp_path / name)


@pytest.mark.parametrize("name", ["packed.npz", "packed.mat"])
def test_bit_flip_in_a_compressed_stream_is_detected(tmp_path, name):
    WRITERS[name](tmp_path / name, np.random.default_rng(0).integers(0, 256, (3000, 12), np.uint8))
    data = bytearray((tmp_path / name).read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / name).write_bytes(data)
    with pytest.raises(sh.InputError, match=name):
        read_vectors(tmp_path / name)


def test_pickles_are_never_loaded(tmp_path):
    np.save(tmp_path / "a.npy", np.array(["a", "b"], object))
    for read in (read_vectors, lambda path: open_ids(path)[:], partial(open_labels, row_count=2)):
        with pytest.raises(sh.InputError, match="pickled"):
            read(tmp_path / "a.npy")


def test_selector_chooses_an_array_of_a_container(tmp_path):
    np.savez(tmp_path / "a:b.npz", image=VECTORS, Text=VECTORS[:, :3], ids=IDS, labels=np.arange(300) % 2)
    source = open_source(f"{tmp_path}/a:b.npz:text")
    assert (source.dimension, source.ids[:].tolist(), source.labels.classes) == (3, IDS, (0, 1))
    for name, message in (("", "several candidates"), (":sound", "has no array 'sound'")):
        with pytest.raises(sh.InputError, match=rf"{message}.*image \(300, 12\)"):
            open_source(f"{tmp_path}/a:b.npz{name}")


def test_hdf5_selects_benchmark_arrays_and_rejects_unwritten_chunks(tmp_path):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file.update(
            train=VECTORS, test=VECTORS[:9], neighbors=np.ones((9, 5), int), distances=np.ones((9, 5))
        )
        file.create_dataset("half", VECTORS.shape, "f4", chunks=(100, 12))[:200] = 1
    assert open_source(tmp_path / "a.hdf5").row_count == 300
    assert open_source(tmp_path / "a.hdf5", queries=True).row_count == 9
    with pytest.raises(sh.InputError, match="1 of its chunks were never written"):
        read_vectors(f"{tmp_path}/a.hdf5:half")


def test_matlab_cells_hold_views_ids_and_labels(tmp_path):
    views = np.fromiter([VECTORS, VECTORS[:, :3]], object)
    scipy.io.savemat(
        tmp_path / "5.mat", {"data": views, "names": np.array(IDS, object), "L": np.eye(300)[:4]}
    )

    def write_variables(file):
        def write_cells(name, values, kind):
            datasets = [
                file.create_dataset(f"#refs#/{name}{n}", data=value) for n, value in enumerate(values)
            ]
            [part.attrs.create("MATLAB_class", np.bytes_(kind)) for part in datasets]
            file.create_dataset(name, data=[[part.ref for part in datasets]], dtype=h5py.ref_dtype)
            file[name].attrs["MATLAB_class"] = np.bytes_("cell")

        write_cells("data", [view.T for view in views], "single")
        write_cells(
            "names", [np.frombuffer(name.encode("utf-16-le"), "<u2")[:, None] for name in IDS], "char"
        )
        file["L"] = np.eye(300)[:, :4]

    write_matlab_73(tmp_path / "7.mat", write_variables)
    for path in (tmp_path / "5.mat", tmp_path / "7.mat"):
        assert np.array_equal(read_vectors(f"{path}:data{{2}}"), VECTORS[:, :3])
        assert open_ids(f"{path}:names", 300)[:].tolist() == IDS
        assert open_labels(f"{path}:L", 300).to_lists()[2:6] == [[2], [3], [], []]


def test_parquet_provides_ids_and_labels(tmp_path):
    tags = [[row % 3, 7] if row else None for row in range(300)]
    write_parquet_lists(
        tmp_path / "a.parquet",
        VECTORS,
        ID=IDS,
        Labels=tags,
        group=pa.array(["x", None] * 150).dictionary_encode(),
    )
    for path in (tmp_path / "a.parquet", f"file://{tmp_path}/a.parquet", f"file://{tmp_path}/*.parquet"):
        source = open_source(path)
        assert np.array_equal(read_vectors(source), VECTORS)
        assert pickle.loads(pickle.dumps(source.ids))[60:150].tolist() == IDS[60:150]
        assert source.labels.to_lists()[:2] == [[], [1, 7]]
    assert open_labels(f"{tmp_path}/a.parquet:group", 2, ["003.jpg", "002.jpg"]).to_lists() == [[], ["x"]]


def test_guessed_id_column_must_be_unique(tmp_path):
    write_parquet_lists(tmp_path / "a.parquet", VECTORS, name=["same"] * 300, url=[None, *IDS[1:]])
    assert open_source(tmp_path / "a.parquet").ids is None and open_source(tmp_path).ids is None
    write_parquet_lists(tmp_path / "a.parquet", VECTORS, key=["same"] * 300, name=IDS)
    assert open_source(tmp_path).ids[:].tolist() == IDS


def test_open_views_warns_about_different_id_orders(tmp_path):
    write_parquet_lists(tmp_path / "a.parquet", VECTORS, id=IDS)
    write_parquet_lists(tmp_path / "b.parquet", VECTORS, id=IDS[::-1])
    with pytest.warns(UserWarning, match="different orders"):
        open_views({"image": tmp_path / "a.parquet", "text": tmp_path / "b.parquet"})


@pytest.mark.parametrize("bad", [None, [1.0], [None] * 12])
def test_invalid_parquet_list_error_names_row_and_column(tmp_path, bad):
    write_parquet_lists(tmp_path / "a.parquet", [*VECTORS[:200].tolist(), bad])
    with pytest.raises(sh.InputError, match="row 200: column 'embedding'"):
        read_vectors(tmp_path / "a.parquet")


def write_parts(directory, sidecar_pattern="part-{}.ids.txt"):
    directory.mkdir(exist_ok=True)
    for number, dtype, start, stop in ((1, ">f8", 0, 90), (2, "u1", 90, 200), (10, "f2", 200, 300)):
        np.save(directory / f"part-{number}.npy", np.asarray(VECTORS[start:stop], dtype, "CF"[number % 2]))
        (directory / sidecar_pattern.format(number)).write_text("\n".join(IDS[start:stop]))
    np.save(directory / "part-3.npy", np.array([]))
    (directory / "._part-1.npy").write_bytes(b"resource fork")
    (directory / "README.txt").write_text("notes")


@pytest.mark.parametrize("sidecar_pattern", ["part-{}.ids.txt", "part-{}.txt", "ids_{}.csv"])
def test_directory_is_read_in_natural_order_with_sidecars(tmp_path, sidecar_pattern):
    write_parts(tmp_path, sidecar_pattern)
    for features in (tmp_path, f"{tmp_path}/part-*.npy"):
        source = pickle.loads(pickle.dumps(open_source(features)))
        assert np.array_equal(read_vectors(source), VECTORS)
        assert source.ids[80:210].tolist() == IDS[80:210]
    assert open_ids(str(tmp_path / sidecar_pattern.format("*")), 300)[:].tolist() == IDS


def test_inconsistent_directory_is_rejected(tmp_path):
    write_parts(tmp_path)
    (tmp_path / "part-2.ids.txt").write_text("only-one")
    with pytest.raises(sh.InputError, match=r"part-2.ids.txt has 1 entries for the 110 rows"):
        _ = open_source(tmp_path).ids
    (tmp_path / "part-2.ids.txt").unlink()
    with pytest.raises(sh.InputError, match=r"part-2.npy has no sidecar file of ids"):
        _ = open_source(tmp_path).ids
    np.save(tmp_path / "part-11.npy", [[1.0] * 12, [np.nan] * 12])
    with pytest.raises(sh.InputError, match=r"part-11.npy, row 1: NaN"):
        read_vectors(tmp_path)
    np.save(tmp_path / "part-11.npy", VECTORS[:, :5])
    with pytest.raises(
        sh.InputError, match=r"part-11.npy has shape \(300, 5\), but .*part-1.npy has dimension 12"
    ):
        open_source(tmp_path)


def test_clip_retrieval_directory_provides_vectors_and_ids(tmp_path):
    for directory in ("img_emb", "text_emb", "metadata"):
        (tmp_path / directory).mkdir()
    for number, rows in ((2, slice(100)), (10, slice(100, 300))):
        np.save(tmp_path / f"img_emb/img_emb_{number}.npy", VECTORS[rows].astype("f2"))
        np.save(tmp_path / f"text_emb/text_emb_{number}.npy", -VECTORS[rows].astype("f2"))
        table = pa.table({"caption": IDS[::-1][rows], "image_path": IDS[rows]})
        pq.write_table(table, tmp_path / f"metadata/metadata_{number}.parquet")
    for name, sign in (("", 1), (":text_emb", -1), ("/img_emb/", 1)):
        source = open_source(f"{tmp_path}{name}")
        assert np.array_equal(read_vectors(source), sign * VECTORS)
        assert source.ids[:].tolist() == IDS and source.labels is None
    assert open_ids(f"{tmp_path}/metadata:caption")[:].tolist() == IDS[::-1]
    (tmp_path / "metadata/metadata_2.parquet").unlink()
    with pytest.raises(sh.InputError, match=r"metadata_2.parquet is missing"):
        _ = open_source(tmp_path).ids


def test_ingest_keeps_rows_ids_and_labels(tmp_path):
    ids, labels = [*IDS[:299], "odd \udca4,\n"], [["é", "b"], None, ["b"]] * 100
    source = ingest(tmp_path / "a.zarr", VECTORS.astype("u1"), ids, labels)
    stored = zarr.open_array(tmp_path / "a.zarr", mode="r")
    assert stored.dtype == np.uint8 and np.array_equal(stored[:], VECTORS)
    assert source.ids[:].tolist() == ids and source.labels.to_lists()[:3] == [["b", "é"], [], ["b"]]
    assert not read_vectors(ingest(tmp_path / "zeros.zarr", np.zeros((5, 3)))).any()
    with pytest.raises(sh.InputError, match="already exists"):
        ingest(tmp_path / "a.zarr", VECTORS)
    with pytest.raises(sh.InputError, match="row 1: NaN"):
        ingest(tmp_path / "b.zarr", [[1.0], [np.nan]])
    assert sorted(os.listdir(tmp_path)) == ["a.zarr", "zeros.zarr"]
