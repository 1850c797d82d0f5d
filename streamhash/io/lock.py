"""An exclusive lock on a directory, which the kernel releases when its holder dies."""

import fcntl
import os
import sys
import time
from contextlib import suppress
from io import FileIO
from pathlib import Path
from weakref import WeakSet

from streamhash.errors import LockedError
from streamhash.io import disk

LOCK_NAME = "writer.lock"
_POLL_INTERVAL_SECONDS = 0.01
_open_files: WeakSet[FileIO] = WeakSet()


def _close_inherited_locks() -> None:
    """A forked child shares its parent's locks, and would hold them after the parent had died."""
    for file in list(_open_files):
        file.close()


os.register_at_fork(after_in_child=_close_inherited_locks)


class DirectoryLock:
    def __init__(self, directory: Path, timeout: float) -> None:
        """Acquire the lock within `timeout` seconds, or raise a LockedError that names its holder."""
        self._path = directory / LOCK_NAME
        deadline = time.monotonic() + timeout
        with disk.translate_os_errors("lock", self._path):
            while (holder := self._try_acquire()) is not None:
                if time.monotonic() >= deadline:
                    raise LockedError(
                        f"{directory} is locked by another writer: {holder or 'it has just started'}. "
                        "Let it finish, or wait longer with writer(wait=seconds)."
                    )
                time.sleep(_POLL_INTERVAL_SECONDS)
        program = os.path.basename(sys.argv[0]) if sys.argv else "python"
        start_time = time.strftime("%Y-%m-%d %H:%M:%S")
        holder = f"process {os.getpid()} ({program}) on {os.uname().nodename}, since {start_time}"
        with suppress(OSError):  # the text is informational, and a full disk must not block a writer
            self._file.truncate(0)
            self._file.write(os.fsencode(holder))

    def _try_acquire(self) -> str | None:
        """Return None on success, and otherwise the holder's description."""
        while True:
            self._file = FileIO(self._path, "a+")
            _open_files.add(self._file)
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                with self._file:
                    return os.pread(self._file.fileno(), 1024, 0).decode(errors="replace")
            if self.is_held():
                return None
            self._file.close()  # the previous holder unlinked this file after it was opened here

    @property
    def closed(self) -> bool:
        """True after `release`, and in a forked child."""
        return self._file.closed

    def is_held(self) -> bool:
        """Also False if the lock file was removed, because another writer can then create a new one."""
        try:
            return not self.closed and os.path.samestat(os.fstat(self._file.fileno()), os.stat(self._path))
        except OSError:
            return False

    def release(self) -> None:
        if self.is_held():
            disk.remove_file(self._path)
        self._file.close()
