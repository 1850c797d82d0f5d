"""Presents the arrays of a container file, such as .npz or HDF5, as the columns of a table."""

import os

import numpy as np
import pyarrow as pa

from streamhash.core.source import RowArray, is_real_dtype
from streamhash.readers.formats.table import Table
from streamhash.readers.location import Location, wrap_read_errors
from streamhash.readers.names import is_label_name


class ArrayTable(Table):
    """The arrays that have `row_count` rows. A matrix is a column of lists, unless it has one column.

    If an array is `selected`, the others must be in its group or in the root: train/labels belongs to
    train/features, and test/labels does not.
    """

    def __init__(
        self, arrays: dict[str, RowArray], path: str, row_count: int, selected: str | None = None
    ) -> None:
        self.name, self.row_count = str(Location(path, selected)), row_count
        self._arrays = {}
        selected_group = (selected or "").rpartition("/")[0]
        for key, array in sorted(arrays.items(), key=lambda item: "/" in item[0]):
            group, _, base_name = key.rpartition("/")
            if selected is not None and group not in ("", selected_group):
                continue
            name = key if selected in (None, key) else base_name
            is_transposed = array.shape[1:] == (row_count,) and (
                array.shape[0] == 1 or key == selected or is_label_name(base_name)
            )
            if array.shape[:1] == (row_count,) or (key == selected and not array.shape):
                self._arrays[name] = array
            elif is_transposed:
                self._arrays[name] = array[:].T
        self.schema = pa.schema({name: _get_arrow_type(array) for name, array in self._arrays.items()})

    def read_values(self, name: str, start: int, stop: int) -> np.ndarray:
        with wrap_read_errors(self.name):
            values = np.asarray(self._arrays[name][start:stop])
        return values[:, 0] if values.shape[1:] == (1,) else values

    def read_columns(self, names: list[str], start: int, stop: int) -> pa.Table:
        columns: dict[str, object] = {}
        for name in names:
            values, data_type = self.read_values(name, start, stop), self.schema.field(name).type
            if data_type == pa.string():  # Arrow strings are valid UTF-8, which file names need not be
                columns[name] = [
                    os.fsencode(value).decode(errors="backslashreplace") for value in values.tolist()
                ]
            else:
                columns[name] = values.astype(
                    np.float32 if values.dtype.kind == "V" else values.dtype.newbyteorder("=")
                )
        return pa.table(columns)

    def open_vectors(self, names: list[str]) -> RowArray:
        return self._arrays[names[0]] if len(names) == 1 else super().open_vectors(names)


def _get_arrow_type(array: RowArray) -> pa.DataType:
    dtype = array.dtype
    if dtype.kind in "SUT" or (dtype.kind == "O" and all(isinstance(v, str | bytes) for v in array[:1].flat)):
        data_type = pa.string()
    elif is_real_dtype(dtype):
        data_type = pa.float32() if dtype.kind == "V" or dtype.itemsize > 8 else pa.from_numpy_dtype(dtype)
    else:
        data_type = (
            pa.from_numpy_dtype(dtype)
            if dtype.str[1:] in ("M8[D]", "M8[s]", "M8[ms]", "M8[us]", "M8[ns]")
            else pa.binary()
        )
    return data_type if array.shape[1:] in ((), (1,)) else pa.list_(data_type)
