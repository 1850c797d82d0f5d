"""The scratch directory of one job: its large intermediates, and the stages from which it resumes.

The directory is named after a digest of the inputs and settings, so only the same job finds it again.
"""

import fcntl
import json
import logging
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import version
from math import prod
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike
from xxhash import xxh3_128

from streamhash.errors import StorageError
from streamhash.io.disk import translate_os_errors
from streamhash.runtime.executor import check_workers_can_read, get_client, map_blocks
from streamhash.runtime.memory import get_block_row_count, get_memory_budget, split_range
from streamhash.runtime.scratch_array import (
    ScratchArray,
    allocate_within_budget,
    create_mapped_array,
    create_scratch_root,
    get_scratch_root,
)

_MIN_SAVED_STAGE_SECONDS = 0.5  # a faster stage is cheaper to repeat than to save
_RETENTION_SECONDS = 7 * 24 * 3600
_IN_MEMORY_BUDGET_FRACTION = 1 / 16
_lock_descriptors: set[int] = set()


def _close_inherited_locks() -> None:
    while _lock_descriptors:
        os.close(_lock_descriptors.pop())


os.register_at_fork(after_in_child=_close_inherited_locks)


class _BlockSource(Protocol):
    @property
    def name(self) -> str: ...

    def split_blocks(self) -> list[tuple[int, int]]: ...

    def read(self, start: int, stop: int) -> np.ndarray: ...


def compute_digest(parts: Iterable[object]) -> str:
    """Hash a sequence of arrays and JSON values."""
    hasher = xxh3_128()
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(f"{part.dtype.str}{part.shape}".encode())
            hasher.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            hasher.update(json.dumps([part], default=repr).encode())
    return hasher.hexdigest()


def compute_source_digest(source: _BlockSource) -> str:
    """Hash every row of `source`. Reading them also finds invalid rows before any long work."""
    work = partial(_compute_block_digest, source)
    return compute_digest(map_blocks(work, source.split_blocks(), label=f"Reading {source.name}"))


def _compute_block_digest(source: _BlockSource, row_range: tuple[int, int]) -> str:
    return compute_digest([source.read(*row_range)])


def _split_rows(array: np.ndarray | ScratchArray) -> list[tuple[int, int]]:
    return split_range(len(array), get_block_row_count(max(1, prod(array.shape[1:]))))


def _compute_array_digest(array: ScratchArray) -> str:
    return compute_digest(array[start:stop] for start, stop in _split_rows(array))


def _try_lock(directory: Path) -> int | None:
    """Return a descriptor that holds the lock on `directory`, or None if it is locked or was removed."""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
    except FileNotFoundError:
        return None
    _lock_descriptors.add(descriptor)
    with suppress(BlockingIOError):  # a running job holds it
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if directory.exists():
            return descriptor
    _release_lock(descriptor)
    return None


def _release_lock(descriptor: int) -> None:
    _lock_descriptors.discard(descriptor)
    os.close(descriptor)


def _remove_expired_directories(root: Path) -> None:
    for directory in root.glob("fit-*"):
        with suppress(FileNotFoundError):  # another job removed it first
            is_expired = time.time() - directory.stat().st_mtime > _RETENTION_SECONDS
            if is_expired and (descriptor := _try_lock(directory)) is not None:
                shutil.rmtree(directory, ignore_errors=True)  # the next job retries
                _release_lock(descriptor)


class Scratch:
    """Created by `open_scratch`. Pass its arrays to tasks, never the Scratch itself."""

    create_mapped_array = staticmethod(create_mapped_array)

    def __init__(self, key: str) -> None:
        self._directory = get_scratch_root() / f"fit-{key}"
        self._lock_descriptor: int | None = None

    def create_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> ScratchArray:
        """Return zeros that tasks can share: in memory if they are small and no cluster is in use."""
        byte_count = prod(shape) * np.dtype(dtype).itemsize
        is_small = get_client() is None and byte_count <= get_memory_budget() * _IN_MEMORY_BUDGET_FRACTION
        if (is_small or not byte_count) and (array := allocate_within_budget(shape, dtype)) is not None:
            return ScratchArray(shape, dtype, array)
        return self._create_file_array(shape, dtype)

    def run_stage(self, name: str, work: Callable[[], Mapping[str, object]]) -> dict[str, Any]:
        """Return the arrays and JSON values of `work()`, or those that an interrupted run saved as `name`.

        A saved NumPy array comes back as a ScratchArray, so read the results by slices only.
        """
        if (saved := self._load_stage(name)) is not None:
            return saved
        start_time = time.monotonic()
        results = dict(work())
        if time.monotonic() - start_time >= _MIN_SAVED_STAGE_SECONDS:
            self._save_stage(name, results)
        return results

    def close(self, keep_stages: bool) -> None:
        if self._lock_descriptor is None:
            return
        if not (keep_stages and any(self._directory.glob("*.json"))):
            shutil.rmtree(self._directory, ignore_errors=True)  # what remains expires
        _release_lock(self._lock_descriptor)

    def _create_file_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> ScratchArray:
        path = self._lock_directory() / f"{secrets.token_hex(8)}.array"
        with translate_os_errors("create the scratch file", path), path.open("xb") as file:
            file.truncate(max(1, prod(shape) * np.dtype(dtype).itemsize))
        check_workers_can_read(path, "the scratch file (set STREAMHASH_SCRATCH)")
        return ScratchArray(shape, dtype, path)

    def _lock_directory(self) -> Path:
        """Create and lock the directory on first use. A concurrent run of the same job gets another one."""
        if self._lock_descriptor is None:
            root = create_scratch_root()
            _remove_expired_directories(root)
            while True:
                with translate_os_errors("create the scratch directory", self._directory):
                    self._directory.mkdir(0o700, exist_ok=True)
                    self._lock_descriptor = _try_lock(self._directory)
                if self._lock_descriptor is not None:
                    break
                self._directory = root / f"fit-{secrets.token_hex(16)}"
        return self._directory

    def _get_record_path(self, stage_name: str) -> Path:
        return self._lock_directory() / f"{compute_digest([stage_name])}.json"

    def _save_stage(self, name: str, results: dict[str, object]) -> None:
        values = {}
        arrays = {}
        for key, value in results.items():
            if not isinstance(value, np.ndarray | ScratchArray) or not value.shape:
                values[key] = value.item() if isinstance(value, np.ndarray | np.generic) else value
                continue
            if isinstance(value, ScratchArray) and isinstance(value.storage, Path):
                stored = value
            else:
                stored = self._create_file_array(value.shape, value.dtype)
                for start, stop in _split_rows(value):
                    stored[start:stop] = value[start:stop]
            file_name = os.path.basename(str(stored.storage))
            arrays[key] = [file_name, stored.shape, stored.dtype.str, _compute_array_digest(stored)]
        path = self._get_record_path(name)
        with translate_os_errors("write the scratch file", path):
            path.write_text(json.dumps({"values": values, "arrays": arrays}))

    def _load_stage(self, name: str) -> dict[str, object] | None:
        """Scratch files are never synced, so a stage counts only if every array matches its digest."""
        if not self._directory.exists() or not (path := self._get_record_path(name)).exists():
            return None
        try:
            record = json.loads(path.read_text())
            results = record["values"]
            for key, (file_name, shape, dtype, expected) in record["arrays"].items():
                results[key] = ScratchArray(tuple(shape), dtype, path.with_name(file_name))
                if _compute_array_digest(results[key]) != expected:
                    return None
        except (StorageError, ValueError, TypeError, KeyError) as error:
            logging.getLogger("streamhash").debug("Repeating the corrupt stage %r: %r", name, error)
            return None
        return results


@contextmanager
def open_scratch(*key: object) -> Iterator[Scratch]:
    """Yield the Scratch of a job whose result depends only on `key` (arrays and JSON values).

    Success removes everything. After a failure or a kill, finished stages are kept for a week.
    """
    scratch = Scratch(compute_digest([version("streamhash"), *key]))
    try:
        yield scratch
    except BaseException:
        scratch.close(keep_stages=True)
        raise
    scratch.close(keep_stages=False)
