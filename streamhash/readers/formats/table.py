"""Table: named columns with an Arrow schema. Every file format and in-memory table is read through it."""

import json
import mmap
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamhash.core.source import RowArray
from streamhash.errors import InputError
from streamhash.io.disk import translate_os_errors
from streamhash.readers.formats.row_groups import IN_MEMORY_FRACTION
from streamhash.readers.location import wrap_read_errors
from streamhash.readers.names import UNNAMED_COLUMN
from streamhash.runtime.memory import get_memory_budget, split_range
from streamhash.runtime.scratch_array import create_temporary_file, get_scratch_root

SAMPLE_ROWS = 200
_PARSED_VALUES = 1 << 17
_STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())


def is_string(data_type: pa.DataType) -> bool:
    return data_type in _STRING_TYPES


def is_number(data_type: pa.DataType) -> bool:
    return pa.types.is_floating(data_type) or pa.types.is_integer(data_type) or data_type == pa.bool_()


def is_list(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_number_list(data_type: pa.DataType) -> bool:
    return is_list(data_type) and is_number(data_type.value_type)


def get_column_type(data_type: pa.DataType) -> pa.DataType | None:
    """Return the type in which an index keeps a column of `data_type`, or None if it cannot."""
    if is_number(data_type) or data_type == pa.null():
        return pa.float32() if data_type == pa.float16() else data_type
    if is_string(data_type):
        return pa.string()
    if pa.types.is_date(data_type):
        return pa.date32()
    if pa.types.is_timestamp(data_type):
        return pa.timestamp("us", data_type.tz)
    if is_list(data_type) and (is_string(data_type.value_type) or data_type.value_type == pa.null()):
        return pa.list_(pa.string())
    return None


class Table(ABC):
    name: str
    row_count: int
    schema: pa.Schema
    index_name: str | None = None  # the column that holds a pandas index
    is_text = False  # whether read_columns returns the strings of a text file, whatever the schema's types
    has_header = True
    memory_size: int | None = None  # estimated bytes, if it was read whole and holds no file descriptor

    @abstractmethod
    def read_columns(self, names: list[str], start: int, stop: int) -> pa.Table:
        """Return rows [start, stop) of the columns `names`."""

    def read(self, schema: pa.Schema, start: int, stop: int) -> pa.Table:
        """Return rows [start, stop) converted to `schema`. A column that this table lacks is null."""
        names = set(self.schema.names)
        with wrap_read_errors(self.name):
            table = self.read_columns([name for name in schema.names if name in names], start, stop)
            columns = [
                self.convert_column(table[field.name], field, start)
                if field.name in names
                else pa.nulls(stop - start, field.type)
                for field in schema
            ]
        return pa.table(columns, schema=schema)

    def convert_column(self, column: pa.ChunkedArray, field: pa.Field, first_row: int) -> pa.ChunkedArray:
        return column.cast(options=pc.CastOptions(field.type, allow_time_truncate=True))

    def read_values(self, name: str, start: int, stop: int) -> np.ndarray:
        """Return rows [start, stop) of one column in NumPy. Strings, lists and nulls are Python objects."""
        with wrap_read_errors(self.name):
            column = self.read_columns([name], start, min(stop, self.row_count))[0]
            if is_number(column.type) and not column.null_count:
                return column.to_numpy()
            return np.fromiter(column.to_pylist(), object, len(column))

    def sample_strings(self, name: str) -> list[str]:
        """Return the non-empty values among the first SAMPLE_ROWS rows of a column, as text."""
        values = self.read_values(name, 0, SAMPLE_ROWS).tolist()
        return [str(value) for value in values if value is not None and value != ""]

    def is_numeric(self, name: str) -> bool:
        return is_number(self.schema.field(name).type)

    def open_vectors(self, names: list[str]) -> RowArray:
        """Return one column of vectors, or several scalar columns side by side, as a matrix."""
        return TableVectors(self, names)

    def describe_row(self, row: int) -> str:
        return f"{self.name}, row {row}"


class TableVectors:
    """The RowArray of a table's vector columns."""

    def __init__(self, table: Table, names: list[str]) -> None:
        self._table, self._names = table, names
        types = [table.schema.field(name).type for name in names]
        self._is_scalar = len(names) > 1 or table.is_numeric(names[0])
        self._is_text_list = not self._is_scalar and is_string(types[0])
        dimension = len(names)
        if not self._is_scalar:
            lists = self._parse_lists(table.read_columns(names, 0, min(16, table.row_count))[0], 0)
            types = [lists.type.value_type]
            lengths = pc.list_value_length(lists).to_pylist()
            dimension = next(filter(None, lengths), getattr(lists.type, "list_size", 0))
        types = [pa.float64()] if table.is_text else types
        self.dtype = np.result_type(
            *(t.to_pandas_dtype() if is_number(t) else np.float64 for t in set(types))
        )
        self.shape = (table.row_count, dimension)

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        # Parsing text takes many times the memory of its result, so it goes in small steps.
        step = max(1, _PARSED_VALUES // self.shape[1] if self._is_text_list else stop - start)
        ranges = split_range(stop, step, start) or [(start, start)]
        blocks = [
            self.convert_rows(self._table.read_columns(self._names, *bounds), bounds[0]) for bounds in ranges
        ]
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    def convert_rows(self, batch: pa.Table, first_row: int) -> np.ndarray:
        dimension = self.shape[1]
        if self._is_scalar:
            values = np.empty((dimension, len(batch)), self.dtype)
            for index, name in enumerate(self._names):
                column = (
                    self._table.convert_column(batch[index], pa.field(name, pa.float64()), first_row)
                    if self._table.is_text
                    else batch[index]
                )
                self._reject_nulls(column, name, first_row, 1)
                values[index] = column.to_numpy()
            return values.T
        lists = self._parse_lists(batch[0], first_row)
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        for row in np.flatnonzero(lengths != dimension)[:1]:
            raise InputError(
                f"{self._table.describe_row(first_row + row)}: column {self._names[0]!r} has {lengths[row]} "
                f"values, expected {dimension}. Fix or remove that row."
            )
        flat_values = pc.list_flatten(lists)
        self._reject_nulls(flat_values, self._names[0], first_row, dimension)
        return flat_values.to_numpy().reshape(len(lists), dimension)

    def _reject_nulls(self, values: pa.ChunkedArray, name: str, first_row: int, values_per_row: int) -> None:
        if values.null_count:
            row = first_row + pc.index(values.is_null(), True).as_py() // values_per_row
            raise InputError(
                f"{self._table.describe_row(row)}: column {name!r} has an empty, null or NaN value. "
                "Fix or remove that row."
            )

    def _parse_lists(self, column: pa.ChunkedArray, first_row: int) -> pa.ChunkedArray:
        """Return a column of number lists as is, and parse text such as `[0.1, 0.2]` or `{0.1,0.2}`."""
        if is_number_list(column.type):
            return column
        if not is_string(column.type):
            raise InputError(
                f"{self._table.name}: column {self._names[0]!r} has type {column.type}; "
                "expected a flat list of numbers in each row. "
                "Convert it, or select another column as FILE:NAME."
            )
        text = column.cast(pa.large_string())
        if "(" in str(text[:1].to_pylist()):  # such as [np.float32(0.1), ...] or tensor([0.1, ...])
            text = pc.replace_substring_regex(text, r"[a-z][\w.]*\(|, *dtype=\w+|\)", "")
        text = pc.utf8_trim(text, "[]({} \r\n")
        cells = pc.ascii_split_whitespace(
            pc.replace_substring(pc.replace_substring(text, ",", " "), ";", " ")
        )
        try:
            return cells.cast(pa.large_list(pa.float64()))
        except pa.ArrowInvalid as error:
            row = first_row + max(
                0, pc.index(pc.match_substring_regex(text, r"[^-+.\deE,;\s]|\.\.|^$"), True).as_py()
            )
            raise InputError(
                f"{self._table.describe_row(row)}: column {self._names[0]!r} is not a list of numbers "
                f"({error!s:.90}). Write every value, as in [0.1, 0.2]."
            ) from error


class ArrowTable(Table):
    """Arrow data as pandas and Hugging Face store it, with structs flattened and encodings decoded."""

    def __init__(self, name: str, stored_schema: pa.Schema, row_count: int) -> None:
        self.name, self.row_count = name, row_count
        if len(set(stored_schema.names)) < len(stored_schema):
            repeated = max(stored_schema.names, key=stored_schema.names.count)
            raise InputError(f"{name} has several columns named {repeated!r}. Rename them.")
        features = json.loads((stored_schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        self._class_names = {
            column: names
            for column, feature in (features.get("features") or {}).items()
            if (names := _find_class_names(feature))
        }
        self._index_range: range | None = None
        for index in (stored_schema.pandas_metadata or {}).get("index_columns", [])[:1]:
            if isinstance(index, str):
                self.index_name = index if index in stored_schema.names else None
            elif len(index_range := range(index["start"], index["stop"], index["step"])) == row_count:
                index_name = index["name"] or "__index_level_0__"
                if (
                    index["name"] or index_range != range(row_count)
                ) and index_name not in stored_schema.names:
                    self.index_name, self._index_range = str(index_name), index_range
        fields = {
            field: stored_field.name
            for stored_field in stored_schema
            for field in self._decode_field(stored_field)
        }
        self._plain_names = {
            f.name for f, name in fields.items() if f.type == stored_schema.field(name).type
        }  # need no decoding
        self._stored_names = {field.name: stored_name for field, stored_name in fields.items()}
        index_fields = [] if self._index_range is None else [pa.field(self.index_name, pa.int64())]
        self.schema = pa.schema([*fields, *index_fields])

    def _decode_field(self, field: pa.Field) -> Iterable[pa.Field]:
        if is_number(field.type) and field.name not in self._class_names:
            return [field.with_nullable(True).remove_metadata()]
        return self._decode(pa.table([pa.nulls(0, field.type)], [field.name])).schema

    @abstractmethod
    def read_stored(self, names: list[str], start: int, stop: int) -> pa.Table:
        """Return rows [start, stop) of at least the columns `names`, before decoding."""

    def read_columns(self, names: list[str], start: int, stop: int) -> pa.Table:
        stored_names = [name for name in names if name in self._stored_names]
        return self.decode_rows(self.read_stored(stored_names, start, stop), names, start, stop)

    def decode_rows(self, table: pa.Table, names: list[str], start: int, stop: int) -> pa.Table:
        """Return the columns `names` of the stored rows [start, stop), which are in `table`."""
        if self._plain_names.issuperset(names):
            return table.select(names)
        table = self._decode(table)
        columns = {name: table[name] for name in names if name in self._stored_names}
        if self._index_range is not None:
            index = self._index_range[start:stop]
            columns[str(self.index_name)] = pa.array(np.arange(index.start, index.stop, index.step))
        return pa.table([columns[name] for name in names], names)

    def _decode(self, table: pa.Table) -> pa.Table:
        while any(map(pa.types.is_struct, table.schema.types)):
            table = table.flatten()
        columns = [
            _decode_class_labels(column, self._class_names[name])
            if name in self._class_names
            else _decode_column(column)
            for name, column in zip(table.column_names, table.columns, strict=True)
        ]
        return pa.table(columns, table.column_names)


class MemoryTable(ArrowTable):
    """An Arrow table in memory or memory-mapped."""

    def __init__(self, table: pa.Table, name: str) -> None:
        self._table = table
        super().__init__(name, table.schema, table.num_rows)

    def read_stored(self, names: list[str], start: int, stop: int) -> pa.Table:
        return self._table.select(list({self._stored_names[name]: None for name in names}))[start:stop]


def _find_class_names(feature: object) -> list[str] | None:
    if isinstance(feature, list):
        return _find_class_names(feature[0])
    if not isinstance(feature, dict):
        return None
    return (
        feature.get("names")
        if feature.get("_type") == "ClassLabel"
        else _find_class_names(feature.get("feature"))
    )


def _decode_class_labels(column: pa.ChunkedArray, class_names: Sequence[str]) -> pa.ChunkedArray:
    """Replace Hugging Face class numbers with their names. -1 means no label."""
    if is_list(column.type):
        rows = [row and [class_names[index] for index in row if index >= 0] for row in column.to_pylist()]
        return pa.chunked_array([pa.array(rows, pa.list_(pa.string()))])
    if not pa.types.is_integer(column.type):
        return _decode_column(column)
    return pc.take(pa.array(class_names), pc.if_else(pc.less(column, 0), None, column))


def _decode_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    data_type = column.type
    if isinstance(data_type, pa.BaseExtensionType):
        column = pa.chunked_array([chunk.storage for chunk in column.chunks], data_type.storage_type)
        if data_type.extension_name != "arrow.uuid":
            return column
        values = [value and str(uuid.UUID(bytes=value)) for value in column.to_pylist()]
        return pa.chunked_array([pa.array(values, pa.string())])
    if pa.types.is_dictionary(data_type):
        value_type = pa.string() if is_string(data_type.value_type) else data_type.value_type
        return column.cast(pa.dictionary(data_type.index_type, value_type)).cast(value_type)
    if is_list(data_type) and pa.types.is_dictionary(data_type.value_type):
        return pa.chunked_array([pa.array(column.to_pylist(), pa.list_(data_type.value_type.value_type))])
    if pa.types.is_decimal(data_type):
        return column.cast(pa.float64() if data_type.scale else pa.int64())
    return column.cast(pa.string()) if data_type == pa.string_view() else column


def is_unnamed(name: str) -> bool:
    return UNNAMED_COLUMN.fullmatch(name) is not None


def collect_tables(tables: Iterable[pa.Table], mapped_buffer: pa.Buffer | None = None) -> pa.Table:
    """Concatenate one or more tables by column name. A large result is memory-mapped from a temporary file.

    Data that already lies inside `mapped_buffer` is not counted.
    """
    mapped = (
        range(0)
        if mapped_buffer is None
        else range(mapped_buffer.address, mapped_buffer.address + len(mapped_buffer))
    )
    remaining, collected, byte_count = iter(tables), [], 0
    for table in remaining:
        collected.append(table)
        buffers = (
            buffer for column in table.columns for chunk in column.chunks for buffer in chunk.buffers()
        )
        byte_count += sum(buffer.size for buffer in buffers if buffer and buffer.address not in mapped)
        if byte_count > get_memory_budget() * IN_MEMORY_FRACTION:
            collected = _spill_tables(chain(collected, remaining))
    return pa.concat_tables(collected, promote_options="permissive")


def _spill_tables(tables: Iterable[pa.Table]) -> list[pa.Table]:
    with create_temporary_file() as file:
        offsets = []
        for table in tables:
            offsets.append(file.tell())
            with translate_os_errors("write to", get_scratch_root()):
                with pa.ipc.new_stream(file, table.schema) as writer:
                    writer.write_table(table)
                file.flush()
        buffer = pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False))
    return [pa.ipc.open_stream(buffer[offset:]).read_all() for offset in offsets]
