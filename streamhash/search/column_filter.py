"""Evaluates `where` filters on the columns of one snapshot, and caches them. Imports pyarrow."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamhash.core import bitmap
from streamhash.core.columns import RESERVED_COLUMN_NAMES
from streamhash.core.labels import Labels
from streamhash.errors import InputError
from streamhash.filters.predicate import (
    Condition,
    Predicate,
    compute_match_flags,
    decode_column,
    evaluate_predicate,
    list_column_names,
)
from streamhash.filters.scalar_index import ScalarIndexCache
from streamhash.runtime.memory import split_range
from streamhash.runtime.threads import fork_lock
from streamhash.store.row_filter import RowFilter, get_filter_cache_size, intersect_masks, select_live_rows
from streamhash.store.snapshot import Snapshot

_SCAN_BATCH_ROWS = 1 << 17
_ID_SCAN_BATCH_ROWS = 1 << 14  # ids and labels are gathered row by row, not sliced
_SAMPLE_ROWS = 256
_MAX_CACHED_EXPRESSION_BYTES = 1 << 17  # a cached expression keeps its value sets alive


class FilterCompiler:
    """Turns `where` arguments into bound filters. Equal arguments give the same object."""

    def __init__(self, snapshot: Snapshot, scalar_indexes: ScalarIndexCache) -> None:
        self._reader = reader = _ColumnReader(snapshot, scalar_indexes)
        self._bind_cached_filter = lru_cache(get_filter_cache_size(snapshot.shards))(
            partial(_bind_filter, reader)
        )

    def compile_filter(self, where: str | pc.Expression) -> BoundFilter:
        if isinstance(where, str):
            return self._bind_cached_filter(where)
        if not isinstance(where, pc.Expression):
            raise InputError(
                "where must be SQL text such as 'price < 30' or a pyarrow.compute.Expression, "
                f"got {type(where).__name__}."
            )
        with fork_lock:
            from streamhash.filters.expression import serialize_expression
        key = _ExpressionKey(serialize_expression(where), where)
        if len(key.serialized) > _MAX_CACHED_EXPRESSION_BYTES:
            return _bind_filter(self._reader, key)
        return self._bind_cached_filter(key)


class BoundFilter:
    """A predicate on the rows of one snapshot. Nothing is evaluated before it is needed."""

    def __init__(self, predicate: Predicate, reader: _ColumnReader) -> None:
        self._predicate = predicate
        self._reader = reader

    @cached_property
    def row_filter(self) -> RowFilter:
        """The live rows that match."""
        shards = self._reader.snapshot.shards
        masks = [
            evaluate_predicate(
                self._predicate,
                partial(self._reader.evaluate_condition, shard_index),
                partial(_create_constant_bitmap, shard.row_count),
            )
            for shard_index, shard in enumerate(shards)
        ]
        return intersect_masks(shards, self._reader.live_rows, masks)

    @cached_property
    def estimated_selectivity(self) -> float:
        """The fraction of a fixed sample of the live rows that matches."""
        flags = compute_match_flags(self._predicate, self._reader.read_sample, _SAMPLE_ROWS)
        return np.count_nonzero(flags) / _SAMPLE_ROWS

    def match_rows(self, row_addresses: np.ndarray) -> np.ndarray:
        """Return bool in the shape of `row_addresses`. Only those rows are read."""
        flat_addresses = row_addresses.ravel()
        columns = self._reader.take_columns(list_column_names(self._predicate), flat_addresses)
        flags = compute_match_flags(self._predicate, columns.__getitem__, len(flat_addresses))
        return flags.reshape(row_addresses.shape)


def get_id_arrow_type(snapshot: Snapshot) -> pa.DataType:
    return pa.string() if snapshot.id_type is str else pa.int64()


def get_label_arrow_type(snapshot: Snapshot) -> pa.DataType:
    return pa.list_(pa.string() if snapshot.label_type is str else pa.int64())


def convert_labels_to_arrow(labels: Labels, list_type: pa.DataType) -> pa.Array:
    elements = pa.array(labels.classes, list_type.value_type).take(labels.class_indices)
    return pa.ListArray.from_arrays(labels.offsets.astype(np.int32), elements)


@dataclass(frozen=True)
class _ExpressionKey:
    """Makes an Expression usable as a cache key: its own `==` builds another expression."""

    serialized: bytes
    expression: pc.Expression = field(compare=False)


class _ColumnReader:
    """The stored columns, with `id` and `labels` as two more."""

    def __init__(self, snapshot: Snapshot, scalar_indexes: ScalarIndexCache) -> None:
        self.snapshot = snapshot
        self.live_rows = select_live_rows(snapshot.shards)
        self._scalar_indexes = scalar_indexes
        self._samples: dict[str, pa.Array] = {}
        # Before the first row, the id type is open.
        fields = [pa.field("id", get_id_arrow_type(snapshot) if snapshot.id_type else pa.null())]
        fields += snapshot.column_schema
        if snapshot.label_type is not None:
            fields.append(pa.field("labels", get_label_arrow_type(snapshot)))
        self.schema = pa.schema(fields)

    def take_columns(
        self, names: Sequence[str], row_addresses: np.ndarray
    ) -> dict[str, pa.Array | pa.ChunkedArray]:
        if any(name in RESERVED_COLUMN_NAMES for name in names):
            return {name: self.take_column(name, row_addresses) for name in names}
        return dict(zip(names, self.snapshot.take_columns(row_addresses, names).columns, strict=True))

    def take_column(self, name: str, row_addresses: np.ndarray) -> pa.Array | pa.ChunkedArray:
        if name == "labels":
            return convert_labels_to_arrow(
                self.snapshot.read_labels(row_addresses), self.schema.field(name).type
            )
        if name != "id":
            return self.snapshot.take_columns(row_addresses, [name]).column(0)
        ids = self.snapshot.read_ids(row_addresses)
        try:
            return pa.array(ids, self.schema.field(name).type)
        except UnicodeEncodeError:  # a file name with an undecodable byte
            return pa.array([text.encode(errors="backslashreplace") for text in ids], pa.string())

    def read_sample(self, name: str) -> pa.Array:
        if name not in self._samples:
            ranks = np.sort(np.random.default_rng(0).integers(len(self.snapshot), size=_SAMPLE_ROWS))
            self._samples[name] = decode_column(
                self.take_column(name, self.snapshot.get_live_addresses(ranks))
            )
        return self._samples[name]

    def evaluate_condition(self, shard_index: int, condition: Condition) -> np.ndarray:
        """Return the bitmap of the shard's rows, deleted ones included, where `condition` is TRUE."""
        shard = self.snapshot.shards[shard_index]
        names = condition.column_names
        stored = {name: shard.read_column(name) for name in names if name not in RESERVED_COLUMN_NAMES}
        if len(names) == len(stored) == 1:
            scalar_index = self._scalar_indexes.get_index(stored[names[0]])
            if scalar_index is not None and (mask := scalar_index.find_rows(condition)) is not None:
                return mask
        first_address = int(self.snapshot.shard_offsets[shard_index])
        mask = bitmap.create_empty_bitmap(shard.row_count)
        batch_size = _SCAN_BATCH_ROWS if len(stored) == len(names) else _ID_SCAN_BATCH_ROWS
        for start, stop in split_range(shard.row_count, batch_size):
            columns = [
                stored[name][start:stop]
                if name in stored
                else self.take_column(name, np.arange(first_address + start, first_address + stop))
                for name in names
            ]
            mask.view(np.uint8)[start // 8 : (stop + 7) // 8] = condition.compute_bits(*columns)
        return mask & bitmap.create_full_bitmap(shard.row_count)


def _bind_filter(reader: _ColumnReader, where: str | _ExpressionKey) -> BoundFilter:
    with fork_lock:
        if isinstance(where, str):
            from streamhash.filters.compiler import compile_sql

            compile_predicate = partial(compile_sql, where)
        else:
            from streamhash.filters.expression import compile_expression

            compile_predicate = partial(compile_expression, where.expression)
    return BoundFilter(compile_predicate(reader.schema), reader)


def _create_constant_bitmap(row_count: int, value: bool) -> np.ndarray:
    return bitmap.create_full_bitmap(row_count) if value else bitmap.create_empty_bitmap(row_count)
