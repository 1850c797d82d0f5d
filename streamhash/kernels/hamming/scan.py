"""The exact Hamming scan.

If the distance from a row x to some code r is known, its distance to a query q is

    d(x, q) = d(x, r) - |D| + 2 * (the planes in D where x differs from q),    D = where r and q differ

so only the planes in D are read. Blocks store the distance to the code of all ones, from which D is the
query's zeros. Targeting the query's complement instead, whose distance is bits - d, D is its ones. In a
batch, r may also be the query before, so queries are put in a chain of near neighbors.

A batch is bound by arithmetic, so it takes one tile at a time through every query. A few queries are
bound by memory, which is fastest read in long runs, so each takes a few planes at a time through a block.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from streamhash.kernels.hamming.adders import (
    COUNT,
    LIST_MULTIPLE,
    MAX_DIGITS,
    OFFSET,
    PASSED,
    QUERY,
    RESTART,
    SIGN,
    START,
    STATE_ROWS,
    STEP_FIELDS,
    TILE_BYTES,
    TILE_ROWS,
    TILE_WORDS,
    fetch_add,
    run_part,
    run_steps,
)
from streamhash.kernels.hamming.tiles import (
    FIRST_ADDRESS,
    LINE_BYTES,
    PLANES,
    STATE_BYTES,
    STRIDE,
    allocate_workspace,
    copy_tile,
    count_tiles,
    extract_count,
    get_state_address,
    load_allowed_rows,
    set_limit,
)
from streamhash.kernels.heap import pack_integer_key, push_heap
from streamhash.kernels.intrinsics import count_trailing_zeros, get_address, make_pointer, popcount, prefetch
from streamhash.kernels.jit import (
    Ints1,
    Longs2,
    OutInts1,
    OutInts2,
    OutLongs1,
    OutLongs2,
    inline,
    kernel,
    kernel_variant,
)
from streamhash.kernels.planes import MAX_BLOCK_ROWS, count_planes, pad_to_words

NEXT_BLOCK, HIT_COUNT = range(2)  # the counters that threads share: blocks claimed, and hits within a radius
_PLANES_PER_PASS = 32  # planes at a time
_MAX_TILES = MAX_BLOCK_ROWS // TILE_ROWS
_MIN_CHAINED_QUERIES = 4  # with fewer, copying each tile costs more than it saves


class HammingScan:
    """One thread's scan for a group of queries.

    `hits` holds a top-k heap for each. With a radius it is instead a list of (query, key). Hits beyond its
    capacity are dropped, but HIT_COUNT includes them.
    """

    def __init__(self, codes: np.ndarray, bits: int, hits: np.ndarray, radius: int | None = None) -> None:
        planes, digits, chained = (
            count_planes(bits),
            _get_counter_digits(bits),
            len(codes) >= _MIN_CHAINED_QUERIES,
        )
        steps = np.empty((len(codes), STEP_FIELDS), np.int32)
        lists = np.empty(len(codes) * (bits // 2 + digits + LIST_MULTIPLE), np.int32)
        used = np.zeros(planes, np.int32)
        used_count, list_length = _plan_steps(pad_to_words(codes), bits, digits, chained, steps, lists, used)
        result_arguments = (bits if radius is None else min(radius, bits), hits, radius is not None)
        self._scan = (_get_batch_kernel if chained else _get_single_kernel)(digits)
        if chained:
            kernel_arguments: tuple[Any, ...] = (used[:used_count], planes, allocate_workspace(2 * planes))
        else:
            kernel_arguments = (np.empty(list_length, np.int32), allocate_workspace(_MAX_TILES * STATE_ROWS))
        self._arguments = (steps, lists[:list_length], *kernel_arguments, *result_arguments)

    def __call__(self, table: np.ndarray, counters: np.ndarray, max_blocks: int) -> bool:
        return self._scan(table, counters, max_blocks, *self._arguments)


def _get_counter_digits(bits: int) -> int:
    """Return the digit count for any distance and a sign. Rare widths share a kernel, to save compiling."""
    digits = max(8, bits.bit_length() + 1)
    return digits if digits <= 11 else MAX_DIGITS


@inline
def compute_distance(left: np.ndarray, left_row: int, right: np.ndarray, right_row: int) -> int:
    distance = 0
    for word in range(left.shape[1]):
        distance += popcount(left[left_row, word] ^ right[right_row, word])
    return distance


@inline
def _swap_in_nearest_query(words: np.ndarray, bits: int, steps: np.ndarray, step: int) -> int:
    """Swap into `step` the query nearest to the previous one or its complement. Return their distance."""
    best, best_distance = step, bits
    for other in range(step, len(steps)):
        distance = compute_distance(words, steps[step - 1, QUERY], words, steps[other, QUERY])
        if min(distance, bits - distance) < best_distance:
            best, best_distance = other, min(distance, bits - distance)
    steps[step, QUERY], steps[best, QUERY] = steps[best, QUERY], steps[step, QUERY]
    return compute_distance(words, steps[step - 1, QUERY], words, steps[step, QUERY])


@kernel
def _plan_steps(
    words: Longs2, bits: int, digits: int, chained: bool, steps: OutInts2, lists: OutInts1, used: OutInts1
) -> tuple[int, int]:
    """Write a step for each query. Returns the lengths of `used`, the planes that they read, and of `lists`.

    Lists hold offsets into a copied tile if the steps are `chained`, and otherwise plane indices.
    """
    planes, stride = len(used), TILE_BYTES if chained else 1
    for step in range(len(steps)):
        steps[step, QUERY] = step
    list_length = flip = excess = previous_query = (
        0  # a flip of -1 targets the complement; counter = distance + excess
    )
    for step in range(len(steps)):
        previous_distance = _swap_in_nearest_query(words, bits, steps, step) if chained and step else -1
        query, previous_flip, ones = np.int64(steps[step, QUERY]), flip, 0
        for word in range(words.shape[1]):
            ones += popcount(words[query, word])
        restart = previous_distance < 0 or min(ones, bits - ones) <= min(
            previous_distance, bits - previous_distance
        )
        steps[step, START], steps[step, RESTART] = list_length, restart
        if restart:
            flip, excess = -np.int64(2 * ones < bits), 0
            for digit_index in range(digits):
                lists[list_length + digit_index] = min(bits + digit_index, planes - 1) * stride
            list_length += digits
        elif 2 * previous_distance > bits:
            flip = ~flip
        first = list_length
        for word in range(words.shape[1]):
            target = words[query, word] ^ flip
            differing = target ^ (-1 if restart else words[previous_query, word] ^ previous_flip)
            while differing:
                lane = count_trailing_zeros(differing)
                differing &= differing - 1
                plane = 64 * word + (lane ^ 7)
                if plane < bits:
                    used[plane] = 1
                    lists[list_length] = (plane + ((target >> lane) & 1) * planes) * stride
                    list_length += 1
        excess += list_length - first
        while (list_length - first) % LIST_MULTIPLE:
            lists[list_length] = (planes - 1) * stride
            list_length += 1
        steps[step, COUNT], steps[step, SIGN] = list_length - first, flip | 1
        steps[step, OFFSET] = bits + excess if flip else -excess
        previous_query = query
    count = 0
    for plane in range(planes):
        if used[plane] or plane >= bits:
            used[count] = plane
            count += 1
    return count, list_length


@inline
def _set_limit(
    steps: np.ndarray, step: int, digits: int, radius: int, hits: np.ndarray, collect_all: bool
) -> None:
    # Row addresses only increase, so a later row must be strictly nearer.
    limit = radius if collect_all else min(radius, (hits[steps[step, QUERY], 0] >> 32) - 1)
    set_limit(steps, step, digits, limit)


@cache
def _get_batch_kernel(digits: int) -> Callable[..., bool]:
    """Return the kernel for `digits`, which must be a constant for the counter to stay in registers."""

    def scan_batch(
        table: Longs2,
        counters: OutLongs1,
        max_blocks: int,
        steps: OutInts2,
        lists: Ints1,
        used: Ints1,
        planes: int,
        workspace: OutLongs1,
        radius: int,
        hits: OutLongs2,
        collect_all: bool,
    ) -> bool:
        """Claim and scan up to `max_blocks` blocks for rows within `radius`. True if blocks may remain."""
        state, first_step = get_state_address(workspace), get_address(steps)
        copy, end = state + STATE_BYTES, first_step + 4 * STEP_FIELDS * len(steps)
        for step in range(len(steps)):
            _set_limit(steps, step, digits, radius, hits, collect_all)
        for _ in range(max_blocks):
            block = fetch_add(get_address(counters) + 8 * NEXT_BLOCK, 1)
            if block >= len(table):
                return False
            for tile in range(count_tiles(table, block)):
                if not load_allowed_rows(table, block, tile, state):
                    continue
                copy_tile(table, block, tile, used, copy, planes)
                step_address, first_address = first_step, table[block, FIRST_ADDRESS] + tile * TILE_ROWS
                while True:
                    step_address = run_steps(digits, copy, get_address(lists), state, step_address, end)
                    if step_address == end:
                        break
                    step = (step_address - first_step) // (4 * STEP_FIELDS)
                    _collect_hits(
                        steps, step, digits, state, first_address, radius, hits, collect_all, counters
                    )
                    step_address += 4 * STEP_FIELDS
        return True

    return kernel_variant(scan_batch, digits)


@cache
def _get_single_kernel(digits: int) -> Callable[..., bool]:
    def scan_single(
        table: Longs2,
        counters: OutLongs1,
        max_blocks: int,
        steps: OutInts2,
        lists: Ints1,
        offsets: OutInts1,
        workspace: OutLongs1,
        radius: int,
        hits: OutLongs2,
        collect_all: bool,
    ) -> bool:
        """As `scan_batch`. Each tile of a block has a state, and planes are prefetched."""
        states = get_state_address(workspace)
        for step in range(len(steps)):
            _set_limit(steps, step, digits, radius, hits, collect_all)
        block, prefetch_distance = (
            fetch_add(get_address(counters) + 8 * NEXT_BLOCK, 1),
            min(len(lists), _PLANES_PER_PASS + digits),
        )
        while block < len(table):
            max_blocks -= 1
            next_block = fetch_add(get_address(counters) + 8 * NEXT_BLOCK, 1) if max_blocks else len(table)
            for entry in range(len(lists)):
                offsets[entry] = lists[entry] * table[block, STRIDE]
            prefetch_entry, line, last_line, prefetch_deficit = prefetch_distance, 0, 0, 0
            for step in range(len(steps)):
                entry, remaining, restart = np.int64(steps[step, START]), np.int64(steps[step, COUNT]), 1
                while remaining or restart:
                    count = min(remaining, _PLANES_PER_PASS)
                    size, remaining = count + restart * digits, remaining - count
                    for tile in range(count_tiles(table, block)):
                        prefetch_deficit += size * TILE_BYTES
                        while prefetch_deficit > 0:
                            if line == last_line:
                                line, last_line = _get_plane_extent(
                                    table, block, next_block, lists, prefetch_entry
                                )
                                prefetch_entry += 1
                            prefetch(line)
                            line, prefetch_deficit = line + LINE_BYTES, prefetch_deficit - LINE_BYTES
                        state, source = states + tile * STATE_BYTES, table[block, PLANES] + tile * TILE_BYTES
                        if not load_allowed_rows(table, block, tile, state):
                            continue
                        part, limits = get_address(offsets) + 4 * entry, get_address(steps[step])
                        if run_part(digits, source, part, count, restart, state, limits) and not remaining:
                            first_address = table[block, FIRST_ADDRESS] + tile * TILE_ROWS
                            _collect_hits(
                                steps, step, digits, state, first_address, radius, hits, collect_all, counters
                            )
                    entry, restart = entry + size, 0
            block = next_block
        return max_blocks == 0

    return kernel_variant(scan_single, digits)


@inline
def _get_plane_extent(
    table: np.ndarray, block: int, next_block: int, lists: np.ndarray, entry: int
) -> tuple[int, int]:
    """Return the start and end address of the plane of `entry`, which wraps around to `next_block`."""
    if entry >= len(lists):
        block, entry = min(next_block, len(table) - 1), entry % len(lists)
    start = table[block, PLANES] + lists[entry] * table[block, STRIDE]
    return start, start + ((count_tiles(table, block) * TILE_BYTES + LINE_BYTES - 1) & -LINE_BYTES)


@inline
def _collect_hits(
    steps: np.ndarray,
    step: int,
    digits: int,
    state: int,
    first_address: int,
    radius: int,
    hits: np.ndarray,
    collect_all: bool,
    counters: np.ndarray,
) -> None:
    query, slot = steps[step, QUERY], 0
    if collect_all:
        count = 0
        for word in range(TILE_WORDS):
            count += popcount(make_pointer(state, np.int64)[PASSED * TILE_WORDS + word])
        slot = fetch_add(get_address(counters) + 8 * HIT_COUNT, count)
        if slot + count > len(hits):
            return
    for word in range(TILE_WORDS):
        passed = make_pointer(state, np.int64)[PASSED * TILE_WORDS + word]
        while passed:
            lane = count_trailing_zeros(passed)
            passed &= passed - 1
            distance = steps[step, SIGN] * extract_count(state, digits, word, lane) + steps[step, OFFSET]
            key = pack_integer_key(distance & ((1 << digits) - 1), first_address + 64 * word + lane)
            if collect_all:
                hits[slot, 0], hits[slot, 1] = query, key
                slot += 1
            else:
                push_heap(hits[query], key)
    if not collect_all:
        _set_limit(steps, step, digits, radius, hits, collect_all)
