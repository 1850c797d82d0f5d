"""Array libraries and container formats: dtypes, links, and data that is absent."""

import os
import pickle
import resource
import struct

import dask.array as da
import h5py
import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import scipy.io
import zarr

import streamhash as sh
from streamhash.readers.features import open_source
from streamhash.readers.ids import open_ids
from streamhash.readers.labels import open_labels
from streamhash.readers.metadata import split_batches

VECTORS = np.random.default_rng(0).integers(1, 100, (40, 8)).astype(np.float32)
BFLOAT16_VECTORS = (VECTORS / 7).astype(ml_dtypes.bfloat16)


def read_vectors(features):
    source = open_source(features)
    return source.read(0, source.row_count)


def assert_stored_exactly(features, expected):
    stored, vectors = open_source(features).read_stored(0, len(expected))
    assert stored.dtype == expected.dtype and stored.tobytes() == expected.tobytes()
    assert np.array_equal(vectors, expected.astype(np.float32))


@pytest.mark.parametrize("dtype", ["f4", "f2", "i1", "u1", "i2", "u2"])
def test_rows_are_delivered_in_their_own_dtype(tmp_path, dtype):
    expected = VECTORS.astype(dtype)
    np.save(tmp_path / "a.npy", np.asfortranarray(expected.astype(expected.dtype.newbyteorder(">"))))
    pq.write_table(pa.table({"v": list(expected)}), tmp_path / "a.parquet")
    for features in (expected, tmp_path / "a.npy", tmp_path / "a.parquet"):
        assert_stored_exactly(features, expected)


def test_bfloat16_is_read_exactly_from_files(tmp_path):
    safetensors.numpy.save_file({"embedding": BFLOAT16_VECTORS}, tmp_path / "a.safetensors")
    file_type = h5py.h5t.IEEE_F32LE.copy()
    file_type.set_fields(15, 7, 8, 0, 7)
    file_type.set_size(2)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = h5py.h5d.create(file.id, b"x", file_type, h5py.h5s.create_simple(VECTORS.shape))
        h5py.Dataset(dataset)[...] = BFLOAT16_VECTORS.astype(np.float32)
    for features in (BFLOAT16_VECTORS, tmp_path / "a.safetensors"):
        assert_stored_exactly(features, BFLOAT16_VECTORS)
    assert_stored_exactly(tmp_path / "a.h5", BFLOAT16_VECTORS.astype(np.float32))  # as h5py converts it


def test_torch_tensors_are_features_ids_and_labels():
    import torch

    tensor = torch.tensor(VECTORS / 7).bfloat16().requires_grad_()
    assert_stored_exactly(tensor, BFLOAT16_VECTORS)
    assert_stored_exactly(list(tensor), BFLOAT16_VECTORS)
    assert open_ids(list(torch.arange(3)))[:].tolist() == [0, 1, 2]
    assert open_labels(list(torch.tensor([4, 2, 4])), 3).to_lists() == [[4], [2], [4]]
    with pytest.raises(sh.InputError, match="the id 1 repeats"):
        list(split_batches([(tensor[:1], torch.tensor([1]))] * 2))


def test_hdf5_links_are_followed(tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["x"] = VECTORS
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["data"] = VECTORS
        file.update(
            soft=h5py.SoftLink("/data"), hard=file["data"], external=h5py.ExternalLink("other.h5", "x")
        )
    for name in ("soft", "hard", "external"):
        assert np.array_equal(read_vectors(f"{tmp_path}/a.h5:{name}"), VECTORS)
    (tmp_path / "other.h5").unlink()
    with pytest.raises(sh.InputError, match="external is a link whose target is missing"):
        open_source(f"{tmp_path}/a.h5:external")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"name": "y", "data": VECTORS}, "part.h5:x is missing"),
        ({"name": "x", "data": VECTORS[:9]}, "smaller than its mapping"),
        ({"name": "x", "shape": (40, 8), "dtype": "f4"}, "never written"),
    ],
)
def test_incomplete_virtual_dataset_is_rejected(tmp_path, source, message):
    layout = h5py.VirtualLayout(VECTORS.shape, "f4")
    layout[:] = h5py.VirtualSource("part.h5", "x", VECTORS.shape)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    with pytest.raises(sh.InputError, match=r"part.h5:x is missing"):
        read_vectors(tmp_path / "a.h5")
    with h5py.File(tmp_path / "part.h5", "w") as file:
        file.create_dataset(**source)
    with pytest.raises(sh.InputError, match=message):
        read_vectors(tmp_path / "a.h5")


@pytest.mark.parametrize("options", [{}, {"inline_array": True}, {"name": "x"}, {"chunks": (15, 8)}])
def test_missing_zarr_chunk_is_detected_through_dask(tmp_path, options):
    zarr.create_array(tmp_path / "a.zarr", data=VECTORS, chunks=(10, 8))
    array = da.from_zarr(str(tmp_path / "a.zarr"), **options)
    assert np.array_equal(read_vectors(array[5:] * 2), VECTORS[5:] * 2)
    (tmp_path / "a.zarr/c/1/0").unlink()
    for features in (array, array[5:] * 2):
        with pytest.raises(sh.InputError, match=r"is missing \(c/1/0\)"):
            read_vectors(features)


def test_omitted_zarr_chunk_is_accepted_for_labels_but_not_ids(tmp_path):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w")
    group.create_array("x", data=VECTORS)
    group.create_array("labels", data=np.repeat([0, 1], 20), chunks=(20,))
    group.create_array("ids", shape=(40,), dtype=str, chunks=(20,))[:20] = list("abcdefghijklmnopqrst")
    source = open_source(tmp_path / "a.zarr")
    with pytest.warns(UserWarning, match="read as 0"):
        assert source.labels.classes == (0, 1)
    with pytest.raises(sh.InputError, match="rows 20 to 39 is missing"):
        source.ids[:]


def test_sibling_arrays_come_from_the_same_group(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({"train/x": VECTORS, "train/ids": np.arange(40) + 5, "test/labels": np.arange(40)})
    source = open_source(tmp_path / "a.h5")
    assert source.ids[:1].tolist() == [5] and source.labels is None and source.columns is None


def test_matlab_row_vectors_are_ids_and_labels_beside_other_variables(tmp_path):
    others = {"empty": {}, "note": "text", "images": np.ones((2, 2, 2)), "cells": np.array([{}, 1], object)}
    variables = {"X": VECTORS, "ids": np.arange(40) + 9, "labels": np.arange(40) % 3}
    scipy.io.savemat(tmp_path / "a.mat", others | variables)
    source = open_source(tmp_path / "a.mat")
    assert np.array_equal(read_vectors(source), VECTORS)
    assert source.ids[:2].tolist() == [9, 10] and source.labels.classes == (0, 1, 2)


def test_big_ann_file_longer_than_its_header_is_rejected(tmp_path):
    (tmp_path / "a.i8bin").write_bytes(struct.pack("<II", 20, 8) + VECTORS.astype("i1").tobytes())
    with pytest.raises(sh.InputError, match="longer than the shape"):
        open_source(tmp_path / "a.i8bin")


def write_hdf5_part(stem, vectors, ids):
    with h5py.File(f"{stem}.h5", "w") as file:
        file.update(x=vectors, ids=ids)


@pytest.mark.parametrize(
    "write_part",
    [
        write_hdf5_part,
        lambda stem, vectors, ids: np.savez(stem, x=vectors, ids=ids),
        lambda stem, vectors, ids: (np.save(stem, vectors), np.save(f"{stem}.ids.npy", ids)),
        lambda stem, vectors, ids: pq.write_table(
            pa.table({"x": list(vectors), "id": ids}), f"{stem}.parquet"
        ),
    ],
)
def test_part_count_may_exceed_the_open_file_limit(tmp_path, write_part):
    for number in range(80):
        write_part(tmp_path / f"part-{number}", VECTORS[:1], np.array([number + 5]))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 30, limits[1]))
    try:
        source = open_source(tmp_path)
        assert source.ids[:].tolist() == list(range(5, 85)) and len(read_vectors(source)) == 80
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.zarr"])
def test_absent_file_fails_when_read_not_when_unpickled(tmp_path, name):
    """An exception during unpickling would shut a Dask worker down."""
    {"a.npy": np.save, "a.npz": np.savez, "a.zarr": zarr.save}[name](tmp_path / name, VECTORS)
    pickled = pickle.dumps(open_source(tmp_path / name))
    (tmp_path / name).rename(tmp_path / "moved")
    source = pickle.loads(pickled)
    with pytest.raises(sh.InputError, match=f"{name} does not exist on host .*Dask worker"):
        source.read(0, 1)


def test_tilde_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    np.savez(tmp_path / "a.npz", x=VECTORS, names=np.arange(40) + 1)
    assert sh.ingest("~/a.zarr", "~/a.npz:x", "~/a.npz:names").ids[:1].tolist() == [1]
    assert (tmp_path / "a.zarr").is_dir()
