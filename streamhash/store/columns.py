"""Column storage. Importing this module imports pyarrow.

A column is one section that holds an Arrow IPC stream, and is read in place. A shard file has the values
that its rows were added with. Each of the shard's update files, oldest first, overrides some rows.
Labels are the column `labels`, of type LABELS_TYPE, and are stored dictionary-encoded.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa

from streamhash.core.columns import Columns
from streamhash.core.labels import Labels
from streamhash.io.sections import SectionFile, SectionWriter
from streamhash.runtime.memory import split_range
from streamhash.store import labels, schema

LABELS_FIELD = pa.field(schema.LABELS_COLUMN, labels.LABELS_TYPE)
_HEADER_BYTES = 4096  # the IPC metadata of one field is far shorter
# One read by rows costs about as much as verifying this many bytes. Once the reads of a column have
# cost as much as verifying all of it, all of it is verified.
_BYTES_PER_ROW_READ = 256 << 10
_CHUNK_ROWS = 1 << 17

type ShardFiles = Sequence[SectionFile]  # a shard file, followed by its update files


def encode_type(data_type: pa.DataType) -> str:
    """Return the name under which the manifest stores `data_type`."""
    if pa.types.is_list(data_type):
        return f"list<{encode_type(data_type.value_type)}>"
    return {"float": "float32", "double": "float64", "date32[day]": "date32"}.get(
        str(data_type), str(data_type)
    )


@cache
def decode_type(name: str) -> pa.DataType:
    if match := re.fullmatch(r"list<(.+)>", name):
        return pa.list_(decode_type(match[1]))
    if match := re.fullmatch(r"timestamp\[(\w+), tz=(.+)\]", name):
        return pa.timestamp(match[1], match[2])
    return pa.type_for_alias(name)


def decode_schema(column_types: Mapping[str, str]) -> pa.Schema:
    return pa.schema({name: decode_type(type_name) for name, type_name in column_types.items()})


def convert_array(array: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Cast to a column's current type, which the writer has checked to hold every stored value."""
    if array.type == data_type:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), data_type)
    if data_type == labels.LABELS_TYPE:
        return labels.decode_labels(array)
    return array.cast(data_type, safe=False)


def write_column(writer: SectionWriter, name: str, array: pa.Array) -> None:
    if name == schema.LABELS_COLUMN:
        array = labels.encode_labels(array)
    batch = pa.record_batch([array], [schema.COLUMN_FIELD])
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    writer.append(schema.COLUMN_PREFIX + name, np.frombuffer(sink.getvalue(), np.uint8))


def create_table(columns: Columns | None, row_labels: Labels | None) -> pa.Table:
    """Read all of `columns`, and append `row_labels` as one more."""
    arrays = {}
    if columns is not None:
        table = columns.read(0, len(columns))
        arrays = dict(zip(table.column_names, table.columns, strict=True))
    if row_labels is not None:
        arrays[schema.LABELS_COLUMN] = labels.convert_to_array(row_labels)
    return pa.table(arrays)


def copy_table(table: pa.Table) -> pa.Table:
    """Return a table that shares no buffer with `table`."""
    return pa.Table.from_arrays(
        [pa.concat_arrays(column.chunks) for column in table.columns], table.column_names
    )


def write_tables(writer: SectionWriter, tables: Sequence[pa.Table]) -> None:
    """Write the concatenation of `tables`, omitting columns that are entirely null."""
    table = pa.concat_tables(tables)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column.null_count < len(column):
            write_column(writer, name, column.combine_chunks())


@dataclass
class _MappedColumn:
    array: pa.Array
    unverified_bytes: int


def _map_column(file: SectionFile, name: str) -> _MappedColumn | None:
    section = schema.COLUMN_PREFIX + name
    if (column := file.cache.get(section)) is not None:
        return column
    if section in file.section_names:
        data = file.get_unverified_array(section)
        verified_bytes = len(data) if name == schema.LABELS_COLUMN else _HEADER_BYTES
        file.read_slice(section, 0, verified_bytes)
        array = pa.ipc.open_stream(pa.py_buffer(data)).read_next_batch().column(0)
        return file.cache.setdefault(section, _MappedColumn(array, max(0, len(data) - verified_bytes)))
    return None


def read_stored_array(file: SectionFile, name: str) -> pa.Array | None:
    """Return a column as `file` stores it, verified, or None if the file does not have it."""
    if name == schema.LABELS_COLUMN and schema.LABEL_CLASSES in file.section_names:
        return labels.read_format_1_labels(file)
    if (column := _map_column(file, name)) is None:
        return None
    if column.unverified_bytes:
        file.read_array(schema.COLUMN_PREFIX + name)
        column.unverified_bytes = 0
    return column.array


def _take_stored_rows(
    file: SectionFile, name: str, data_type: pa.DataType, row_indices: np.ndarray
) -> pa.Array:
    column = _map_column(file, name)
    if column is not None and column.unverified_bytes > _BYTES_PER_ROW_READ:
        column.unverified_bytes = max(1, column.unverified_bytes - _BYTES_PER_ROW_READ)
        array = column.array
        _verify_rows(file, array, row_indices, row_indices + 1)
    elif (array := read_stored_array(file, name)) is None:
        return pa.nulls(len(row_indices), data_type)
    return convert_array(array.take(row_indices), data_type)


def _verify_rows(file: SectionFile, array: pa.Array, starts: np.ndarray, stops: np.ndarray) -> None:
    """Verify the pages under the element ranges [start, stop) of a mapped array."""

    def verify_buffer(
        buffer: pa.Buffer | None, bit_width: int, starts: np.ndarray, stops: np.ndarray
    ) -> None:
        if buffer is not None and buffer.size:
            offset = buffer.address - file.address
            file.verify_byte_ranges(offset + starts * bit_width // 8, offset + (stops * bit_width + 7) // 8)

    validity, values, *other_buffers = array.buffers()
    verify_buffer(validity, 1, starts, stops)
    if pa.types.is_primitive(array.type):
        verify_buffer(values, array.type.bit_width, starts, stops)
        return
    verify_buffer(values, 32, starts, stops + 1)
    offsets = np.frombuffer(values, np.int32)
    value_ranges = offsets[starts].astype(np.int64), offsets[stops].astype(np.int64)
    if pa.types.is_list(array.type):
        _verify_rows(file, array.values, *value_ranges)
    else:
        verify_buffer(other_buffers[0], 8, *value_ranges)


def read_updated_rows(file: SectionFile, name: str) -> np.ndarray | None:
    """Return the ascending rows of a column that an update file overrides, or None."""
    section = schema.UPDATED_ROWS_PREFIX + name
    return file.read_array(section) if section in file.section_names else None


def take_column(files: ShardFiles, name: str, data_type: pa.DataType, row_indices: np.ndarray) -> pa.Array:
    """Return the current values of some rows of a shard."""
    parts = [_take_stored_rows(files[0], name, data_type, row_indices)]
    order = np.arange(len(row_indices))
    for file in files[1:]:
        if (updated_rows := read_updated_rows(file, name)) is not None:
            entries = np.searchsorted(updated_rows, row_indices.astype(updated_rows.dtype))
            (matches,) = (updated_rows.take(entries, mode="clip") == row_indices).nonzero()
            if len(matches):
                order[matches] = sum(map(len, parts)) + np.arange(len(matches))
                parts.append(_take_stored_rows(file, name, data_type, entries[matches]))
    return parts[0] if len(parts) == 1 else pa.concat_arrays(parts).take(order)


def gather_table(
    shard_rows: Sequence[tuple[ShardFiles, np.ndarray]],
    fields: Sequence[pa.Field],
    order: np.ndarray | None = None,
) -> pa.Table:
    """Concatenate some rows of each shard. With several shards, `order` then permutes the result."""
    arrays = []
    for field in fields:
        parts = [take_column(files, field.name, field.type, row_indices) for files, row_indices in shard_rows]
        if order is not None:
            parts = [pa.concat_arrays(parts).take(order)]
        arrays.append(pa.chunked_array(parts, field.type))
    return pa.Table.from_arrays(arrays, [field.name for field in fields])


def read_column(
    files: ShardFiles, name: str, data_type: pa.DataType, row_count: int
) -> pa.Array | pa.ChunkedArray:
    """Return the current values of every row of a shard. The object is cached until the column changes."""
    updates = [file for file in files[1:] if schema.UPDATED_ROWS_PREFIX + name in file.section_names]
    file_cache = (updates or files[:1])[-1].cache
    key = (name, data_type)
    if key in file_cache:
        return file_cache[key]
    if updates:
        ranges = split_range(row_count, _CHUNK_ROWS)
        column = pa.chunked_array([take_column(files, name, data_type, np.arange(*rows)) for rows in ranges])
    else:
        array = read_stored_array(files[0], name)
        column = pa.nulls(row_count, data_type) if array is None else convert_array(array, data_type)
    return file_cache.setdefault(key, column)


def match_labels(files: ShardFiles, class_names: Collection[str], row_count: int) -> np.ndarray:
    """Return one bool per row of a shard: whether it has any of `class_names`."""
    flags = np.zeros(row_count, bool)
    for file in files:
        if (array := read_stored_array(file, schema.LABELS_COLUMN)) is not None:
            updated_rows = read_updated_rows(file, schema.LABELS_COLUMN)
            rows = slice(None) if updated_rows is None else updated_rows
            flags[rows] = labels.match_classes(array, class_names)[:row_count]
    return flags


def write_update_file(
    writer: SectionWriter, updates: Mapping[str, tuple[np.ndarray, pa.Array]]
) -> SectionFile:
    """Write new values for ascending, distinct rows of each column."""
    for name, (row_indices, values) in updates.items():
        writer.append(schema.UPDATED_ROWS_PREFIX + name, row_indices.astype(np.uint32))
        write_column(writer, name, values)
    return writer.finish({schema.META_COLUMN_NAMES: list(updates)}, sync=False)


def read_stored_table(file: SectionFile, row_count: int) -> pa.Table:
    """Return the columns that a shard file was written with, without labels."""
    names = [name for name in file.meta[schema.META_COLUMN_NAMES] if name != schema.LABELS_COLUMN]
    return pa.table({name: read_stored_array(file, name) or pa.nulls(row_count) for name in names})
