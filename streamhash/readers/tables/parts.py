"""The rows of several files as one table, with columns matched by name and few files open at a time."""

import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from streamhash.core.ids import parse_ids
from streamhash.core.source import RowArray
from streamhash.errors import InputError
from streamhash.readers.formats.row_groups import IN_MEMORY_FRACTION, split_by_offsets
from streamhash.readers.formats.table import Table, get_column_type
from streamhash.readers.location import Location, check_still_exists, compute_file_digest
from streamhash.readers.names import Role
from streamhash.readers.open import OpenedTable, open_table
from streamhash.runtime.memory import get_memory_budget

_MAX_OPEN_PARTS = 4  # each may hold a file descriptor and decoded row groups
_HIVE_SEGMENT = re.compile(r"(?:^|/)([^/=]+)=([^/]*)(?=/)")


class PartitionedTable(Table):
    """Pickles as the locations of its parts, and reopens them on first use.

    `select` is called once per non-empty part, and returns the names of the columns of interest in it.
    `roots` are the directories or globs that `parts` were listed from.
    """

    def __init__(
        self,
        parts: Sequence[Location] | Table,
        role: Role,
        select: Callable[[Table, str | None], list[str]] = lambda table, selector: [],
        *,
        row_count: int | None = None,
        queries: bool = False,
        roots: Sequence[Location] = (),
    ) -> None:
        self._role = role
        self._memory_table = parts if isinstance(parts, Table) else None
        self.locations: list[Location] = []
        self.offsets = [0]
        self.schemas: list[pa.Schema] = []
        self.selected_names: list[list[str]] = []
        self._is_unpickled = False
        self._open_parts: dict[int, Table] = {}
        self._parsed_parts: dict[int, Table] = {}  # small text files, which are slow to parse again
        self._parsed_byte_count = 0
        self._vectors: dict[int, RowArray] = {}
        self._lock = threading.RLock()
        locations = [Location("")] if isinstance(parts, Table) else parts
        for location in locations:
            if self._memory_table is None:
                table, selector = open_table(
                    location, role, row_count if len(locations) == 1 else None, queries=queries
                )
            else:
                table, selector = self._memory_table, None
            if table.row_count or (location is locations[-1] and not self.locations):
                self._append_part(Location(location.path, selector or None), table, select(table, selector))
        self.row_count = self.offsets[-1]
        if len(locations) > 1:
            self.name = f"{self.name} and {len(locations) - 1} more files"
        self._constants = _parse_hive_partitions([location.path for location in self.locations], roots)
        self.conflicts: dict[str, str] = {}  # the error message for each column whose types cannot be unified
        self.schema = self._unify_schemas()

    def _append_part(self, location: Location, table: Table, selected_names: list[str]) -> None:
        if not self.locations:
            self.name, self.index_name = table.name, table.index_name
            self.is_text, self.has_header = table.is_text, table.has_header
            self._open_parts[0] = table
        if table.memory_size is not None:
            self._parsed_byte_count += table.memory_size
            if self._parsed_byte_count <= get_memory_budget() * IN_MEMORY_FRACTION:
                self._parsed_parts[len(self.locations)] = table
        if table.index_name != self.index_name:
            self.index_name = None
        self.locations.append(location.to_absolute())
        self.offsets.append(self.offsets[-1] + table.row_count)
        # Equal values share one object, which keeps the pickle of thousands of parts small.
        for values, value in ((self.schemas, table.schema), (self.selected_names, selected_names)):
            values.append(values[-1] if values and values[-1] == value else value)

    def _unify_schemas(self) -> pa.Schema:
        types: dict[str, dict[pa.DataType, str]] = {}
        for index, schema in enumerate(self.schemas):
            for field in schema if not index or schema is not self.schemas[index - 1] else ():
                types.setdefault(field.name, {}).setdefault(field.type, self.locations[index].path)
        fields = {name: values.type for name, values in self._constants.items()}
        for name, paths in types.items():
            schemas = [pa.schema({name: get_column_type(data_type) or data_type}) for data_type in paths]
            try:
                unified = pa.unify_schemas(schemas, promote_options="permissive")
                fields[name] = unified[0].type if len(paths) > 1 else next(iter(paths))
            except pa.ArrowException:
                fields[name] = pa.string()
                if not self.is_text:
                    examples = ", ".join(f"{data_type} in {path}" for data_type, path in paths.items())
                    self.conflicts[name] = f"Column {name!r} has conflicting types: {examples}. Convert one."
        return pa.schema({name: fields[name] for name in [*types, *fields]})

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_open_parts": {}, "_parsed_parts": {}, "_vectors": {}, "_lock": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state, _lock=threading.RLock(), _is_unpickled=True)

    def get_part(self, index: int) -> Table:
        if self._memory_table is not None:
            return self._memory_table
        with self._lock:
            table = self._open_parts.pop(index, None) or self._parsed_parts.get(index)
            self._open_parts[index] = table = table or self._reopen_part(index)
            if len(self._open_parts) > _MAX_OPEN_PARTS:
                self._vectors.pop(oldest := next(iter(self._open_parts)), None)
                del self._open_parts[oldest]
            return table

    def get_vectors(self, index: int) -> RowArray:
        """Return the selected columns of a part as a matrix."""
        with self._lock:
            table = self.get_part(index)
            if index not in self._vectors:
                self._vectors[index] = table.open_vectors(self.selected_names[index])
            return self._vectors[index]

    def _reopen_part(self, index: int) -> Table:
        location, row_count = self.locations[index], self.offsets[index + 1] - self.offsets[index]
        check_still_exists(location.path)
        if self._is_unpickled and self.is_text:
            table = _open_cached(location, self._role, compute_file_digest([location.path])).table
        else:
            table = open_table(location, self._role, row_count).table
        if table.row_count != row_count or table.schema != self.schemas[index]:
            raise InputError(f"{location} changed while it was being read. Run again when it is complete.")
        return table

    def iter_parts(self, start: int, stop: int) -> Iterator[tuple[int, Table, int, int]]:
        """Yield (part index, part, start, stop) for the parts that rows [start, stop) intersect."""
        for index, first, end in split_by_offsets(self.offsets, start, stop):
            yield index, self.get_part(index), first, end

    def read(self, schema: pa.Schema, start: int, stop: int) -> pa.Table:
        tables = [pa.Table.from_batches([], schema)]
        for index, part, first, end in self.iter_parts(start, stop):
            table = part.read(schema, first, end)
            for name in self._constants.keys() & set(schema.names) - set(part.schema.names):
                values = pa.repeat(self._constants[name][index], end - first)
                table = table.set_column(
                    schema.get_field_index(name), schema.field(name), values.cast(schema.field(name).type)
                )
            tables.append(table)
        return pa.concat_tables(tables)

    def read_columns(self, names: list[str], start: int, stop: int) -> pa.Table:
        return self.read(pa.schema(map(self.schema.field, names)), start, stop)

    def read_values(self, name: str, start: int, stop: int) -> np.ndarray:
        blocks = [
            part.read_values(name, first, end)
            if name in part.schema.names
            else np.full(
                end - first, self._constants[name][index].as_py() if name in self._constants else None, object
            )
            for index, part, first, end in self.iter_parts(start, stop)
        ]
        is_uniform = len({block.dtype for block in blocks}) == 1
        return np.concatenate(blocks, dtype=None if is_uniform else object) if blocks else np.empty(0, object)

    def describe_row(self, row: int) -> str:
        _, part, first, _ = next(self.iter_parts(row, row + 1))
        return part.describe_row(first)


@lru_cache(maxsize=_MAX_OPEN_PARTS)
def _open_cached(location: Location, role: Role, file_digest: str) -> OpenedTable:
    """A Dask worker unpickles a table for each map, and must not parse a text file each time."""
    return open_table(location, role)


def _parse_hive_partitions(paths: list[str], roots: Sequence[Location]) -> dict[str, pa.Array]:
    """Return the columns encoded in directory names, such as label=cat, below the paths that were passed."""
    prefixes = [re.sub(r"[^/]*[*?[].*", "", root.to_absolute().path) for root in roots]
    root_length = len(os.path.commonpath(prefixes)) if prefixes else None
    segments = [dict(_HIVE_SEGMENT.findall(path[root_length:])) for path in paths if prefixes]
    columns = {}
    for name in {name: None for values in segments for name in values}:
        words = [
            unquote(values.get(name, "")).replace("__HIVE_DEFAULT_PARTITION__", "") or None
            for values in segments
        ]
        is_integer = parse_ids(list(filter(None, words)), None, name).dtype != object
        columns[unquote(name)] = pa.array(words, pa.string()).cast(pa.int64() if is_integer else pa.string())
    return columns
