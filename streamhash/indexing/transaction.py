"""A writer's uncommitted changes, and the pending snapshot that results from them.

Adds and deletes are only recorded as they arrive. `flush` then looks up their ids, many at a time.
"""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from streamhash.core import bitmap
from streamhash.core.labels import Labels
from streamhash.errors import InputError
from streamhash.indexing.batch import Batch, get_copy_batch_size
from streamhash.indexing.merge import merge_shards, plan_merges
from streamhash.indexing.shard_writer import ShardLayout, ShardStream
from streamhash.io.sections import SectionFile
from streamhash.limits import MAX_ROWS
from streamhash.runtime.memory import split_range
from streamhash.store import schema
from streamhash.store.id_index import (
    IdMatches,
    IdQuery,
    find_ids,
    is_indexable,
    may_contain_ids,
    update_id_indexes,
)
from streamhash.store.ids import PackedIds, StringArray, concatenate_ids, get_id_type
from streamhash.store.shard import Shard, import_columns_module
from streamhash.store.snapshot import ID_BATCH_SIZE, Snapshot
from streamhash.store.vectors import find_common_dtype

if TYPE_CHECKING:
    import pyarrow as pa

_MAX_UNMERGED_SHARDS = 32  # calls that flush leave one small shard each
_MERGE_RATIO = 7


class PendingDelete(NamedTuple):
    """A node of an immutable linked list, newest first."""

    ids: PackedIds
    address_limit: int  # it applies only to the rows that were added before it
    previous: PendingDelete | None
    total_id_count: int


class Transaction:
    """To undo a failed call, the writer discards this object and resumes a copy made before the call."""

    def __init__(self, base: Snapshot) -> None:
        self.base = base
        self.snapshot = base  # without the rows of `_stream` and without `_pending_delete`
        self.layout = ShardLayout.from_snapshot(base)
        self.next_id = base.next_id
        self.added_count = 0
        self.allows_replacement = True
        self._stream = ShardStream(self.layout)
        self._unflushed_count = 0
        self._pending_delete: PendingDelete | None = None

    def __copy__(self) -> Transaction:
        transaction = object.__new__(Transaction)
        vars(transaction).update(vars(self), _stream=copy(self._stream))
        return transaction

    @property
    def is_index_empty(self) -> bool:
        return not self._unflushed_count and not len(self.snapshot)

    @property
    def has_changes(self) -> bool:
        return bool(self.added_count) or self._pending_delete is not None or self.snapshot is not self.base

    def drop_vectors(self) -> None:
        """Make an index that has no live rows store codes only."""
        self.snapshot = replace(
            self.flush(),
            has_vectors=False,
            has_features=False,
            vector_dtype=None,
            vector_bits=None,
            quantizer_file=None,
            recall_ceiling=None,
            shards=(),
            id_indexes=(),
            segments=(),
            calibration={},
        )

    def validate_row_count(self, row_count: int) -> None:
        if self._get_next_address() + row_count > MAX_ROWS:
            raise InputError(
                f"{self.snapshot.path} would exceed the limit of {MAX_ROWS:,} rows, deleted ones included. "
                "Compact it, or start another index."
            )

    def register_labels(self, labels: Labels | None) -> None:
        if labels is None or not labels.classes:
            return
        label_type = str if isinstance(labels.classes[0], str) else int
        if self.snapshot.label_type is None:
            self.snapshot = replace(self.snapshot, label_type=label_type)
        elif self.snapshot.label_type is not label_type:
            expected = schema.LABEL_TYPE_NAMES[self.snapshot.label_type]
            raise InputError(
                f"The classes of {self.snapshot.path} are {expected}s, but labels has {labels.classes[0]!r}. "
                f"Pass {expected}s."
            )

    def register_feature_names(self, names_by_view: dict[str, list[str]]) -> None:
        """Store the column order of the first rows. Later inputs cannot prove the order of earlier rows."""
        if names_by_view and self.is_index_empty:
            user_metadata = {schema.FEATURE_NAMES_KEY: names_by_view, **self.snapshot.user_metadata}
            self.snapshot = replace(self.snapshot, user_metadata=user_metadata)

    def register_vector_dtype(self, dtype_name: str) -> None:
        common_dtype = find_common_dtype([dtype_name, self.snapshot.vector_dtype or dtype_name])
        if common_dtype != self.snapshot.vector_dtype:
            self.snapshot = replace(self.snapshot, vector_dtype=common_dtype)

    def register_columns(self, table: pa.Table) -> pa.Table | None:
        """Extend the index's schema to hold `table`, and return the table in the index's types."""
        from streamhash.indexing.column_updates import convert_table, resolve_column_type

        columns = import_columns_module()
        for name in table.column_names:
            if name == schema.LABELS_COLUMN:
                continue
            data_type = table[name].type
            if (type_name := self.snapshot.column_types.get(name)) is not None:
                read_stored_values = partial(self._iter_stored_values, name)
                data_type = resolve_column_type(
                    name, columns.decode_type(type_name), table[name], read_stored_values
                )
            if columns.encode_type(data_type) != type_name:
                column_types = self.snapshot.column_types | {name: columns.encode_type(data_type)}
                self.snapshot = replace(self.snapshot, column_types=column_types)
        table = convert_table(table, self.snapshot.stored_schema)
        return table if table.num_columns else None

    def add_batch(self, batch: Batch) -> None:
        self._register_ids(
            get_id_type(batch.ids), None if isinstance(batch.ids, StringArray) else int(batch.ids.max())
        )
        if batch.columns is not None:
            batch = replace(batch, columns=self.register_columns(batch.columns))
        self._stream.append(batch)
        self._count_rows(len(batch))

    def add_shards(self, shards: Iterable[Shard]) -> None:
        """Append shards that a Dask worker has written."""
        self._stream.finish_shard()
        for shard in shards:
            self.layout.created_paths.extend(file.path for file in shard.files)
            id_range = shard.file.meta.get(schema.META_ID_RANGE)
            self._register_ids(str if id_range is None else int, id_range and id_range[1])
            if schema.META_COLUMN_NAMES in shard.file.meta:
                self.register_columns(import_columns_module().read_stored_table(shard.file, shard.row_count))
            self._stream.shards += (shard,)
            self._count_rows(shard.row_count)

    def delete_ids(self, ids: PackedIds) -> None:
        if self.is_index_empty:
            return
        previous = self._pending_delete
        total_id_count = len(ids) + (previous.total_id_count if previous else 0)
        self._pending_delete = PendingDelete(ids, self._get_next_address(), previous, total_id_count)
        if total_id_count >= ID_BATCH_SIZE:
            self.flush()

    def delete_rows(self, masks: Sequence[np.ndarray | None]) -> None:
        """Delete the rows in one bitmap for each shard of the flushed snapshot."""
        shards = [
            shard.delete_rows(bitmap.unpack_rows(mask, shard.row_count))
            for shard, mask in zip(self.snapshot.shards, masks, strict=True)
        ]
        self.snapshot = replace(self.snapshot, shards=tuple(shards))

    def update_rows(self, row_addresses: np.ndarray, table: pa.Table) -> None:
        """Set the columns of `table` for some rows of the flushed snapshot."""
        from streamhash.indexing.column_updates import update_snapshot

        if (converted := self.register_columns(table)) is not None:
            self.snapshot = update_snapshot(self.layout, self.snapshot, row_addresses, converted)

    def flush(self) -> Snapshot:
        """Apply everything recorded so far to the pending snapshot, and return it."""
        self._stream.finish_shard()
        if not self._stream.shards and self._pending_delete is None:
            return self.snapshot
        snapshot = self.snapshot
        shards = [*snapshot.shards, *self._stream.shards]
        id_indexes = snapshot.id_indexes
        # Deletes come first, so that a row that is deleted and added again inherits no columns.
        if self._pending_delete is not None:
            _apply_deletes(shards, id_indexes, self._pending_delete)
        for index in range(len(snapshot.shards), len(shards)):
            self._replace_rows(shards, index, id_indexes)
            if is_indexable(shards[index]):
                id_indexes = update_id_indexes(shards[: index + 1], id_indexes, self.layout.create_path)
        self.snapshot = replace(
            snapshot,
            shards=tuple(shards),
            id_indexes=id_indexes,
            next_id=self.next_id,
            rows_added=self.base.rows_added + self.added_count,
        )
        self._stream.shards = ()
        self._unflushed_count = 0
        self._pending_delete = None
        self._merge_new_shards()
        return self.snapshot

    def _merge_new_shards(self) -> None:
        shards = self.snapshot.shards
        first = len(self.base.shards)
        if len(shards) - first > _MAX_UNMERGED_SHARDS:
            runs = plan_merges(shards, self.layout, _MERGE_RATIO, first)
            self.snapshot = merge_shards(self.snapshot, runs, self.layout)

    def _get_next_address(self) -> int:
        return int(self.snapshot.shard_offsets[-1]) + self._unflushed_count

    def _count_rows(self, row_count: int) -> None:
        self.added_count += row_count
        self._unflushed_count += row_count

    def _register_ids(self, id_type: type, max_id: int | None) -> None:
        if self.snapshot.id_type is not id_type:
            self.snapshot.validate_id_type(id_type)
            self.snapshot = replace(self.snapshot, id_type=id_type)
        if max_id is not None:
            self.next_id = max(self.next_id, max_id + 1)

    def _iter_stored_values(self, name: str) -> Iterator[pa.Array]:
        files = (file for shard in self.flush().shards for file in shard.column_files)
        return filter(None, (import_columns_module().read_stored_array(file, name) for file in files))

    def _replace_rows(self, shards: list[Shard], index: int, id_indexes: Sequence[SectionFile]) -> None:
        """Delete the earlier rows whose ids `shards[index]` has. It inherits the columns that it lacks."""
        shard = shards[index]
        if not self.allows_replacement and shard.live_row_count < shard.row_count:
            row = np.flatnonzero(~bitmap.contains_rows(shard.live_bitmap, np.arange(shard.row_count)))[0]
            raise self._create_collision_error(shard, row)
        earlier_shards = shards[:index]
        if not any(
            may_contain_ids(other, shard.file.meta.get(schema.META_ID_RANGE)) for other in earlier_shards
        ):
            return
        for matches in find_ids(earlier_shards, id_indexes, _create_id_query(shard)):
            if not self.allows_replacement:
                raise self._create_collision_error(shard, matches.query_indices[0])
            replaced_shard = shards[matches.shard_index]
            shards[index] = self._inherit_columns(shards[index], replaced_shard, matches)
            shards[matches.shard_index] = replaced_shard.delete_rows(matches.row_indices)

    def _inherit_columns(self, shard: Shard, replaced_shard: Shard, matches: IdMatches) -> Shard:
        own_names = shard.file.meta.get(schema.META_COLUMN_NAMES, ())
        fields = [field for field in self.snapshot.stored_fields if field.name not in own_names]
        if not fields:
            return shard
        from streamhash.indexing.column_updates import update_shard

        source_files = replaced_shard.reset_verification().column_files
        for start, stop in split_range(len(matches.row_indices), get_copy_batch_size(replaced_shard)):
            table = import_columns_module().gather_table(
                [(source_files, matches.row_indices[start:stop])], fields
            )
            shard = update_shard(
                self.layout, shard, matches.query_indices[start:stop], table, self.snapshot.stored_schema
            )
        return shard

    def _create_collision_error(self, shard: Shard, row: int) -> InputError:
        (repeated_id,) = shard.id_reader.read_ids(np.array([row], np.int64)).tolist()
        return InputError(
            f"The id {repeated_id!r} would replace a row of {self.snapshot.path}, but the id column was "
            "guessed. To replace rows, name the column with ids='FILE:NAME' or --ids FILE:NAME. To keep "
            "both rows, pass distinct ids."
        )


def _create_id_query(shard: Shard) -> IdQuery:
    """Return a query for a shard's ids, in which a query index is a row index."""
    file = shard.file
    keys = file.read_array(schema.ID_KEYS) if shard.has_id_keys else None
    if schema.ID_OFFSETS in file.section_names:
        return IdQuery(StringArray(file.read_array(schema.ID_OFFSETS), file.read_array(schema.IDS)), keys)
    return IdQuery(shard.id_reader.read_packed_ids(np.arange(shard.row_count)), keys)


def _apply_deletes(shards: list[Shard], id_indexes: Sequence[SectionFile], newest: PendingDelete) -> None:
    deletes = [newest]
    while (previous := deletes[-1].previous) is not None:
        deletes.append(previous)
    query = IdQuery(concatenate_ids([delete.ids for delete in deletes]))
    address_limits = np.repeat(
        [delete.address_limit for delete in deletes], [len(delete.ids) for delete in deletes]
    )
    shard_offsets = np.cumsum([0, *(shard.row_count for shard in shards)])
    for index, query_indices, rows in find_ids(tuple(shards), id_indexes, query):
        shards[index] = shards[index].delete_rows(
            rows[shard_offsets[index] + rows < address_limits[query_indices]]
        )
