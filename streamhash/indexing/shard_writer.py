"""Writes shards. Vectors stream to the file; codes, ids and columns are buffered until it is finished."""

from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from streamhash.indexing.batch import Batch
from streamhash.io import disk
from streamhash.io.sections import SectionWriter
from streamhash.kernels.planes import plane_blocks
from streamhash.runtime.memory import get_memory_budget
from streamhash.store import schema
from streamhash.store.ids import concatenate_ids, encode_ids
from streamhash.store.manifest import create_file_path
from streamhash.store.shard import Shard, import_columns_module
from streamhash.store.snapshot import Snapshot
from streamhash.store.vectors import to_section_dtype

SHARD_ROWS = 1 << 20
_MAX_BUFFERED_BYTES = 1 << 28
_BATCH_OVERHEAD_BYTES = 1024  # the Python objects of one buffered batch


@dataclass(frozen=True)
class ShardLayout:
    """What new shards have in common. It records the paths that it hands out, for removal after a failure."""

    directory: Path
    bits: int
    is_quantized: bool
    max_buffered_bytes: int
    created_paths: list[Path] = field(default_factory=list)

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot) -> Self:
        max_buffered_bytes = min(get_memory_budget() // 6, _MAX_BUFFERED_BYTES)
        return cls(snapshot.path, snapshot.bits, snapshot.vector_bits is not None, max_buffered_bytes)

    def create_path(self, kind: str) -> Path:
        path = create_file_path(self.directory, kind)
        self.created_paths.append(path)
        return path

    def remove_files(self, start: int = 0) -> None:
        """Remove the files at `created_paths[start:]`."""
        while len(self.created_paths) > start:
            disk.remove_file(self.created_paths.pop())

    def get_fill_fraction(self, shard: Shard) -> float:
        """Return the fraction of a full shard that the live rows of `shard` would fill."""
        buffered_bytes = shard.file.meta[schema.META_BUFFERED_BYTES] + sum(
            file.size for file in shard.update_files
        )
        return shard.live_row_count * max(
            1 / SHARD_ROWS, buffered_bytes / shard.row_count / self.max_buffered_bytes
        )


class ShardBuilder:
    """One open shard. Its rows share a vector dtype and a column schema.

    As with SectionWriter, a copy can resume from its own state if the original is not used again.
    """

    def __init__(self, layout: ShardLayout, first_batch: Batch) -> None:
        self._layout = layout
        self._vector_dtype = None if first_batch.vectors is None else first_batch.vectors.dtype
        self._column_schema = None if first_batch.columns is None else first_batch.columns.schema
        self._writer = SectionWriter(layout.create_path(schema.SHARD_FILE))
        self._features_writer = None
        if first_batch.features is not None:
            self._features_writer = SectionWriter(layout.create_path(schema.FEATURES_FILE))
        self._batches: list[Batch] = []  # shared with copies; the first _batch_count belong to this one
        self._batch_count = 0
        self._row_count = 0
        self._buffered_bytes = 0

    def __copy__(self) -> ShardBuilder:
        builder = object.__new__(ShardBuilder)
        vars(builder).update(
            vars(self), _writer=copy(self._writer), _features_writer=copy(self._features_writer)
        )
        return builder

    def get_capacity(self, batch: Batch) -> int:
        """Return how many rows like those of `batch` this shard can still take."""
        if batch.vectors is not None and self._vector_dtype not in (batch.vectors.dtype, batch.input_dtype):
            return 0
        if (None if batch.columns is None else batch.columns.schema) != self._column_schema:
            return 0
        if (
            self._buffered_bytes + self._batch_count * _BATCH_OVERHEAD_BYTES
            >= self._layout.max_buffered_bytes
        ):
            return 0
        return SHARD_ROWS - self._row_count

    def append(self, batch: Batch) -> None:
        if batch.vectors is not None:
            self._writer.append(
                schema.VECTORS, to_section_dtype(batch.vectors.astype(self._vector_dtype, copy=False))
            )
        if self._features_writer is not None and batch.features is not None:
            self._features_writer.append(schema.FEATURES, batch.features)
        # Copies, because the caller may reuse its arrays.
        columns = None if batch.columns is None else import_columns_module().copy_table(batch.columns)
        buffered_batch = Batch(batch.codes.copy(), batch.ids, columns=columns)
        self._batches[self._batch_count :] = [buffered_batch]
        self._batch_count += 1
        self._row_count += len(batch)
        self._buffered_bytes += buffered_batch.buffered_bytes

    def finish(self) -> Shard:
        """Return the shard, not yet synced. Of the rows that share an id, only the last is live."""
        writer = self._writer
        bits = self._layout.bits
        batches = self._batches[: self._batch_count]
        if bits:
            for block in plane_blocks(np.concatenate([batch.codes for batch in batches]), bits):
                writer.append(schema.PLANES, block)
        id_sections, meta, superseded_rows = encode_ids(concatenate_ids([batch.ids for batch in batches]))
        for name, array in id_sections.items():
            writer.append(name, array)
        meta[schema.META_BUFFERED_BYTES] = self._buffered_bytes
        if self._vector_dtype is not None:
            meta[schema.META_VECTOR_DTYPE] = (
                schema.QUANTIZED if self._layout.is_quantized else self._vector_dtype.name
            )
        if self._column_schema is not None:
            meta[schema.META_COLUMN_NAMES] = self._column_schema.names
            import_columns_module().write_tables(writer, [batch.columns for batch in batches])
        features_file = (
            None if self._features_writer is None else self._features_writer.finish({}, sync=False)
        )
        file = writer.finish(meta, sync=False)
        shard = Shard(file, self._row_count, self._row_count, bits, features_file=features_file)
        return shard.delete_rows(superseded_rows)


class ShardStream:
    """Splits a stream of batches into shards."""

    def __init__(
        self, layout: ShardLayout, shards: tuple[Shard, ...] = (), builder: ShardBuilder | None = None
    ) -> None:
        self._layout = layout
        self.shards = shards
        self._builder = builder

    def __copy__(self) -> ShardStream:
        return ShardStream(self._layout, self.shards, copy(self._builder))

    def append(self, batch: Batch) -> None:
        while len(batch):
            self._builder = self._builder or ShardBuilder(self._layout, batch)
            capacity = self._builder.get_capacity(batch)
            if capacity >= len(batch):
                self._builder.append(batch)
                return
            if capacity:
                self._builder.append(batch.slice_rows(0, capacity))
                batch = batch.slice_rows(capacity, len(batch))
            self.finish_shard()

    def finish_shard(self) -> None:
        """Finish the open shard, if there is one."""
        if self._builder is not None:
            self.shards += (self._builder.finish(),)
            self._builder = None


def write_shards(layout: ShardLayout, batches: Iterable[Batch], *, sync: bool) -> tuple[Shard, ...]:
    """Write new shards of these rows. Running it twice only leaves orphan files.

    A Dask worker must `sync` its files, since the commit cannot reach another machine's page cache.
    """
    stream = ShardStream(layout)
    for batch in batches:
        stream.append(batch)
    stream.finish_shard()
    for shard in stream.shards if sync else ():
        for file in shard.files:
            disk.sync_file(file.path)
    return stream.shards
