"""Which row of a group to keep, and how much disk space removing the others would free."""

import hashlib
import logging
import os
import stat
from collections import Counter
from typing import Literal, NamedTuple

import numpy as np
from xxhash import xxh3_128

from streamhash.duplicates.groups import Groups
from streamhash.store.snapshot import Snapshot

type Keep = Literal["largest", "oldest", "first"]

KEEP_CHOICES = ("largest", "oldest", "first")
_SIZE_COLUMNS = ("width", "height", "file_size")
_TIME_COLUMNS = ("taken_at", "modified_at")


class _File(NamedTuple):
    inode: tuple[int, int]  # device and inode number
    link_count: int
    is_symlink: bool
    is_changed: bool  # its content is not the indexed one


class KeepPolicy:
    """A `KeepOrder`. If ids are paths, a missing or changed file or a symbolic link is kept last of all."""

    def __init__(self, snapshot: Snapshot, keep: Keep, has_files: bool) -> None:
        self._snapshot = snapshot
        self._keep = keep
        self._has_files = has_files
        names = {"largest": _SIZE_COLUMNS, "oldest": _TIME_COLUMNS, "first": ()}[keep]
        if names and not set(names) & set(snapshot.column_names):
            logging.getLogger("streamhash").warning(
                "keep=%r has no effect, because %s has none of the columns %s. The first row is kept.",
                keep,
                snapshot.path,
                ", ".join(names),
            )

    def __call__(self, row_addresses: np.ndarray) -> np.ndarray:
        keys = [row_addresses]  # from the least significant to the most
        if self._keep == "largest":
            widths, heights, sizes = (self._read_numbers(row_addresses, name, 0) for name in _SIZE_COLUMNS)
            keys += [-sizes, -widths * heights]
        elif self._keep == "oldest":
            taken, modified = (self._read_numbers(row_addresses, name, np.inf) for name in _TIME_COLUMNS)
            keys += [modified, np.where(np.isinf(taken), modified, taken)]
        if self._has_files:
            files = self._stat_files(row_addresses)
            keys.append(np.array([2 if not file or file.is_changed else file.is_symlink for file in files]))
        return np.lexsort(keys)

    def inspect_files(self, groups: Groups) -> tuple[np.ndarray, np.ndarray]:
        """Return whether each member belongs in a plan, and the bytes that removing it would free.

        A file that has changed since it was indexed may no longer be a copy. A path that reaches the kept
        file through a linked directory is that file. Neither belongs in a plan.
        """
        paths = self._snapshot.read_ids(groups.row_addresses).tolist()
        files = self._stat_files(groups.row_addresses)
        sizes = self._read_numbers(groups.row_addresses, "file_size", 0).astype(np.int64)
        is_listed = np.array([not (file and file.is_changed) for file in files], bool)
        if changed_count := np.count_nonzero(~is_listed):
            logging.getLogger("streamhash").warning(
                "Files that changed after they were indexed are omitted from the plan: %d. Run sync.",
                changed_count,
            )
        reclaimable_bytes = np.zeros(len(files), np.int64)
        for start, stop in zip(groups.offsets[:-1].tolist(), groups.offsets[1:].tolist(), strict=True):
            is_listed[start:stop] &= is_listed[start]
            inode_counts = Counter(file.inode for file in files[start:stop] if file)
            real_paths = set()
            removed_link_counts: Counter[tuple[int, int]] = Counter()
            for index in range(start, stop):
                if (file := files[index]) is None:
                    is_archive_member = "#" in os.path.basename(paths[index])
                    reclaimable_bytes[index] = sizes[index] if is_archive_member and index > start else 0
                    continue
                if inode_counts[file.inode] > 1:
                    directory, name = os.path.split(paths[index])
                    real_path = os.path.join(os.path.realpath(directory), name)
                    is_listed[index] &= real_path not in real_paths
                    real_paths.add(real_path)
                if index > start and is_listed[index] and not file.is_symlink:
                    removed_link_counts[file.inode] += 1
                    if removed_link_counts[file.inode] == file.link_count:
                        reclaimable_bytes[index] = sizes[index]
        return is_listed, reclaimable_bytes

    def _read_numbers(self, row_addresses: np.ndarray, name: str, default: float) -> np.ndarray:
        """Return a column as float64, with `default` for nulls and if it is absent or not numeric."""
        if name not in self._snapshot.column_names:
            return np.full(len(row_addresses), default, np.float64)
        values = self._snapshot.take_columns(row_addresses, [name])[name].to_numpy()
        if values.dtype.kind == "M":
            values = (values - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        if values.dtype.kind not in "fiu":
            return np.full(len(row_addresses), default, np.float64)
        return np.where(np.isnan(values), default, values).astype(np.float64)

    def _stat_files(self, row_addresses: np.ndarray) -> list[_File | None]:
        paths = self._snapshot.read_ids(row_addresses).tolist()
        sizes = self._read_numbers(row_addresses, "file_size", -1).tolist()
        modification_times = self._read_numbers(row_addresses, "modified_at", np.inf).tolist()
        content_hashes = [None] * len(paths)
        if "content_hash" in self._snapshot.column_names:
            content_hashes = self._snapshot.take_columns(row_addresses, ["content_hash"])[0].to_pylist()
        return list(map(_stat_file, paths, sizes, modification_times, content_hashes, strict=True))


def _stat_file(path: str, indexed_size: float, indexed_time: float, indexed_hash: str | None) -> _File | None:
    """An unknown `indexed_size` is -1. `indexed_time` is in seconds, and infinite if it is unknown."""
    try:
        status = os.lstat(path)
        is_symlink = stat.S_ISLNK(status.st_mode)
        target = os.stat(path) if is_symlink else status
    except OSError, ValueError:  # missing, unreadable, or a member of an archive
        return None
    is_changed = indexed_size not in (-1, target.st_size)
    # An uncompressed image, such as a BMP or TIFF file, keeps its size when it is edited.
    if not is_changed and indexed_time != np.inf and round(indexed_time * 1e6) != target.st_mtime_ns // 1000:
        is_changed = not _has_content_hash(path, indexed_hash)
    return _File((status.st_dev, status.st_ino), status.st_nlink, is_symlink, is_changed)


def _has_content_hash(path: str, expected: str | None) -> bool:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, xxh3_128).hexdigest() == expected
    except OSError:  # a file that cannot be compared must not be listed as a copy
        return False
