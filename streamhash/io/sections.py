"""The container of every stored binary file: named arrays, checksummed page by page.

    magic | arrays, each aligned to 64 bytes | one hash per page | JSON footer | trailer

The trailer holds the footer's length and hash. Opening reads only the footer, and a page is verified on
its first read, so a large file opens as fast as a small one.
"""

import json
import mmap
import os
import struct
from collections.abc import Iterable
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any, Self, TypedDict

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from streamhash.errors import DamageError, InputError
from streamhash.io import disk

MAGIC = b"STRMHASH"
CONTAINER_VERSION = 2
# Bytes under one checksum, as a power of two. The versions differ in nothing else.
_CHECKSUM_SHIFTS = {1: 15, 2: 12}
PAGE_SHIFT = 12  # the granularity of `page_states`, in every version
PAGE_UNVERIFIED, PAGE_PENDING, PAGE_VERIFIED = 0, 1, 2
_ALIGNMENT = 64
# Aligned writes of 2 MiB let Linux cache and map the file in huge pages, which saves TLB misses.
_WRITE_BYTES = 1 << 21
_FOOTER_REQUEST_BYTES = 1 << 12
_MAX_REQUESTED_PAGES = 256  # a longer read is left to the read-ahead of the operating system
_TRAILER = struct.Struct("<QQ")

type JsonObject = dict[str, Any]


class _Section(TypedDict):
    offset: int
    dtype: str
    shape: list[int]


class _Footer(TypedDict):
    version: int
    size: int  # the bytes that the page hashes cover
    pages: int  # the hash of the page hashes
    sections: dict[str, _Section]
    meta: JsonObject


def create_damage_error(path: Path, cause: str) -> DamageError:
    return DamageError(f"{path} is corrupt: {cause}. Restore it from a backup, or build it again.")


def validate_version(path: Path, version: int, max_version: int) -> None:
    if version > max_version:
        raise InputError(
            f"{path} has format version {version}, which is newer than version {max_version} that this "
            "release reads. Upgrade streamhash."
        )


def _hash_pages(data: memoryview, shift: int) -> bytes:
    size = 1 << shift
    hashes = [xxh3_64_intdigest(data[start : start + size]) for start in range(0, len(data), size)]
    return np.array(hashes, "<u8").tobytes()


class SectionWriter:
    """Streams arrays into a new file. Consecutive appends under one name extend that array.

    Every write has an explicit offset. A `copy.copy` can therefore resume from its own state, even after
    a failed write or `finish` on the original, provided that the original is not used again.
    """

    def __init__(self, path: Path, version: int = CONTAINER_VERSION) -> None:
        disk.create_file(path)
        self.path = path
        self._version = version
        self._sections: dict[str, _Section] = {}
        self._size = 0
        self._written_size = 0
        self._buffer = np.empty(_WRITE_BYTES, np.uint8).data  # the bytes from _written_size to _size
        self._page_hashes = bytearray()
        self._append_bytes(memoryview(MAGIC))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        if exception_type is not None:
            disk.remove_file(self.path)

    def append(self, name: str, array: np.ndarray) -> None:
        array = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
        offset, shape = self._size + -self._size % _ALIGNMENT, list(array.shape)
        if section := self._sections.get(name):
            assert name == next(reversed(self._sections)) and section["dtype"] == array.dtype.str
            offset = section["offset"]
            shape[0] += section["shape"][0]
        else:
            self._pad_to_alignment()
        self._sections = self._sections | {name: _Section(offset=offset, dtype=array.dtype.str, shape=shape)}
        self._append_bytes(array.reshape(-1).view(np.uint8).data)

    def finish(self, meta: JsonObject, *, sync: bool = True) -> SectionFile:
        """Write the footer and open the file for reading."""
        self._pad_to_alignment()
        self._write_block(self._buffer[: self._size - self._written_size])
        footer = _Footer(
            version=self._version,
            size=self._size,
            pages=xxh3_64_intdigest(self._page_hashes),
            sections=self._sections,
            meta=meta,
        )
        footer_bytes = json.dumps(footer).encode()
        digest = xxh3_64_intdigest(footer_bytes)
        tail = b"".join([self._page_hashes, footer_bytes, _TRAILER.pack(len(footer_bytes), digest)])
        disk.write_file(self.path, self._size, tail, truncate=True)
        if sync:
            disk.sync_file(self.path)
        return SectionFile(self.path, f"{digest:016x}", self._size + len(tail))

    def _pad_to_alignment(self) -> None:
        self._append_bytes(memoryview(bytes(-self._size % _ALIGNMENT)))

    def _append_bytes(self, data: memoryview) -> None:
        while data:
            buffered_size = self._size - self._written_size
            chunk = data[: _WRITE_BYTES - buffered_size]
            data = data[len(chunk) :]
            self._size += len(chunk)
            if len(chunk) == _WRITE_BYTES:
                self._write_block(chunk)
            else:
                self._buffer[buffered_size : buffered_size + len(chunk)] = chunk
                if self._size % _WRITE_BYTES:
                    return
                self._write_block(self._buffer)
            self._buffer = np.empty(_WRITE_BYTES, np.uint8).data  # a copy may still need the old one

    def _write_block(self, block: memoryview) -> None:
        shift = _CHECKSUM_SHIFTS[self._version]
        self._page_hashes[8 * (self._written_size >> shift) :] = _hash_pages(block, shift)
        disk.write_file(self.path, self._written_size, block)
        self._written_size += len(block)


def write_sections(path: Path, arrays: dict[str, np.ndarray], meta: JsonObject) -> str:
    """Write and sync a file that is read whole, such as a model, and return its digest."""
    # Version 1 has larger pages, and keeps the digest of a model the same in every release.
    with SectionWriter(path, version=1) as writer:
        for name, array in arrays.items():
            writer.append(name, array)
        return writer.finish(meta).digest


class SectionFile:
    """A read-only mapping of one file. It stays valid after the file is unlinked or replaced.

    A kernel that reads unverified arrays sets their pages to PAGE_PENDING in `page_states`, and its
    caller runs `verify_pending_pages` before it uses the result.
    """

    def __init__(self, path: Path | str, digest: str | None = None, size: int | None = None) -> None:
        """Given the expected `digest` and `size`, nothing is read until it is needed."""
        self._path = os.fspath(path)
        self.name = self._path.rpartition("/")[2]
        self._arrays: dict[str, np.ndarray] = {}
        self._verified_arrays: dict[str, np.ndarray] = {}
        self.cache: dict[object, Any] = {}  # objects that are decoded from this file, and live as long
        try:
            self._status, self._data = _map_file(self._path)
        except FileNotFoundError:
            raise create_damage_error(self.path, "it is missing") from None
        except OSError:
            with disk.translate_os_errors("read", self.path):
                raise
        self.size = len(self._data)
        self.digest = digest or ""
        if size is None:
            self.digest = xxh3_64_hexdigest(self._read_footer())
        elif size != self.size:
            raise create_damage_error(self.path, f"it has {self.size:,} bytes, expected {size:,}")

    def __reduce__(self) -> tuple[type[SectionFile], tuple[str, str, int]]:
        return SectionFile, (self._path, self.digest, self.size)

    def reset_verification(self) -> SectionFile:
        """Return a view of the same mapping that verifies each page again.

        Whatever copies bytes into a new file reads through one. Otherwise, corruption that occurred
        after the first read would get a valid checksum.
        """
        view = object.__new__(SectionFile)
        view.__dict__.update(self.__dict__, _verified_arrays={}, cache={})
        view.__dict__.pop("page_states", None)
        return view

    @cached_property
    def path(self) -> Path:
        return Path(self._path)

    @cached_property
    def address(self) -> int:
        """The memory address of the file's first byte."""
        return np.frombuffer(self._data, np.uint8).ctypes.data

    @property
    def meta(self) -> JsonObject:
        return self._footer["meta"]

    @cached_property
    def section_names(self) -> frozenset[str]:
        return frozenset(self._footer["sections"])

    @cached_property
    def page_states(self) -> np.ndarray:
        # Kernels keep this array's address, so threads that race to create it must agree on one.
        page_count = -(-self._footer["size"] >> PAGE_SHIFT)
        return self.__dict__.setdefault("page_states", np.zeros(page_count, np.uint8))

    def get_offset(self, name: str) -> int:
        return self._footer["sections"][name]["offset"]

    def get_unverified_array(self, name: str) -> np.ndarray:
        """Return the mapped array. The caller must verify the pages that it reads."""
        if name not in self._arrays:
            section = self._footer["sections"][name]
            values = np.frombuffer(self._data, section["dtype"], prod(section["shape"]), section["offset"])
            self._arrays[name] = values.reshape(section["shape"])
        return self._arrays[name]

    def read_array(self, name: str) -> np.ndarray:
        """Return the mapped array, verified."""
        if name not in self._verified_arrays:
            self._verified_arrays[name] = self.read_slice(name, 0, len(self.get_unverified_array(name)))
        return self._verified_arrays[name]

    def read_slice(self, name: str, start: int, stop: int) -> np.ndarray:
        """Return the mapped rows [start, stop) of an array, verified."""
        array = self.get_unverified_array(name)
        rows = array[start:stop]
        if rows.size:
            offset = self.get_offset(name) + start * array[:1].nbytes
            first_page = offset >> PAGE_SHIFT
            last_page = (offset + rows.nbytes - 1) >> PAGE_SHIFT
            (pages,) = (self.page_states[first_page : last_page + 1] != PAGE_VERIFIED).nonzero()
            if len(pages):
                self._verify_pages(first_page + pages)
        return rows

    def take_rows(self, name: str, row_indices: np.ndarray) -> np.ndarray:
        """Return a copy of some rows of an array, verified."""
        array = self.get_unverified_array(name)
        if name not in self._verified_arrays:
            row_size = array[:1].nbytes
            starts = self.get_offset(name) + row_indices.astype(np.int64).ravel() * row_size
            self.verify_byte_ranges(starts, starts + row_size)
        return array.take(row_indices, 0)

    def verify_byte_ranges(self, starts: np.ndarray, stops: np.ndarray) -> None:
        """Verify the pages under each range [start, stop) of file offsets."""
        pages = starts >> PAGE_SHIFT
        last_pages = (stops - 1) >> PAGE_SHIFT
        unverified = []
        while (is_inside := pages <= last_pages).any():
            pages = pages[is_inside]
            last_pages = last_pages[is_inside]
            unverified.append(pages[self.page_states[pages] != PAGE_VERIFIED])
            pages += 1
        if any(map(len, unverified)):
            self._verify_pages(np.sort(np.concatenate(unverified)))

    def verify_pending_pages(self) -> None:
        if len(pages := np.flatnonzero(self.page_states == PAGE_PENDING)):
            self._verify_pages(pages)

    def verify_all_pages(self) -> None:
        """Verify every byte, whether or not it was verified before."""
        self._read_footer()
        self._verify_pages(np.arange(len(self.page_states)))

    def verify_length(self) -> None:
        """Raise if the file was truncated, because reading a lost page would kill the process."""
        try:
            status = os.stat(self._path)
        except OSError:
            return  # an unlinked file cannot be truncated
        if os.path.samestat(status, self._status) and status.st_size < self.size:
            raise create_damage_error(self.path, "it was truncated while it was open")

    def _read_footer(self) -> bytes:
        self.verify_length()
        end = self.size - _TRAILER.size
        self._request_bytes([0, max(0, self.size - _FOOTER_REQUEST_BYTES)], _FOOTER_REQUEST_BYTES)
        if end < len(MAGIC) or self._data[: len(MAGIC)] != MAGIC:
            raise create_damage_error(self.path, "it does not start with the streamhash signature")
        length, footer_hash = _TRAILER.unpack(self._data[end:])
        if length > end or xxh3_64_intdigest(self._data[end - length : end]) != footer_hash:
            raise create_damage_error(self.path, "it is truncated, or its footer fails its checksum")
        if self.digest not in ("", f"{footer_hash:016x}"):
            raise create_damage_error(self.path, "its digest differs from that in the manifest")
        return bytes(self._data[end - length : end])

    @cached_property
    def _footer(self) -> _Footer:
        footer_bytes = self._read_footer()
        footer: _Footer = json.loads(footer_bytes)
        validate_version(self.path, footer["version"], CONTAINER_VERSION)
        hash_count = -(-footer["size"] >> _CHECKSUM_SHIFTS[footer["version"]])
        if footer["size"] + 8 * hash_count + len(footer_bytes) + _TRAILER.size != self.size:
            raise create_damage_error(self.path, "its length differs from that in its footer")
        return footer

    def _request_bytes(self, offsets: Iterable[int], byte_count: int) -> None:
        """Start reading these ranges together. A page fault would wait, and read far more than they need."""
        if isinstance(mapping := self._data.obj, mmap.mmap):
            for offset in offsets:
                misalignment = offset % mmap.PAGESIZE
                mapping.madvise(mmap.MADV_WILLNEED, offset - misalignment, byte_count + misalignment)

    def _verify_pages(self, pages: np.ndarray) -> None:
        """`pages` are ascending indices of `page_states`, possibly repeated."""
        self.verify_length()
        size = self._footer["size"]
        shift = _CHECKSUM_SHIFTS[self._footer["version"]]
        hash_indices = pages >> (shift - PAGE_SHIFT)
        hash_indices = hash_indices[np.diff(hash_indices, prepend=-1) > 0]
        if len(hash_indices) <= _MAX_REQUESTED_PAGES:
            self._request_bytes(set(((size + 8 * hash_indices) & -mmap.PAGESIZE).tolist()), mmap.PAGESIZE)
            self._request_bytes((hash_indices << shift).tolist(), 1 << shift)
        expected_hashes = np.frombuffer(self._data, "<u8", -(-size >> shift), size)[hash_indices]
        data = self._data[:size]
        for offset, expected in zip((hash_indices << shift).data, expected_hashes.tolist(), strict=True):
            if xxh3_64_intdigest(data[offset : offset + (1 << shift)]) != expected:
                raise create_damage_error(self.path, f"the page at byte {offset:,} fails its checksum")
        self.page_states[pages] = PAGE_VERIFIED


def _map_file(path: str) -> tuple[os.stat_result, memoryview]:
    """Map a file without keeping its descriptor: an index can have more files than a process may open."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        status = os.fstat(descriptor)
        if not status.st_size:
            return status, memoryview(b"")
        return status, memoryview(mmap.mmap(descriptor, 0, prot=mmap.PROT_READ, trackfd=False))
    finally:
        os.close(descriptor)
