import mmap
import os
import pickle
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import streamhash as sh
from streamhash.runtime import scratch as scratch_module
from streamhash.runtime.executor import use_client
from streamhash.runtime.scratch import open_scratch
from streamhash.runtime.scratch_array import create_mapped_array, get_scratch_root


@pytest.fixture(autouse=True)
def scratch_root(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMHASH_SCRATCH", str(tmp_path))
    monkeypatch.setattr(scratch_module, "_MIN_SAVED_STAGE_SECONDS", 0)
    return tmp_path / f"streamhash-{os.getuid()}"


def create_mock_client(shares_storage=True):
    return Mock(run=lambda function, path: {"worker": shares_storage and function(path)})


def interrupt_after_stage(key, value):
    with pytest.raises(KeyboardInterrupt), open_scratch(key) as scratch:
        scratch.run_stage("first", lambda: {"array": np.full((5, 2), value), "value": value})
        raise KeyboardInterrupt


def resume_stage(key):
    """Return the saved value of the stage, or -1 if it had to run again."""
    with open_scratch(key) as scratch:
        results = scratch.run_stage("first", lambda: {"array": np.full((5, 2), -1), "value": -1})
        assert (results["array"][:] == results["value"]).all()
        return results["value"]


def test_mapped_array_spills_beyond_half_of_the_budget():
    with sh.memory_limit("64MiB"):
        first = create_mapped_array((20 << 20,), np.uint8)
        second = create_mapped_array((20 << 20,), np.uint8)
        assert first.base is None
        assert isinstance(second.base, mmap.mmap)
        assert not second.any()
        del first
        assert create_mapped_array((20 << 20,), np.uint8).base is None


def test_large_scratch_array_is_a_private_file_that_is_removed(scratch_root):
    with sh.memory_limit("64MiB"), open_scratch("key") as scratch:
        assert isinstance(scratch.create_array((100,), np.uint8).storage, np.ndarray)
        large = scratch.create_array((20 << 20,), np.uint8)
        assert isinstance(large.storage, Path)
        assert not large[-9:].any()
        assert scratch_root.stat().st_mode & 0o777 == 0o700
    assert not list(scratch_root.iterdir())


def test_scratch_array_pickles_as_its_path_on_a_cluster():
    with use_client(create_mock_client()), open_scratch("key") as scratch:
        array = scratch.create_array((10, 3), np.float32)
        pickle.loads(pickle.dumps(array))[5:] = 2
        assert array[:].sum() == 30


def test_scratch_directory_that_a_worker_cannot_see_is_refused():
    with (
        use_client(create_mock_client(shares_storage=False)),
        open_scratch("key") as scratch,
        pytest.raises(sh.InputError, match="STREAMHASH_SCRATCH"),
    ):
        scratch.create_array((10, 3), np.float32)


def test_stage_resumes_once_and_only_for_the_same_key(scratch_root):
    interrupt_after_stage(np.arange(3), 7)
    assert resume_stage(np.arange(4)) == -1
    assert resume_stage(np.arange(3)) == 7
    assert resume_stage(np.arange(3)) == -1
    assert not list(scratch_root.iterdir())


@pytest.mark.parametrize("pattern", ["*/*.json", "*/*.array"])
@pytest.mark.parametrize("content", [None, b"1234567", bytes(80)])
def test_corrupt_stage_runs_again(scratch_root, pattern, content):
    interrupt_after_stage("key", 7)
    (path,) = scratch_root.glob(pattern)
    path.unlink()
    if content is not None:
        path.write_bytes(content)
    assert resume_stage("key") == -1


def test_concurrent_jobs_with_one_key_share_no_files():
    with use_client(create_mock_client()), open_scratch("key") as scratch:
        array = scratch.create_array((4,), np.int64)
        array[:] = 3
        assert resume_stage("key") == -1
        assert array[:].sum() == 12


def test_expired_stages_are_removed(scratch_root):
    interrupt_after_stage("old", 7)
    os.utime(next(scratch_root.iterdir()), (0, 0))
    resume_stage("new")
    assert not list(scratch_root.iterdir())


def test_scratch_root_that_others_can_read_is_refused(scratch_root):
    scratch_root.mkdir()
    scratch_root.chmod(0o755)
    with pytest.raises(sh.StorageError, match="not private"):
        resume_stage("key")


def test_scratch_setting_expands_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("STREAMHASH_SCRATCH", "~/scratch")
    assert get_scratch_root().parent == tmp_path / "scratch"
