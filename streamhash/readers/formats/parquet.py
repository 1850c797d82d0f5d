"""Parquet files, local or at an fsspec URL, decoded one batch at a time."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streamhash.core.source import RowArray
from streamhash.readers.formats.row_groups import (
    TILE_BYTES,
    Region,
    RowGroupArray,
    merge_chunks,
    split_by_offsets,
)
from streamhash.readers.formats.table import SAMPLE_ROWS, ArrowTable, TableVectors, collect_tables
from streamhash.readers.location import Location

_BATCH_VALUES = 1 << 18  # the decoder's levels and values then fit in the CPU cache
_BATCH_ROWS = 1 << 13
_MIN_GROUP_VALUES = 1 << 16
_CACHED_GROUP_COUNT = 4


class ParquetTable(ArrowTable):
    def __init__(self, location: Location) -> None:
        self._location = location.to_absolute()
        self._metadata = None
        with self._open_file() as file:
            self._metadata, schema = file.metadata, file.schema_arrow
        self.group_sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        self._group_offsets = np.cumsum([0, *self.group_sizes]).tolist()
        self._cache: dict[tuple[int, tuple[str, ...]], pa.Table] = {}
        self._lock = threading.Lock()
        super().__init__(location.path, schema, self._group_offsets[-1])
        self._empty_table = pa.Table.from_batches([], schema)

    @contextmanager
    def _open_file(self) -> Iterator[pq.ParquetFile]:
        path, is_url = self._location.path, self._location.is_url
        if is_url:
            import fsspec

            filesystem, path = fsspec.url_to_fs(path)
        with filesystem.open(path, "rb", cache_type="none") if is_url else open(path, "rb") as file:
            yield pq.ParquetFile(
                file,
                metadata=self._metadata,
                # A buffer streams a column chunk instead of reading it whole.
                buffer_size=4 << 20 if is_url else 1 << 20,
                pre_buffer=False,
                page_checksum_verification=True,
            )

    def iter_batches(self, names: list[str], start: int, stop: int, batch_size: int) -> Iterator[pa.Table]:
        """Yield the undecoded rows [start, stop), which begin and end at row group boundaries."""
        groups = [group for group, _, _ in split_by_offsets(self._group_offsets, start, stop)]
        with self._open_file() as file:
            for batch in file.iter_batches(batch_size, groups, names, use_threads=False):
                start += len(batch)
                yield pa.table(batch)
        pa.default_memory_pool().release_unused()  # the allocator would retain several times its peak
        if start < stop:
            raise EOFError(f"the data ends at row {start:,}")

    def read_stored(self, names: list[str], start: int, stop: int) -> pa.Table:
        if not names or start >= stop:
            return self._empty_table
        if stop <= min(SAMPLE_ROWS, self.group_sizes[0]):  # a sample must not decode a whole row group
            return next(self.iter_batches(names, 0, stop, stop))[start:]
        ranges = split_by_offsets(self._group_offsets, start, stop)
        return pa.concat_tables([self._read_group(group, names)[first:end] for group, first, end in ranges])

    def _read_group(self, group: int, names: list[str]) -> pa.Table:
        with self._lock:
            key = (group, tuple(names))
            if (table := self._cache.pop(key, None)) is None:
                start, stop = self._group_offsets[group : group + 2]
                table = collect_tables(self.iter_batches(names, start, stop, _BATCH_ROWS))
            self._cache[key] = table
            if len(self._cache) > _CACHED_GROUP_COUNT:
                del self._cache[next(iter(self._cache))]
            return table

    def open_vectors(self, names: list[str]) -> RowArray:
        return _ParquetVectors(self, names)


class _ParquetVectors(RowGroupArray):
    def __init__(self, table: ParquetTable, names: list[str]) -> None:
        self._table, self._names = table, names
        self._vectors = vectors = TableVectors(table, names)
        self.order = "F" if len(names) > 1 else "C"
        offsets = merge_chunks(table.group_sizes, max(1, _MIN_GROUP_VALUES // max(1, vectors.shape[1])))
        super().__init__(vectors.shape, vectors.dtype, offsets, TILE_BYTES)

    def decode_tiles(self, start: int, stop: int) -> Iterator[tuple[Region, np.ndarray]]:
        offset = 0
        batch_size = max(256, _BATCH_VALUES // self.shape[1])
        for batch in self._table.iter_batches(self._names, start, stop, batch_size):
            first_row = start + offset
            batch = self._table.decode_rows(batch, self._names, first_row, first_row + len(batch))
            tile = self._vectors.convert_rows(batch, first_row)
            yield (slice(offset, offset + len(tile)),), tile
            offset += len(tile)
