"""Decides which maintenance steps run with a commit and which in the background.

The policy depends on row counts, never on a clock. In a stream of commits, a commit does only work in
proportion to its own rows, and larger steps run in the background.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from types import ModuleType

from streamhash.indexing.maintenance.background import BackgroundTasks, SnapshotChange
from streamhash.indexing.maintenance.rebase import replace_merged_shards
from streamhash.indexing.merge import iter_merged_batches, merge_shards, plan_merges
from streamhash.indexing.policy import MaintenancePolicy
from streamhash.indexing.shard_writer import ShardLayout, write_shards
from streamhash.runtime.progress import track_progress
from streamhash.runtime.threads import fork_lock
from streamhash.store.id_index import update_id_indexes
from streamhash.store.shard import Shard
from streamhash.store.snapshot import Snapshot

# A shard is merged once later ones are this many times its size. A higher ratio copies each row less often
# and leaves more shards. Commits of few rows can afford a lower one.
_INCREMENTAL_MERGE_RATIO = 3
_MAX_STREAM_MERGE_RATIO = 15
_ROWS_PER_MERGE_RATIO = 64
_MAX_INLINE_MERGE_BYTES = 1 << 20
_MAX_MERGE_TASKS = 4
_MAX_UNMERGED_SHARDS = 128  # beyond this, a commit waits for the background
_CALIBRATION_CLAIM = "calibration"


@cache
def _import_search_steps() -> ModuleType:
    """An index of codes has no search index, and need not load its kernels."""
    with fork_lock:
        from streamhash.indexing.maintenance import search_steps
    return search_steps


class Maintainer:
    """The maintenance state of one writer."""

    def __init__(self) -> None:
        self._tasks = BackgroundTasks()

    def run_maintenance(
        self, snapshot: Snapshot, layout: ShardLayout, policy: MaintenancePolicy, added_count: int
    ) -> Snapshot:
        """Return a pending snapshot with the maintenance that should be committed with it.

        Shards are merged only if `added_count` is positive, so that deletes alone never rewrite rows.
        """
        if policy is MaintenancePolicy.SKIP:
            return snapshot
        if policy is MaintenancePolicy.DEFERRED:
            return self._run_deferred(snapshot, layout, added_count)
        self._tasks.wait_for_tasks()
        snapshot = self._tasks.apply_results(snapshot, layout)
        if added_count:
            snapshot = merge_shards(
                snapshot, plan_merges(snapshot.shards, layout, _INCREMENTAL_MERGE_RATIO), layout
            )
        if snapshot.has_vectors:
            snapshot = _import_search_steps().update_search_structures(snapshot, layout, policy)
        return snapshot

    def _run_deferred(self, snapshot: Snapshot, layout: ShardLayout, added_count: int) -> Snapshot:
        if self._tasks and len(snapshot.shards) - self._count_claimed_prefix(snapshot) > _MAX_UNMERGED_SHARDS:
            self._tasks.wait_for_newest_task()
        snapshot = self._tasks.apply_results(snapshot, layout)
        runs = self._plan_stream_merges(snapshot, layout, added_count)
        small_runs = [
            run
            for run in runs
            if _count_bytes(snapshot.shards[run.start : run.stop]) <= _MAX_INLINE_MERGE_BYTES
        ]
        snapshot = merge_shards(snapshot, small_runs, layout)
        if snapshot.has_vectors:
            snapshot = _import_search_steps().index_new_rows(
                snapshot, layout, added_count, self._tasks.claims
            )
        return snapshot

    def start_background_tasks(self, snapshot: Snapshot, layout: ShardLayout, added_count: int) -> None:
        """Start the larger steps that are due for a snapshot that was just committed."""
        tasks = self._tasks
        for run in self._plan_stream_merges(snapshot, layout, added_count):
            if len(tasks) < _MAX_MERGE_TASKS:
                names = [snapshot.shards[index].name for index in run]
                tasks.start_task(partial(_merge_in_background, snapshot, run), layout, names)
        if not snapshot.has_vectors:
            return
        search = _import_search_steps()
        if not tasks and (groups := search.plan_background_segments(snapshot)):
            names = [shard.name for group in groups for shard in group]
            tasks.start_task(partial(search.build_segments, snapshot, groups), layout, names)
        if _CALIBRATION_CLAIM not in tasks.claims and search.is_measurement_due(snapshot):
            tasks.start_task(partial(search.measure_search, snapshot), layout, [_CALIBRATION_CLAIM])

    def cancel_tasks(self) -> None:
        self._tasks.cancel_tasks()

    def _count_claimed_prefix(self, snapshot: Snapshot) -> int:
        """Return the index after the last shard that a task works on."""
        claims = self._tasks.claims
        return max(
            (index + 1 for index, shard in enumerate(snapshot.shards) if shard.name in claims), default=0
        )

    def _plan_stream_merges(self, snapshot: Snapshot, layout: ShardLayout, added_count: int) -> list[range]:
        if not added_count:
            return []
        ratio = min(max(1, added_count / _ROWS_PER_MERGE_RATIO), _MAX_STREAM_MERGE_RATIO)
        return plan_merges(snapshot.shards, layout, ratio, self._count_claimed_prefix(snapshot))


def _count_bytes(shards: Sequence[Shard]) -> int:
    return sum(shard.file.size * shard.live_row_count // shard.row_count for shard in shards)


def _merge_in_background(snapshot: Snapshot, run: range, layout: ShardLayout) -> SnapshotChange:
    """Merge a run of shards and index the result, so that searches never see the merged rows unindexed."""
    sources = snapshot.shards[run.start : run.stop]
    batches = track_progress(iter_merged_batches(sources, snapshot.stored_fields), "Merging", None)
    merged = replace(snapshot, shards=write_shards(layout, batches, sync=False))
    new_segments = ()
    if snapshot.segments:
        new_segments = _import_search_steps().write_segments(
            merged, [(shard,) for shard in merged.shards], layout
        )
    all_shards = (*snapshot.shards[: run.start], *merged.shards, *snapshot.shards[run.stop :])
    old_id_indexes = snapshot.id_indexes
    new_id_indexes = update_id_indexes(all_shards, old_id_indexes, layout.create_path)
    merged_shards = merged.shards

    def apply_merge(pending: Snapshot, pending_layout: ShardLayout) -> Snapshot:
        pending = replace_merged_shards(pending, sources, merged_shards, pending_layout)
        id_indexes = new_id_indexes if pending.id_indexes == old_id_indexes else pending.id_indexes
        return replace(pending, segments=(*pending.segments, *new_segments), id_indexes=id_indexes)

    return apply_merge
