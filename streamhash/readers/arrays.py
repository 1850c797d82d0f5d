"""Converts the array types of other libraries to RowArray, without loading those that are on disk."""

import mmap
import sys
from math import isnan
from typing import TYPE_CHECKING, Any

import numpy as np

from streamhash.core.source import RowArray, get_bfloat16
from streamhash.errors import InputError
from streamhash.readers.formats.binary import MappedArray
from streamhash.readers.formats.row_groups import ChunkedArray, Region

if TYPE_CHECKING:
    import dask.array

type ArrayLike = Any  # a caller's object of any library; this module finds out what it is


def get_library_name(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def is_table(value: object) -> bool:
    """Whether `value` is a data frame, an Arrow or Hugging Face table, or a list of records."""
    value_type = type(value)
    if value_type is list:
        return bool(value) and type(value[0]) is dict  # type: ignore[index]
    if get_library_name(value) in ("datasets", "dask"):
        return value_type.__name__ in ("Dataset", "DataFrame")
    is_arrow = any(hasattr(value_type, name) for name in ("__arrow_c_stream__", "collect_schema", "scanner"))
    return is_arrow and any(hasattr(value_type, name) for name in ("columns", "schema"))


def convert_to_row_array(value: ArrayLike, name: str) -> RowArray:
    library = get_library_name(value)
    if library == "dask" and hasattr(value, "chunks"):
        return _DaskArray(value, name) if value.ndim in (1, 2) else value
    if library in ("zarr", "h5py") and not hasattr(value, "shape"):
        raise InputError(f"{name} is a {library} group. Pass one of its arrays, or its path.")
    if library == "zarr":
        from streamhash.readers.formats.zarr import wrap_zarr_array

        return wrap_zarr_array(value, name)
    if library == "h5py":
        from streamhash.readers.formats.hdf5 import wrap_dataset

        return wrap_dataset(value, name)
    if library == "scipy" and hasattr(value, "tocsr"):
        from streamhash.readers.formats.sparse import SparseArray

        return SparseArray.from_scipy(value)
    if isinstance(value, np.memmap) and value.filename and value.mode == "r" and value.ndim == 2:
        root = value
        while isinstance(root.base, np.memmap):
            root = root.base
        if isinstance(root.base, mmap.mmap):
            offset = root.offset + value.ctypes.data - root.ctypes.data
            mapped = MappedArray(str(value.filename), offset, value.shape, value.dtype, value.strides)
            mapped.values = np.asarray(value)  # the caller's mapping remains valid if the file is replaced
            return mapped
    return convert_to_numpy(value, name)


def convert_to_numpy(value: ArrayLike, name: str) -> np.ndarray:
    """Convert an in-memory array, tensor or sequence. Masked values become NaN."""
    library = get_library_name(value)
    if library == "torch" and hasattr(value, "detach"):
        torch, tensor = sys.modules["torch"], value.detach().cpu().to_dense()
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(get_bfloat16())
        is_float8 = tensor.is_floating_point() and tensor.element_size() == 1
        return (tensor.float() if is_float8 else tensor).numpy(force=True)
    if library == "datasets":
        value = list(value)
    if isinstance(value, list | tuple) and value and get_library_name(value[0]) == "torch":
        value = [convert_to_numpy(row, name) for row in value]
    if "numpy.ma" in sys.modules and np.ma.is_masked(value):
        return value.astype(np.float64).filled(np.nan)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} is not an array of equally long rows: {error}") from error
    if array.dtype == object and not array.ndim:
        raise InputError(f"{name} must be an array or a path, got {type(value).__name__}.")
    return array


def convert_to_list(column: ArrayLike) -> list[object]:
    """Convert an Arrow array or a Polars Series."""
    return column.to_pylist() if hasattr(column, "to_pylist") else column.to_list()


def stack_rows(rows: np.ndarray, name: str) -> np.ndarray:
    """Convert a 1-D object array of vectors, such as a pandas column, to a matrix."""
    lengths = [len(row) if hasattr(row, "__len__") else 0 for row in rows]
    for row in np.flatnonzero(np.not_equal(lengths, lengths[0]))[:1]:
        raise InputError(
            f"{name}, row {row}: {lengths[row]} values, but row 0 has {lengths[0]}. Fix that row."
        )
    return convert_to_numpy(rows.tolist(), name)


class _DaskArray(ChunkedArray):
    def __init__(self, array: dask.array.Array, name: str) -> None:
        self._zarr_arrays: dict[int, Any] = {}
        if "zarr" in sys.modules:
            graph = {key: self._check_zarr_reads(node, name) for key, node in array.dask.items()}
            if self._zarr_arrays:
                array = type(array)(graph, array.name, array.chunks, meta=array._meta)
        if any(map(isnan, array.shape)):
            array = array.copy().compute_chunk_sizes()
        self._array = array
        super().__init__(array.shape, array.dtype, array.chunks, name)

    def _check_zarr_reads(self, node: Any, name: str) -> object:
        """Return a task graph node with each zarr array replaced by a CheckedZarr."""
        from dask.task_spec import DataNode, Task

        from streamhash.readers.formats.zarr import CheckedZarr

        if isinstance(node, sys.modules["zarr"].Array):
            return self._zarr_arrays.setdefault(id(node), CheckedZarr(node, name))
        if type(node) is DataNode:
            return DataNode(node.key, self._check_zarr_reads(node.value, name))
        if type(node) is Task and getattr(node.func, "__name__", "").startswith("getter"):
            arguments = (self._check_zarr_reads(argument, name) for argument in node.args)
            return Task(node.key, node.func, *arguments, **node.kwargs)
        return node

    def read_region(self, region: Region) -> np.ndarray:
        # This already runs inside a task, so the caller's default Client must not receive it.
        return convert_to_numpy(self._array[region].compute(scheduler="synchronous"), self.name)

    def get_change_token(self) -> object:
        return self._array.name + "".join(array.get_change_token() for array in self._zarr_arrays.values())
