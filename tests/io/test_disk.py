import errno
import fcntl
import os

import pytest

import streamhash as sh
from streamhash.io import disk


@pytest.fixture
def fail_full_sync(monkeypatch):
    """Simulate macOS, with F_FULLFSYNC failing with a chosen errno. Returns the list of fsync calls."""

    def install(error_number):
        def fail(*_):
            raise OSError(error_number, os.strerror(error_number))

        fsync_calls = []
        monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        monkeypatch.setattr(fcntl, "fcntl", fail)
        monkeypatch.setattr(os, "fsync", fsync_calls.append)
        return fsync_calls

    return install


def test_sync_falls_back_to_fsync_where_full_sync_is_unsupported(tmp_path, fail_full_sync):
    fsync_calls = fail_full_sync(errno.ENOTSUP)
    disk.sync_file(tmp_path)
    assert len(fsync_calls) == 1


def test_sync_reports_an_io_error_of_full_sync(tmp_path, fail_full_sync):
    fail_full_sync(errno.EIO)
    with pytest.raises(sh.StorageError, match="Input/output"):
        disk.sync_file(tmp_path)


def test_write_atomically_keeps_a_file_that_appears_meanwhile(tmp_path):
    path = tmp_path / "output"
    with (
        pytest.raises(sh.InputError, match="already exists"),
        disk.write_atomically(path, overwrite=False) as temporary_path,
    ):
        temporary_path.write_text("ours")
        path.write_text("theirs")

    assert [file.read_text() for file in tmp_path.iterdir()] == ["theirs"]
