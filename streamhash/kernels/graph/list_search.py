"""Top-k search of many queries over inverted lists, visiting each list once for all of its queries.

A row is identified by its slot: 32 * block + lane. Heap keys hold squared Euclidean distances and slots.
"""

import numpy as np

from streamhash.kernels.graph.packed_blocks import (
    BLOCK_ROWS,
    ERROR_UNITS_OFFSET,
    NORM_SHRINK_FACTOR,
    SQUARED_NORMS_OFFSET,
    STEPS_OFFSET,
    TILE_QUERIES,
    compute_residual,
    multiply_block,
    quantize_query,
)
from streamhash.kernels.heap import ADDRESS_MASK, EMPTY_KEY, pack_float_key, push_heap, unpack_float_distance
from streamhash.kernels.intrinsics import count_trailing_zeros, get_address, make_pointer, prefetch
from streamhash.kernels.jit import (
    Bytes2,
    Floats1,
    Floats2,
    Longs1,
    Longs2,
    OutLongs1,
    OutLongs2,
    inline,
    kernel,
)
from streamhash.kernels.simd import F32x32, Vector, convert, load, mask_less_equal, maximum, store

_MAX_PREFETCH_BYTES = 1024
_MAX_SORTED_HEAP_SIZE = 32
_STEP, _SQUARED_NORM, _LIMIT = range(3)  # the float32 state of a query in a tile


@kernel
def assign_slots(first_row: int, list_ids: Longs1, cursors: OutLongs1, slot_rows: OutLongs1) -> None:
    """Write `first_row + i` to the next free slot of the list `list_ids[i]`."""
    for i in range(len(list_ids)):
        slot_rows[cursors[list_ids[i]]] = first_row + i
        cursors[list_ids[i]] += 1


@inline
def _prefetch_vector(vectors: np.ndarray, row: int) -> None:
    byte_count = 4 * vectors.shape[1]
    for offset in range(0, min(byte_count, _MAX_PREFETCH_BYTES), 64):
        prefetch(get_address(vectors) + row * byte_count + offset)


@inline
def _compute_l2_squared(left: np.ndarray, right: np.ndarray) -> np.float32:
    total = np.float32(0)
    for i in range(len(left)):
        total += (left[i] - right[i]) * (left[i] - right[i])
    return total


@inline
def _push_key(heap: np.ndarray, key: int) -> None:
    """Like `push_heap`. A small heap stays in descending order, where insertion needs no branch."""
    last = len(heap) - 1
    if last >= _MAX_SORTED_HEAP_SIZE:
        push_heap(heap, key)
        return
    for i in range(last):
        heap[i] = max(heap[i + 1], min(heap[i], key))
    heap[last] = min(heap[last], key)


@inline
def _group_by_list(
    probe_queries: np.ndarray, probe_lists: np.ndarray, offsets: np.ndarray, grouped_queries: np.ndarray
) -> None:
    """Counting sort: the queries of list i become `grouped_queries[offsets[i] : offsets[i + 1]]`."""
    for list_id in probe_lists:
        offsets[list_id + 2] += 1
    for i in range(2, len(offsets)):
        offsets[i] += offsets[i - 1]
    for i in range(len(probe_lists)):
        grouped_queries[offsets[probe_lists[i] + 1]] = probe_queries[i]
        offsets[probe_lists[i] + 1] += 1


@inline
def _filter_block(
    block: int, products: Vector, query: np.ndarray, row_limits: Vector, bounds: np.ndarray
) -> int:
    """Write lower `bounds` of the squared distances, and return the mask of those within either limit."""
    scaled_products = convert(F32x32, products) * load(F32x32, block + STEPS_OFFSET) * query[_STEP]
    values = load(F32x32, block + SQUARED_NORMS_OFFSET) - scaled_products + query[_SQUARED_NORM]
    store(get_address(bounds), values)
    return mask_less_equal(values, maximum(row_limits, query[_LIMIT]))


@kernel
def search_lists(
    queries: Floats2,
    query_slots: Longs1,
    probe_queries: Longs1,
    probe_lists: Longs1,
    centroids: Floats2,
    block_offsets: Longs1,
    blocks: Bytes2,
    vectors: Floats2,
    dither: Floats1,
    error_bound_factor: int,
    min_estimate_units: float,
    heaps: OutLongs2,
    reverse_limits: Floats1,
    reverse_edges: OutLongs2,
) -> int:
    """Push the rows of each list `probe_lists[i]` to the heap of the query `probe_queries[i]`.

    A row that passes the quantized prefilter is pushed with its estimated distance if that is at least
    `min_estimate_units` error units, and otherwise with its exact distance. A query never finds its own slot.

    If a squared distance is below `reverse_limits[slot]`, then (slot, key of the query) is appended to
    `reverse_edges` while it has capacity. Returns the number of those. Both arrays may be empty.
    """
    offsets = np.zeros(len(centroids) + 2, np.int64)
    grouped_queries = np.empty(len(probe_queries), np.int32)
    _group_by_list(probe_queries, probe_lists, offsets, grouped_queries)
    residual = np.empty(queries.shape[1], np.float32)
    words = np.zeros((TILE_QUERIES, queries.shape[1] // 2), np.int32)
    states = np.zeros((TILE_QUERIES, 3), np.float32)
    bounds = np.zeros((TILE_QUERIES, BLOCK_ROWS), np.float32)
    no_limits = np.full(BLOCK_ROWS, -np.inf, np.float32)
    edge_count = 0
    for list_id in range(len(centroids)):
        for tile in range(offsets[list_id], offsets[list_id + 1], TILE_QUERIES):
            query_count = min(TILE_QUERIES, offsets[list_id + 1] - tile)
            for i in range(query_count, TILE_QUERIES):
                states[i, _SQUARED_NORM] = np.nan  # fails every comparison
            for i in range(query_count):
                query = grouped_queries[tile + i]
                squared_norm = compute_residual(queries[query], centroids[list_id], residual)
                states[i, _STEP] = quantize_query(residual, squared_norm, dither, words[i])
                states[i, _SQUARED_NORM] = squared_norm * NORM_SHRINK_FACTOR
                states[i, _LIMIT] = unpack_float_distance(heaps[query, 0])
            next_tile = tile + query_count
            for i in range(next_tile, min(next_tile + TILE_QUERIES, len(grouped_queries))):
                _prefetch_vector(queries, grouped_queries[i])
                prefetch(get_address(heaps[grouped_queries[i]]))

            for block_index in range(block_offsets[list_id], block_offsets[list_id + 1]):
                block = get_address(blocks) + block_index * blocks.shape[1]
                searchable_mask = make_pointer(block, np.int64)[0]
                if not searchable_mask:
                    continue
                first_slot = block_index * BLOCK_ROWS
                row_limits = reverse_limits[first_slot:] if len(reverse_limits) else no_limits
                products = multiply_block(block, words, error_bound_factor)
                limits = load(F32x32, get_address(row_limits))
                # Each mask covers two queries, with 32 bits for each.
                first_mask = _filter_block(block, products[0], states[0], limits, bounds[0])
                first_mask |= _filter_block(block, products[1], states[1], limits, bounds[1]) << 32
                second_mask = _filter_block(block, products[2], states[2], limits, bounds[2])
                second_mask |= _filter_block(block, products[3], states[3], limits, bounds[3]) << 32
                if not first_mask | second_mask:
                    continue
                error_units = make_pointer(block + ERROR_UNITS_OFFSET, np.int16)
                row_steps = make_pointer(block + STEPS_OFFSET, np.float32)
                for first_query in range(0, query_count, 2):
                    mask = second_mask if first_query else first_mask
                    mask &= searchable_mask | searchable_mask << 32
                    while mask:
                        bit = count_trailing_zeros(mask)
                        mask &= mask - 1
                        i, lane = first_query + (bit >> 5), bit & 31
                        query, slot = grouped_queries[tile + i], first_slot + lane
                        if slot == query_slots[query]:
                            continue
                        error_unit = np.float32(error_units[lane]) * row_steps[lane] * states[i, _STEP]
                        distance = bounds[i, lane] + error_unit * np.float32(error_bound_factor)
                        if not distance > error_unit * np.float32(min_estimate_units):
                            if bounds[i, lane] > max(states[i, _LIMIT], row_limits[lane]):
                                continue
                            distance = _compute_l2_squared(queries[query], vectors[slot])
                        if edge_count < len(reverse_edges):
                            reverse_edges[edge_count, 0] = slot
                            reverse_edges[edge_count, 1] = pack_float_key(distance, query_slots[query])
                            edge_count += distance < row_limits[lane]
                        if distance <= states[i, _LIMIT]:
                            _push_key(heaps[query], pack_float_key(distance, slot))
                            states[i, _LIMIT] = unpack_float_distance(heaps[query, 0])
    return edge_count


@kernel
def push_edges(edges: Longs2, heaps: OutLongs2) -> None:
    """For each (heap index, key) of `edges`, push the key to that heap."""
    for i in range(len(edges)):
        next_heap = get_address(heaps) + 8 * heaps.shape[1] * edges[min(i + 16, len(edges) - 1), 0]
        prefetch(next_heap)
        prefetch(next_heap + 64)
        _push_key(heaps[edges[i, 0]], edges[i, 1])


@kernel
def merge_heaps(source_heaps: Longs2, heaps: OutLongs2) -> None:
    """Push the keys of each of `source_heaps` to the same row of `heaps`, unless it has the slot already."""
    for i in range(len(heaps)):
        for key in source_heaps[i]:
            is_rejected = key >= heaps[i, 0]
            for j in range(heaps.shape[1]):
                is_rejected |= (heaps[i, j] ^ key) & ADDRESS_MASK == 0
            if not is_rejected:
                _push_key(heaps[i], key)


@kernel
def rescore_heaps(queries: Floats2, vectors: Floats2, row_indices: Longs1, heaps: OutLongs2) -> None:
    """Replace the distance of each key by the exact one, and its slot by `row_indices[slot]`."""
    for query in range(len(queries)):
        for i in range(heaps.shape[1]):
            next_slot = heaps[min(query + 1, len(queries) - 1), i] & ADDRESS_MASK
            _prefetch_vector(vectors, next_slot)
            prefetch(get_address(row_indices) + 8 * next_slot)
            if heaps[query, i] != EMPTY_KEY:
                slot = heaps[query, i] & ADDRESS_MASK
                distance = _compute_l2_squared(queries[query], vectors[slot])
                heaps[query, i] = pack_float_key(distance, row_indices[slot])
