"""IvfSearcher: runs the inverted-list kernel over the segments of a snapshot."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamhash.kernels.ivf.codes import LANE_COUNT, pad_dimension
from streamhash.kernels.ivf.search import search_lists
from streamhash.kernels.ivf.state import (
    CANDIDATE_CAPACITY,
    MIN_HIT_COUNT,
    CandidateLeaf,
    Evidence,
    ProbedHeader,
    SearchParameters,
    SearchState,
    SegmentRecord,
)
from streamhash.kernels.records import allocate_buffers, create_records, get_record_size
from streamhash.runtime.memory import split_range
from streamhash.runtime.threads import run_threads
from streamhash.search.shard_table import ScorerBuffers, ShardTable, describe_file, get_section_address
from streamhash.store import inverted_lists as layout
from streamhash.store.inverted_lists import Segment

_MAX_TASK_QUERIES = 64
_MIN_TASK_QUERIES = 8  # fewer end before another thread has started
_MAX_IDLE_HIT_COUNTS = 16
_SPARE_ADDRESSES = 64  # prefetching reads this far past the last selected leaf


class IvfParameters(NamedTuple):
    """The fields of the kernel's SearchParameters."""

    is_filtered: bool
    max_leaf_count: int
    termination_factor: float
    sample_termination_factor: float
    max_rescoring_miss_rate: float

    def pack(self) -> np.ndarray:
        record = create_records(SearchParameters, 1)
        record[0] = self
        return record


class SampleDistribution(NamedTuple):
    """The ball that holds the sample queries, after normalization under cosine."""

    mean: np.ndarray
    squared_radius: float


class Workspace:
    """A SearchState with its buffers. One thread uses it at a time."""

    def __init__(self, searcher: IvfSearcher, hit_count: int) -> None:
        self._state = state = searcher.state_template.copy()
        self.address: int = state.ctypes.data
        self.scorer = ScorerBuffers(searcher.table, state["scorer"])
        self.parameter_record: np.ndarray | None = None  # kept alive for a caller that holds its address
        state["hit_count"] = hit_count
        vector_size = 4 * pad_dimension(searcher.table.dimension)
        segment_count = len(searcher.segments)
        list_count = int(state["unmeasured"]["count"][0]) + LANE_COUNT
        leaf_count = LANE_COUNT * (searcher.header_count + 1)
        selection_count = max(list_count, leaf_count) + _SPARE_ADDRESSES
        row_count = max(LANE_COUNT * CANDIDATE_CAPACITY, hit_count) + _SPARE_ADDRESSES
        byte_counts = {
            "zeros": vector_size,
            "scratch": vector_size,
            "points": segment_count * vector_size,
            "root_tables": 2 * segment_count * vector_size,
            "tables": list_count * vector_size,
            "headers": searcher.header_count * get_record_size(ProbedHeader),
            "candidates": CANDIDATE_CAPACITY * get_record_size(CandidateLeaf),
            "hit_evidence": hit_count * get_record_size(Evidence),
            "leaf_bases": 4 * leaf_count,
            "addresses": 8 * selection_count,
            **dict.fromkeys(
                ("origin_terms", "root_slopes", "root_intercepts", "noisy_squared_norms"), 4 * segment_count
            ),
            **dict.fromkeys(("list_indices", "list_bases"), 4 * list_count),
            **dict.fromkeys(("selected", "selected_scores"), 4 * selection_count),
            **dict.fromkeys(("estimates", "errors", "rescore_queue"), 4 * row_count),
            "row_references": 8 * row_count,
            "lane_masks": 8 * max(CANDIDATE_CAPACITY + 1, selection_count // LANE_COUNT),
            "hits": 8 * hit_count,
        }
        score_counts = {"unmeasured": list_count, "lists": list_count, "leaves": leaf_count}
        self._memory = [
            allocate_buffers(state, byte_counts),
            *(allocate_buffers(state[name], {"scores": 4 * count}) for name, count in score_counts.items()),
        ]


class IvfSearcher:
    """Safe to share between threads."""

    def __init__(
        self, table: ShardTable, segments: Sequence[Segment], sample: SampleDistribution | None = None
    ) -> None:
        self.table = table
        self.segments = segments
        self.files = [segment.file for segment in segments]
        self._idle_workspaces: dict[int, list[Workspace]] = {}
        self._arrays: list[np.ndarray] = []  # kept alive for the records that point into them
        leaf_counts = [file.read_array(layout.LEAF_COUNTS) for file in self.files]
        self.header_count = sum(int(np.sum(-(-counts // LANE_COUNT))) for counts in leaf_counts)
        block_counts = [-(-len(counts) // LANE_COUNT) for counts in leaf_counts]
        records = create_records(SegmentRecord, len(segments))
        for index, segment in enumerate(segments):
            records[index] = self._describe_segment(segment, LANE_COUNT * sum(block_counts[:index]))

        self.state_template = state = create_records(SearchState, 1)
        state["padded_dimension"] = pad_dimension(table.dimension)
        state["segments"] = self._keep_array(records)
        state["segment_count"] = len(segments)
        state["omits_zero_rows"] = any(segment.entry_count < segment.row_count for segment in segments)
        state["segment_of_block"] = self._keep_array(
            np.arange(len(segments), dtype=np.int32).repeat(block_counts)
        )
        state["unmeasured"]["count"] = LANE_COUNT * sum(block_counts)
        if sample is not None:
            state["sample_mean"] = self._keep_array(np.pad(sample.mean.astype(np.float32), (0, 64)))
            state["sample_squared_radius"] = sample.squared_radius

    def _keep_array(self, array: np.ndarray) -> int:
        self._arrays.append(array)
        return array.ctypes.data

    def _describe_segment(self, segment: Segment, first_list: int) -> tuple[object, ...]:
        """Return the fields of a SegmentRecord. Its small sections are verified now, the others when read."""
        file = segment.file
        origin, rotation, centroid_blocks, list_offsets, leaf_counts = map(
            file.read_array,
            (layout.ORIGIN, layout.ROTATION, layout.CENTROID_BLOCKS, layout.LIST_OFFSETS, layout.LEAF_COUNTS),
        )
        directions = file.read_array(layout.QUERY_DIRECTIONS)
        empty_shard = len(self.table.shards)
        shard_indices = [empty_shard if index is None else index for index in (*segment.shard_indices, None)]
        return (
            *(describe_file(file), first_list, len(leaf_counts)),
            *(
                origin.ctypes.data,
                rotation.ctypes.data,
                directions.ctypes.data,
                len(directions),
                centroid_blocks.ctypes.data,
            ),
            *(get_section_address(file, layout.CENTROIDS), get_section_address(file, layout.LIST_DATA)),
            *(list_offsets.ctypes.data, leaf_counts.ctypes.data),
            *(
                segment.row_bits,
                len(segment.shard_indices),
                self._keep_array(np.array(shard_indices, np.int32)),
            ),
        )

    def create_workspace(self, k: int) -> Workspace:
        return Workspace(self, max(k, MIN_HIT_COUNT))

    def search(
        self,
        queries: np.ndarray,
        k: int,
        shard_records: np.ndarray,
        parameters: IvfParameters,
        threads: int,
        counters: np.ndarray,
    ) -> np.ndarray:
        """Return a heap of k keys for each query. It is not full if the query needs an exhaustive search."""
        if len(self._idle_workspaces) > _MAX_IDLE_HIT_COUNTS:
            self._idle_workspaces.clear()
        idle_workspaces = self._idle_workspaces.setdefault(max(k, MIN_HIT_COUNT), [])
        record = parameters.pack()
        record_address = record.ctypes.data
        heaps = np.empty((len(queries), k), np.int64)
        task_size = min(_MAX_TASK_QUERIES, max(_MIN_TASK_QUERIES, len(queries) // (4 * threads)))
        ranges = split_range(len(queries), task_size)
        task_counters = np.zeros((len(ranges), 8), np.int64)  # a cache line each
        statuses = [0] * len(ranges)

        def search_batch(task_index: int) -> None:
            try:
                workspace = idle_workspaces.pop()
            except IndexError:
                workspace = self.create_workspace(k)
            workspace.scorer.select_shards(shard_records)
            batch = slice(*ranges[task_index])
            statuses[task_index] = search_lists(
                workspace.address, record_address, queries[batch], heaps[batch], task_counters[task_index]
            )
            idle_workspaces.append(workspace)

        run_threads(search_batch, range(len(ranges)), threads)
        for status in set(statuses):
            self.table.check_status(status, self.files)
        counters += task_counters.sum(axis=0)[: len(counters)]
        return heaps
