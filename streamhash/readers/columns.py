"""Converts the `columns` argument to Columns."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from streamhash.core.columns import Columns
from streamhash.core.ids import IdColumn
from streamhash.errors import InputError
from streamhash.readers.arrays import ArrayLike, is_table
from streamhash.readers.location import Location, PathLike, parse_location
from streamhash.readers.names import DECLARED_ID_NAMES, normalize_name

if TYPE_CHECKING:
    from streamhash.readers.tables.parts import PartitionedTable

type ColumnInput = Columns | Mapping[str, ArrayLike] | ArrayLike | PathLike


def open_columns(columns: ColumnInput, row_count: int, ids: IdColumn | None = None) -> Columns | None:
    """Open a mapping, table or path. A table with an id column is joined on `ids`."""
    return open_columns_and_ids(columns, row_count, ids)[0]


def open_columns_and_ids(
    columns: ColumnInput, row_count: int, ids: IdColumn | None
) -> tuple[Columns | None, IdColumn | None]:
    """Like `open_columns`, and also return `ids`, or if that is None the table's column named id."""
    if isinstance(columns, Mapping) and not columns:
        return None, ids
    if isinstance(columns, Columns):
        _check_row_count(columns, row_count, "columns")
        return columns, ids
    from streamhash.readers.formats.table import is_unnamed
    from streamhash.readers.tables.columns import find_join_column, join_columns, select_kept_columns
    from streamhash.readers.tables.ids import JoinTarget, TableIds

    table, requested_names = _open_table(columns, row_count)
    target = JoinTarget(ids, row_count)
    is_mapping = isinstance(columns, Mapping)
    key = None if is_mapping and "id" not in table.schema.names else find_join_column(table, target)
    excluded = key if normalize_name(key or "") in DECLARED_ID_NAMES else None
    names = [
        name for name in requested_names or table.schema.names if name != excluded and not is_unnamed(name)
    ]
    result: Columns | None = select_kept_columns(
        table, names, is_required=is_mapping or bool(requested_names)
    )
    if key is not None:
        table_ids = TableIds(table, [key] * len(table.locations))
        if ids is None and len(table_ids) == row_count:
            ids = _check_not_row_numbers(table_ids, table.name)
        elif result is not None:
            result = join_columns(result, table_ids, target, table.name)
    _check_row_count(result, row_count, table.name)
    return result, ids


def _open_table(columns: ArrayLike, row_count: int) -> tuple[PartitionedTable, list[str] | None]:
    """Return the table, and the columns that the NAME of FILE:NAME selects."""
    from streamhash.readers.listing import list_files
    from streamhash.readers.tables.frames import convert_mapping, convert_to_table
    from streamhash.readers.tables.parts import PartitionedTable
    from streamhash.readers.tables.roles import select_columns

    if isinstance(columns, Mapping):
        return PartitionedTable(convert_mapping(columns, "columns", row_count), "columns"), None
    if is_table(columns):
        return PartitionedTable(convert_to_table(columns, "columns"), "columns"), None
    if not isinstance(columns, str | os.PathLike):
        raise InputError(f"columns must be a mapping, a table or a path, got {type(columns).__name__}.")
    location = parse_location(columns)
    files = list_files(Location(location.path), "columns")
    table = PartitionedTable(files, "columns", row_count=row_count, roots=[location])
    if not table.has_header or table.schema.names == [""]:
        raise InputError(f"{table.name} has no column names. Add a header, or pass columns={{name: values}}.")
    return table, None if location.name is None else select_columns(table, location.name)


def _check_row_count(columns: Columns | None, row_count: int, name: str) -> None:
    if columns is not None and len(columns) != row_count:
        raise InputError(
            f"{name} has {len(columns):,} rows; expected {row_count:,}. "
            "Pass one per vector, or add an id column."
        )


def _check_not_row_numbers(ids: IdColumn, name: str) -> IdColumn:
    """A permutation of 0, 1, 2... could be the rows' ids, or the row numbers to join on."""
    values = ids[:] if ids[:1].dtype != object else np.empty(0)
    row_numbers = np.arange(len(values))
    if not np.array_equal(values, row_numbers) and np.array_equal(np.sort(values), row_numbers):
        raise InputError(
            f"{name}: the id column is a permutation of the row numbers. "
            f"Pass it as ids if the table is in the order of the vectors, or pass ids=range({len(ids)}) to "
            "join on it."
        )
    return ids
