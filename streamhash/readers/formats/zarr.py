"""zarr arrays of version 2 or 3. The library reads a missing chunk as the fill value; here it is an error."""

import dataclasses
import os
import warnings
from itertools import pairwise, product

import numpy as np
import zarr

from streamhash.core.source import RowArray
from streamhash.errors import InputError
from streamhash.readers.formats.row_groups import ChunkedArray, Region, are_missing_chunks_allowed
from streamhash.readers.location import Location, check_still_exists, compute_file_digest, wrap_read_errors
from streamhash.readers.names import is_id_name, is_label_name


class CheckedZarr:
    """A zarr array whose reads, by slices or integers, detect missing chunks, also inside shards."""

    def __init__(self, array: zarr.Array, name: str, *, is_strict: bool = True) -> None:
        self._array = array
        self._name = name
        self._is_strict = is_strict
        self._is_checked = array.dtype.kind in "fiubUT" and not are_missing_chunks_allowed()
        root = getattr(array.store, "root", None)
        self.directory = os.path.join(root, array.path) if root else None

    def __getitem__(self, selection: tuple[slice | int, ...]) -> np.ndarray:
        with wrap_read_errors(self._name):
            values = np.asarray(self._array[selection])
            if self._is_checked and values.size:
                self._check_chunks(selection, values)
        return values

    def get_change_token(self) -> str:
        return compute_file_digest([self.directory]) if self.directory else str(self._array.store_path)

    def _check_chunks(self, selection: tuple[slice | int, ...], values: np.ndarray) -> None:
        """A chunk is missing if it equals the fill value, and changes when the fill value does."""
        array = self._array
        fill = array.fill_value or array.dtype.type()
        slices = [slice(index, index + 1) if isinstance(index, int) else index for index in selection]
        slices += [slice(None)] * (array.ndim - len(slices))
        axes = [np.arange(*index.indices(size)) for index, size in zip(slices, array.shape, strict=True)]
        values = values.reshape([len(axis) for axis in axes])
        chunk_ranges = [
            pairwise([*np.flatnonzero(np.diff(axis // size, prepend=-1)), len(axis)])
            for axis, size in zip(axes, array.chunks, strict=True)
        ]
        for ranges in product(*chunk_ranges):
            chunk = values[tuple(slice(*bounds) for bounds in ranges)]
            if all(np.all(part == fill if fill == fill else part != part) for part in (chunk[-1], chunk)):
                origin = tuple(int(axis[start]) for axis, (start, _) in zip(axes, ranges, strict=True))
                other_fill = array.dtype.type() if fill else array.dtype.type(1)
                metadata = dataclasses.replace(array.metadata, fill_value=other_fill)
                if zarr.Array(zarr.AsyncArray(metadata, array.store_path))[origin] == other_fill:
                    self._report_missing_chunk(origin, len(chunk))

    def _report_missing_chunk(self, origin: tuple[int, ...], row_count: int) -> None:
        array = self._array
        if self.directory:
            check_still_exists(self.directory)
        key = array.metadata.encode_chunk_key(
            tuple(np.floor_divide(origin, array.shards or array.chunks).tolist())
        )
        message = (
            f"{self._name}: the chunk with rows {origin[0]} to {origin[0] + row_count - 1} is missing "
            f"({key}). Finish writing or copying the store. "
            "If zarr omitted the chunk because it equals the fill value, set "
            "STREAMHASH_MISSING_CHUNKS=fill, or write with config={'write_empty_chunks': True}."
        )
        if self._is_strict:
            raise InputError(message)
        warnings.warn(f"{message} It was read as {array.fill_value!s}.", stacklevel=2)


class _ZarrArray(ChunkedArray):
    def __init__(self, array: zarr.Array, name: str, is_strict: bool) -> None:
        self._array = CheckedZarr(array, name, is_strict=is_strict)
        self.may_exceed_budget = self._array.directory is not None
        super().__init__(array.shape, array.dtype, array.chunks, name)

    def read_region(self, region: Region) -> np.ndarray:
        return self._array[region]

    def get_change_token(self) -> object:
        return self._array.get_change_token()


def wrap_zarr_array(array: zarr.Array, name: str) -> RowArray:
    """Return `array` as a RowArray. One of more than two dimensions is returned as is, to be rejected.

    zarr omits chunks that equal the fill value, which is normal for sorted labels and flags. A missing chunk
    of such an array is therefore a warning; for features and ids it is an error.
    """
    key = array.basename or os.path.splitext(os.path.basename(name.rstrip("/")))[0]
    is_attribute = is_label_name(key) or (array.ndim == 1 and bool(array.path) and not is_id_name(key))
    return _ZarrArray(array, name, not is_attribute) if array.ndim in (1, 2) else array


def open_zarr(location: Location) -> dict[str, RowArray]:
    path = location.to_absolute().path
    node = zarr.open(zarr.storage.ZipStore(path, mode="r") if location.suffix == ".zip" else path, mode="r")
    if isinstance(node, zarr.Array):
        return {"": wrap_zarr_array(node, location.path)}
    arrays = {name: item for name, item in node.members(max_depth=None) if isinstance(item, zarr.Array)}
    return {name: wrap_zarr_array(arrays[name], f"{location.path}:{name}") for name in sorted(arrays)}
