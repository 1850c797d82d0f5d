"""`build`, `create` and `add_features`: what they refuse, what they leave behind, and how they resume."""

import numpy as np
import pyarrow as pa
import pytest

import streamhash as sh
from streamhash.api import bulk_load
from streamhash.api.build import add_features, build_codes
from streamhash.api.writer import Writer

VECTORS = np.random.default_rng(0).normal(size=(250, 12)).astype(np.float32)


@pytest.fixture(autouse=True)
def use_small_steps(monkeypatch):
    monkeypatch.setattr(bulk_load, "SHARD_ROWS", 100)


def interrupt_after_commits(monkeypatch, commit_count, call):
    commit = Writer.commit
    remaining_commits = iter(range(commit_count - 1, -1, -1))

    def commit_and_interrupt(self, *arguments, **options):
        commit(self, *arguments, **options)
        if next(remaining_commits) == 0:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Writer, "commit", commit_and_interrupt)
        call()


def build_camera_table(vectors, first_number):
    """`filename` is not named like an id, so it is only guessed to be one."""
    names = [f"IMG_{first_number + row:04}.jpg" for row in range(len(vectors))]
    return pa.table({"filename": names, "embedding": list(vectors)})


def test_metadata_stays_with_its_rows_across_steps(tmp_path):
    ids = [f"row {row}" for row in range(250)]
    labels = np.arange(250) % 7
    index = sh.build(tmp_path / "index", VECTORS, ids, labels, columns={"row": np.arange(250)})
    rows = index.get(ids[::-1])
    assert index.search(VECTORS, 1).ids[:, 0].tolist() == ids
    assert rows.labels == labels[::-1, None].tolist()
    assert rows.columns["row"].tolist() == list(range(250))[::-1]
    np.testing.assert_array_equal(rows.codes, index.model.encode(VECTORS[::-1]))


@pytest.mark.parametrize("commit_count", [1, 2, 3])
def test_interrupted_build_resumes(tmp_path, monkeypatch, caplog, commit_count):
    path = tmp_path / "index"
    interrupt_after_commits(monkeypatch, commit_count, lambda: sh.build(path, VECTORS))
    assert len(sh.open(path)) == min(250, 100 * commit_count)
    assert "not finished" in caplog.text
    index = sh.build(path, VECTORS)
    assert (len(index), index.user_metadata) == (250, {})
    assert index.search(VECTORS, 1).ids[:, 0].tolist() == list(range(250))


@pytest.mark.parametrize(
    "change",
    [{"features": VECTORS + 1}, {"columns": {"row": np.arange(1, 251)}}, {"columns": None}, {"seed": 1}],
)
def test_interrupted_build_refuses_other_input(tmp_path, monkeypatch, change):
    arguments = {"path": tmp_path / "index", "features": VECTORS, "columns": {"row": np.arange(250)}}
    interrupt_after_commits(monkeypatch, 1, lambda: sh.build(**arguments))
    with pytest.raises(sh.InputError, match="unfinished"):
        sh.build(**arguments | change)


@pytest.mark.parametrize("commit_count", [1, 2, 3, 4])
@pytest.mark.parametrize("guess_ids", [False, True])
def test_interrupted_add_adds_no_row_twice(tmp_path, monkeypatch, commit_count, guess_ids):
    path = tmp_path / "index"
    sh.build(path, build_camera_table(VECTORS[:10] + 9, 0) if guess_ids else VECTORS[:10] + 9)
    features = build_camera_table(VECTORS, 10) if guess_ids else VECTORS
    interrupt_after_commits(monkeypatch, commit_count, lambda: add_features(path, features))
    index = add_features(path, features)
    np.testing.assert_array_equal(index.get(index.to_arrow()["id"][10:]).vectors, VECTORS)


def test_add_refuses_a_late_collision_of_guessed_ids_before_any_commit(tmp_path):
    index = sh.build(tmp_path / "index", build_camera_table(VECTORS[:10] + 9, 245))
    with pytest.raises(sh.InputError, match="IMG_0245"):
        add_features(index.path, build_camera_table(VECTORS, 0))
    assert (len(index.refresh()), index.user_metadata) == (10, {})


def test_late_invalid_row_leaves_everything_unchanged(tmp_path):
    invalid_vectors = VECTORS.copy()
    invalid_vectors[240, 2] = np.nan
    with pytest.raises(sh.InputError, match="row 240"):
        sh.build(tmp_path / "new", invalid_vectors, model=sh.fit_itq(VECTORS))
    assert not (tmp_path / "new").exists()
    sh.build(tmp_path / "old", VECTORS[:10])
    with pytest.raises(sh.InputError, match="row 240"):
        add_features(tmp_path / "old", invalid_vectors)
    assert len(sh.open(tmp_path / "old")) == 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ids": range(249)}, "249 ids for 250 rows"),
        ({"columns": {"price": range(249)}}, "249"),
        ({"method": "lsh"}, "method"),
        ({"metric": "manhattan"}, "metric"),
        ({"bits": 5000}, "bits"),
        ({"model": 3}, "model must be"),
        ({"class_vectors": np.eye(2)}, "mesh"),
    ],
)
def test_invalid_option_leaves_no_files(tmp_path, options, message):
    with pytest.raises(sh.InputError, match=message):
        sh.build(tmp_path / "index", VECTORS, **options)
    assert not list(tmp_path.iterdir())


def test_build_refuses_an_existing_index(tmp_path):
    sh.build(tmp_path / "index", VECTORS)
    with pytest.raises(sh.InputError, match="already"):
        sh.build(tmp_path / "index", VECTORS)
    assert len(sh.open(tmp_path / "index")) == 250


def test_index_without_vectors_ranks_by_code(tmp_path):
    index = sh.build(tmp_path / "index", VECTORS, codes_only=True)
    codes = index.model.encode(VECTORS)
    code_index = build_codes(tmp_path / "codes", codes)
    np.testing.assert_array_equal(index.search(VECTORS), index.search_codes(codes))
    np.testing.assert_array_equal(code_index.search_codes(codes), index.search_codes(codes))


def test_index_of_precomputed_codes_refuses_features(tmp_path):
    with pytest.raises(sh.InputError, match="search_codes"):
        sh.create(tmp_path / "index", bits=8).search(VECTORS)


@pytest.mark.parametrize("metric", ["l2", "cosine", "ip"])
def test_create_with_dimension_needs_no_model(tmp_path, metric):
    index = sh.create(tmp_path / "index", dimension=12, metric=metric)
    assert index.search(VECTORS[0]).ids.shape == (1, 0)
    with index.writer() as writer:
        writer.add(VECTORS)
    query = VECTORS[0] + 1
    expected = {
        "l2": np.linalg.norm(VECTORS - query, axis=1),
        "cosine": 1 - VECTORS @ query / np.linalg.norm(VECTORS, axis=1) / np.linalg.norm(query),
        "ip": 1 - VECTORS @ query,
    }[metric]
    hits = sh.open(index.path).search(query, k=5)
    assert (index.metric, index.dimension) == (metric, 12)
    assert hits.ids[0].tolist() == np.argsort(expected)[:5].tolist()
    np.testing.assert_allclose(hits.distances[0], np.sort(expected)[:5], rtol=1e-4)
