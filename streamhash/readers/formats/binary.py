"""Formats that are a header and raw numbers: .npy, .npz, safetensors, TEXMEX and big-ann-benchmarks."""

import mmap
import os
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import IO

import numpy as np

from streamhash.core.source import RowArray, get_bfloat16
from streamhash.errors import InputError
from streamhash.readers.formats.row_groups import TILE_BYTES, Region, RowGroupArray
from streamhash.readers.location import Location, check_still_exists, compute_file_digest, wrap_read_errors
from streamhash.runtime.memory import split_range

_DTYPE_BY_SUFFIX = {
    **{".fvecs": "<f4", ".ivecs": "<i4", ".bvecs": "u1"},
    **{".fbin": "<f4", ".ibin": "<i4", ".u8bin": "u1", ".i8bin": "i1", ".f16bin": "<f2"},
}


@dataclass
class MappedArray:
    """An array at a byte offset of a file. It holds no file descriptor, and pickles without its values."""

    path: str
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...] | None = None

    @cached_property
    def values(self) -> np.ndarray:
        check_still_exists(self.path)
        with wrap_read_errors(self.path), open(self.path, "rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
            return np.ndarray(self.shape, self.dtype, mapping, self.offset, self.strides)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.values[rows]

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in self.__dict__.items() if name != "values"}

    def get_change_token(self) -> object:
        return (self.path, self.offset, self.shape, self.dtype, self.strides), compute_file_digest(
            [self.path]
        )


def _map_array(
    path: str, offset: int, shape: tuple[int, ...], dtype: np.dtype, order: str = "C"
) -> MappedArray:
    required_size, size = offset + prod(shape) * dtype.itemsize, os.path.getsize(path)
    if size < required_size:
        raise InputError(
            f"{path} is truncated: it has {size:,} bytes, but an array of shape {shape} requires "
            f"{required_size:,}. Copy or export it again."
        )
    strides = tuple(dtype.itemsize * prod(shape[:axis]) for axis in range(len(shape)))
    return MappedArray(os.path.abspath(path), offset, shape, dtype, strides if order == "F" else None)


@dataclass
class _PickledArray:
    """A placeholder for an object array: unpickling it could execute code."""

    shape: tuple[int, ...]
    name: str
    dtype = np.dtype(np.void)

    def __getitem__(self, rows: slice) -> np.ndarray:
        raise InputError(
            f"{self.name} contains pickled objects, which are never loaded. "
            "Save it again after array.astype(str) or array.astype('float32')."
        )


def _read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype, str]:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran_order, dtype = read_header(file)
    return shape, dtype, "F" if is_fortran_order else "C"


def _map_npy(file: IO[bytes], location: Location) -> RowArray:
    shape, dtype, order = _read_npy_header(file)
    if dtype.hasobject:
        return _PickledArray(shape, str(location))
    return _map_array(location.path, file.tell(), shape, dtype, order)


def open_npy(location: Location) -> dict[str, RowArray]:
    with open(location.path, "rb") as file:
        return {"": _map_npy(file, location)}


class _CompressedMember(RowGroupArray):
    """A compressed .npy member of a ZIP archive. It is one row group, because deflate cannot seek."""

    def __init__(self, path: str, member: str, shape: tuple[int, ...], dtype: np.dtype, order: str) -> None:
        self._path, self._member, self.order = os.path.abspath(path), member, order
        super().__init__(shape, dtype, [0, shape[0]], TILE_BYTES)

    def decode_tiles(self, start: int, stop: int) -> Iterator[tuple[Region, np.ndarray]]:
        outer_size, *inner_shape = self.shape if self.order == "C" else self.shape[::-1]
        inner_bytes = prod(inner_shape) * self.dtype.itemsize
        with zipfile.ZipFile(self._path) as archive, archive.open(self._member) as stream:
            _read_npy_header(stream)
            for first, end in split_range(outer_size, max(1, TILE_BYTES // 4 // max(1, inner_bytes))):
                data = stream.read((end - first) * inner_bytes)
                tile = np.frombuffer(data, self.dtype).reshape(end - first, *inner_shape)
                outer = slice(first, end)
                yield ((outer,), tile) if self.order == "C" else ((slice(None), outer)[-tile.ndim :], tile.T)
            stream.read()  # zipfile verifies the CRC at the end of the member


def open_npz(location: Location) -> dict[str, RowArray]:
    arrays: dict[str, RowArray] = {}
    with open(location.path, "rb") as file, zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            name, suffix = os.path.splitext(member.filename)
            if suffix != ".npy":
                continue
            with archive.open(member) as stream:
                if member.compress_type == zipfile.ZIP_STORED:  # open() left `file` at the member's data
                    arrays[name] = _map_npy(file, Location(location.path, name))
                    continue
                shape, dtype, order = _read_npy_header(stream)
                if dtype.hasobject:
                    arrays[name] = _PickledArray(shape, f"{location.path}:{name}")
                else:
                    arrays[name] = _CompressedMember(
                        location.path, member.filename, shape or (1,), dtype, order
                    )
    if {"format", "shape", "data"} <= arrays.keys():
        from streamhash.readers.formats.sparse import open_sparse_npz

        return {"": open_sparse_npz(location.path, arrays)}
    return arrays


class _SafeTensor:
    def __init__(self, file: object, name: str) -> None:
        self._tensor = file.get_slice(name)  # type: ignore[attr-defined]
        self.shape = tuple(self._tensor.get_shape())
        is_readable = self.shape and prod(self.shape) and not self._tensor.get_dtype().startswith("F8")
        self.dtype = self._tensor[:1].dtype if is_readable else np.dtype(np.void)

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        return self._tensor[start:stop] if start < stop else np.empty((0, *self.shape[1:]), self.dtype)


def open_safetensors(location: Location) -> dict[str, RowArray]:
    from safetensors import safe_open

    get_bfloat16()  # safetensors looks the dtype up by name
    file = safe_open(location.path, framework="numpy")
    return {name: _SafeTensor(file, name) for name in file.offset_keys()}


@dataclass
class _TexmexArray:
    """Records that each begin with their dimension."""

    records: MappedArray
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        records = self.records[rows]
        for index in np.flatnonzero(records["dimension"] != self.shape[1])[:1]:
            raise InputError(
                f"{self.records.path}, row {(rows.start or 0) + index}: dimension "
                f"{records['dimension'][index]}, expected {self.shape[1]}. "
                "The file is corrupt or mixes dimensions."
            )
        return records["values"]


def _read_header(location: Location, layout: str) -> tuple[int, ...]:
    with open(location.path, "rb") as file:
        return struct.unpack(layout, file.read(struct.calcsize(layout)))


def open_texmex(location: Location) -> dict[str, RowArray]:
    dtype, size = np.dtype(_DTYPE_BY_SUFFIX[location.suffix]), os.path.getsize(location.path)
    (dimension,) = _read_header(location, "<i")
    if dimension <= 0 or size % (4 + dimension * dtype.itemsize):
        raise ValueError(f"{size:,} bytes is not a multiple of the size of a row of dimension {dimension:,}")
    record = np.dtype([("dimension", "<i4"), ("values", dtype, (dimension,))])
    records = _map_array(location.path, 0, (size // record.itemsize,), record)
    return {"": _TexmexArray(records, (*records.shape, dimension), dtype)}


def open_big_ann(location: Location) -> dict[str, RowArray]:
    dtype, shape = np.dtype(_DTYPE_BY_SUFFIX[location.suffix]), _read_header(location, "<II")
    array = _map_array(location.path, 8, shape, dtype)
    # A ground-truth .ibin file has distances after its neighbors.
    if location.suffix != ".ibin" and os.path.getsize(location.path) != 8 + prod(shape) * dtype.itemsize:
        raise ValueError(f"it is longer than the shape {shape} that its header states")
    return {"": array}
