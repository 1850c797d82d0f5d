"""Snapshot: the data of one commit, which stays readable whatever is committed after it."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from streamhash.core import bitmap
from streamhash.core.ids import IdColumn
from streamhash.core.labels import Labels
from streamhash.errors import InputError
from streamhash.io.sections import SectionFile
from streamhash.models.base import Model
from streamhash.runtime.memory import split_range
from streamhash.store import schema
from streamhash.store.id_index import IdQuery, find_ids, group_indices
from streamhash.store.ids import IdReader, PackedIds, get_id_type, pack_ids
from streamhash.store.shard import Shard, import_columns_module, open_quantizer
from streamhash.store.vectors import get_numpy_dtype

if TYPE_CHECKING:
    import pyarrow as pa

    from streamhash.store.quantizer import Quantizer

ID_BATCH_SIZE = 1 << 16


@dataclass(eq=False, repr=False, kw_only=True)
class Snapshot(schema.IndexState):
    """Immutable and thread-safe. It pickles as its paths.

    A row address is `shard_offsets[shard_index] + row_index`. Addresses follow insertion order, count
    deleted rows, and are meaningless in another snapshot.
    """

    path: Path
    model: Model | None = None
    model_file: SectionFile | None = None
    origin: np.ndarray | None = None  # of SCALED_INT16 vectors
    shards: tuple[Shard, ...] = ()
    id_indexes: tuple[SectionFile, ...] = ()
    segments: tuple[SectionFile, ...] = ()
    sample_queries: SectionFile | None = None
    quantizer_file: SectionFile | None = None
    obsolete_files: tuple[SectionFile, ...] = ()

    def __post_init__(self) -> None:
        self.shards = tuple(
            shard
            if shard.column_types == self.column_types and shard.quantizer_file is self.quantizer_file
            else replace(shard, column_types=self.column_types, quantizer_file=self.quantizer_file)
            for shard in self.shards
        )

    def __reduce__(self) -> tuple[Callable[[], Snapshot], tuple[()]]:
        return partial(Snapshot, **{member.name: getattr(self, member.name) for member in fields(self)}), ()

    def __len__(self) -> int:
        return self.live_row_count

    @cached_property
    def live_row_count(self) -> int:
        return sum(shard.live_row_count for shard in self.shards)

    @cached_property
    def shard_offsets(self) -> np.ndarray:
        return np.cumsum([0, *(shard.row_count for shard in self.shards)], dtype=np.int64)

    @property
    def checkpoint(self) -> Any:
        return deepcopy(self.stored_checkpoint)

    @cached_property
    def files(self) -> dict[str, SectionFile]:
        """Every file that the manifest references, by name."""
        files = [self.model_file, self.sample_queries, self.quantizer_file, *self.id_indexes, *self.segments]
        files += self.obsolete_files
        files += [file for shard in self.shards for file in shard.files]
        return {file.name: file for file in files if file is not None}

    @cached_property
    def manifest_bytes(self) -> bytes:
        shards = [
            schema.ShardEntry(
                _create_reference(shard.file),
                shard.row_count,
                shard.live_row_count,
                _create_optional_reference(shard.live_source),
                list(map(_create_reference, shard.update_files)),
                _create_optional_reference(shard.features_file),
            )
            for shard in self.shards
        ]
        manifest = schema.Manifest(
            state=self,
            model=_create_optional_reference(self.model_file),
            shards=shards,
            id_indexes=list(map(_create_reference, self.id_indexes)),
            segments=list(map(_create_reference, self.segments)),
            sample_queries=_create_optional_reference(self.sample_queries),
            quantizer=_create_optional_reference(self.quantizer_file),
            obsolete_files=[],
        )
        return schema.encode_manifest(manifest)

    @cached_property
    def column_names(self) -> tuple[str, ...]:
        return tuple(self.column_types)

    @cached_property
    def column_schema(self) -> pa.Schema:
        """The users' columns, without `id` and `labels`."""
        return import_columns_module().decode_schema(self.column_types)

    @cached_property
    def stored_schema(self) -> pa.Schema:
        """`column_schema`, followed by `labels` if any row has had labels."""
        labels_field = import_columns_module().LABELS_FIELD
        return self.column_schema if self.label_type is None else self.column_schema.append(labels_field)

    @property
    def stored_fields(self) -> list[pa.Field]:
        """The fields of `stored_schema`. If there are none, pyarrow is not imported."""
        return list(self.stored_schema) if self.column_types or self.label_type else []

    @cached_property
    def quantizer(self) -> Quantizer | None:
        return None if self.quantizer_file is None else open_quantizer(self.quantizer_file)

    @cached_property
    def id_reader(self) -> IdReader:
        return IdReader([shard.file for shard in self.shards], self.shard_offsets)

    def reset_verification(self) -> Snapshot:
        """Return this snapshot with every row to be verified again; see SectionFile.reset_verification."""
        return replace(self, shards=tuple(shard.reset_verification() for shard in self.shards))

    def read_ids(self, row_addresses: np.ndarray) -> np.ndarray:
        """Return int64, or objects of str, in the shape of `row_addresses`."""
        if not row_addresses.size:
            return np.empty(row_addresses.shape, object if self.id_type is str else np.int64)
        ids = self.id_reader.read_ids(row_addresses.astype(np.int64, copy=False).ravel())
        return ids.reshape(row_addresses.shape)

    def read_codes(self, row_addresses: np.ndarray) -> np.ndarray:
        return self._gather_rows(Shard.read_codes, row_addresses, (self.bits + 7) // 8, np.dtype(np.uint8))

    def read_vectors(self, row_addresses: np.ndarray) -> np.ndarray:
        """Return the vectors as float32, not normalized."""
        return self._gather_rows(Shard.read_vectors, row_addresses, self.dimension, np.dtype(np.float32))

    def read_exact_vectors(self, row_addresses: np.ndarray) -> np.ndarray:
        """Return the vectors in `vector_dtype`, as they were added."""
        if self.vector_dtype in (None, "float32"):
            return self.read_vectors(row_addresses)
        dtype = get_numpy_dtype(self.vector_dtype)
        return self._gather_rows(Shard.read_stored_vectors, row_addresses, self.dimension, dtype)

    def read_features(self, row_addresses: np.ndarray) -> np.ndarray:
        """Return the input rows as float32: the model's views side by side, with zeros for a missing one."""
        assert self.has_features
        dimension = self.dimension if self.model is None else sum(self.model.view_dimensions.values())
        return self._gather_rows(Shard.read_features, row_addresses, dimension, np.dtype(np.float32))

    def read_labels(self, row_addresses: np.ndarray) -> Labels:
        if self.label_type is None:
            return Labels((), np.zeros(np.size(row_addresses) + 1, np.int64), np.empty(0, np.int32))
        array = self.take_columns(row_addresses, [schema.LABELS_COLUMN]).column(0).combine_chunks()
        return import_columns_module().labels.convert_from_array(array, self.label_type)

    def take_columns(self, row_addresses: np.ndarray, names: Sequence[str]) -> pa.Table:
        """Return the columns `names` of `stored_schema`, with one row for each address."""
        groups = list(self.group_by_shard(row_addresses))
        order = np.argsort(np.concatenate([indices for _, indices, _ in groups])) if len(groups) > 1 else None
        shard_rows = [(self.shards[shard_index].column_files, rows) for shard_index, _, rows in groups]
        return import_columns_module().gather_table(
            shard_rows, list(map(self.stored_schema.field, names)), order
        )

    def iter_live_addresses(self, batch_size: int = 1 << 16) -> Iterator[np.ndarray]:
        """Yield the ascending addresses of all live rows, in batches."""
        for shard, offset in zip(self.shards, self.shard_offsets, strict=False):
            row_indices = bitmap.unpack_rows(shard.live_bitmap, shard.row_count)
            for start, stop in split_range(len(row_indices), batch_size):
                yield offset + row_indices[start:stop]

    def get_live_addresses(self, ranks: np.ndarray) -> np.ndarray:
        """Return the addresses of the rows that have the ascending `ranks` among the live rows."""
        row_addresses = np.empty(len(ranks), np.int64)
        first_rank = 0
        for shard, offset in zip(self.shards, self.shard_offsets, strict=False):
            start, stop = np.searchsorted(ranks, [first_rank, first_rank + shard.live_row_count])
            if start < stop:
                row_indices = bitmap.select_rows(shard.live_bitmap, ranks[start:stop] - first_rank)
                row_addresses[start:stop] = offset + row_indices
            first_rank += shard.live_row_count
        return row_addresses

    def validate_id_type(self, id_type: type) -> None:
        if self.id_type not in (None, id_type):
            expected, actual = schema.ID_TYPE_NAMES[self.id_type], schema.ID_TYPE_NAMES[id_type]
            raise InputError(f"{self.path} has {expected} ids, got {actual} ids. Pass {expected}s.")

    def iter_packed_ids(self, ids: IdColumn) -> Iterator[PackedIds]:
        """Yield `ids` in batches, checked to have this index's id type."""
        for start, stop in split_range(len(ids), ID_BATCH_SIZE):
            packed_ids = pack_ids(ids[start:stop])
            self.validate_id_type(get_id_type(packed_ids))
            yield packed_ids

    def find_addresses(self, ids: IdColumn) -> np.ndarray:
        """Return int64 (len(ids),): the address of each id's live row, or -1 if there is none."""
        row_addresses = np.full(len(ids), -1, np.int64)
        start = 0
        for packed_ids in self.iter_packed_ids(ids):
            for shard_index, query_indices, rows in find_ids(
                self.shards, self.id_indexes, IdQuery(packed_ids)
            ):
                row_addresses[start + query_indices] = self.shard_offsets[shard_index] + rows
            start += len(packed_ids)
        return row_addresses

    def group_by_shard(self, row_addresses: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each shard's index, with the indices of its rows in `row_addresses` and in the shard."""
        row_addresses = np.ravel(row_addresses).astype(np.int64, copy=False)
        if len(self.shards) == 1:
            yield 0, np.arange(len(row_addresses)), row_addresses
            return
        for shard_index, indices in group_indices(
            np.searchsorted(self.shard_offsets, row_addresses, "right") - 1
        ):
            yield shard_index, indices, row_addresses[indices] - self.shard_offsets[shard_index]

    def _gather_rows(
        self,
        read_rows: Callable[[Shard, np.ndarray], np.ndarray],
        row_addresses: np.ndarray,
        width: int,
        dtype: np.dtype,
    ) -> np.ndarray:
        shape = (*np.shape(row_addresses), width)
        result = np.empty((np.size(row_addresses), width), dtype)
        for shard_index, indices, row_indices in self.group_by_shard(row_addresses):
            rows = read_rows(self.shards[shard_index], row_indices)
            if len(rows) == len(result):
                return rows.astype(dtype, copy=False).reshape(shape)
            result[indices] = rows
        return result.reshape(shape)


def _create_reference(file: SectionFile) -> schema.FileReference:
    return schema.FileReference(file.name, file.digest, file.size)


def _create_optional_reference(file: SectionFile | np.ndarray | None) -> schema.FileReference | None:
    assert not isinstance(file, np.ndarray), "a live bitmap is written before its manifest"
    return None if file is None else _create_reference(file)
