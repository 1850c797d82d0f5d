"""Plans and runs merges. Only adjacent shards are merged, which preserves insertion order."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING

from streamhash.core import bitmap
from streamhash.indexing.batch import Batch, get_copy_batch_size, read_stored_batch
from streamhash.indexing.shard_writer import ShardLayout, write_shards
from streamhash.runtime.executor import get_client, map_blocks
from streamhash.runtime.memory import split_range
from streamhash.store.id_index import find_merge_start, update_id_indexes
from streamhash.store.shard import Shard
from streamhash.store.snapshot import Snapshot
from streamhash.store.vectors import find_common_dtype, get_numpy_dtype

if TYPE_CHECKING:
    import pyarrow as pa

_LARGE_FILL_FRACTION = 0.5  # a shard that is this full is merged only by compaction
_MAX_TAIL_SHARDS = 3
_MIN_LIVE_FRACTION = 0.5
_MAX_DOMINANT_FRACTION = 2 / 3  # of a merge's rows that may come from one shard
_MAX_WIDENED_ROWS = 4096  # a shard with more rows keeps the width of its vectors in every merge


def plan_merges(shards: Sequence[Shard], layout: ShardLayout, ratio: float, start: int = 0) -> list[range]:
    """Return ascending runs of `shards[start:]` to rewrite: small shards, and those that are mostly deleted.

    A small shard waits until later ones are `ratio` times its size.
    """
    fractions = [layout.get_fill_fraction(shard) for shard in shards]
    runs = []
    for is_large, members in groupby(
        range(start, len(shards)), lambda index: fractions[index] >= _LARGE_FILL_FRACTION
    ):
        indices = list(members)
        run = range(indices[0], indices[-1] + 1)
        if is_large:
            continue
        # Only the last run still grows, so only there does it pay to wait.
        if run.stop == len(shards) and sum(fractions[run.start :]) < 1:
            run = run[
                _find_tail_start(fractions[run.start :], ratio) if len(run) > _MAX_TAIL_SHARDS else -1 :
            ]
            runs += [range(index, index + 1) for index in range(indices[0], run.start)]
        runs += _split_by_width(shards, run)
    return [run for run in runs if len(run) > 1 or _is_mostly_deleted(shards[run.start])]


def _find_tail_start(sizes: Sequence[float], ratio: float) -> int:
    """Like `find_merge_start`, but never copy a shard only to add a few rows to it."""
    start = find_merge_start(sizes, ratio)
    largest = max(range(start, len(sizes)), key=sizes.__getitem__)
    if largest + 1 < len(sizes) and sizes[largest] > _MAX_DOMINANT_FRACTION * sum(sizes[start:]):
        return largest + 1 + _find_tail_start(sizes[largest + 1 :], ratio)
    return start


def _is_mostly_deleted(shard: Shard) -> bool:
    return shard.live_row_count < _MIN_LIVE_FRACTION * shard.row_count


def plan_compaction(shards: Sequence[Shard], layout: ShardLayout) -> list[range]:
    """Return runs to rewrite so that no row is deleted or updated, and no two adjacent shards fit in one."""
    runs: list[range] = []
    run_fraction = 0.0
    for index, shard in enumerate(shards):
        fraction = layout.get_fill_fraction(shard)
        if runs and run_fraction + fraction <= 1:
            runs[-1] = range(runs[-1].start, index + 1)
            run_fraction += fraction
        else:
            runs.append(range(index, index + 1))
            run_fraction = fraction
    return [
        part
        for run in runs
        for part in _split_by_width(shards, run)
        if len(part) > 1 or shards[part.start].live_source is not None or shards[part.start].update_files
    ]


def find_merged_dtype(shards: Sequence[Shard]) -> str | None:
    dtypes = {shard.vector_dtype for shard in shards if shard.live_row_count and shard.vector_dtype}
    return find_common_dtype(dtypes) if dtypes else None


def _split_by_width(shards: Sequence[Shard], run: range) -> Iterator[range]:
    """Split `run` wherever merging would store the vectors of a sizable shard in a wider dtype."""

    def get_item_size(group: Sequence[Shard]) -> int:
        return get_numpy_dtype(find_merged_dtype(group) or "uint8").itemsize

    start = run.start
    if len({shards[index].vector_dtype for index in run}) > 1:
        for index in run:
            group = shards[start : index + 1]
            item_size = get_item_size(group)
            if any(
                shard.live_row_count > _MAX_WIDENED_ROWS and get_item_size([shard]) < item_size
                for shard in group
            ):
                yield range(start, index)
                start = index
    yield range(start, run.stop)


def merge_shards(snapshot: Snapshot, runs: Sequence[range], layout: ShardLayout) -> Snapshot:
    """Return `snapshot` with each of the ascending `runs` replaced by new shards of its live rows."""
    if not runs:
        return snapshot
    is_remote = get_client() is not None
    work = partial(rewrite_shards, layout, snapshot.stored_fields, is_remote)
    groups = [snapshot.shards[run.start : run.stop] for run in runs]
    results = list(map_blocks(work, groups) if is_remote else map(work, groups))
    shards = list(snapshot.shards)
    for run, new_shards in reversed(list(zip(runs, results, strict=True))):
        shards[run.start : run.stop] = new_shards
    id_indexes = update_id_indexes(shards, snapshot.id_indexes, layout.create_path)
    return replace(snapshot, shards=tuple(shards), id_indexes=id_indexes)


def iter_merged_batches(shards: Sequence[Shard], fields: Sequence[pa.Field]) -> Iterator[Batch]:
    """Yield the live rows of `shards` with their vectors in one dtype, verifying every page that is read."""
    dtype_name = find_merged_dtype(shards)
    for shard in map(Shard.reset_verification, shards):
        row_indices = bitmap.unpack_rows(shard.live_bitmap, shard.row_count)
        for start, stop in split_range(len(row_indices), get_copy_batch_size(shard)):
            yield read_stored_batch(shard, row_indices[start:stop], fields, dtype_name)


def rewrite_shards(
    layout: ShardLayout, fields: Sequence[pa.Field], sync: bool, shards: Sequence[Shard]
) -> tuple[Shard, ...]:
    return write_shards(layout, iter_merged_batches(shards, fields), sync=sync)
