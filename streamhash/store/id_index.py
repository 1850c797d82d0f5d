"""Finds the live rows that have some ids, without loading the index's ids.

Each shard can be searched by itself. Searching all of them for every new row would take quadratic time,
so a large index also has id indexes: the keys of many shards in one sorted array, with the shard as each
key's payload. They are merged as they grow, so a lookup reads only a few.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from streamhash.core import bitmap
from streamhash.io.sections import SectionFile, SectionWriter
from streamhash.kernels.ids import PAYLOAD_MASK, match_keys
from streamhash.runtime.memory import get_memory_budget
from streamhash.store import schema
from streamhash.store.ids import PackedIds, StringArray, compute_sorted_keys, create_descriptor
from streamhash.store.shard import Shard

MIN_INDEXED_SHARDS = 8
MIN_INDEXED_SHARD_ROWS = 1 << 17  # a smaller shard is likely to be merged
_MERGE_RATIO = 3
_SORT_BATCH_KEYS = 1 << 20


class IdQuery:
    """Up to 2**24 ids to look up."""

    def __init__(self, ids: PackedIds, keys: np.ndarray | None = None) -> None:
        self.ids = ids
        self._keys = keys
        self.id_range = None if isinstance(ids, StringArray) else (int(ids.min()), int(ids.max()))

    @cached_property
    def keys(self) -> np.ndarray:
        return compute_sorted_keys(self.ids) if self._keys is None else self._keys


class IdMatches(NamedTuple):
    """Id `query_indices[i]` of the query is that of the shard's live row `row_indices[i]`."""

    shard_index: int
    query_indices: np.ndarray
    row_indices: np.ndarray


def may_contain_ids(shard: Shard, id_range: Sequence[int] | None) -> bool:
    """Return False if the shard has no live id in the inclusive `id_range`. Strings have no range."""
    if id_range is None or not shard.live_row_count:
        return shard.live_row_count > 0
    low, high = shard.file.meta[schema.META_ID_RANGE]
    return low <= id_range[1] and id_range[0] <= high


def find_ids(
    shards: Sequence[Shard], id_indexes: Sequence[SectionFile], query: IdQuery
) -> Iterator[IdMatches]:
    """Yield the matches of each shard that has some, once per shard."""
    remaining = {
        shard.name: index for index, shard in enumerate(shards) if may_contain_ids(shard, query.id_range)
    }
    candidates = []  # (shard index, the keys that it may have; None for all)
    for id_index in id_indexes:
        shard_indices = [remaining.pop(name, None) for name in id_index.meta[schema.META_SHARD_NAMES]]
        if any(index is not None for index in shard_indices):
            key_indices, payloads = _match_keys(query.keys, id_index)
            for payload, members in group_indices(payloads):
                if (shard_index := shard_indices[payload]) is not None:
                    candidates.append((shard_index, query.keys[key_indices[members]]))
    candidates += [(index, query.keys if shards[index].has_id_keys else None) for index in remaining.values()]
    for shard_index, keys in candidates:
        shard = shards[shard_index]
        query_indices, row_indices = (
            _find_in_runs(shard, query) if keys is None else _find_by_hash(shard, query, keys)
        )
        if len(row_indices):
            yield IdMatches(shard_index, query_indices, row_indices)


def group_indices(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each distinct small nonnegative integer of `values`, with the ascending indices that have it."""
    order = np.argsort(values, kind="stable")
    counts = np.bincount(values)
    start = 0
    for value in np.flatnonzero(counts).tolist():
        yield value, order[start : start + counts[value]]
        start += counts[value]


def _match_keys(keys: np.ndarray, file: SectionFile) -> tuple[np.ndarray, np.ndarray]:
    if (descriptor := file.cache.get(schema.ID_KEYS)) is None:
        descriptor = file.cache[schema.ID_KEYS] = np.array(create_descriptor(file, schema.ID_KEYS), np.int64)
    stored_keys = file.get_unverified_array(schema.ID_KEYS)
    count = len(keys)
    while True:
        key_indices, payloads = np.empty((2, count), np.int64)
        count, any_pending = match_keys(keys, stored_keys, descriptor, key_indices, payloads)
        if any_pending:
            file.verify_pending_pages()
        if count <= len(payloads):
            return key_indices[:count], payloads[:count]


def _find_by_hash(shard: Shard, query: IdQuery, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    key_indices, row_indices = _match_keys(keys, shard.file)
    if not len(row_indices):
        return key_indices, row_indices
    is_live = bitmap.contains_rows(shard.live_bitmap, row_indices)
    query_indices = keys[key_indices[is_live]] & PAYLOAD_MASK
    row_indices = row_indices[is_live]
    ids = query.ids
    expected_ids = ids.decode_rows(query_indices) if isinstance(ids, StringArray) else ids[query_indices]
    stored_ids = shard.id_reader.read_ids(row_indices)
    is_equal = stored_ids == np.array(expected_ids, stored_ids.dtype)
    return query_indices[is_equal], row_indices[is_equal]


def _find_in_runs(shard: Shard, query: IdQuery) -> tuple[np.ndarray, np.ndarray]:
    assert isinstance(query.ids, np.ndarray)
    file = shard.file
    low, high = file.meta[schema.META_ID_RANGE]
    query_indices = np.flatnonzero((query.ids >= low) & (query.ids <= high))
    ids = query.ids[query_indices]
    first_ids = file.read_array(schema.IDS)
    runs = np.searchsorted(first_ids, ids, "right") - 1
    first_rows = runs
    run_lengths = np.ones_like(runs)
    if schema.ID_RUN_OFFSETS in file.section_names:
        run_offsets = file.read_array(schema.ID_RUN_OFFSETS)
        first_rows = run_offsets[runs].astype(np.int64)
        is_last_run = runs + 1 == len(run_offsets)
        run_lengths = (
            np.where(is_last_run, shard.row_count, run_offsets.take(runs + 1, mode="clip")) - first_rows
        )
    is_in_run = ids <= first_ids[runs] + (run_lengths - 1)
    row_indices = (first_rows + (ids - first_ids[runs]))[is_in_run]
    is_live = bitmap.contains_rows(shard.live_bitmap, row_indices)
    return query_indices[is_in_run][is_live], row_indices[is_live]


def is_indexable(shard: Shard) -> bool:
    return shard.row_count >= MIN_INDEXED_SHARD_ROWS and shard.has_id_keys


def update_id_indexes(
    shards: Sequence[Shard], id_indexes: Sequence[SectionFile], create_path: Callable[[str], Path]
) -> tuple[SectionFile, ...]:
    """Return the id indexes for `shards`: those that are still useful, and at most one new one."""
    uncovered = {shard.name: shard for shard in shards if is_indexable(shard)}
    kept_indexes = []
    members = []
    for id_index in id_indexes:
        names = id_index.meta[schema.META_SHARD_NAMES]
        if 2 * sum(name in uncovered for name in names) > len(names):
            kept_indexes.append(id_index)
            members.append([uncovered.pop(name) for name in names if name in uncovered])
    if len(uncovered) < MIN_INDEXED_SHARDS:
        return tuple(kept_indexes)
    members.append(list(uncovered.values()))
    first = find_merge_start(list(map(len, members)), _MERGE_RATIO)
    covered_shards = [shard for group in members[first:] for shard in group]
    return (*kept_indexes[:first], _write_id_index(create_path(schema.ID_INDEX_FILE), covered_shards))


def find_merge_start(sizes: Sequence[float], ratio: float) -> int:
    """Return the first part, oldest first, that is at most 1 / `ratio` of all later ones, or else the last.

    Always merging from that part on copies each item a logarithmic number of times.
    """
    later_size = sum(sizes)
    for index, size in enumerate(sizes):
        later_size -= size
        if ratio * size <= later_size:
            return index
    return len(sizes) - 1


def _write_id_index(path: Path, shards: Sequence[Shard]) -> SectionFile:
    shard_keys = [shard.file.reset_verification().read_array(schema.ID_KEYS) for shard in shards]
    batch_size = min(_SORT_BATCH_KEYS, get_memory_budget() // 128)
    batch_count = -(-sum(map(len, shard_keys)) // batch_size)
    boundaries = np.array([(batch << 63) // batch_count & ~PAYLOAD_MASK for batch in range(batch_count)])
    shard_cuts = [np.append(np.searchsorted(keys, boundaries), len(keys)) for keys in shard_keys]
    with SectionWriter(path) as writer:
        for batch in range(batch_count):
            parts = [
                keys[cuts[batch] : cuts[batch + 1]] & ~PAYLOAD_MASK | shard_index
                for shard_index, (keys, cuts) in enumerate(zip(shard_keys, shard_cuts, strict=True))
            ]
            writer.append(schema.ID_KEYS, np.sort(np.concatenate(parts)))
        return writer.finish({schema.META_SHARD_NAMES: [shard.name for shard in shards]}, sync=False)
