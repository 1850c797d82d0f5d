"""HDF5 datasets. The library reads absent data as the fill value, so completeness is checked first."""

import os
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from streamhash.core.source import RowArray
from streamhash.errors import InputError, import_extra
from streamhash.readers.formats.row_groups import ChunkedArray, Region, are_missing_chunks_allowed
from streamhash.readers.location import Location, check_still_exists, compute_file_digest, wrap_read_errors

if TYPE_CHECKING:
    import h5py


def open_hdf5_file(path: str) -> h5py.File:
    return import_extra("h5py", "hdf5").File(path, "r")


class _Hdf5Array(ChunkedArray):
    def __init__(self, dataset: h5py.Dataset, name: str, is_transposed: bool) -> None:
        self._dataset: h5py.Dataset | None = dataset
        self._location = Location(os.path.abspath(dataset.file.filename), dataset.name)
        self._is_transposed = is_transposed
        self._is_contiguous = dataset.chunks is None and not is_transposed
        self._is_verified = are_missing_chunks_allowed()
        self.order = "F" if is_transposed else "C"
        axes = slice(None, None, -1 if is_transposed else 1)
        shape = dataset.shape[axes]
        chunks = dataset.chunks[axes] if dataset.chunks else [max(1, size) for size in (1024, *shape[1:])]
        super().__init__(shape, dataset.dtype, chunks, name)

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_dataset": None}

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.read_region((rows,)) if self._is_contiguous else super().__getitem__(rows)

    def get_change_token(self) -> object:
        return self._location.name, compute_file_digest([self._location.path])

    def read_region(self, region: Region) -> np.ndarray:
        with wrap_read_errors(self.name):
            if self._dataset is None:
                check_still_exists(self._location.path)
                self._dataset = open_hdf5_file(self._location.path)[self._location.name]
            if not self._is_verified and (problem := _find_missing_data(self._dataset)):
                raise InputError(
                    f"{self.name}: {problem}. Finish writing or copying it, or set "
                    "STREAMHASH_MISSING_CHUNKS=fill to read the fill value."
                )
            self._is_verified = True
            return self._dataset[region[::-1]].T if self._is_transposed else self._dataset[region]


def _find_missing_data(dataset: h5py.Dataset) -> str | None:
    """Describe the part of `dataset` that was never written, or return None."""
    if dataset.is_virtual:
        return _find_missing_source(dataset)
    if dataset.chunks:
        chunk_count = prod(
            -(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True)
        )
        missing_count = chunk_count - dataset.id.get_num_chunks()
        return f"{missing_count:,} of its chunks were never written" if missing_count else None
    for path, offset, size in dataset.external or ():
        if os.path.getsize(path) < offset + min(size, dataset.nbytes):
            return f"its external file {path} is truncated"
    return "it was never written" if dataset.size and not dataset.id.get_storage_size() else None


def _find_missing_source(dataset: h5py.Dataset) -> str | None:
    own_path, mapped_count = dataset.file.filename, 0
    for mapping in dataset.virtual_sources():
        paths = [os.path.join(os.path.dirname(own_path), mapping.file_name), mapping.file_name]
        paths.append(os.path.join(os.path.dirname(own_path), os.path.basename(mapping.file_name)))
        path = own_path if mapping.file_name == "." else next(filter(os.path.isfile, paths), None)
        source = None if path is None else open_hdf5_file(path).get(mapping.dset_name)
        description = f"its source {mapping.file_name}:{mapping.dset_name}"
        if source is None:
            return f"{description} is missing"
        if source.size < mapping.vspace.get_select_npoints():
            return f"{description} is smaller than its mapping"
        if problem := _find_missing_data(source):
            return f"in {description}, {problem}"
        mapped_count += mapping.vspace.get_select_npoints()
    return f"{dataset.size - mapped_count:,} values have no source" if mapped_count < dataset.size else None


def wrap_dataset(dataset: h5py.Dataset, name: str, is_transposed: bool = False) -> RowArray:
    """Return `dataset` as a RowArray. One of more than two dimensions is returned as is, to be rejected."""
    return _Hdf5Array(dataset, name, is_transposed) if dataset.ndim in (1, 2) else dataset


def open_hdf5(location: Location) -> dict[str, RowArray]:
    file = open_hdf5_file(location.path)
    names: list[str] = []
    file.visit_links(names.append)
    requested = (location.name or "").strip("/")
    datasets: dict[h5py.Dataset, str] = {}  # a dataset with several links is listed once
    for name in filter(None, [requested, *names]):
        if getattr(item := file.get(name), "shape", None) is not None:
            datasets.setdefault(item, name)
        elif item is None and name in names and requested in ("", name):
            raise InputError(f"{location.path}:{name} is a link whose target is missing. Restore the target.")
    return {name: wrap_dataset(file[name], f"{location.path}:{name}") for name in sorted(datasets.values())}
