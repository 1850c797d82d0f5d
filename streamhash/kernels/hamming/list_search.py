"""Approximate Hamming search over inverted lists of distinct codes.

Codes are stored in blocks of BLOCK_SIZE, word-major, so that one vector holds the same word of each. A
query scans its nearest list, which bounds its k-th distance, and then every list with

    centroid distance <= nearest centroid distance + termination threshold * sqrt(k-th distance + 1)

The square root is the scale of the noise that separates a query's centroid distances from its neighbor's.
The probes of a batch are sorted by list, so that each list is loaded from memory once.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from streamhash.kernels.heap import pack_integer_key, push_heap
from streamhash.kernels.intrinsics import I32, I64, count_trailing_zeros, get_address, make_pointer, prefetch
from streamhash.kernels.jit import Longs1, Longs2, OutInts1, OutLongs1, OutLongs2, inline, kernel_variant

BLOCK_SIZE = 8
# The int64 fields of a list's descriptor. ENTRIES is the address of an int32 for each code: its row in the
# shard, or the complement of an index into DUPLICATES, where a row count is followed by that many rows.
DESCRIPTOR_FIELDS = 3
BLOCKS, BLOCK_COUNT_AND_SHARD, ENTRIES = range(DESCRIPTOR_FIELDS)
SHARD_FIELDS = 3
DUPLICATES, MASK, FIRST_ADDRESS = range(SHARD_FIELDS)
_PREFETCH_DISTANCE = 2048


@intrinsic(prefer_literal=True)
def _compare_block(
    _: object,
    word_count: types.IntegerLiteral,
    block: types.Integer,
    query: types.Integer,
    limit: types.Integer,
    output: types.Integer,
) -> tuple[object, ...]:
    """Store a block's int32 distances at `output`, and return the bit mask of those at most `limit`."""
    words_type, distances_type = ir.VectorType(I64, BLOCK_SIZE), ir.VectorType(I32, BLOCK_SIZE)

    def generate_code(
        _context: object, builder: ir.IRBuilder, _signature: object, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        _, block, query, limit, output = arguments

        def broadcast(value: ir.Value) -> ir.Value:
            vector = builder.insert_element(ir.VectorType(value.type, BLOCK_SIZE)(None), value, I32(0))
            return builder.shuffle_vector(vector, vector, distances_type(None))

        def load(address: ir.Value, value_type: ir.Type, index: int) -> ir.Value:
            pointer = builder.gep(builder.inttoptr(address, value_type.as_pointer()), [I64(index)])
            return builder.load(pointer, align=8)

        popcount_type = ir.FunctionType(words_type, [words_type])
        popcount = cgutils.get_or_insert_function(
            builder.module, popcount_type, f"llvm.ctpop.v{BLOCK_SIZE}i64"
        )
        total = words_type(None)
        for word in range(word_count.literal_value):
            difference = builder.xor(load(block, words_type, word), broadcast(load(query, I64, word)))
            total = builder.add(total, builder.call(popcount, [difference]))
        distances = builder.trunc(total, distances_type)
        builder.store(distances, builder.inttoptr(output, distances_type.as_pointer()), align=4)
        passes = builder.icmp_signed("<=", distances, broadcast(builder.trunc(limit, I32)))
        return builder.zext(builder.bitcast(passes, ir.IntType(BLOCK_SIZE)), I64)

    return types.int64(word_count, *[types.int64] * 4), generate_code


@inline
def _push_entry(heap: np.ndarray, distance: int, entry: int, shards: np.ndarray, shard: int) -> None:
    """Push the selected rows of one distinct code, which are stored in increasing order."""
    duplicates = make_pointer(shards[shard, DUPLICATES], np.int32)
    mask = shards[shard, MASK]
    for index in range(1 if entry >= 0 else duplicates[~entry]):
        row = entry if entry >= 0 else duplicates[~entry + 1 + index]
        key = pack_integer_key(distance, shards[shard, FIRST_ADDRESS] + row)
        if key >= heap[0]:
            return
        if not mask or (make_pointer(mask, np.int64)[row >> 6] >> (row & 63)) & 1:
            push_heap(heap, key)


@inline
def _scan_list(
    word_count: int,
    query: int,
    lists: np.ndarray,
    list_index: int,
    next_list_index: int,
    shards: np.ndarray,
    distances: np.ndarray,
    heap: np.ndarray,
) -> int:
    """Push a list's hits for the query at address `query`, and return its block count."""
    block_bytes = 8 * BLOCK_SIZE * word_count
    block_count, shard = divmod(lists[list_index, BLOCK_COUNT_AND_SHARD], 1 << 32)
    entries = make_pointer(lists[list_index, ENTRIES], np.int32)
    address = lists[list_index, BLOCKS]
    end = address + block_count * block_bytes
    for block in range(block_count):
        ahead = address + _PREFETCH_DISTANCE
        ahead = ahead if ahead < end else lists[next_list_index, BLOCKS] + ahead - end
        for line in range(word_count):
            prefetch(ahead + 64 * line)
        passed = _compare_block(word_count, address, query, heap[0] >> 32, get_address(distances))
        while passed:
            lane = count_trailing_zeros(passed)
            passed &= passed - 1
            _push_entry(
                heap, np.int64(distances[lane]), np.int64(entries[BLOCK_SIZE * block + lane]), shards, shard
            )
        address += block_bytes
    return block_count


@inline
def _find_nearest_centroid(word_count: int, query: int, centroids: np.ndarray, distances: np.ndarray) -> int:
    """Write every centroid's distance to `distances`, and return the index of the smallest."""
    nearest, nearest_distance = 0, 64 * word_count + 1
    for start in range(0, len(centroids) // word_count, BLOCK_SIZE):
        block = get_address(centroids) + 8 * word_count * start
        if _compare_block(word_count, block, query, nearest_distance - 1, get_address(distances) + 4 * start):
            for index in range(start, start + BLOCK_SIZE):
                if distances[index] < nearest_distance:
                    nearest, nearest_distance = index, distances[index]
    return nearest


@inline
def _append_probes(
    distances: np.ndarray, max_distance: int, query_index: int, probes: np.ndarray, probe_count: int
) -> int:
    """Append a probe for each list within `max_distance`, and return the new count."""
    for start in range(0, len(distances), BLOCK_SIZE):
        passed = 0
        for lane in range(BLOCK_SIZE):
            passed |= np.int64(distances[np.uint64(start + lane)] <= max_distance) << lane
        while passed:
            probes[probe_count] = (start + count_trailing_zeros(passed)) << 32 | query_index
            probe_count += 1
            passed &= passed - 1
    return probe_count


@cache
def get_list_search_kernels(word_count: int) -> tuple[Callable[..., tuple[int, int]], Callable[..., int]]:
    """Return (route_queries, scan_probes) for codes of `word_count` words."""

    def route_queries(
        queries: Longs2,
        centroids: Longs1,
        lists: Longs2,
        shards: Longs2,
        termination_threshold: float,
        first_query: int,
        distances: OutInts1,
        probes: OutLongs1,
        heaps: OutLongs2,
    ) -> tuple[int, int]:
        """Scan each query's nearest list, and write its other probes as (list << 32 | query).

        Stops when `probes` may overflow. Returns the index of the next query and the probe count.
        """
        list_count = len(lists)
        probe_count = 0
        for query_index in range(first_query, len(queries)):
            if probe_count + list_count > len(probes):
                return query_index, probe_count
            query, heap = get_address(queries) + 8 * word_count * query_index, heaps[query_index]
            nearest = _find_nearest_centroid(word_count, query, centroids, distances)
            _scan_list(word_count, query, lists, nearest, nearest, shards, distances[list_count:], heap)
            kth_distance = min(heap[0] >> 32, 32 * word_count)
            max_distance = distances[nearest] + int(termination_threshold * np.sqrt(kth_distance + 1))
            distances[nearest] = max_distance + 1
            probe_count = _append_probes(
                distances[:list_count], max_distance, query_index, probes, probe_count
            )
        return len(queries), probe_count

    def scan_probes(
        queries: Longs2, lists: Longs2, shards: Longs2, probes: Longs1, distances: OutInts1, heaps: OutLongs2
    ) -> int:
        """Scan the list of each probe for its query, and return the number of blocks scanned."""
        block_count = 0
        for index in range(len(probes)):
            list_index, query_index = divmod(probes[index], 1 << 32)
            next_list_index = probes[min(index + 1, len(probes) - 1)] >> 32
            query, heap = get_address(queries) + 8 * word_count * query_index, heaps[query_index]
            block_count += _scan_list(
                word_count, query, lists, list_index, next_list_index, shards, distances, heap
            )
        return block_count

    return kernel_variant(route_queries, word_count), kernel_variant(scan_probes, word_count)
