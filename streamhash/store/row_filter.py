"""The rows that an operation may see: one bitmap per shard, with deleted rows already excluded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from streamhash.core import bitmap
from streamhash.runtime.memory import get_memory_budget
from streamhash.store.shard import Shard

_MAX_CACHED_FILTERS = 256
_CACHE_BUDGET_FRACTION = 1 / 16


@dataclass(frozen=True, eq=False)
class RowFilter:
    masks: list[np.ndarray | None]  # a bitmap for each shard, or None for all of its rows
    row_count: int


class RowSelector:
    """Creates the row filters of one snapshot, and caches those of recent label sets."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = shards
        self.live_rows = select_live_rows(shards)
        self.select_labels = lru_cache(get_filter_cache_size(shards))(
            partial(_select_labels, shards, self.live_rows)
        )

    def select_addresses(self, row_addresses: np.ndarray) -> RowFilter:
        """Return the filter of `row_addresses`, which must be live. They may repeat, in any order."""
        shard_offsets = np.cumsum([0, *(shard.row_count for shard in self._shards)])
        row_addresses = np.sort(row_addresses)
        parts = np.split(row_addresses, np.searchsorted(row_addresses, shard_offsets[1:]))
        masks = [
            bitmap.pack_rows(part - offset, shard.row_count)
            for shard, offset, part in zip(self._shards, shard_offsets, parts, strict=False)
        ]
        return intersect_masks(self._shards, self.live_rows, masks)


def select_live_rows(shards: Sequence[Shard]) -> RowFilter:
    return RowFilter([shard.live_bitmap for shard in shards], sum(shard.live_row_count for shard in shards))


def get_filter_cache_size(shards: Sequence[Shard]) -> int:
    """Return how many row filters of these shards one cache may keep within the memory budget."""
    filter_byte_count = 1 + sum(shard.row_count for shard in shards) // 8
    affordable_count = int(get_memory_budget() * _CACHE_BUDGET_FRACTION / filter_byte_count)
    return max(1, min(_MAX_CACHED_FILTERS, affordable_count))


def intersect_masks(
    shards: Sequence[Shard], row_filter: RowFilter, masks: Sequence[np.ndarray | None]
) -> RowFilter:
    """Return the rows of `row_filter` that are also in `masks`, or `row_filter` itself if all are."""
    result: list[np.ndarray | None] = []
    total_count = 0
    for shard, first, second in zip(shards, row_filter.masks, masks, strict=True):
        mask = second if first is None else first if second is None else first & second
        row_count = shard.row_count if mask is None else bitmap.count_rows(mask)
        result.append(None if row_count == shard.row_count else mask)
        total_count += row_count
    return row_filter if total_count == row_filter.row_count else RowFilter(result, total_count)


def iter_row_addresses(
    shards: Sequence[Shard], row_filter: RowFilter, batch_size: int, offset: int = 0, limit: int | None = None
) -> Iterator[np.ndarray]:
    """Yield the ascending addresses of up to `limit` selected rows after the first `offset`, in batches."""
    remaining_count = row_filter.row_count if limit is None else limit
    shard_address = 0
    for shard, mask in zip(shards, row_filter.masks, strict=True):
        selected_count = shard.row_count if mask is None else bitmap.count_rows(mask)
        stop = min(selected_count, offset + remaining_count)
        for start in range(offset, stop, batch_size):
            yield shard_address + bitmap.select_rows(mask, np.arange(start, min(start + batch_size, stop)))
        remaining_count -= max(0, stop - offset)
        offset = max(0, offset - selected_count)
        shard_address += shard.row_count


def _select_labels(shards: Sequence[Shard], live_rows: RowFilter, class_names: frozenset[str]) -> RowFilter:
    return intersect_masks(shards, live_rows, [shard.find_label_rows(class_names) for shard in shards])
