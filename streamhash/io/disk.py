"""Every system call that changes stored data, so that tests can inject a failure into each one."""

import ctypes
import errno
import fcntl
import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from streamhash.errors import InputError, StorageError, StreamhashError

_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)  # Linux only
_SYNC_FILE_RANGE_WRITE = 2
_MIN_WRITEBACK_BYTES = 1 << 20
_UNSUPPORTED_ERRNOS = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY)

_logger = logging.getLogger("streamhash")


@contextmanager
def translate_os_errors(action: str, path: Path) -> Iterator[None]:
    """Convert an OSError into a StorageError that names `action` and `path`."""
    try:
        yield
    except StreamhashError:
        raise
    except OSError as error:
        raise StorageError(
            f"Could not {action} {path}: {error.strerror or error}. "
            "Check the path, its permissions and the free space, then try again."
        ) from error


def create_file(path: Path) -> None:
    """Create an empty file. It is an error if `path` exists."""
    with translate_os_errors("create", path):
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))


def write_file(path: Path, offset: int, data: bytes | memoryview, *, truncate: bool = False) -> None:
    """Write `data` at `offset` of an existing file. With `truncate`, the file ends after it."""
    remaining = memoryview(data)
    end = offset + len(remaining)
    with translate_os_errors("write", path):
        descriptor = os.open(path, os.O_WRONLY)
        try:
            while remaining:
                remaining = remaining[os.pwrite(descriptor, remaining, end - len(remaining)) :]
            if truncate and os.fstat(descriptor).st_size > end:
                os.ftruncate(descriptor, end)
            if _sync_file_range and len(data) >= _MIN_WRITEBACK_BYTES:
                # Start the writeback now, so that the final fsync has little left to wait for.
                byte_range = ctypes.c_int64(offset), ctypes.c_int64(len(data))
                _sync_file_range(descriptor, *byte_range, _SYNC_FILE_RANGE_WRITE)
        finally:
            os.close(descriptor)


def sync_file(path: Path) -> None:
    """Make a file's contents durable, or a directory's entries."""
    with translate_os_errors("write", path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            _sync_descriptor(descriptor)
        finally:
            os.close(descriptor)


def _sync_descriptor(descriptor: int) -> None:
    # On macOS, fsync does not flush the drive's cache.
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:  # network file systems offer only fsync
                raise
    os.fsync(descriptor)


def remove_file(path: Path) -> None:
    """Remove an unreferenced file. A failure only wastes space until the next writer, so it is logged."""
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        _logger.debug("Could not remove %s: %s", path, error)


def rename_file(source: Path, destination: Path) -> None:
    with translate_os_errors("replace", destination):
        os.replace(source, destination)


@contextmanager
def write_atomically(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary path for the caller to write and sync, then rename it to `path` durably."""
    temporary_path = path.with_name(f"{path.name}.{secrets.token_hex(8)}.tmp")
    try:
        yield temporary_path
        if not overwrite and os.path.lexists(path):
            raise InputError(f"{path} already exists. Remove it, or choose another path.")
        rename_file(temporary_path, path)
    except BaseException:
        remove_file(temporary_path)
        raise
    sync_file(path.parent)
