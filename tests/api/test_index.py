"""Index: lookups, result types, refresh and pickling."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest

import streamhash as sh
from streamhash.api import index as index_module

VECTORS = np.random.default_rng(0).normal(size=(40, 8)).astype(np.float32)
NAMES = [f"{row}.txt" for row in range(40)]


@pytest.fixture
def index(tmp_path):
    return sh.build(tmp_path / "index", VECTORS, ids=NAMES)


def test_results_unpack_as_tuples(index):
    hits = pickle.loads(pickle.dumps(index.search(VECTORS[3], k=1)))
    ids, distances = hits
    assert (ids.tolist(), distances.tolist(), hits.columns) == ([["3.txt"]], [[0]], {})
    assert list(hits._asdict()) == ["ids", "distances"]
    ids, codes, vectors, labels = index.get(["3.txt"])
    assert (ids.tolist(), codes.shape[0], vectors.shape, labels) == (["3.txt"], 1, (1, 8), [[]])


@pytest.mark.parametrize(
    ("row_id", "expected"),
    [("3.txt", True), (np.str_("3.txt"), True), ("3", False), (3, False), (None, False), ("x" * 5000, False)],
    ids=["present", "numpy", "absent", "integer", "none", "too long"],
)
def test_contains_with_string_ids(index, row_id, expected):
    assert (row_id in index) is expected


def test_contains_with_integer_ids(tmp_path):
    index = sh.build(tmp_path / "index", VECTORS)
    with index.writer() as writer:
        writer.delete([2])
    candidates = [1, np.uint8(1), 2, 40, "1", True, 2**70]
    assert [row_id in index for row_id in candidates] == [True, True, False, False, False, False, False]
    assert index.contains([2, 1]).tolist() == [False, True]


def test_string_is_an_id_even_if_such_a_file_exists(index, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "3.txt").write_text("4.txt\n5.txt\n")
    assert index.get("3.txt").ids.tolist() == ["3.txt"]
    assert index.search_ids("3.txt", k=1).ids.tolist() == [["3.txt"]]
    assert index.get(tmp_path / "3.txt").ids.tolist() == ["4.txt", "5.txt"]


def test_get_names_the_first_unknown_id(index):
    with pytest.raises(sh.UnknownIdError, match="'missing'"):
        index.get(["1.txt", "missing", "also missing"])


def test_refresh_does_not_publish_a_commit_older_than_the_current_one(index, monkeypatch):
    open_snapshot = index_module.open_snapshot
    was_read, may_return = Event(), Event()

    def open_snapshot_with_delay(*arguments):
        snapshot = open_snapshot(*arguments)
        if not was_read.is_set():
            was_read.set()
            may_return.wait(10)
        return snapshot

    with sh.open(index.path).writer() as writer, ThreadPoolExecutor() as pool:
        writer.commit(checkpoint=1)
        monkeypatch.setattr(index_module, "open_snapshot", open_snapshot_with_delay)
        delayed_refresh = pool.submit(index.refresh)
        was_read.wait(10)
        writer.commit(checkpoint=2)
        assert index.refresh().checkpoint == 2
        may_return.set()
        assert delayed_refresh.result().checkpoint == 2


def test_unpickled_index_keeps_its_commit_while_the_files_exist(index):
    data = pickle.dumps(index)
    with sh.open(index.path).writer() as writer:
        writer.commit(checkpoint="later")
    assert pickle.loads(data).checkpoint is None


def test_unpickled_index_moves_to_the_latest_commit_after_compaction(index):
    with sh.open(index.path).writer() as writer:
        writer.delete(NAMES[:10])
        writer.compact()
    restored = pickle.loads(pickle.dumps(index))
    assert len(restored) == 30
    assert restored.search(VECTORS[15], k=1).ids.tolist() == [["15.txt"]]


def test_home_directory_is_expanded_in_every_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    np.save("vectors.npy", VECTORS)
    sh.fit_itq(VECTORS).save("~/model")
    sh.build("~/index", "~/vectors.npy", model="~/model")
    sh.create("~/empty", bits=8)
    sh.export("~/index", "~/rows.parquet")
    assert len(sh.open("~/index")) == 40
    assert {path.name for path in tmp_path.iterdir()} == {
        "vectors.npy",
        "model",
        "index",
        "empty",
        "rows.parquet",
    }


def test_iter_within_keeps_a_wide_radius_within_the_memory_budget(tmp_path):
    codes = np.random.default_rng(0).integers(0, 256, (5000, 8), np.uint8)
    index = sh.create(tmp_path / "index", bits=64)
    with index.writer() as writer:
        writer.add_codes(codes)
    index.within(codes[:1], 64)
    tracemalloc.start()
    try:
        with sh.memory_limit("64MiB"):
            hit_count = sum(len(hits.ids) for batch in index.iter_within(codes[:800], 64) for hits in batch)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert hit_count == 800 * 5000
    assert peak_bytes < 64 << 20


def test_within_accepts_an_empty_batch(index):
    hits = index.within(index.get([]).codes)
    assert (len(hits), hits.ids, hits.to_arrow().num_rows) == (0, [], 0)
