"""Schema evolution, and update files for changed column values. Importing this module imports pyarrow."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from streamhash.errors import InputError
from streamhash.indexing.shard_writer import ShardLayout
from streamhash.io.sections import SectionWriter
from streamhash.store import columns, schema
from streamhash.store.id_index import find_merge_start
from streamhash.store.shard import Shard
from streamhash.store.snapshot import Snapshot

_MERGE_MEMORY_RATIO = 4  # the working memory of a merge of update files, relative to their size


def resolve_column_type(
    name: str,
    current_type: pa.DataType,
    values: pa.ChunkedArray,
    read_stored_values: Callable[[], Iterable[pa.Array | pa.ChunkedArray]],
) -> pa.DataType:
    """Return a type for column `name` that holds both `values` and the stored values exactly."""
    if pa.types.is_null(current_type):
        return values.type
    if _is_exact_cast(values, current_type):
        return current_type
    for candidate in (values.type, pa.int64(), pa.float64()):
        if _is_exact_cast(values, candidate) and all(
            _is_exact_cast(stored_values, candidate) for stored_values in read_stored_values()
        ):
            return candidate
    raise InputError(
        f"Column {name!r} has type {columns.encode_type(current_type)} in the index, but the new values have "
        f"type {columns.encode_type(values.type)}, such as {values.drop_null()[0].as_py()!r:.80}. "
        "Convert them, or store them under another name."
    )


def _get_type_family(data_type: pa.DataType) -> object:
    """Values convert only within a family: 1 may become 1.0, but never "1" or True."""
    if pa.types.is_integer(data_type) or pa.types.is_floating(data_type):
        return "number"
    if pa.types.is_timestamp(data_type) and data_type.tz is not None:
        return "instant"
    if pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
        return "local time"
    return data_type


def _is_exact_cast(values: pa.Array | pa.ChunkedArray, data_type: pa.DataType) -> bool:
    if values.type == data_type or values.null_count == len(values):
        return True
    if _get_type_family(values.type) != _get_type_family(data_type):
        return False
    values = values.drop_null()
    try:
        restored = values.cast(data_type).cast(values.type)
    except pa.ArrowInvalid:  # overflow or truncation
        return False
    return np.array_equal(np.asarray(restored), np.asarray(values), equal_nan=True)


def convert_table(table: pa.Table, stored_schema: pa.Schema) -> pa.Table:
    """Give each column of `table` its type and its order in `stored_schema`."""
    names = [name for name in stored_schema.names if name in table.column_names]
    arrays = [
        columns.convert_array(table[name].combine_chunks(), stored_schema.field(name).type) for name in names
    ]
    return pa.Table.from_arrays(arrays, names)


def update_snapshot(
    layout: ShardLayout, snapshot: Snapshot, row_addresses: np.ndarray, table: pa.Table
) -> Snapshot:
    """Return `snapshot` with the values of `table`, which has its column types, at `row_addresses`."""
    shards = list(snapshot.shards)
    for index, table_rows, rows in snapshot.group_by_shard(row_addresses):
        shards[index] = update_shard(
            layout, shards[index], rows, table.take(table_rows), snapshot.stored_schema
        )
    return replace(snapshot, shards=tuple(shards))


def update_shard(
    layout: ShardLayout, shard: Shard, row_indices: np.ndarray, table: pa.Table, stored_schema: pa.Schema
) -> Shard:
    """Return `shard` with the values of `table` at `row_indices`. For a repeated row, the last wins."""
    updated_rows, reverse_indices = np.unique(row_indices[::-1], return_index=True)
    table = table.take(len(row_indices) - 1 - reverse_indices)
    updates = {name: (updated_rows, table[name].combine_chunks()) for name in table.column_names}
    shard = _append_update_file(layout, shard, len(shard.update_files), updates)
    return _merge_update_files(layout, shard, stored_schema)


def _append_update_file(
    layout: ShardLayout, shard: Shard, kept_count: int, updates: Mapping[str, tuple[np.ndarray, pa.Array]]
) -> Shard:
    file = columns.write_update_file(SectionWriter(layout.create_path(schema.UPDATE_FILE)), updates)
    return replace(shard, update_files=(*shard.update_files[:kept_count], file))


def _merge_update_files(layout: ShardLayout, shard: Shard, stored_schema: pa.Schema) -> Shard:
    """Merge the newest update files like a binary counter, so that their number stays logarithmic."""
    sizes = [file.size for file in shard.update_files]
    first = len(sizes) - 1
    while first and sum(sizes[first - 1 :]) <= layout.max_buffered_bytes // _MERGE_MEMORY_RATIO:
        first -= 1
    first += find_merge_start(sizes[first:], 1)
    if first == len(sizes) - 1:
        return shard
    updates = read_updates(shard, [file.name for file in shard.update_files[first:]], stored_schema)
    return _append_update_file(layout, shard, first, updates)


def read_updates(
    shard: Shard, file_names: Iterable[str], stored_schema: pa.Schema
) -> dict[str, tuple[np.ndarray, pa.Array]]:
    """Return, for each column that the named update files change, those rows and their current values."""
    shard = shard.reset_verification()
    file_names = set(file_names)
    files = [file for file in shard.update_files if file.name in file_names]
    updates = {}
    for field in stored_schema:
        parts = [rows for file in files if (rows := columns.read_updated_rows(file, field.name)) is not None]
        if parts:
            row_indices = np.unique(np.concatenate(parts)).astype(np.int64)
            updates[field.name] = (
                row_indices,
                columns.take_column(shard.column_files, field.name, field.type, row_indices),
            )
    return updates
