"""Each step of a change fails, or is the last before a power cut. The index is then wholly old or new."""

import errno
import os
import resource
import shutil
import stat
import threading
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest
from support.storage import (
    assert_no_orphan_files,
    create_small_model,
    generate_byte_vectors,
    generate_names,
    read_contents,
    read_ids,
    shrink_shards,
)

import streamhash as sh
from streamhash.indexing import ivf_builder
from streamhash.indexing.maintenance import background, scheduler, search_steps
from streamhash.io import disk
from streamhash.store import manifest

FORMAT_1_INDEX = Path(__file__).parent.parent / "compatibility" / "format_1" / "itq"


class SimulatedDisk:
    """Replaces the disk layer. It tracks what is synced, and calls `on_step` before each operation."""

    def __init__(self, directory, patches, on_step):
        self.directory = directory
        self.descriptors = {}
        self.synced_entries = self.list_entries()
        self.synced_data = {inode: self.read_inode(inode) for inode in self.synced_entries.values()}

        def intercept(name, function):
            def call_after_step(*arguments, **options):
                with disk.translate_os_errors("write", directory):
                    on_step(name)
                return function(*arguments, **options)

            patches.setattr(disk, name, call_after_step)

        patches.setattr(manifest, "_SYNC_THREAD_COUNT", 1)  # so that every run has the same order of steps
        for name in ("create_file", "write_file", "rename_file"):
            intercept(name, getattr(disk, name))
        intercept("_sync_descriptor", self.record_sync)

    def list_entries(self):
        entries = {file.name: file.stat().st_ino for file in self.directory.iterdir()}
        for name, inode in entries.items():
            if inode not in self.descriptors:  # while a file is open, its inode number is not reused
                self.descriptors[inode] = os.open(self.directory / name, os.O_RDONLY)
        return entries

    def read_inode(self, inode):
        descriptor = self.descriptors[inode]
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0)

    def record_sync(self, descriptor):
        status = os.fstat(descriptor)
        entries = self.list_entries()
        if stat.S_ISDIR(status.st_mode):
            self.synced_entries = entries
        else:
            self.synced_data[status.st_ino] = self.read_inode(status.st_ino)

    def simulate_power_cut(self):
        """Return the possible disk images: unsynced data is lost, and entries change in any order."""
        old, new = self.synced_entries, self.list_entries()
        only_rename = old | {"manifest.json": new["manifest.json"]}
        only_removals = {name: inode for name, inode in old.items() if name in new}
        return {
            frozenset((name, self.synced_data.get(inode, b"")) for name, inode in entries.items())
            for entries in (old, new, only_rename, only_removals)
        }

    def close(self):
        for descriptor in self.descriptors.values():
            os.close(descriptor)


def append_and_update(writer):
    writer.add(generate_byte_vectors(14, 1, signed=True), generate_names(25, 39), ["new"] * 14)
    writer.update(generate_names(4, 6), columns={"price": [0.5, None]})
    writer.delete(generate_names(0, 3))
    writer.commit("second")


def compact(writer):
    writer.compact()


def migrate(writer):
    writer.update(["photos/é0.jpg"], labels=["new"])
    writer.commit()


def merge_in_background(writer):
    """The first commit starts a merge with its segment. The second applies it, with a later delete."""
    writer.add(generate_byte_vectors(2), generate_names(0, 2))
    writer.commit()
    writer.delete(generate_names(1, 2))
    writer.commit()


@pytest.fixture
def original(request, tmp_path, monkeypatch):
    """An index to which the test's `change` applies."""
    path = tmp_path / "original"
    change = getattr(request.node, "callspec", None) and request.node.callspec.params["change"]
    if change is migrate:
        return shutil.copytree(FORMAT_1_INDEX, path)
    if change is merge_in_background:
        return create_fragmented_index(path, monkeypatch)
    shrink_shards(monkeypatch, 12)
    with sh.create(path, create_small_model()).writer() as writer:
        writer.add(generate_byte_vectors(27), generate_names(0, 27), columns={"price": range(27)})
        writer.delete(generate_names(12, 16))
        writer.commit("first")
    return path


def create_fragmented_index(path, monkeypatch):
    class SynchronousThread(threading.Thread):
        def start(self):
            super().start()
            self.join()

    monkeypatch.setattr(background, "Thread", SynchronousThread)
    monkeypatch.setattr(scheduler, "_MAX_INLINE_MERGE_BYTES", -1)
    monkeypatch.setattr(ivf_builder, "MAX_FLAT_ROWS", 2)
    monkeypatch.setattr(ivf_builder, "is_calibration_due", lambda *_: False)  # it writes no file
    monkeypatch.setattr(search_steps, "_MIN_SEGMENT_VALUES", 1)
    index = sh.create(path, dimension=8)
    for start in (0, 3, 6):
        with index.writer() as writer:
            writer.add(generate_byte_vectors(3, start), generate_names(start, start + 3))
    assert index.snapshot.segments
    return path


@contextmanager
def simulate_disk(original, on_step):
    directory = original.with_name("copy")
    shutil.rmtree(directory, ignore_errors=True)
    shutil.copytree(original, directory)
    with pytest.MonkeyPatch.context() as patches:
        simulated_disk = SimulatedDisk(directory, patches, on_step)
        try:
            yield simulated_disk
        finally:
            simulated_disk.close()


def read_state(path):
    index = sh.open(path)
    index.verify()
    return read_contents(index), index.snapshot.format_version, int(index.snapshot.shard_offsets[-1])


def read_image_states(images, directory):
    states = []
    for image in images:
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        for name, data in image:
            (directory / name).write_bytes(data)
        states.append(read_state(directory))
    return states


def apply_change(path, change, on_commit=None):
    with sh.Writer(path, on_commit=on_commit) as writer:
        change(writer)


CHANGES = [append_and_update, compact, migrate, merge_in_background]


@pytest.mark.parametrize("change", CHANGES)
def test_a_power_cut_at_any_step_leaves_a_commit(original, tmp_path, change):
    images = set()
    commits = [read_state(original)]

    def check_durability(_snapshot):
        commits.append(read_state(simulated_disk.directory))
        states = read_image_states(simulated_disk.simulate_power_cut(), tmp_path / "image")
        assert all(state == commits[-1] for state in states)

    with simulate_disk(
        original, lambda _: images.update(simulated_disk.simulate_power_cut())
    ) as simulated_disk:
        apply_change(simulated_disk.directory, change, check_durability)

    states = read_image_states(images, tmp_path / "image")
    assert commits[0] != commits[-1]
    assert all(state in commits for state in states)
    assert all(commit in states for commit in commits)


@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("change", CHANGES)
def test_a_failure_at_any_step_leaves_a_commit(original, tmp_path, change, error):
    steps = []
    commits = [read_contents(original)]
    with simulate_disk(original, steps.append) as simulated_disk:
        directory = simulated_disk.directory
        apply_change(directory, change, lambda _: commits.append(read_contents(directory)))
    assert set(steps) == {"create_file", "write_file", "_sync_descriptor", "rename_file"}

    # An interrupt takes the same path as an error, so it samples the steps.
    for failing_step in range(0, len(steps), 1 if isinstance(error, OSError) else 3):

        def fail_once(_, step_numbers=count(), failing_step=failing_step):  # noqa: B008
            if next(step_numbers) == failing_step:
                raise error

        with simulate_disk(original, fail_once) as simulated_disk:
            try:
                apply_change(directory, change)
                expected = commits[-1:]  # only maintenance failed
            except sh.StorageError, KeyboardInterrupt:
                rename_count = steps[:failing_step].count("rename_file")
                expected = commits[rename_count : rename_count + 1]
            assert [read_state(directory)[0]] == expected
            states = read_image_states(simulated_disk.simulate_power_cut(), tmp_path / "image")
            assert all(contents in commits for contents, *_ in states)
            assert_no_orphan_files(directory)
            apply_change(directory, change)
            assert read_contents(directory) == commits[-1]


def test_a_writer_whose_sync_failed_never_commits_again(original):
    pending_errors = []

    def fail_sync(name):
        if name == "_sync_descriptor" and pending_errors:
            raise pending_errors.pop()

    with simulate_disk(original, fail_sync) as simulated_disk:
        writer = sh.open(simulated_disk.directory).writer()
        writer.add(generate_byte_vectors(1), ids=["lost"])
        pending_errors.append(OSError(errno.EIO, "Input/output error"))
        with pytest.raises(sh.StorageError, match="Input/output"):
            writer.commit()
        with pytest.raises(sh.StorageError, match="open a new writer"):
            writer.commit("a checkpoint whose rows may be lost")
        writer.close()

    assert read_state(simulated_disk.directory) == read_state(original)


@contextmanager
def limit_file_size(size):
    """The kernel truncates a write at this size, and refuses the next."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_loses_nothing_and_the_writer_continues(tmp_path):
    index = sh.create(tmp_path, create_small_model())
    vectors = generate_byte_vectors(300_000)
    with index.writer() as writer:
        writer.add(vectors[:10])
        writer.commit()
        writer.add(vectors[10:20])
        with pytest.raises(sh.StorageError, match="free space"), limit_file_size(100_001):
            writer.add(vectors)
        writer.add(vectors[20:30])
        with pytest.raises(sh.StorageError, match="free space"), limit_file_size(1001):
            writer.commit()
        assert read_ids(tmp_path) == list(range(10))
        writer.add(vectors[30:40])

    index.verify()
    assert [(row[0], row[2]) for row in read_contents(index)[1]] == list(enumerate(vectors[:40].tolist()))
    assert_no_orphan_files(tmp_path)


def test_an_interrupted_create_can_be_repeated(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(disk, "rename_file", interrupt)
        sh.create(tmp_path, create_small_model())
    with sh.create(tmp_path, create_small_model()).writer() as writer:
        writer.add(generate_byte_vectors(3))

    assert_no_orphan_files(tmp_path)
