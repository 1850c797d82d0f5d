"""Background tasks are held at a barrier, so that each test chooses what is committed meanwhile."""

import logging
import threading

import numpy as np
import pytest
from support.storage import assert_no_orphan_files, generate_byte_vectors, read_contents, read_ids

import streamhash as sh
from streamhash.indexing.maintenance import scheduler
from streamhash.io import disk


def list_maintenance_threads():
    return [thread for thread in threading.enumerate() if thread.name == "streamhash-maintenance"]


def wait_for_maintenance():
    for thread in list_maintenance_threads():
        thread.join()


@pytest.fixture
def barrier(monkeypatch):
    """Every merge runs in the background, and starts only once this event is set."""
    event = threading.Event()
    merge = scheduler._merge_in_background

    def merge_after_barrier(*arguments):
        assert event.wait(60)
        return merge(*arguments)

    monkeypatch.setattr(scheduler, "_MAX_INLINE_MERGE_BYTES", -1)
    monkeypatch.setattr(scheduler, "_merge_in_background", merge_after_barrier)
    yield event
    event.set()


@pytest.fixture
def writer(tmp_path, barrier):
    """A writer whose first four commits, of ids 0 to 39 without 1, are about to be merged."""
    writer = sh.create(tmp_path, dimension=8).writer()
    for seed in range(4):
        writer.add(generate_byte_vectors(10, seed), labels=["old"] * 10, columns={"price": range(10)})
        writer.delete([1])
        writer.commit()
    assert len(list_maintenance_threads()) == 1
    yield writer
    barrier.set()
    writer.close()


def test_changes_during_a_merge_are_carried_over(tmp_path, writer, barrier):
    writer.delete([0, 15, 39])
    writer.update(
        [2, 15 + 1, 38], labels=["new"] * 3, columns={"price": [0.5, None, 7], "title": list("abc")}
    )
    writer.add(generate_byte_vectors(1), ids=[20])
    writer.commit()
    writer.update([2], columns={"title": ["z"]})
    writer.delete([3])
    writer.commit()
    expected = read_contents(tmp_path)

    barrier.set()
    wait_for_maintenance()
    writer.commit()

    assert [shard.row_count for shard in sh.open(tmp_path).snapshot.shards] == [39, 1]
    assert read_contents(tmp_path) == expected


def test_a_result_applies_to_the_uncommitted_changes_of_its_commit(tmp_path, writer, barrier):
    barrier.set()
    wait_for_maintenance()
    writer.delete(range(30))
    writer.update([35], labels=["new"])
    writer.commit()

    index = sh.open(tmp_path)
    assert index.info()["shards"] == 1
    assert read_ids(index) == list(range(30, 40))
    assert index.count_rows(labels="new") == 1


def test_close_stops_the_tasks_and_removes_their_files(tmp_path, writer, barrier):
    expected = read_contents(tmp_path)

    barrier.set()
    writer.close()

    assert not list_maintenance_threads()
    assert read_contents(tmp_path) == expected
    assert_no_orphan_files(tmp_path)


def test_a_failed_task_is_reported_and_commits_continue(tmp_path, writer, barrier, monkeypatch, caplog):
    def fail_to_create(path):
        raise sh.StorageError(f"Could not create {path}.")

    with monkeypatch.context() as patches:
        patches.setattr(disk, "create_file", fail_to_create)
        barrier.set()
        wait_for_maintenance()
    with caplog.at_level(logging.WARNING, "streamhash"):
        writer.add(generate_byte_vectors(1))
        writer.commit()

    assert "maintenance failed" in caplog.text
    assert len(sh.open(tmp_path)) == 40


def test_a_drifting_stream_meets_the_target_recall_at_every_stage(tmp_path):
    random = np.random.default_rng(0)
    latent = random.normal(size=(30_000, 12)) + np.linspace(0, 12, 30_000)[:, None] * np.eye(12)[0]
    vectors = (latent @ random.normal(size=(12, 48))).astype(np.float32)
    index = sh.create(tmp_path, dimension=48)
    with index.writer() as writer:
        for stop in range(1000, len(vectors), 1000):
            writer.add(vectors[stop - 1000 : stop])
            writer.commit()
            wait_for_maintenance()
            if stop % 7000 == 0:
                queries = vectors[stop : stop + 300]
                kth_distances = index.search(queries, recall=1).distances[:, -1:]
                assert (index.search(queries).distances <= kth_distances * 1.00001).mean() >= 0.95
        assert index.info()["partitioned"]
        assert index.search(queries).statistics.rows_scanned < len(queries) * len(index) / 2
