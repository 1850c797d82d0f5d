"""Converts the `ids` argument to an IdColumn."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from streamhash.core.ids import IdColumn, validate_ids
from streamhash.errors import InputError
from streamhash.limits import MAX_ROWS
from streamhash.readers.arrays import (
    ArrayLike,
    convert_to_numpy,
    convert_to_row_array,
    get_library_name,
    is_table,
)
from streamhash.readers.location import PathLike, parse_location
from streamhash.readers.names import suggest_header

type Ids = Iterable[int] | Iterable[str] | int | ArrayLike | PathLike

_MAX_MATERIALIZED_RANGE = 1 << 20


def open_ids(ids: Ids, row_count: int | None = None, id_type: type | None = None) -> IdColumn:
    """Open the ids of new rows. A str or PathLike is always a path.

    Ids in a text file take `id_type`. Without one, they are integers if all of them round-trip.
    """
    name, advice = "ids", ""
    if isinstance(ids, str | os.PathLike):
        from streamhash.readers.listing import list_files
        from streamhash.readers.tables.ids import open_id_files

        try:
            location = parse_location(ids)
        except InputError as error:
            raise InputError(f"{error} If it is one id, put it in a list.") from error
        column: IdColumn = open_id_files(list_files(location, "ids"), row_count)[0]
        name, advice = str(location), suggest_header("id", len(column) - (row_count or 0))
    else:
        column = _convert_ids(ids)
    if row_count is not None and len(column) != row_count:
        raise InputError(
            f"{name}: {len(column):,} ids for {row_count:,} rows. Pass one id per row, in order.{advice}"
        )
    return column.convert_type(id_type) if hasattr(column, "convert_type") else column


def open_id_values(ids: Ids, id_type: type | None = None) -> IdColumn:
    """Open the ids of existing rows. A str is always one id; only a PathLike is a file."""
    return open_ids([ids] if isinstance(ids, str) else ids, None, id_type)


def read_id_stream(stream: BinaryIO, id_type: type | None, name: str = "stdin") -> np.ndarray:
    """Read ids from a pipe, by the rules for a .txt file."""
    with tempfile.NamedTemporaryFile(suffix=".txt") as file:
        shutil.copyfileobj(stream, file)
        file.flush()
        try:
            return open_ids(file.name, None, id_type)[:]
        except InputError as error:
            raise InputError(str(error).replace(file.name, name)) from error


def _convert_ids(ids: ArrayLike) -> IdColumn:
    if isinstance(ids, range):
        if ids[MAX_ROWS:]:
            raise InputError(f"ids={ids!r} exceeds the limit of {MAX_ROWS:,} rows.")
        validate_ids([*ids[:1], *ids[-1:]], f"ids={ids!r}")
        return _RangeIds(ids) if len(ids) > _MAX_MATERIALIZED_RANGE else _RangeIds(ids)[:]
    library = get_library_name(ids)
    if library == "streamhash":
        return ids
    if library in ("dask", "zarr", "h5py", "pyarrow") or (
        library not in ("numpy", "builtins") and is_table(ids)
    ):
        from streamhash.readers.formats.array_table import ArrayTable
        from streamhash.readers.tables.frames import convert_mapping, convert_to_table
        from streamhash.readers.tables.ids import open_id_files

        if library == "pyarrow" or is_table(ids):
            return open_id_files(
                convert_to_table(ids, "ids") if is_table(ids) else convert_mapping({"id": ids}, "ids")
            )[0][:]
        array = convert_to_row_array(ids, "ids")
        if array.shape[1:] in ((), (1,)):
            return open_id_files(ArrayTable({"id": array}, "ids", array.shape[0]))[0]
    if not hasattr(ids, "__array__"):
        return validate_ids(
            list(ids) if isinstance(ids, Iterable) and not isinstance(ids, bytes) else [ids], "ids"
        )
    values = np.asarray(ids) if type(ids) is np.ndarray or np.isscalar(ids) else convert_to_numpy(ids, "ids")
    if values.ndim > 2 or (values.ndim == 2 and 1 not in values.shape):
        raise InputError(f"ids has shape {values.shape}; expected one id per row.")
    return validate_ids(values.reshape(-1), "ids")


@dataclass(frozen=True)
class _RangeIds:
    values: range

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice) -> np.ndarray:
        selected = self.values[rows]
        return np.fromiter(selected[:1], np.int64) + selected.step * np.arange(len(selected))
