"""Readers and writers running concurrently, in threads and in processes."""

import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.storage import (
    assert_no_orphan_files,
    generate_codes,
    generate_names,
    read_contents,
    read_ids,
    shrink_shards,
)

import streamhash as sh
from streamhash.store import loading

WINDOW = 50
CODES = generate_codes(4000)


def verify_window(index):
    """Check that a commit n has exactly the rows [n, n + WINDOW), and return n."""
    hits = index.search_codes(CODES[:1], 1000)
    numbers = np.array([int(row_id[7:-4]) for row_id in hits.ids[0]])
    assert sorted(numbers) == list(range(numbers.min(), numbers.min() + WINDOW))
    assert hits.distances[0].tolist() == np.bitwise_count(CODES[numbers] ^ CODES[0]).sum(axis=1).tolist()
    return numbers.min()


def read_until(path, last):
    print("reading", flush=True)
    while verify_window(sh.open(path)) < last:
        pass


def start_python(code):
    """Start a process that can import this file and the test helpers."""
    directory = Path(__file__).parent
    prelude = (
        f"import sys; sys.path[:0] = {[str(directory), str(directory.parent)]}; import streamhash as sh\n"
    )
    return subprocess.Popen([sys.executable, "-c", prelude + code], stdout=subprocess.PIPE, text=True)


@pytest.fixture
def index(tmp_path):
    index = sh.create(tmp_path, bits=64)
    with index.writer() as writer:
        writer.add_codes(CODES[:WINDOW], ids=generate_names(0, WINDOW))
    return index


def test_eight_threads_and_a_process_read_during_commits(index):
    commits, done = 40, threading.Event()
    shared = sh.open(index.path)
    verify_window(shared)

    def search_repeatedly():
        seen = []
        while not done.wait(0.003):
            seen.append(verify_window(shared.refresh()))
        assert seen == sorted(seen)
        return set(seen)

    code = f"import test_concurrency; test_concurrency.read_until({str(index.path)!r}, {commits})"
    with start_python(code) as process, ThreadPoolExecutor(8) as pool:
        try:
            assert process.stdout.readline() == "reading\n"
            readers = [pool.submit(search_repeatedly) for _ in range(8)]
            with index.writer() as writer:
                for first in range(commits):
                    new = first + WINDOW
                    writer.add_codes(CODES[new - 3 : new + 1], ids=generate_names(new - 3, new + 1))
                    writer.delete(generate_names(first, first + 1))
                    writer.commit()
                    if first % 7 == 0:
                        writer.compact()
            done.set()
            assert process.wait(120) == 0
        finally:
            done.set()
            process.kill()
    assert len(set.union(*(reader.result() for reader in readers))) > 1


def test_a_reader_keeps_its_snapshot_until_it_refreshes(index):
    reader, before = sh.open(index.path), read_contents(index)
    old_files = set(reader.snapshot.files)
    with index.writer() as writer:
        writer.delete(generate_names(0, 10))
        writer.compact()
    assert not old_files & {file.name for file in index.path.iterdir()}
    assert read_contents(reader) == before
    reader.verify()
    reader.refresh()
    assert read_ids(reader) == generate_names(10, WINDOW)


def test_refresh_and_append_reuse_open_shards(index):
    reader = sh.open(index.path)
    old = reader.snapshot
    reader.refresh()
    assert reader.snapshot is old
    with index.writer() as writer:
        writer.add_codes(CODES[:1], ids=["new"])
    reader.refresh()
    assert len(reader) == WINDOW + 1 and reader.snapshot.shards[0] is old.shards[0]


def test_opening_survives_a_compaction_just_after_the_manifest_is_read(index, monkeypatch):
    def read_then_compact(directory):
        monkeypatch.undo()
        manifest_bytes = loading.read_manifest(directory)
        with index.writer() as writer:
            writer.delete(generate_names(0, 10))
            writer.compact()
        return manifest_bytes

    monkeypatch.setattr(loading, "read_manifest", read_then_compact)
    assert len(sh.open(index.path)) == WINDOW - 10


def test_a_second_writer_gets_an_error_that_names_the_lock_holder(index):
    with index.writer(), pytest.raises(sh.LockedError, match=f"process {os.getpid()}"):
        sh.open(index.path).writer(wait=0.02)


def test_waiting_writers_are_serialized(tmp_path):
    sh.create(tmp_path, bits=64)

    def add_rows(_):
        with sh.open(tmp_path).writer(wait=120) as writer:
            writer.add_codes(CODES[:3])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_rows, range(16)))
    assert read_ids(tmp_path) == list(range(48))


def test_a_killed_writer_leaves_no_lock_even_in_its_child(index):
    code = f"""
import os, time, numpy as np
writer = sh.open({str(index.path)!r}).writer()
writer.add_codes(np.zeros((1, 8), np.uint8), ids=["never committed"])
if os.fork() == 0:
    print(os.getpid(), flush=True)
time.sleep(120)
"""
    with start_python(code) as process:
        child = int(process.stdout.readline())
        try:
            with pytest.raises(sh.LockedError, match=f"process {process.pid}"):
                index.writer(wait=0)
            process.kill()
            process.wait()
            index.writer(wait=0).close()
        finally:
            process.kill()
            os.kill(child, signal.SIGKILL)
    assert read_ids(index.path) == generate_names(0, WINDOW)
    assert_no_orphan_files(index.path)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_neither_commits_nor_unlocks(index):
    with index.writer() as writer:
        writer.add_codes(CODES[:1], ids=["the parent's"])
        if (child := os.fork()) == 0:
            try:
                writer.__exit__(None)
                writer.delete(["x"])
            except sh.InputError:
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert len(sh.open(index.path)) == WINDOW
        with pytest.raises(sh.LockedError):
            index.writer(wait=0)
    assert read_ids(index.path)[-1] == "the parent's"


def test_a_commit_works_while_the_interpreter_exits(index):
    code = f"""
import atexit
writer = sh.open({str(index.path)!r}).writer()
writer.delete({generate_names(1, WINDOW)})
atexit.register(writer.commit)
"""
    with start_python(code) as process:
        assert process.wait(120) == 0
    assert read_ids(index.path) == generate_names(0, 1)


def test_a_writer_whose_lock_file_was_removed_overwrites_nothing(index):
    first = index.writer()
    first.add_codes(CODES[:1], ids=["first"])
    (index.path / "writer.lock").unlink()
    with index.writer(wait=0) as second:
        second.add_codes(CODES[:1], ids=["second"])
    with pytest.raises(sh.StreamhashError):
        first.commit()
    first.close()
    assert read_ids(index.path)[-1] == "second"


def test_more_files_than_a_process_may_hold_open(tmp_path, monkeypatch):
    shrink_shards(monkeypatch, 2)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 20, limits[1]))
    try:
        with sh.create(tmp_path, bits=64).writer() as writer:
            writer.add_codes(CODES[:300])
        index = sh.open(tmp_path)
        assert index.search_codes(CODES[299], 1).ids.tolist() == [[299]] and index.info()["shards"] == 150
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_snapshot_pickles_as_its_paths(index, monkeypatch):
    with index.writer() as writer:
        writer.add_codes(CODES, ids=generate_names(0, len(CODES)))
    monkeypatch.chdir(index.path)
    snapshot = sh.open(".").snapshot
    last = snapshot.shard_offsets[-1:] - 1
    assert snapshot.read_ids(last).tolist() == generate_names(3999, 4000)
    pickled = pickle.dumps(snapshot)
    monkeypatch.chdir("/")
    assert len(pickled) < 2000 and pickle.loads(pickled).read_ids(last).tolist() == generate_names(3999, 4000)


def test_a_pickled_index_opens_its_commit_or_else_the_latest(index):
    pickled = pickle.dumps(index)

    with index.writer() as writer:
        writer.delete(generate_names(0, 10))
    assert len(pickle.loads(pickled)) == WINDOW

    with index.writer() as writer:
        writer.compact()
    assert read_ids(pickle.loads(pickled)) == generate_names(10, WINDOW)
