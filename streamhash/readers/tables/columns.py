"""The metadata columns of a table: which can be kept, and joins by id."""

import warnings
from collections.abc import Collection
from functools import cached_property

import numpy as np
import pyarrow as pa

from streamhash.core.columns import RESERVED_COLUMN_NAMES, Columns
from streamhash.errors import InputError
from streamhash.readers.formats.table import collect_tables, get_column_type, is_string, is_unnamed
from streamhash.readers.names import DECLARED_ID_NAMES, ID_NAMES, find_name
from streamhash.readers.tables.ids import JoinTarget, TableIds, compute_column_keys
from streamhash.readers.tables.parts import PartitionedTable
from streamhash.readers.tables.roles import is_key, list_scalar_columns
from streamhash.runtime.memory import split_range

_BLOCK_ROWS = 1 << 16


class FileColumns(Columns):
    def __init__(self, table: PartitionedTable, schema: pa.Schema) -> None:
        self._table = table
        self.schema = schema

    def __len__(self) -> int:
        return self._table.row_count

    def read(self, start: int, stop: int) -> pa.Table:
        return self._table.read(self.schema, start, stop)


class _JoinedColumns(Columns):
    """Row i is row `row_indices[i]` of `columns`, or null if that is -1."""

    def __init__(self, columns: Columns, row_indices: np.ndarray) -> None:
        self._columns, self._row_indices = columns, row_indices
        self.schema = columns.schema

    def __len__(self) -> int:
        return len(self._row_indices)

    def __reduce__(self) -> tuple[object, ...]:
        return _JoinedColumns, (self._columns, self._row_indices)

    @cached_property
    def _table(self) -> pa.Table:
        return collect_tables(
            self._columns.read(*bounds) for bounds in split_range(len(self._columns), _BLOCK_ROWS)
        )

    def read(self, start: int, stop: int) -> pa.Table:
        # Table.take would first concatenate every chunk in memory, so take from one block at a time.
        indices = self._row_indices[start:stop]
        rows, inverse = np.unique(indices, return_inverse=True)
        blocks = [
            pa.table(
                [pa.nulls(int(rows[:1].tolist() == [-1]), field.type) for field in self.schema], self.schema
            )
        ]
        for first, end in split_range(len(self._table), _BLOCK_ROWS):
            if len(selected := rows[slice(*np.searchsorted(rows, [first, end]))]):
                blocks.append(self._table[first:end].take(selected - first))
        return pa.concat_tables(blocks).take(inverse)


def select_kept_columns(
    table: PartitionedTable,
    names: Collection[str],
    *,
    is_required: bool = False,
    silent_names: Collection[str] = (),
) -> FileColumns | None:
    """Return the columns `names` in their stored types. One that cannot be kept is a warning or an error."""
    fields = {}
    for field in map(table.schema.field, names):
        name = field.name
        if name in table.conflicts:
            raise InputError(f"{table.conflicts[name]} Or pass columns= with the names to keep.")
        if (data_type := get_column_type(field.type)) is not None and name not in RESERVED_COLUMN_NAMES:
            fields[name] = data_type
            _warn_about_invalid_numbers(table, field)
        elif name not in silent_names:
            reason = (
                f"the name is reserved; rename it or pass it as {name.rstrip('s')}s="
                if data_type
                else f"its type is {field.type}"
            )
            message = f"{table.name}: column {name!r} cannot be kept, because {reason}."
            if is_required:
                raise InputError(
                    f"{message} Use Booleans, numbers, strings, dates, timestamps or lists of strings."
                )
            warnings.warn(message, stacklevel=2)
    return FileColumns(table, pa.schema(fields)) if fields else None


def _warn_about_invalid_numbers(table: PartitionedTable, field: pa.Field) -> None:
    part = table.get_part(0)
    if (
        table.is_text
        and is_string(field.type)
        and field.name in part.schema.names
        and part.is_numeric(field.name)
    ):
        try:
            part.read(pa.schema({field.name: pa.float64()}), 0, min(part.row_count, _BLOCK_ROWS))
        except InputError as error:
            warnings.warn(f"{error} Column {field.name!r} is kept as text.", stacklevel=2)


def find_join_column(table: PartitionedTable, target: JoinTarget) -> str | None:
    """Return the column named id, or else a conventional key column whose values are the rows' ids."""
    names = list_scalar_columns(table)
    if (declared := find_name(names, DECLARED_ID_NAMES)) is not None or not target.has_ids:
        return declared
    named = find_name(names, ID_NAMES)
    for name in (
        table.index_name,
        named,
        *(find_name(names, [expected]) for expected in ID_NAMES),
        *names[:1],
    ):
        if name is None or name not in names:
            continue
        # Row numbers and ranks are often among integer ids by chance.
        is_plausible = is_string(table.schema.field(name).type) or name.lower().endswith(("id", "sku", "key"))
        is_plausible |= name == table.index_name and not is_unnamed(name)
        if is_plausible and is_key(table, name) and target.compute_overlap(table.sample_strings(name)) > 0.5:
            return name
    return named if table.row_count != target.row_count else None


def join_columns(columns: Columns, ids: TableIds, target: JoinTarget, name: str) -> Columns:
    if (matches := target.match_keys(compute_column_keys(ids), name, "columns")) is None:
        return columns
    target_rows, table_rows = matches
    for index in np.flatnonzero(np.diff(target_rows) == 0)[:1]:
        row = int(table_rows[index + 1])
        raise InputError(
            f"{name}, row {row}: the id {ids[row : row + 1].tolist()[0]!r} repeats. Keep one row per id."
        )
    row_indices = np.full(target.row_count, -1)
    row_indices[target_rows] = table_rows
    return _JoinedColumns(columns, row_indices)


class MergedColumns(Columns):
    """The columns of several inputs side by side. Of equal names, the last input's is kept."""

    def __init__(self, inputs: list[Columns]) -> None:
        self._inputs = inputs
        self.schema = pa.schema({field.name: field.type for columns in inputs for field in columns.schema})

    def __len__(self) -> int:
        return len(self._inputs[0])

    def read(self, start: int, stop: int) -> pa.Table:
        tables = [columns.read(start, stop) for columns in self._inputs]
        return pa.table({name: table[name] for table in tables for name in table.column_names})
