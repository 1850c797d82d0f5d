"""Converts in-memory tables and mappings of columns to Table."""

from collections.abc import Iterable, Mapping
from itertools import chain

import numpy as np
import pyarrow as pa

from streamhash.errors import InputError
from streamhash.readers.arrays import ArrayLike, convert_to_numpy, get_library_name
from streamhash.readers.formats.arrow import HuggingFaceTable
from streamhash.readers.formats.table import MemoryTable, Table, collect_tables
from streamhash.readers.location import wrap_read_errors


def convert_to_table(value: ArrayLike, name: str) -> Table:
    """Convert a value for which `is_table` is true."""
    library = get_library_name(value)
    with wrap_read_errors(name):
        if library == "datasets":
            return HuggingFaceTable(value, name)
        if library in ("pandas", "dask"):
            return _convert_pandas(value.compute() if library == "dask" else value, name)
        if isinstance(value, list):
            keys = {key: None for record in value for key in record}
            return convert_mapping({key: [record.get(key) for record in value] for key in keys}, name)
        if hasattr(value, "scanner"):  # a pyarrow.dataset.Dataset
            value = value.scanner().to_reader()
        if isinstance(value, pa.RecordBatchReader):
            value = collect_tables(map(pa.table, chain([pa.Table.from_batches([], value.schema)], value)))
        return MemoryTable(pa.table(value.collect() if hasattr(value, "collect") else value), name)


def convert_mapping(columns: Mapping[str, ArrayLike], name: str, row_count: int = 1) -> Table:
    """Convert a mapping from name to values. A scalar is repeated `row_count` times."""
    arrays = {}
    for key, values in columns.items():
        if not isinstance(key, str) or not key or isinstance(values, Mapping | set):
            raise InputError(f"{name} must map names to sequences or scalars, got {key!r}: {values!r:.60}.")
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            values = [values] * row_count
        try:
            arrays[key] = _convert_column(values)
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise InputError(
                f"{name}[{key!r}] must have one value per row, all of one type: {error}."
            ) from error
    if len(set(map(len, arrays.values()))) > 1:
        lengths = ", ".join(f"{key} has {len(array):,}" for key, array in arrays.items())
        raise InputError(f"{name} must all have one value per row: {lengths}.")
    return MemoryTable(pa.table(arrays), name)


def _convert_column(values: ArrayLike) -> pa.Array | pa.ChunkedArray:
    library = get_library_name(values)
    if library in ("pyarrow", "polars"):
        return pa.chunked_array(
            values if library == "polars" or isinstance(values, pa.ChunkedArray) else [values]
        )
    if library in ("torch", "dask", "zarr", "h5py"):
        values = convert_to_numpy(values, "columns")
    elif library not in ("numpy", "pandas"):
        values = list(values)
    if isinstance(values, np.ndarray) and values.dtype.kind != "O":
        values = values.astype(
            np.float32 if values.dtype.kind == "V" else values.dtype.newbyteorder("="), copy=False
        )
        return pa.array(values.tolist() if values.ndim > 1 or values.dtype.kind == "T" else values)
    try:
        return pa.array(values, from_pandas=True)
    except pa.ArrowException:  # tensors, or arrays that differ in dtype
        return pa.array(
            [value.tolist() if hasattr(value, "tolist") else value for value in values], from_pandas=True
        )


def _convert_pandas(frame: ArrayLike, name: str) -> Table:
    is_default_index = frame.index.name is None and np.array_equal(frame.index, np.arange(len(frame)))
    columns = [(str(key), values) for key, values in frame.items()]
    index_name = None
    for level in range(0 if is_default_index else frame.index.nlevels):
        level_name = str(frame.index.names[level] or f"__index_level_{level}__")
        if level_name not in dict(columns):
            columns.append((level_name, frame.index.get_level_values(level)))
        index_name = index_name or level_name
    arrays = []
    for _, values in columns:
        try:
            arrays.append(_convert_column(values))
        except pa.ArrowException, TypeError, ValueError, OverflowError:
            # Mixed or arbitrary objects. The opaque type is reported when the column is used or dropped.
            arrays.append(pa.nulls(len(frame), pa.binary()))
    table = MemoryTable(pa.table(arrays, [key for key, _ in columns]), name)
    table.index_name = index_name
    return table
