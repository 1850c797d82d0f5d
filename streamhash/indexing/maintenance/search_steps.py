"""The maintenance steps of an index with vectors: segments, their calibration and the recall ceiling."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from streamhash.indexing import ivf_builder
from streamhash.indexing.calibration import calibrate_snapshot
from streamhash.indexing.maintenance.background import SnapshotChange
from streamhash.indexing.maintenance.recall_ceiling import is_ceiling_due, measure_recall_ceiling
from streamhash.indexing.policy import MaintenancePolicy
from streamhash.indexing.segment_builder import build_segment
from streamhash.indexing.shard_writer import ShardLayout
from streamhash.io.sections import SectionFile
from streamhash.search.calibration_curves import encode_calibration
from streamhash.store import schema
from streamhash.store.inverted_lists import resolve_segments
from streamhash.store.shard import Shard
from streamhash.store.snapshot import Snapshot

_MIN_SEGMENT_VALUES = 1 << 15  # rows * dimension; fewer are cheaper to scan than to search in a segment
_INLINE_ROW_ALLOWANCE = 4096  # a commit indexes its own rows and up to this many others

type ShardGroups = Sequence[Sequence[Shard]]


def update_search_structures(snapshot: Snapshot, layout: ShardLayout, policy: MaintenancePolicy) -> Snapshot:
    """Do everything that `policy` calls for, on the calling thread."""
    snapshot = ivf_builder.update_search_index(snapshot, layout.create_path, policy)
    if is_ceiling_due(snapshot):
        snapshot = replace(snapshot, recall_ceiling=measure_recall_ceiling(snapshot))
    return snapshot


def index_new_rows(
    snapshot: Snapshot, layout: ShardLayout, added_count: int, claims: Collection[str]
) -> Snapshot:
    """Give the rows of one commit in a stream their own segment, unless that is more than a small step."""
    snapshot = ivf_builder.drop_unused_segments(snapshot)
    if snapshot.segments:
        unindexed = [snapshot.shards[index] for index in resolve_segments(snapshot)[1]]
        shards = [shard for shard in unindexed if shard.name not in claims]
        row_count = sum(shard.live_row_count for shard in shards)
        if _MIN_SEGMENT_VALUES / snapshot.dimension < row_count <= added_count + _INLINE_ROW_ALLOWANCE:
            groups = ivf_builder.group_shards(shards)
            snapshot = replace(
                snapshot, segments=(*snapshot.segments, *write_segments(snapshot, groups, layout))
            )
    if snapshot.recall_ceiling is None and is_ceiling_due(snapshot):
        snapshot = replace(snapshot, recall_ceiling=measure_recall_ceiling(snapshot))
    return snapshot


def plan_background_segments(snapshot: Snapshot) -> ShardGroups:
    return ivf_builder.plan_segments(snapshot, MaintenancePolicy.DEFERRED)


def write_segments(snapshot: Snapshot, groups: ShardGroups, layout: ShardLayout) -> tuple[SectionFile, ...]:
    return tuple(
        build_segment(snapshot, shards, layout.create_path(schema.SEGMENT_FILE)) for shards in groups
    )


def build_segments(snapshot: Snapshot, groups: ShardGroups, layout: ShardLayout) -> SnapshotChange:
    segments = write_segments(snapshot, groups, layout)
    return lambda pending, _: replace(pending, segments=(*pending.segments, *segments))


def is_measurement_due(snapshot: Snapshot) -> bool:
    return ivf_builder.is_calibration_due(snapshot, MaintenancePolicy.DEFERRED) or is_ceiling_due(snapshot)


def measure_search(snapshot: Snapshot, _layout: ShardLayout) -> SnapshotChange:
    """Measure the calibration and the recall ceiling, each if it is due."""
    calibration = ceiling = None
    if ivf_builder.is_calibration_due(snapshot, MaintenancePolicy.DEFERRED):
        calibration = encode_calibration(calibrate_snapshot(snapshot))
        snapshot = replace(snapshot, calibration=calibration)
    if is_ceiling_due(snapshot):
        ceiling = measure_recall_ceiling(snapshot)
    return lambda pending, _: replace(
        pending,
        calibration=calibration or pending.calibration,
        recall_ceiling=ceiling or pending.recall_ceiling,
    )
