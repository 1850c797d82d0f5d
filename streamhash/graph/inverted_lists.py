"""Temporary inverted lists in scratch space, laid out for batch searches such as a self-join.

The centroids are themselves rows of smaller inverted lists, so routing is the same search one level up.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from streamhash.core.kmeans import train_kmeans
from streamhash.core.source import ArraySource, Source
from streamhash.kernels.graph.list_search import assign_slots, rescore_heaps, search_lists
from streamhash.kernels.graph.packed_blocks import BLOCK_ROWS, HEADER_BYTES, create_dither, pack_blocks
from streamhash.kernels.heap import ADDRESS_MASK, create_heaps
from streamhash.runtime.executor import map_blocks
from streamhash.runtime.memory import get_block_row_count, get_memory_budget, split_range
from streamhash.runtime.scratch import Scratch
from streamhash.runtime.scratch_array import ScratchArray

DIMENSION_MULTIPLE = 8
_MEAN_LIST_SIZE = 256
_MEAN_CENTROID_LIST_SIZE = 64
_TRAINING_ROWS_PER_LIST = 32
_MIN_OVERSIZED_LIST_SIZE = 4 * _MEAN_LIST_SIZE
_MIN_ROUTING_NPROBE = 4
_REVERSE_EDGES_PER_KEY = 4  # the capacity for reverse edges; the mean count is about a third of it


class Precision(NamedTuple):
    """How far a search relies on quantized distances. See `search_lists`."""

    error_bound_factor: int
    min_estimate_units: float


EXACT = Precision(16, np.inf)  # drops a true neighbor with a probability of about 1e-14
ESTIMATED = Precision(1, 60.0)


@dataclass(frozen=True, eq=False)
class InvertedLists:
    """List i occupies the slots from `32 * block_offsets[i]`, and is padded to whole blocks."""

    centroids: np.ndarray  # float32 (nlist, dimension)
    sizes: np.ndarray  # int64 (nlist,): the searchable rows of each list
    block_offsets: np.ndarray  # int64 (nlist + 1,)
    dither: np.ndarray  # float32 (2, dimension)
    vectors: ScratchArray  # float32 (slot_count, dimension)
    row_indices: ScratchArray  # int64 (slot_count,): the source row in each slot, or -1 for padding
    probes: ScratchArray  # int32 (slot_count, nprobe): each row's nearest lists, its own first
    blocks: ScratchArray  # uint8 (slot_count / 32, block bytes)
    quantizer: InvertedLists | None  # over the centroids; None if nlist is 1

    @property
    def nlist(self) -> int:
        return len(self.centroids)

    def _get_min_nprobe(self, k: int) -> int:
        """Return the number of lists that contain more than k rows, whichever lists they are."""
        return min(self.nlist, int(np.searchsorted(np.cumsum(np.sort(self.sizes)), k + 1)) + 1)

    def get_list_ids(self, slots: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.block_offsets, slots // BLOCK_ROWS, side="right") - 1

    def scan_lists(
        self,
        queries: np.ndarray,
        query_slots: np.ndarray,
        probes: tuple[np.ndarray, np.ndarray],
        precision: Precision,
        heaps: np.ndarray,
        reverse_limits: np.ndarray | None = None,
    ) -> np.ndarray:
        """Update `heaps` for each (query index, list id) of `probes`, a pair of broadcastable arrays.

        Returns the reverse edges: see `search_lists`.
        """
        query_indices, list_ids = (np.ravel(array).astype(np.int64) for array in np.broadcast_arrays(*probes))
        storage = self.centroids, self.block_offsets, self.blocks.array, self.vectors.array, self.dither[1]
        if reverse_limits is None:
            reverse_limits = np.empty(0, np.float32)
        edges = np.empty((_REVERSE_EDGES_PER_KEY * heaps.size if len(reverse_limits) else 0, 2), np.int64)
        edge_count = search_lists(
            queries, query_slots, query_indices, list_ids, *storage, *precision, heaps, reverse_limits, edges
        )
        return edges[:edge_count]

    def find_nearest_lists(self, queries: np.ndarray, nprobe: int) -> np.ndarray:
        return _find_nearest_centroids(self.quantizer, queries, nprobe)

    def rescore_heaps(self, queries: np.ndarray, heaps: np.ndarray) -> np.ndarray:
        """Turn `heaps` into ascending keys of exact squared distances and source rows, and return them."""
        rescore_heaps(queries, self.vectors.array, self.row_indices.array, heaps)
        heaps.sort(axis=1)
        return heaps

    def search(self, queries: np.ndarray, k: int, nprobe: int, precision: Precision) -> np.ndarray:
        """Return ascending keys (query_count, k), from at least the `nprobe` nearest lists of each query."""
        nprobe = min(self.nlist, max(nprobe, self._get_min_nprobe(k)))
        list_ids = self.find_nearest_lists(queries, nprobe)
        heaps = create_heaps(len(queries), k)
        query_indices = np.arange(len(queries))[:, None]
        query_slots = np.full(len(queries), -1)
        # The nearest list goes first: it sets a limit that few rows of the others pass.
        for columns in (slice(1), slice(1, None)):
            self.scan_lists(queries, query_slots, (query_indices, list_ids[:, columns]), precision, heaps)
        return self.rescore_heaps(queries, heaps)


def _find_nearest_centroids(quantizer: InvertedLists | None, queries: np.ndarray, count: int) -> np.ndarray:
    """Return the ids (query_count, count) of the approximately nearest centroids, nearest first."""
    if quantizer is None:
        return np.zeros((len(queries), 1), np.int64)
    return quantizer.search(queries, count, _MIN_ROUTING_NPROBE + count // 4, ESTIMATED) & ADDRESS_MASK


def build_inverted_lists(
    source: Source, k: int, nprobe: int, seed: int, scratch: Scratch, mean_list_size: int = _MEAN_LIST_SIZE
) -> InvertedLists:
    """Partition `source`, whose dimension is a multiple of 8, for searches of up to k neighbors.

    Each row's `nprobe` nearest lists are recorded. This is an external sort in two passes: each block of rows
    is staged in list order, and then each range of lists is gathered from all the staged blocks.
    """
    centroids = _train_centroids(source, max(1, source.row_count // mean_list_size), seed)
    nlist = len(centroids)
    nprobe = min(nprobe, nlist)
    quantizer = None
    if nlist > 1:
        centroid_source = ArraySource(centroids, "centroids")
        quantizer = build_inverted_lists(centroid_source, nlist, 1, seed, scratch, _MEAN_CENTROID_LIST_SIZE)

    staged = _StagedRows(
        scratch.create_array((source.row_count, source.dimension), source.stored_dtype),
        scratch.create_array((source.row_count,), np.int64),
        scratch.create_array((source.row_count, nprobe), np.int32),
    )
    stage_block = partial(_stage_block, source, quantizer, staged)
    row_counts = np.zeros(nlist, np.int64)
    for list_ids, counts in map_blocks(stage_block, source.split_blocks(), label="Partitioning rows"):
        row_counts[list_ids] += counts

    block_offsets = np.concatenate([[0], np.cumsum(-(-row_counts // BLOCK_ROWS))])
    slot_count = int(block_offsets[-1]) * BLOCK_ROWS
    staged_rows = scratch.create_mapped_array((slot_count,), np.int64)
    staged_rows[:] = -1
    cursors = block_offsets[:-1] * BLOCK_ROWS
    for start, stop in source.split_blocks():
        assign_slots(start, staged.probes[start:stop, 0].astype(np.int64), cursors, staged_rows)

    lists = InvertedLists(
        centroids,
        np.zeros(nlist, np.int64),
        block_offsets,
        create_dither(source.dimension),
        scratch.create_array((slot_count, source.dimension), np.float32),
        scratch.create_array((slot_count,), np.int64),
        scratch.create_array((slot_count, nprobe), np.int32),
        scratch.create_array((block_offsets[-1], HEADER_BYTES + BLOCK_ROWS * source.dimension), np.uint8),
        quantizer,
    )
    slots_per_task = -(-get_block_row_count(source.dimension) // BLOCK_ROWS) * BLOCK_ROWS
    tasks = [(start, staged_rows[start:stop]) for start, stop in split_range(slot_count, slots_per_task)]
    fill_slots = partial(_fill_slots, lists, staged, k)
    for list_ids, counts in list(map_blocks(fill_slots, tasks, label="Packing lists")):
        lists.sizes[list_ids] += counts
    for array in staged:
        array.discard()
    return lists


class _StagedRows(NamedTuple):
    vectors: ScratchArray
    row_indices: ScratchArray
    probes: ScratchArray


def _train_centroids(source: Source, nlist: int, seed: int) -> np.ndarray:
    max_sample_size = get_memory_budget() // (16 * source.dimension)
    sample = source.sample_rows(min(max_sample_size, max(_TRAINING_ROWS_PER_LIST * nlist, 4096)), seed)
    origin = np.median(sample[:: 1 + len(sample) // 256], axis=0)
    sample -= origin
    centroids = train_kmeans(sample, min(nlist, max(1, len(sample) // 4)), seed, rounds=4) + origin
    _, first_indices = np.unique(_view_as_records(centroids), return_index=True)
    return centroids[np.sort(first_indices)]


def _view_as_records(vectors: np.ndarray) -> np.ndarray:
    return vectors.view(f"V{vectors.shape[1] * vectors.itemsize}")[:, 0]


def _stage_block(
    source: Source, quantizer: InvertedLists | None, staged: _StagedRows, row_range: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Stage one block of rows, and return its distinct list ids with their row counts."""
    start, stop = row_range
    stored_vectors, vectors = source.read_stored(start, stop)
    probes = _find_nearest_centroids(quantizer, vectors, staged.probes.shape[1])
    order = np.sort(probes[:, 0] << 32 | np.arange(len(probes))) & ADDRESS_MASK
    staged.vectors[start:stop] = stored_vectors.take(order, axis=0)
    staged.row_indices[start:stop] = start + order
    staged.probes[start:stop] = probes.take(order, axis=0)
    return np.unique(probes[:, 0], return_counts=True)


def _fill_slots(
    lists: InvertedLists, staged: _StagedRows, k: int, task: tuple[int, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Fill a range of slots, and return its distinct list ids with their searchable row counts."""
    start, staged_rows = task
    stop = start + len(staged_rows)
    vectors = staged.vectors.array.take(staged_rows, axis=0).astype(np.float32, copy=False)
    is_searchable = staged_rows >= 0
    lists.vectors[start:stop] = vectors
    lists.row_indices[start:stop] = np.where(is_searchable, staged.row_indices[staged_rows], -1)
    lists.probes[start:stop] = staged.probes.array.take(staged_rows, axis=0)

    # No query needs more than k + 1 copies of a row. Hiding the others keeps the work linear in them.
    block_list_ids = lists.get_list_ids(np.arange(start, stop, BLOCK_ROWS))
    is_oversized = np.diff(lists.block_offsets)[block_list_ids] * BLOCK_ROWS > _MIN_OVERSIZED_LIST_SIZE
    oversized_slots = np.flatnonzero(is_searchable & is_oversized.repeat(BLOCK_ROWS))
    is_searchable[oversized_slots[_count_earlier_copies(vectors[oversized_slots]) > k]] = False

    blocks = np.zeros((len(block_list_ids), lists.blocks.shape[1]), np.uint8)
    pack_blocks(
        vectors, is_searchable.view(np.uint8), block_list_ids, lists.centroids, lists.dither[0], blocks
    )
    lists.blocks[start // BLOCK_ROWS : stop // BLOCK_ROWS] = blocks
    return np.unique(block_list_ids.repeat(BLOCK_ROWS)[is_searchable], return_counts=True)


def _count_earlier_copies(vectors: np.ndarray) -> np.ndarray:
    """Return, for each row, the number of earlier rows that equal it."""
    records = _view_as_records(vectors)
    order = np.argsort(records, kind="stable")
    counts = np.empty(len(vectors), np.int64)
    counts[order] = np.arange(len(vectors)) - np.searchsorted(records[order], records[order])
    return counts
