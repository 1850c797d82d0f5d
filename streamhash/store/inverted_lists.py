"""Segment: one immutable file of inverted lists over the rows of one or more shards.

A segment is derived data, with its own centroids. It names the shards that it covers. Search ignores the
entries of a shard that has left the snapshot and scans the shards that no segment covers, so a result never
depends on which segments exist. `kernels.ivf.encoding` defines the layout of a list.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from streamhash.io.sections import SectionFile
from streamhash.store.shard import Shard
from streamhash.store.snapshot import Snapshot

# Identifies the layout and the constants that are baked into it. Other segments are ignored and rebuilt.
LAYOUT_VERSION = 3

# Sections
LIST_DATA = "list_data"  # uint8: each list's leaf headers and leaves
CENTROIDS = "centroids"  # float32 (list_count, padded_dimension), centered and rotated
CENTROID_BLOCKS = "centroid_blocks"  # uint8: their one-bit codes and radii
LIST_OFFSETS = "list_offsets"  # int64 (list_count,): where each list starts in LIST_DATA
LEAF_COUNTS = "leaf_counts"  # int32 (list_count,)
ORIGIN = "origin"  # float32 (padded_dimension,)
ROTATION = "rotation"  # float32: see `kernels.ivf.codes.rotate_vector`
QUERY_DIRECTIONS = "query_directions"  # float32 (count, padded_dimension): of the sample queries, rotated

# Footer metadata
_LAYOUT_KEY = "layout"
_SHARDS_KEY = "shards"
_ROW_COUNT_KEY = "rows"
_ENTRY_COUNT_KEY = "entries"
_ROW_BITS_KEY = "row_bits"
_SAMPLE_KEY = "sample_queries"


@dataclass(frozen=True)
class Segment:
    """A segment file, resolved against the shards of one snapshot."""

    file: SectionFile
    shard_indices: tuple[int | None, ...]  # per slot; None if that shard is no longer in the snapshot
    shards: tuple[Shard, ...]  # those that still are
    row_count: int  # the rows that were live when it was built
    entry_count: int  # the same, except for zero rows under cosine, which are in no list
    row_bits: int  # an entry id is `slot << row_bits | row_index`
    is_current: bool  # whether it was built for the snapshot's sample queries

    @property
    def live_row_count(self) -> int:
        return sum(shard.live_row_count for shard in self.shards)


def compute_row_bits(shards: Sequence[Shard]) -> int:
    return (max(shard.row_count for shard in shards) - 1).bit_length()


def _get_sample_digest(snapshot: Snapshot) -> str | None:
    return None if snapshot.sample_queries is None else snapshot.sample_queries.digest


def encode_segment_metadata(
    snapshot: Snapshot, shards: Sequence[Shard], entry_count: int
) -> dict[str, object]:
    return {
        _LAYOUT_KEY: LAYOUT_VERSION,
        _SHARDS_KEY: [shard.name for shard in shards],
        _ROW_COUNT_KEY: sum(shard.live_row_count for shard in shards),
        _ENTRY_COUNT_KEY: entry_count,
        _SAMPLE_KEY: _get_sample_digest(snapshot),
        _ROW_BITS_KEY: compute_row_bits(shards),
    }


def resolve_segments(snapshot: Snapshot) -> tuple[list[Segment], list[int]]:
    """Return the segments that cover a live row, and the indices of the shards that none covers.

    A shard that several segments name belongs to the last of them.
    """
    uncovered = {shard.name: index for index, shard in enumerate(snapshot.shards) if shard.live_row_count}
    segments = []
    for file in reversed(snapshot.segments):
        metadata = file.meta
        if metadata.get(_LAYOUT_KEY) != LAYOUT_VERSION:
            continue
        shard_indices = tuple(uncovered.pop(name, None) for name in metadata[_SHARDS_KEY])
        if shards := tuple(snapshot.shards[index] for index in shard_indices if index is not None):
            counts = metadata[_ROW_COUNT_KEY], metadata[_ENTRY_COUNT_KEY]
            is_current = metadata[_SAMPLE_KEY] == _get_sample_digest(snapshot)
            segments.append(
                Segment(file, shard_indices, shards, *counts, metadata[_ROW_BITS_KEY], is_current)
            )
    return segments[::-1], list(uncovered.values())
