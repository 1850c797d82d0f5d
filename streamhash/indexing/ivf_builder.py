"""The maintenance policy of segments and their calibration. It depends on row counts, never on a clock.

Each segment has its own centroids, so new rows never unbalance old lists and nothing needs retraining.
Every segment adds a little to each query, so segments are rebuilt together as smaller ones accumulate.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from streamhash.indexing.calibration import calibrate_snapshot
from streamhash.indexing.policy import MaintenancePolicy
from streamhash.indexing.segment_builder import BYTES_PER_ROW, build_segment
from streamhash.runtime.memory import get_memory_budget
from streamhash.search.calibration_curves import decode_calibration, encode_calibration
from streamhash.search.flat import MAX_FLAT_ROWS
from streamhash.store import schema
from streamhash.store.inverted_lists import compute_row_bits, resolve_segments
from streamhash.store.shard import Shard
from streamhash.store.snapshot import Snapshot

_MAX_UNINDEXED_VALUES = 1 << 15  # rows * dimension; scanning them costs a query less than a segment would
_MIN_LIVE_FRACTION = 0.5  # of a segment's entries, below which it is rebuilt
# A segment is rebuilt with all smaller ones once they hold this many times its rows.
_MERGE_RATIOS = {MaintenancePolicy.DEFERRED: 16, MaintenancePolicy.INCREMENTAL: 6}
# Calibration is repeated when the rows added or deleted since reach this fraction of the row count.
_MAX_CHURN = {MaintenancePolicy.DEFERRED: 1.0, MaintenancePolicy.INCREMENTAL: 0.05}
_MAX_PHYSICAL_MEMORY_FRACTION = 0.25  # a build reads its shards in random order, so they must stay cached

type ShardGroup = tuple[Shard, ...]


def _count_live_rows(shards: Sequence[Shard]) -> int:
    return sum(shard.live_row_count for shard in shards)


def _fits_one_segment(shards: Sequence[Shard], size_factor: float = 1) -> bool:
    physical_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (
        size_factor * BYTES_PER_ROW * _count_live_rows(shards) <= get_memory_budget()
        and size_factor * sum(shard.file.size for shard in shards)
        <= _MAX_PHYSICAL_MEMORY_FRACTION * physical_memory
        and len(shards) << compute_row_bits(shards) <= 1 << 32
    )


def group_shards(shards: Sequence[Shard]) -> list[ShardGroup]:
    groups: list[ShardGroup] = []
    for shard in shards:
        if groups and _fits_one_segment((*groups[-1], shard)):
            groups[-1] += (shard,)
        else:
            groups.append((shard,))
    return groups


def plan_segments(snapshot: Snapshot, policy: MaintenancePolicy) -> list[ShardGroup]:
    """Return the shards of each segment that should be built now."""
    if policy is MaintenancePolicy.SKIP or not snapshot.has_vectors or len(snapshot) <= MAX_FLAT_ROWS:
        return []
    segments, unindexed_indices = resolve_segments(snapshot)
    if policy is MaintenancePolicy.FULL:
        compact = {
            segment.shards
            for segment in segments
            if segment.is_current and segment.row_count == segment.live_row_count
        }
        groups = group_shards([shard for shard in snapshot.shards if shard.live_row_count])
        return [group for group in groups if group not in compact]

    pending = [snapshot.shards[index] for index in unindexed_indices]
    mergeable = []
    for segment in segments:
        if not segment.is_current or segment.live_row_count < _MIN_LIVE_FRACTION * segment.row_count:
            pending += segment.shards
        elif _fits_one_segment(segment.shards, size_factor=2):
            mergeable.append(segment.shards)
    if _count_live_rows(pending) * snapshot.dimension <= _MAX_UNINDEXED_VALUES and segments:
        return []
    mergeable.sort(key=_count_live_rows, reverse=True)
    smaller_count = _count_live_rows(pending) + sum(map(_count_live_rows, mergeable))
    for index, shards in enumerate(mergeable):
        smaller_count -= _count_live_rows(shards)
        if smaller_count >= _MERGE_RATIOS[policy] * _count_live_rows(shards):
            pending += [shard for group in mergeable[index:] for shard in group]
            break
    names = {shard.name for shard in pending}
    return group_shards([shard for shard in snapshot.shards if shard.name in names])


def is_calibration_due(snapshot: Snapshot, policy: MaintenancePolicy) -> bool:
    if policy is MaintenancePolicy.SKIP or not snapshot.segments:
        return False
    calibration = decode_calibration(snapshot.calibration)
    sample_name = snapshot.sample_queries and snapshot.sample_queries.name
    if calibration is None or calibration.sample_name != sample_name or policy is MaintenancePolicy.FULL:
        return True
    return calibration.compute_churn(snapshot) >= _MAX_CHURN[policy]


def drop_unused_segments(snapshot: Snapshot) -> Snapshot:
    """Return `snapshot` without the segments that cover no live row."""
    if not snapshot.segments:
        return snapshot
    if len(snapshot) <= MAX_FLAT_ROWS // 2:
        return replace(snapshot, segments=(), calibration={})
    files = tuple(segment.file for segment in resolve_segments(snapshot)[0])
    return snapshot if files == snapshot.segments else replace(snapshot, segments=files)


def update_search_index(
    snapshot: Snapshot, create_path: Callable[[str], Path], policy: MaintenancePolicy
) -> Snapshot:
    """Return `snapshot` with the segments and the calibration that `policy` calls for."""
    if groups := plan_segments(snapshot, policy):
        files = [build_segment(snapshot, shards, create_path(schema.SEGMENT_FILE)) for shards in groups]
        snapshot = replace(snapshot, segments=(*snapshot.segments, *files))
    snapshot = drop_unused_segments(snapshot)
    if is_calibration_due(snapshot, policy):
        snapshot = replace(snapshot, calibration=encode_calibration(calibrate_snapshot(snapshot)))
    return snapshot
