import numpy as np
import pytest
from support.storage import (
    assert_no_orphan_files,
    create_small_model,
    flip_bit,
    generate_byte_vectors,
    generate_names,
    read_contents,
    shrink_shards,
)

import streamhash as sh
from streamhash.io import disk


@pytest.fixture
def drifted_index(tmp_path, monkeypatch):
    shrink_shards(monkeypatch, 256)
    index = sh.create(tmp_path, create_small_model())
    with index.writer() as writer:
        writer.add(
            generate_byte_vectors(100), generate_names(0, 100), ["a", "b"] * 50, columns={"price": range(100)}
        )
        writer.add(generate_byte_vectors(900, 1, signed=True) / 7, generate_names(100, 1000))
        writer.delete(generate_names(10, 40))
        writer.update(generate_names(0, 1), columns={"price": [-1]})
        writer.commit("kept")
    return index


def test_refit_changes_only_the_codes(drifted_index):
    old_reader = sh.open(drifted_index.path)
    _, old_rows = read_contents(drifted_index)
    assert drifted_index.info()["drift"]["drifted"]

    assert sh.refit(drifted_index, bits=32) is drifted_index

    checkpoint, rows = read_contents(drifted_index.path)
    assert checkpoint == "kept"
    assert not drifted_index.info()["drift"]["drifted"]
    assert [(row[0], *row[2:]) for row in rows] == [(row[0], *row[2:]) for row in old_rows]
    assert [row[1] for row in rows] == list(map(bytes, drifted_index.model.encode([row[2] for row in rows])))
    assert drifted_index.bits == 32
    assert read_contents(old_reader)[1] == old_rows
    assert_no_orphan_files(drifted_index.path)


def test_an_interrupted_refit_changes_nothing(drifted_index, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    expected = read_contents(drifted_index)
    monkeypatch.setattr(disk, "rename_file", interrupt)

    with pytest.raises(KeyboardInterrupt):
        sh.refit(drifted_index.path)

    assert read_contents(drifted_index.path) == expected
    assert_no_orphan_files(drifted_index.path)


def test_refit_verifies_pages_that_were_already_read(drifted_index):
    read_contents(drifted_index)
    path = drifted_index.snapshot.shards[0].file.path
    flip_bit(path, 100)

    with pytest.raises(sh.DamageError, match=path.name):
        sh.refit(drifted_index, model=create_small_model())


def test_refit_refuses_a_model_of_another_metric(drifted_index):
    with pytest.raises(sh.InputError, match="metric cosine"):
        sh.refit(drifted_index, model=sh.fit_itq(generate_byte_vectors(50), bits=8, metric="cosine"))


def test_refit_needs_stored_vectors(tmp_path):
    with pytest.raises(sh.InputError, match="Build a new index"):
        sh.refit(sh.create(tmp_path, create_small_model(), codes_only=True))


def test_refit_gives_an_index_without_a_model_codes_and_sample_queries(tmp_path):
    vectors = generate_byte_vectors(100)
    with sh.create(tmp_path, dimension=8, metric="ip").writer() as writer:
        writer.add(vectors)

    index = sh.refit(tmp_path, bits=8, sample_queries=-vectors[:9])

    assert (index.model.method, index.model.metric) == ("itq", "ip")
    np.testing.assert_array_equal(index.get(range(100)).codes, index.model.encode(vectors))
    np.testing.assert_array_equal(index.snapshot.sample_queries.read_array("queries"), -vectors[:9])
