"""Random access to compressed arrays, decoding each chunk once per pass and within the memory budget.

A row group is a range of rows that can be decoded independently. The most recently used groups are cached.
A group that is too large for memory, or slow to decode, is spilled to a temporary file.
"""

import os
import shutil
import threading
import time
import warnings
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from itertools import pairwise
from math import prod

import numpy as np

from streamhash.errors import InputError
from streamhash.runtime.memory import get_memory_budget
from streamhash.runtime.scratch_array import create_file_backed_array, create_scratch_root
from streamhash.runtime.threads import get_core_count

type Region = tuple[slice, ...]

TILE_BYTES = 8 << 20
IN_MEMORY_FRACTION = 1 / 16  # of the budget; larger decoded data is spilled
_DECODING_COPIES = 3  # compressed, decompressed, and the library's output
_SLOW_BYTES_PER_SECOND = 500e6  # well below the write rate of a temporary file
_MAX_RETAINED_BUDGETS = 16


def split_by_offsets(offsets: Sequence[int], start: int, stop: int) -> list[tuple[int, int, int]]:
    """Split rows [start, stop) into (part index, start, stop), relative to the parts that `offsets` bound."""
    return [
        (index, max(start - offsets[index], 0), min(stop, offsets[index + 1]) - offsets[index])
        for index in range(bisect_right(offsets, start) - 1, bisect_left(offsets, min(stop, offsets[-1])))
        if start < stop and offsets[index] < offsets[index + 1]
    ]


def merge_chunks(sizes: Sequence[int], min_size: int) -> list[int]:
    """Return the offsets of groups of consecutive chunks, all but the last at least `min_size` long."""
    offsets, end = [0], 0
    for size in sizes:
        end += size
        if end - offsets[-1] >= min_size:
            offsets.append(end)
    return offsets if offsets[-1] == end else [*offsets, end]


def are_missing_chunks_allowed() -> bool:
    return os.environ.get("STREAMHASH_MISSING_CHUNKS") == "fill"


class RowGroupArray(ABC):
    """A RowArray of one or two dimensions that is decoded by row group."""

    order = "C"  # the memory order in which tiles are contiguous

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, offsets: list[int], tile_bytes: int) -> None:
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self._offsets = offsets
        self._budget = get_memory_budget()
        self._decoder_count = max(1, self._budget // (2 * _DECODING_COPIES * tile_bytes))
        self._row_bytes = prod(self.shape[1:]) * self.dtype.itemsize
        self._process_id: int | None = None
        self._reset_cache_if_inherited()

    @abstractmethod
    def decode_tiles(self, start: int, stop: int) -> Iterator[tuple[Region, np.ndarray]]:
        """Yield the values of the row group [start, stop) as (region relative to the group, tile)."""

    def __getitem__(self, rows: slice) -> np.ndarray:
        self._reset_cache_if_inherited()
        ranges = split_by_offsets(self._offsets, *rows.indices(self.shape[0])[:2])
        blocks = [self._get_group(group)[start:stop] for group, start, stop in ranges]
        if len(blocks) == 1:
            return blocks[0]
        return np.concatenate(blocks) if blocks else np.empty((0, *self.shape[1:]), self.dtype)

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | dict.fromkeys(("_cache", "_retained", "_lock", "_decoders", "_process_id"))

    def _reset_cache_if_inherited(self) -> None:
        if self._process_id != os.getpid():  # forked or unpickled
            self._cache: dict[int, Future[np.ndarray]] = {}
            self._retained: dict[int, np.ndarray] = {}  # spilled groups, kept for later passes
            self._lock = threading.Lock()
            self._decoders = threading.Semaphore(self._decoder_count)
            self._process_id = os.getpid()

    def _get_group_bytes(self, group: int) -> int:
        return (self._offsets[group + 1] - self._offsets[group]) * self._row_bytes

    def _get_cache_capacity(self, group: int) -> int:
        return min(
            2 * get_core_count() + 2, max(3, self._budget // 8 // max(1, self._get_group_bytes(group)))
        )

    def _get_group(self, group: int) -> np.ndarray:
        if group in self._retained:
            return self._retained[group]
        future = self._request_group(group)
        if not future.done() and group + 2 < len(self._offsets) and group + 1 not in self._retained:
            self._request_group(group + 1)  # prefetch while another thread decodes `group`
        return future.result()

    def _request_group(self, group: int) -> Future[np.ndarray]:
        with self._lock:
            cached = self._cache.pop(group, None)
            self._cache[group] = future = cached or Future()
            while len(self._cache) > self._get_cache_capacity(group):
                del self._cache[next(iter(self._cache))]
        if cached is None:
            try:
                with self._decoders:
                    future.set_result(self._decode_group(group))
            except BaseException as error:  # future.result() raises it in every thread that needs the group
                future.set_exception(error)
                with self._lock:
                    self._cache.pop(group, None)
                if not isinstance(error, Exception):
                    raise
        return future

    def _decode_group(self, group: int) -> np.ndarray:
        start, stop = self._offsets[group : group + 2]
        shape, byte_count = (stop - start, *self.shape[1:]), self._get_group_bytes(group)
        is_spillable = self.dtype.kind not in "OT"
        is_spilled = is_spillable and byte_count > self._budget * IN_MEMORY_FRACTION
        start_time = time.perf_counter()
        values = self._allocate_group(shape, is_spilled)
        for region, tile in self.decode_tiles(start, stop):
            if tile.shape == shape and not is_spilled:
                values = tile
            else:
                values[region] = tile
            del tile  # release it before the next one is decoded
        is_slow = time.perf_counter() - start_time > byte_count / _SLOW_BYTES_PER_SECOND
        if is_spillable and (is_spilled or is_slow) and self._should_retain(group):
            if not is_spilled:
                values, decoded = self._allocate_group(shape, True), values
                values[...] = decoded
            self._retained[group] = values
        return values

    def _allocate_group(self, shape: tuple[int, ...], is_spilled: bool) -> np.ndarray:
        allocate = create_file_backed_array if is_spilled else np.empty
        return allocate(shape, self.dtype) if self.order == "C" else allocate(shape[::-1], self.dtype).T

    def _should_retain(self, group: int) -> bool:
        if len(self._offsets) - 1 <= self._get_cache_capacity(group):
            return False
        max_bytes = min(
            _MAX_RETAINED_BUDGETS * self._budget, shutil.disk_usage(create_scratch_root()).free // 4
        )
        return self.shape[0] * self._row_bytes <= max_bytes


class ChunkedArray(RowGroupArray):
    """An array stored as a grid of chunks, as in zarr, HDF5 and Dask."""

    may_exceed_budget = False  # whether an oversized chunk is a warning instead of an error

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype, chunks: Sequence[int | Sequence[int]], name: str
    ) -> None:
        self.name = name
        sizes = [
            [size] * (length // size) + [length % size] if isinstance(size, int) else list(size)
            for size, length in zip(chunks, shape, strict=True)
        ]
        item_bytes = max(1, dtype.itemsize)
        self._chunk_bytes = item_bytes * prod(map(max, sizes))
        offsets = merge_chunks(sizes[0], max(1, TILE_BYTES // 2 // max(1, item_bytes * prod(shape[1:]))))
        max_group_rows = max((stop - start for start, stop in pairwise(offsets)), default=1)
        min_tile_columns = max(1, 2 * TILE_BYTES // (item_bytes * max_group_rows))
        self._column_offsets = merge_chunks(sizes[1], min_tile_columns) if len(shape) == 2 else [0, 1]
        super().__init__(shape, dtype, offsets, max(self._chunk_bytes, TILE_BYTES))

    @abstractmethod
    def read_region(self, region: Region) -> np.ndarray:
        """Return the values of a chunk-aligned region."""

    def decode_tiles(self, start: int, stop: int) -> Iterator[tuple[Region, np.ndarray]]:
        if (required_bytes := _DECODING_COPIES * self._chunk_bytes) > self._budget:
            message = (
                f"{self.name} has chunks of {self._chunk_bytes >> 20:,} MiB, too large to decode within the "
                f"memory budget. Allow {(required_bytes >> 20) + 1}MiB with --memory or memory_limit(); "
                "`streamhash ingest` then makes a copy with small chunks."
            )
            if not self.may_exceed_budget:
                raise InputError(message)
            warnings.warn(message, stacklevel=2)
        for first_column, end_column in pairwise(self._column_offsets):
            columns = (slice(first_column, end_column),)[: len(self.shape) - 1]
            yield (slice(None), *columns), self.read_region((slice(start, stop), *columns))
