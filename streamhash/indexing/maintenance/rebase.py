"""Carries the deletes and updates that were committed during a merge over to the merged shards."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from streamhash.core import bitmap
from streamhash.indexing.shard_writer import ShardLayout
from streamhash.store.shard import Shard
from streamhash.store.snapshot import Snapshot


def replace_merged_shards(
    snapshot: Snapshot, sources: Sequence[Shard], merged_shards: tuple[Shard, ...], layout: ShardLayout
) -> Snapshot:
    """Replace the shards that `sources` were in an earlier commit with `merged_shards`, their live rows."""
    names = [shard.name for shard in snapshot.shards]
    if sources[0].name not in names:  # the index has dropped its vectors
        return snapshot
    start = names.index(sources[0].name)
    stop = start + len(sources)
    assert names[start:stop] == [source.name for source in sources]
    merged = replace(snapshot, shards=merged_shards)
    first_address = 0
    for source, current in zip(sources, snapshot.shards[start:stop], strict=True):
        if source.live_row_count and (current.live_row_count, current.update_files) != (
            source.live_row_count,
            source.update_files,
        ):
            copied_rows = bitmap.unpack_rows(source.live_bitmap, source.row_count)
            merged = _copy_deletes(merged, first_address, copied_rows, current)
            if new_files := [file.name for file in current.update_files if file not in source.update_files]:
                merged = _copy_updates(merged, first_address, copied_rows, current, new_files, layout)
        first_address += source.live_row_count
    return replace(snapshot, shards=(*snapshot.shards[:start], *merged.shards, *snapshot.shards[stop:]))


def _copy_deletes(merged: Snapshot, first_address: int, copied_rows: np.ndarray, current: Shard) -> Snapshot:
    """Row `copied_rows[i]` of `current` has the address `first_address + i` in `merged`."""
    is_live = bitmap.contains_rows(current.reset_verification().live_bitmap, copied_rows)
    shards = list(merged.shards)
    for index, _, row_indices in merged.group_by_shard(first_address + np.flatnonzero(~is_live)):
        shards[index] = shards[index].delete_rows(row_indices)
    return replace(merged, shards=tuple(shards))


def _copy_updates(
    merged: Snapshot,
    first_address: int,
    copied_rows: np.ndarray,
    current: Shard,
    file_names: Sequence[str],
    layout: ShardLayout,
) -> Snapshot:
    import pyarrow as pa

    from streamhash.indexing.column_updates import read_updates, update_snapshot

    for name, (row_indices, values) in read_updates(current, file_names, merged.stored_schema).items():
        _, ranks, value_indices = np.intersect1d(
            copied_rows, row_indices, assume_unique=True, return_indices=True
        )
        if len(ranks):
            merged = update_snapshot(
                layout, merged, first_address + ranks, pa.table({name: values.take(value_indices)})
            )
    return merged
