"""Indexes and models as each format version wrote them. They are never regenerated, and must always open."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from support.photos import Pixels
from support.storage import assert_no_orphan_files, read_contents

import streamhash as sh
from streamhash.store.schema import FORMAT_VERSION

METHODS = ["itq", "ksph", "mesh"]
FORMAT_1 = Path(__file__).with_name("format_1")
FORMAT_2 = Path(__file__).with_name("format_2")
FORMAT_1_ANSWERS = json.loads((FORMAT_1 / "answers.json").read_text())


class FrozenIndex(NamedTuple):
    index: sh.Index
    ids: list  # of the live rows, in order
    labels: list
    inputs: dict  # the live rows of each view


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), ids="format_{}".format)
def directory(request):
    return Path(__file__).with_name(f"format_{request.param}")


@pytest.fixture
def open_frozen(directory, tmp_path):
    def open_copy(name):
        index = sh.open(shutil.copytree(directory / name, tmp_path / name))
        expected = json.loads((directory / "expected.json").read_text())[name]
        with np.load(directory / "inputs.npz") as arrays:
            views = index.model.view_dimensions if index.model else ["codes"]
            inputs = {view: arrays[view][expected["rows"]] for view in views}
        return FrozenIndex(index, expected["ids"], expected["labels"], inputs)

    return open_copy


@pytest.mark.parametrize("name", [*METHODS, "codes"])
def test_every_row_is_present(open_frozen, name):
    index, ids, labels, inputs = open_frozen(name)

    index.verify()
    rows = index.get(ids)

    assert (len(index), index.checkpoint) == (len(ids), {"offset": 400})
    assert rows.labels == labels
    order = np.argsort(np.bitwise_count(rows.codes[:9, None] ^ rows.codes).sum(axis=2), axis=1, kind="stable")
    assert index.search_codes(rows.codes[:9], 500).ids.tolist() == np.array(ids)[order].tolist()
    assert index.count_rows(labels=labels[-1][0]) == sum(labels[-1][0] in row for row in labels)
    if name == "codes":
        np.testing.assert_array_equal(rows.codes, inputs["codes"])


@pytest.mark.parametrize("name", METHODS)
def test_the_model_reproduces_the_stored_codes(open_frozen, directory, name):
    index, ids, labels, inputs = open_frozen(name)
    stored_codes = index.get(ids).codes

    for model in (index.model, sh.load_model(directory / f"{name}.model")):
        # Another processor may round a value near zero the other way.
        assert np.bitwise_count(model.encode(inputs, labels) ^ stored_codes).sum() <= 2


@pytest.mark.parametrize(("name", "metric"), [("itq", "cosine"), ("ksph", "euclidean")])
def test_search_matches_brute_force(open_frozen, name, metric):
    index, ids, _, inputs = open_frozen(name)
    (vectors,) = inputs.values()
    expected_distances = np.sort(cdist(vectors, vectors, metric), axis=1)[:, :5]

    np.testing.assert_allclose(index.search(vectors, 5, recall=1).distances, expected_distances, atol=1e-3)
    assert index.search(vectors, 1).ids[:, 0].tolist() == ids


def test_mesh_text_queries_find_their_class(open_frozen):
    index, _, labels, inputs = open_frozen("mesh")
    hit_labels = index.get(index.search({"text": inputs["text"]}, 1).ids[:, 0]).labels
    assert np.mean(np.array(hit_labels) == np.array(labels)) > 0.9


@pytest.mark.parametrize("name", METHODS)
def test_rows_can_be_replaced_deleted_and_compacted(open_frozen, name):
    index, (replaced_id, deleted_id, *_), labels, inputs = open_frozen(name)
    _, old_rows = read_contents(index)

    with index.writer() as writer:
        writer.add({view: rows[:1] for view, rows in inputs.items()}, ids=[replaced_id])
        writer.delete([deleted_id])
        writer.compact()

    index.verify()
    assert read_contents(index)[1][:-1] == old_rows[2:]
    assert index.get([replaced_id]).labels == labels[:1]


@pytest.mark.parametrize("name", FORMAT_1_ANSWERS)
def test_format_1_gives_the_recorded_answers_before_and_after_migration(tmp_path, name):
    path = shutil.copytree(FORMAT_1 / name, tmp_path / name)
    expected = FORMAT_1_ANSWERS[name]

    for format_version in (1, FORMAT_VERSION):
        index = sh.Index(path)
        index.verify()
        rows = index.get(expected["first_ids"])
        code_hits = index.search_codes(rows.codes, 5)

        assert (index.info()["format_version"], len(index)) == (format_version, expected["row_count"])
        assert rows.codes.tolist() == expected["codes"]
        assert rows.labels == expected["labels"]
        assert code_hits.ids.tolist() == expected["search_codes"]["ids"]
        assert code_hits.distances.tolist() == expected["search_codes"]["distances"]
        if expected["vectors"] is not None:
            vector_hits = index.search_ids(expected["first_ids"], 5, recall=1)
            np.testing.assert_allclose(rows.vectors, expected["vectors"], atol=1e-5)
            np.testing.assert_allclose(vector_hits.distances, expected["search_ids"]["distances"], atol=1e-3)
        with index.writer():
            pass


def test_format_1_rows_keep_their_values_when_merged_with_new_rows_and_refitted(tmp_path):
    index = sh.open(shutil.copytree(FORMAT_1 / "itq", tmp_path / "index"))
    ids = index.to_arrow()["id"].to_pylist()
    new_vector = np.full((1, index.dimension), 0.1, np.float32)
    expected = np.concatenate([index.get(ids).vectors, new_vector])

    with index.writer() as writer:
        writer.add(new_vector, ["new"], columns={"price": [3]})
    sh.refit(index, bits=8)

    assert index.get([*ids, "new"]).vectors.tobytes() == expected.tobytes()
    assert_no_orphan_files(index.path)


def test_format_1_unfinished_load_resumes(tmp_path):
    path = shutil.copytree(FORMAT_1 / "unfinished", tmp_path / "unfinished")
    vectors = np.load(FORMAT_1 / "inputs.npz")["image"]

    index = sh.build(path, vectors)

    assert len(index) == len(vectors)
    assert index.search(vectors, 1, recall=1).ids[:, 0].tolist() == list(range(len(vectors)))


def test_format_1_photo_index_syncs(tmp_path):
    index = sh.open(shutil.copytree(FORMAT_1 / "photos", tmp_path / "index"))
    photo_directory = shutil.copytree(FORMAT_1 / "photo_files", tmp_path / "photos")
    assert list(sh.skipped_photos(index)) == ["/srv/photos/red/corrupt.jpg"]

    sh.sync(index, photo_directory, encoder=Pixels(), allow_mass_removal=True)

    photo = str(photo_directory / "green" / "4.jpg")
    assert len(index.refresh()) == 12
    assert index.search(sh.embed(index, photo, encoder=Pixels()), 1).ids.tolist() == [[photo]]


def test_format_2_columns_and_exact_vectors_are_intact():
    index = sh.open(FORMAT_2 / "columns")
    vectors = np.load(FORMAT_2 / "inputs.npz")["image"].astype(np.float16)

    table = index.to_arrow()

    assert table["price"].to_pylist() == [-1.5, *range(1, 400)]
    assert table["tags"].to_pylist() == [["é"] * (row % 3) for row in range(400)]
    assert index.get(range(400)).vectors.tobytes() == vectors.tobytes()


def test_format_2_quantized_vectors_decode_to_the_recorded_values():
    index = sh.open(FORMAT_2 / "quantized")
    expected = np.load(FORMAT_2 / "quantized.npy")

    np.testing.assert_allclose(index.get(range(len(expected))).vectors, expected, atol=1e-4)
