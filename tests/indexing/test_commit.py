import numpy as np
import pytest
from support.storage import create_small_model

import streamhash as sh


def test_create_and_open_refuse_a_path_that_holds_something_else(tmp_path):
    sh.create(tmp_path / "index", bits=8)
    (tmp_path / "photo.jpg").write_text("")

    for name, message in [("index", "already an index"), ("", "holds"), ("photo.jpg", "is a file")]:
        with pytest.raises(sh.InputError, match=message):
            sh.create(tmp_path / name, bits=8)
    for name in ("", "photo.jpg", "absent"):
        with pytest.raises(sh.InputError, match="no index"):
            sh.open(tmp_path / name)

    assert sorted(file.name for file in tmp_path.iterdir()) == ["index", "photo.jpg"]


def test_create_expands_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    sh.create("~/index", bits=8)
    assert sh.open("~/index").path == tmp_path / "index"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Pass a model"),
        ({"dimension": 0}, "dimension must be"),
        ({"dimension": 8, "metric": "manhattan"}, "metric must be"),
        ({"dimension": 8, "bits": 8}, "need a model"),
        ({"dimension": 8, "vector_bits": 9}, "vector_bits must be"),
        ({"bits": 8, "metric": "l2"}, "Hamming"),
        ({"bits": 8, "vector_bits": 4}, "cannot be combined"),
        ({"model": "itq"}, "streamhash.Model"),
    ],
)
def test_create_refuses_invalid_options_and_leaves_nothing(tmp_path, options, message):
    with pytest.raises(sh.InputError, match=message):
        sh.create(tmp_path / "index", **options)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("option", [{"bits": 3}, {"dimension": 3}, {"metric": "ip"}])
def test_create_refuses_options_that_contradict_the_model(tmp_path, option):
    with pytest.raises(sh.InputError, match="does not match"):
        sh.create(tmp_path, create_small_model(), **option)


def test_an_index_without_a_model_is_searchable(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(50, 5)).astype(np.float32)
    with sh.create(tmp_path, dimension=5, metric="cosine").writer() as writer:
        writer.add(vectors)

    index = sh.open(tmp_path)

    assert (index.model, index.bits, index.metric, index.dimension) == (None, 0, "cosine", 5)
    assert index.search(3 * vectors, 1).ids.ravel().tolist() == list(range(50))
