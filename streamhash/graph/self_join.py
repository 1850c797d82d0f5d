"""Every row's nearest other rows within inverted lists, and the calibration of nprobe.

Each row probes its `nprobe` nearest lists, and each distance is offered to both of its rows. A pair is
therefore found if either row probes the list of the other, which halves the nprobe that a recall needs.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from streamhash.graph.inverted_lists import ESTIMATED, EXACT, InvertedLists, Precision
from streamhash.kernels.graph.list_search import merge_heaps, push_edges
from streamhash.kernels.heap import EMPTY_KEY, create_heaps, unpack_keys
from streamhash.runtime.executor import map_blocks
from streamhash.runtime.memory import get_block_row_count, split_range
from streamhash.runtime.scratch import Scratch
from streamhash.runtime.scratch_array import ScratchArray

_SAMPLE_SIZE = 1000
_SAMPLE_ROWS_PER_TASK = 250
_MAX_ROWS_PER_TASK = 1 << 14
_MAX_KEYS_PER_TASK = 1 << 19
_INITIAL_MAX_NPROBE = 32
_MAX_ESTIMATED_RECALL = 0.95  # a higher target needs exact distances in the heaps
_ESTIMATION_LOSS = 0.005  # the recall that ranking by estimated distances costs


class JoinParameters(NamedTuple):
    nprobe: int
    precision: Precision


class Neighbors(NamedTuple):
    slots: np.ndarray  # int64 (n,)
    row_indices: np.ndarray  # int64 (n,)
    neighbors: np.ndarray  # int64 (n, k): row indices, nearest first
    squared_distances: np.ndarray  # float32 (n, k): exact


class RecallSample(NamedTuple):
    slots: np.ndarray  # int64 (sample_size,)
    neighbor_slots: np.ndarray  # int64 (sample_size, k): the true neighbors
    squared_distances: np.ndarray  # float32 (sample_size, k)


def iter_forward_neighbors(lists: InvertedLists, k: int, parameters: JoinParameters) -> Iterator[Neighbors]:
    """Yield the k nearest rows in the lists that each row probes, in one pass and in list order."""
    work = partial(_find_forward_neighbors, lists, k, parameters)
    return map_blocks(work, _split_slots(lists, k, parameters), label="Finding neighbors")


def iter_neighbors(
    lists: InvertedLists, k: int, parameters: JoinParameters, scratch: Scratch
) -> Iterator[Neighbors]:
    """Yield the k nearest rows of the symmetric join, in list order."""
    if parameters.nprobe >= lists.nlist:
        yield from iter_forward_neighbors(lists, k, parameters)
        return
    slot_count = len(lists.row_indices)
    slot_ranges = _split_slots(lists, k, parameters)
    reverse_limits = scratch.create_array((slot_count,), np.float32)
    for _ in map_blocks(partial(_write_reverse_limits, lists, k, reverse_limits), slot_ranges):
        pass

    forward_heaps = scratch.create_mapped_array((slot_count, _get_heap_size(k)), np.int64)
    reverse_heaps = scratch.create_mapped_array((slot_count, k), np.int64)
    reverse_heaps[:] = EMPTY_KEY
    work = partial(_search_range, lists, k, parameters, reverse_limits)
    results = map_blocks(work, slot_ranges, label="Finding neighbors")
    for (start, stop), (heaps, reverse_edges) in zip(slot_ranges, results, strict=True):
        forward_heaps[start:stop] = heaps
        push_edges(reverse_edges, reverse_heaps)

    tasks = [(start, forward_heaps[start:stop], reverse_heaps[start:stop]) for start, stop in slot_ranges]
    yield from map_blocks(partial(_merge_range, lists, k), tasks, label="Rescoring neighbors")


def sample_true_neighbors(lists: InvertedLists, k: int, seed: int) -> RecallSample:
    """Search exhaustively for about 1,000 random rows."""
    slots = np.sort(np.random.default_rng([seed, 1]).choice(len(lists.row_indices), _SAMPLE_SIZE, False))
    slots = slots[lists.row_indices[slots] >= 0]
    rows_per_task = min(_SAMPLE_ROWS_PER_TASK, _get_rows_per_task(lists, max(k, lists.nlist)))
    tasks = [slots[start:stop] for start, stop in split_range(len(slots), rows_per_task)]
    keys = np.concatenate(list(map_blocks(partial(_search_all_lists, lists, k), tasks, label="Sampling")))
    return RecallSample(slots, *unpack_keys(keys, np.float32))


def calibrate_parameters(lists: InvertedLists, sample: RecallSample, recall: float) -> JoinParameters:
    """Return the least nprobe at which `sample` reaches `recall`, with two standard errors to spare."""
    k = sample.neighbor_slots.shape[1]
    precision, loss = (ESTIMATED, _ESTIMATION_LOSS) if recall <= _MAX_ESTIMATED_RECALL else (EXACT, 0)
    max_nprobe = _INITIAL_MAX_NPROBE
    while True:
        max_nprobe = min(max_nprobe, lists.nlist * 2 // 3)
        rows_per_task = min(_SAMPLE_ROWS_PER_TASK, max(1, _get_rows_per_task(lists, max_nprobe) // k))
        tasks = [
            RecallSample(*(array[start:stop] for array in sample))
            for start, stop in split_range(len(sample.slots), rows_per_task)
        ]
        required = np.concatenate(list(map_blocks(partial(_find_required_nprobes, lists, max_nprobe), tasks)))
        for nprobe in np.unique(required[required <= max_nprobe]).tolist():
            recalls = (required <= nprobe).mean(axis=1)
            if recalls.mean() - 2 * recalls.std() / np.sqrt(len(recalls)) - loss >= recall:
                return JoinParameters(nprobe, precision)
        if max_nprobe == lists.nlist * 2 // 3:
            return JoinParameters(lists.nlist, EXACT)
        max_nprobe *= 4


def _find_required_nprobes(lists: InvertedLists, max_nprobe: int, sample: RecallSample) -> np.ndarray:
    """Return the nprobe (sample_size, k) that finds each true neighbor, or `max_nprobe + 1` if none does."""
    slots = np.column_stack([sample.slots, sample.neighbor_slots])
    list_ids = lists.get_list_ids(slots)
    probes = lists.find_nearest_lists(lists.vectors[slots.ravel()], max_nprobe).reshape(*slots.shape, -1)
    reverse_limits = _compute_reverse_limits(lists, sample.neighbor_slots.shape[1], sample.slots)
    is_hit = probes[:, 1:] == list_ids[:, :1, None]
    is_hit &= (sample.squared_distances < reverse_limits[:, None])[..., None]
    is_hit |= probes[:, :1] == list_ids[:, 1:, None]
    is_hit[..., 0] |= list_ids[:, 1:] == list_ids[:, :1]
    return np.where(is_hit.any(axis=2), is_hit.argmax(axis=2), max_nprobe) + 1


def _get_heap_size(k: int) -> int:
    """Spare entries absorb the error of estimated distances."""
    return k + 1 + k // 16


def _get_rows_per_task(lists: InvertedLists, keys_per_row: int) -> int:
    block_row_count = get_block_row_count(lists.centroids.shape[1])
    return max(4, min(_MAX_ROWS_PER_TASK, block_row_count, _MAX_KEYS_PER_TASK // keys_per_row))


def _split_slots(lists: InvertedLists, k: int, parameters: JoinParameters) -> list[tuple[int, int]]:
    return split_range(len(lists.row_indices), _get_rows_per_task(lists, max(4 * k, parameters.nprobe)))


def _get_occupied_slots(lists: InvertedLists, slot_range: tuple[int, int]) -> np.ndarray:
    start, stop = slot_range
    return start + np.flatnonzero(lists.row_indices[start:stop] >= 0)


def _compute_reverse_limits(lists: InvertedLists, k: int, slots: np.ndarray) -> np.ndarray:
    """Return the squared distance up to which each row accepts reverse edges.

    Few of a row's k neighbors share its list, so the (k / 2)-th distance in that list covers most of them.
    """
    heaps = create_heaps(len(slots), 1 + k // 2)
    probes = np.arange(len(slots)), lists.get_list_ids(slots)
    lists.scan_lists(lists.vectors.array.take(slots, axis=0), slots, probes, ESTIMATED, heaps)
    return np.nan_to_num(unpack_keys(heaps[:, 0], np.float32)[1], posinf=0)  # a tiny list accepts none


def _write_reverse_limits(
    lists: InvertedLists, k: int, reverse_limits: ScratchArray, slot_range: tuple[int, int]
) -> None:
    start, stop = slot_range
    slots = _get_occupied_slots(lists, slot_range)
    range_limits = np.zeros(stop - start, np.float32)
    range_limits[slots - start] = _compute_reverse_limits(lists, k, slots)
    reverse_limits[start:stop] = range_limits


def _search_slots(
    lists: InvertedLists,
    heap_size: int,
    parameters: JoinParameters,
    slots: np.ndarray,
    reverse_limits: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the heaps of the rows in `slots`, and their reverse edges to rows of other lists."""
    queries = lists.vectors.array.take(slots, axis=0)
    query_indices = np.arange(len(slots))
    own_lists = lists.get_list_ids(slots)
    if parameters.nprobe >= lists.nlist:
        list_ids = np.broadcast_to(np.arange(lists.nlist), (len(slots), lists.nlist))
    elif parameters.nprobe <= lists.probes.shape[1]:
        list_ids = lists.probes[slots, : parameters.nprobe]
    else:
        list_ids = lists.find_nearest_lists(queries, parameters.nprobe)
    is_other_list = list_ids != own_lists[:, None]
    other_probes = query_indices.repeat(is_other_list.sum(axis=1)), list_ids[is_other_list]
    heaps = create_heaps(len(slots), heap_size)
    # A row's own list goes first: it sets a limit that few rows of the others pass.
    lists.scan_lists(queries, slots, (query_indices, own_lists), parameters.precision, heaps)
    edges = lists.scan_lists(queries, slots, other_probes, parameters.precision, heaps, reverse_limits)
    return heaps, edges


def _search_all_lists(lists: InvertedLists, k: int, slots: np.ndarray) -> np.ndarray:
    return _search_slots(lists, k, JoinParameters(lists.nlist, EXACT), slots)[0]


def _search_range(
    lists: InvertedLists,
    k: int,
    parameters: JoinParameters,
    reverse_limits: ScratchArray,
    slot_range: tuple[int, int],
) -> tuple[np.ndarray, np.ndarray]:
    """Return a heap for each slot of a range, empty for padding, and the range's reverse edges."""
    start, stop = slot_range
    slots = _get_occupied_slots(lists, slot_range)
    heaps = create_heaps(stop - start, _get_heap_size(k))
    heaps[slots - start], edges = _search_slots(
        lists, heaps.shape[1], parameters, slots, reverse_limits.array
    )
    return heaps, edges


def _merge_range(lists: InvertedLists, k: int, task: tuple[int, np.ndarray, np.ndarray]) -> Neighbors:
    start, forward_heaps, reverse_heaps = task
    slots = _get_occupied_slots(lists, (start, start + len(forward_heaps)))
    heaps = forward_heaps.take(slots - start, axis=0)
    merge_heaps(reverse_heaps.take(slots - start, axis=0), heaps)
    return _rescore_neighbors(lists, k, slots, heaps)


def _find_forward_neighbors(
    lists: InvertedLists, k: int, parameters: JoinParameters, slot_range: tuple[int, int]
) -> Neighbors:
    slots = _get_occupied_slots(lists, slot_range)
    return _rescore_neighbors(lists, k, slots, _search_slots(lists, _get_heap_size(k), parameters, slots)[0])


def _rescore_neighbors(lists: InvertedLists, k: int, slots: np.ndarray, heaps: np.ndarray) -> Neighbors:
    """Rank `heaps` by exact distance. A row that has found fewer than k neighbors is searched again."""
    incomplete = np.flatnonzero((heaps != EMPTY_KEY).sum(axis=1) < k)
    for start, stop in split_range(len(incomplete), _get_rows_per_task(lists, lists.nlist)):
        heaps[incomplete[start:stop]] = _search_all_lists(
            lists, heaps.shape[1], slots[incomplete[start:stop]]
        )
    keys = lists.rescore_heaps(lists.vectors.array.take(slots, axis=0), heaps)
    return Neighbors(slots, lists.row_indices[slots], *unpack_keys(keys[:, :k], np.float32))
