"""MATLAB files. Cell n of `data` is named data{n}, and field f of a struct data/f.

SciPy loads version 5, one variable at a time. Version 7.3 is HDF5 with every array transposed.
"""

import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import scipy.io
import scipy.sparse

from streamhash.core.source import RowArray
from streamhash.readers.formats.hdf5 import open_hdf5_file, wrap_dataset
from streamhash.readers.formats.row_groups import IN_MEMORY_FRACTION
from streamhash.readers.formats.sparse import SparseArray
from streamhash.readers.location import Location
from streamhash.runtime.memory import get_memory_budget
from streamhash.runtime.scratch_array import create_file_backed_array

if TYPE_CHECKING:
    import h5py

type _NamedArrays = Iterator[tuple[str, RowArray]]

_MAX_NAMED_CELLS = 64  # a longer cell array is a column, with one entry per row


def open_matlab(location: Location) -> dict[str, RowArray]:
    path = location.path
    if scipy.io.matlab.matfile_version(path)[0] == 2:
        items = [(name, item) for name, item in open_hdf5_file(path).items() if not name.startswith("#")]
        return dict(entry for name, item in items for entry in _list_hdf5_arrays(name, item, path))
    try:
        variables = [variable for variable in scipy.io.whosmat(path) if not variable[0].startswith("__")]
    except TypeError:  # whosmat cannot list a file that has an opaque object, such as a MATLAB string
        loaded = scipy.io.loadmat(path, spmatrix=False)
        return dict(entry for name, value in loaded.items() for entry in _list_loaded_arrays(name, value))
    arrays: dict[str, RowArray] = {}
    for name, shape, matlab_class in variables:
        if matlab_class in ("double", "single") or "int" in matlab_class:
            arrays[name] = _LazyMatrix(path, name, shape, np.dtype(matlab_class))
        else:
            arrays.update(_list_loaded_arrays(name, _load_variable(path, name)))
    return arrays


def _load_variable(path: str, name: str) -> np.ndarray:
    return scipy.io.loadmat(path, variable_names=[name], spmatrix=False)[name]


class _LazyMatrix:
    """A version 5 matrix. The first access loads all of it, and spills it if it is large."""

    def __init__(self, path: str, name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._location = Location(path, name).to_absolute()
        self._values: np.ndarray | None = None
        self._lock = threading.Lock()
        self.shape, self.dtype = shape, dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        with self._lock:
            if self._values is None:
                self._values = self._load_values()
        return self._values[rows].astype(self.dtype, copy=False)  # MATLAB stores small integers narrowed

    def _load_values(self) -> np.ndarray:
        values = _load_variable(self._location.path, str(self._location.name))
        if values.dtype.kind == "c":
            raise ValueError("it contains complex numbers")
        if values.nbytes <= get_memory_budget() * IN_MEMORY_FRACTION:
            return values
        spilled = create_file_backed_array(values.shape[::-1], values.dtype).T
        spilled[...] = values
        return spilled


def _list_loaded_arrays(name: str, value: np.ndarray) -> _NamedArrays:
    if scipy.sparse.issparse(value):
        yield name, SparseArray.from_scipy(value)
    elif type(value) is not np.ndarray:  # a function handle, an object, or the file's header
        return
    elif value.dtype.names:
        for field in value.dtype.names:
            yield from _list_loaded_arrays(
                f"{name}/{field}", value[field].item() if value.size == 1 else value[field]
            )
    elif value.dtype != object:
        yield name, np.strings.rstrip(value) if value.dtype.kind == "U" else value
    elif all(hasattr(cell, "shape") for cell in value.flat):
        cells = value.ravel("F").tolist()
        if len(cells) <= _MAX_NAMED_CELLS and any(min(cell.shape) > 1 for cell in cells):
            for number, cell in enumerate(cells, 1):
                yield from _list_loaded_arrays(f"{name}{{{number}}}", cell)
        elif all(isinstance(cell, np.ndarray) for cell in cells):
            entries = (
                "".join(cell.flat) if cell.dtype.kind == "U" else cell.ravel().tolist() for cell in cells
            )
            yield name, np.fromiter(entries, object)


def _list_hdf5_arrays(name: str, item: h5py.HLObject, path: str) -> _NamedArrays:
    matlab_class = item.attrs.get("MATLAB_class", b"")
    if "MATLAB_sparse" in item.attrs:
        data, indices, offsets = (
            item[key][:] if key in item else np.zeros(0) for key in ("data", "ir", "jc")
        )
        shape = (int(item.attrs["MATLAB_sparse"]), len(offsets) - 1)
        matrix = scipy.sparse.csc_array(
            (data, indices.astype(np.int64), offsets.astype(np.int64)), shape=shape
        )
        yield name, SparseArray.from_scipy(matrix)
    elif "MATLAB_empty" in item.attrs or "MATLAB_object_decode" in item.attrs:
        return
    elif hasattr(item, "items"):
        for field, member in item.items():
            yield from _list_hdf5_arrays(f"{name}/{field}", member, path)
    elif matlab_class == b"cell":
        first_cell = item.file[item[(0,) * item.ndim]]
        if item.size <= _MAX_NAMED_CELLS and min(getattr(first_cell, "shape", (2,))) > 1:
            for number, reference in enumerate(item[:].ravel(), 1):
                yield from _list_hdf5_arrays(f"{name}{{{number}}}", item.file[reference], path)
        else:
            yield name, _CellColumn(item)
    elif matlab_class == b"char":
        yield name, np.array([_decode_utf16(line).rstrip() for line in item[:].T], object)
    else:
        yield name, wrap_dataset(item, f"{path}:{name}", is_transposed=True)


def _decode_utf16(code_units: np.ndarray) -> str:
    return code_units.astype("<u2").tobytes().decode("utf-16-le")


class _CellColumn:
    """A version 7.3 cell array of strings or vectors. Each cell is a separate dataset."""

    dtype = np.dtype(object)

    def __init__(self, references: h5py.Dataset) -> None:
        self._references = references
        self.shape = (references.size,)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.fromiter(map(self._read_cell, self._references[:].ravel()[rows]), object)

    def _read_cell(self, reference: h5py.Reference) -> str | list[float]:
        cell = self._references.file[reference]
        values = np.zeros(0) if "MATLAB_empty" in cell.attrs else cell[:].ravel()
        return _decode_utf16(values) if cell.attrs.get("MATLAB_class") == b"char" else values.tolist()
