"""Temporary arrays that live in memory while the budget allows, and in files beyond that."""

import mmap
import os
import stat
import tempfile
import weakref
from functools import cached_property
from math import prod
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from streamhash.errors import StorageError
from streamhash.io.disk import translate_os_errors
from streamhash.runtime.memory import get_memory_budget, split_range

_WRITE_BYTES = 1 << 22
_allocated_bytes: dict[int, int] = {}  # by id of each live in-memory array; nested jobs share one budget


def get_scratch_root() -> Path:
    """Return this user's directory under STREAMHASH_SCRATCH, which may not exist yet."""
    parent = Path(os.environ.get("STREAMHASH_SCRATCH") or tempfile.gettempdir())
    return parent.expanduser().absolute() / f"streamhash-{os.getuid()}"


def create_scratch_root() -> Path:
    """Create the scratch root if necessary, check that no other user can access it, and return it."""
    root = get_scratch_root()
    with translate_os_errors("create the scratch directory (STREAMHASH_SCRATCH moves it)", root):
        root.mkdir(0o700, parents=True, exist_ok=True)
        status = root.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise StorageError(
            f"The scratch directory {root} is not private to you. Remove it, or set STREAMHASH_SCRATCH to "
            "another directory."
        )
    return root


def create_temporary_file() -> BinaryIO:
    """Open an unlinked file in the scratch root."""
    root = create_scratch_root()
    with translate_os_errors("create a file in", root):
        return tempfile.TemporaryFile(dir=root)


def allocate_within_budget(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray | None:
    """Return zeros in memory, or None if all such arrays together would exceed half of the budget."""
    byte_count = prod(shape) * np.dtype(dtype).itemsize
    if byte_count and sum(_allocated_bytes.copy().values()) + byte_count > get_memory_budget() // 2:
        return None
    array = np.zeros(shape, dtype)
    _allocated_bytes[id(array)] = byte_count
    weakref.finalize(array, _allocated_bytes.pop, id(array), None)
    return array


def create_mapped_array(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return writable zeros for this process: in memory if they fit, else mapped from an unlinked file."""
    array = allocate_within_budget(shape, dtype)
    return create_file_backed_array(shape, dtype) if array is None else array


def create_file_backed_array(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return writable zeros that are mapped from an unlinked file, and so use no private memory."""
    with create_temporary_file() as file, translate_os_errors("write to", get_scratch_root()):
        # A full disk must fail now. A write through the mapping would end the process with SIGBUS.
        for start, stop in split_range(max(1, prod(shape) * np.dtype(dtype).itemsize), _WRITE_BYTES):
            file.write(bytes(stop - start))
        file.flush()
        return np.ndarray(shape, dtype, mmap.mmap(file.fileno(), 0, trackfd=False))


class ScratchArray:
    """An array that tasks write by disjoint row slices and then read at random, on threads or on a cluster.

    It is backed by memory or by a flat file, and in that case pickles as its path.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, storage: np.ndarray | Path) -> None:
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.storage = storage

    def __reduce__(self) -> tuple[object, ...]:
        return ScratchArray, (self.shape, self.dtype, self.storage)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: object) -> np.ndarray:
        return self.array[index]  # type: ignore[call-overload]

    def __setitem__(self, rows: slice, values: ArrayLike) -> None:
        if isinstance(self.storage, np.ndarray):
            self.storage[rows] = values
            return
        start, stop, _ = rows.indices(len(self))
        data = np.broadcast_to(np.asarray(values, self.dtype), (stop - start, *self.shape[1:]))
        # Not through the mapping, where a full disk would end the process.
        with translate_os_errors("write the scratch file", self.storage), self.storage.open("r+b") as file:
            file.seek(start * prod(self.shape[1:]) * self.dtype.itemsize)
            file.write(np.ascontiguousarray(data).data)

    @cached_property
    def array(self) -> np.ndarray:
        """The whole array, read-only if it is mapped from a file."""
        if isinstance(self.storage, np.ndarray):
            return self.storage
        with translate_os_errors("read the scratch file", self.storage):
            return np.asarray(np.memmap(self.storage, self.dtype, "r", shape=self.shape))

    def discard(self) -> None:
        """Free the storage before the end of the job."""
        self.__dict__.pop("array", None)
        if isinstance(self.storage, Path):
            self.storage.unlink()
        self.storage = np.empty(0, self.dtype)
