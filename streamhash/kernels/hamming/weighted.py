"""The exact scan under real weights: the distance of a code x is 1 - scales[|x|] * (weights @ x).

To beat a score T > 0 a row needs weights @ x > T / scales[|x|]. Write weights @ x as the best possible
sum less a loss, which is the sum of |weight| over the bits that disagree with their weight's sign. Then

    loss + T * (1 / scales[|x|] - 1 / largest scale)  <  best sum - T / largest scale

Rounded to integer units, the left side is a count over planes: each is listed once per unit of its
weight, and the second term, the row's *popcount bias*, is where the counter starts. Only the few rows that
pass are scored in floating point, and planes of zero weight are never read.

Rounding down is exact for a row that loses nothing, which suits dense codes. A sparse code loses most of
the weights even when it is near, so those are rounded up, and the limit is raised by as much.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from streamhash.kernels.hamming.adders import (
    ALLOWED,
    COUNT,
    LIST_MULTIPLE,
    MAX_DIGITS,
    PASSED,
    RESTART,
    SIGN,
    START,
    STEP_FIELDS,
    TILE_BYTES,
    TILE_ROWS,
    TILE_WORDS,
    fetch_add,
    run_steps,
)
from streamhash.kernels.hamming.tiles import (
    FIRST_ADDRESS,
    STATE_BYTES,
    TileWords,
    allocate_workspace,
    copy_tile,
    count_tiles,
    extract_count,
    get_state_address,
    load_allowed_rows,
    set_limit,
)
from streamhash.kernels.heap import pack_float_key, push_heap, unpack_float_distance
from streamhash.kernels.intrinsics import count_trailing_zeros, get_address, make_pointer
from streamhash.kernels.jit import (
    Floats1,
    Floats2,
    Ints1,
    Ints2,
    Longs2,
    OutInts2,
    OutLongs1,
    OutLongs2,
    inline,
    kernel_variant,
)
from streamhash.kernels.planes import count_planes
from streamhash.kernels.simd import load, splat, store

_BIAS_DIGITS = 8
_RESOLUTION = 16  # units per T / largest scale, before the shift
_MAX_SHIFT = 4
_DENSE_UNITS, _SPARSE_UNITS = 6, 3  # for each weight; more units pass fewer rows, and take longer
_MIN_WEIGHTS, _MAX_UNITS = 10, 2000
_NARROW_DIGITS = 8


class WeightedScan:
    """One thread's scan for a group of queries. `heaps` holds a top-k heap for each."""

    def __init__(self, weights: np.ndarray, scales: np.ndarray, heaps: np.ndarray) -> None:
        bits, nonzero = weights.shape[1], weights != 0
        counts = nonzero.sum(axis=1)
        active = np.argsort(~nonzero, axis=1, kind="stable")[:, : counts.max()]
        sparse = (2 * counts < bits) & (weights >= 0).all(axis=1)
        units = np.where(sparse, _SPARSE_UNITS, _DENSE_UNITS) * np.maximum(counts, _MIN_WEIGHTS)
        units = np.minimum(units, _MAX_UNITS)
        used = np.concatenate([np.flatnonzero(nonzero.any(axis=0)), np.arange(bits, count_planes(bits))])
        with np.errstate(divide="ignore", invalid="ignore"):
            popcount_biases = np.nan_to_num(2 * _RESOLUTION * (np.float64(scales.max()) / scales - 1))
        max_list_length = int((units + counts).max())
        self._scan = _get_kernel(_NARROW_DIGITS if 4 * max_list_length < 1 << _NARROW_DIGITS else MAX_DIGITS)
        self._arguments = (
            np.take_along_axis(weights, active, axis=1),
            np.column_stack([counts, units, sparse, active]).astype(np.int32),
            scales,
            np.minimum(popcount_biases, (1 << _BIAS_DIGITS) - 1).astype(np.int32),
            float(scales.min()),
            float(scales.max()),
            used.astype(np.int32),
            count_planes(bits),
            np.zeros((len(weights), STEP_FIELDS), np.int32),
            np.empty((len(weights), MAX_DIGITS + max_list_length + LIST_MULTIPLE), np.int32),
            allocate_workspace(2 * count_planes(bits) + _BIAS_DIGITS + 1),
            heaps,
        )

    def __call__(self, table: np.ndarray, cursor: np.ndarray, max_blocks: int) -> bool:
        return self._scan(table, cursor, max_blocks, *self._arguments)


_NONZERO, _UNITS, _SPARSE, _ACTIVE = range(4)  # a query's row of `layout`, which ends with its planes


@inline
def _update_step(
    digit_count: int,
    query: int,
    weights: np.ndarray,
    layout: np.ndarray,
    min_scale: float,
    max_scale: float,
    planes: int,
    kth_distance: float,
    steps: np.ndarray,
    lists: np.ndarray,
) -> None:
    """Write the step that passes every row which might be nearer than `kth_distance`."""
    best_sum = l1_norm = 0.0
    for slot in range(layout[query, _NONZERO]):
        best_sum += max(np.float64(weights[query, slot]), 0.0)
        l1_norm += abs(np.float64(weights[query, slot]))
    score = 1.0 - kth_distance
    required_sum = score / (max_scale if score > 0 else min_scale)
    unit, shift = l1_norm / layout[query, _UNITS] + 1e-30, -_BIAS_DIGITS
    if 0 < required_sum < np.inf:
        min_unit, unit, shift = unit, required_sum / (_RESOLUTION << _MAX_SHIFT), _MAX_SHIFT
        while unit < min_unit:
            unit, shift = 2 * unit, shift - 1
    zeros = (planes - 1) * TILE_BYTES
    for digit_index in range(digit_count):
        inside = 0 <= digit_index - shift < _BIAS_DIGITS
        lists[query, digit_index] = (2 * planes + digit_index - shift) * TILE_BYTES if inside else zeros
    list_length, excess = digit_count, 0.0
    for slot in range(layout[query, _NONZERO]):
        exact = abs(weights[query, slot]) / unit
        unit_count = int(exact) + layout[query, _SPARSE]
        excess += max(unit_count - exact, 0.0)
        for _ in range(unit_count):
            lists[query, list_length] = (
                layout[query, _ACTIVE + slot] + planes * (weights[query, slot] > 0)
            ) * TILE_BYTES
            list_length += 1
    while (list_length - digit_count) % LIST_MULTIPLE:
        lists[query, list_length] = zeros
        list_length += 1
    steps[query, START], steps[query, COUNT] = query * lists.shape[1], list_length - digit_count
    steps[query, RESTART] = steps[query, SIGN] = 1
    max_count = (
        2 * ((best_sum - required_sum) / unit + excess) + 1e-3
    )  # the margin covers this arithmetic's rounding
    if score == 0 and layout[query, _SPARSE]:
        max_count -= 1  # a row that shares no plane only ties, and has a later address
    every_row = (1 << (digit_count - 1)) - 1
    limit = (
        -1 if kth_distance <= 0 or max_count < 0 else int(max_count) if max_count < every_row else every_row
    )
    set_limit(steps, query, digit_count, limit)


@inline
def _write_bias_planes(
    zeros: int, digits: int, popcount_biases: np.ndarray, allowed: int, target: int
) -> None:
    """Turn a tile's planes of counts of zeros into planes of biases, one count at a time."""
    for digit_index in range(_BIAS_DIGITS):
        store(target + digit_index * TILE_BYTES, splat(TileWords, 0))
    pending = target + _BIAS_DIGITS * TILE_BYTES
    store(pending, load(TileWords, allowed))
    for word in range(TILE_WORDS):
        while make_pointer(pending, np.int64)[word]:
            lane = count_trailing_zeros(make_pointer(pending, np.int64)[word])
            count, same = extract_count(zeros, digits, word, lane), load(TileWords, pending)
            for digit_index in range(digits):
                same = same & (
                    load(TileWords, zeros + digit_index * TILE_BYTES) ^ ((count >> digit_index & 1) - 1)
                )
            bias = popcount_biases[len(popcount_biases) - 1 - count] | (1 << _BIAS_DIGITS)  # and `pending`
            for digit_index in range(_BIAS_DIGITS + 1):
                plane = target + digit_index * TILE_BYTES
                store(plane, load(TileWords, plane) ^ (same & -(bias >> digit_index & 1)))


@cache
def _get_kernel(digit_count: int) -> Callable[..., bool]:
    """Return the kernel for `digit_count`. A counter overflow only lets a distant row be scored."""

    def scan_weighted(
        table: Longs2,
        cursor: OutLongs1,
        max_blocks: int,
        weights: Floats2,
        layout: Ints2,
        scales: Floats1,
        popcount_biases: Ints1,
        min_scale: float,
        max_scale: float,
        used: Ints1,
        planes: int,
        steps: OutInts2,
        lists: OutInts2,
        workspace: OutLongs1,
        heaps: OutLongs2,
    ) -> bool:
        """Claim and scan up to `max_blocks` blocks. True if blocks remain."""
        bits, state, first_step = len(scales) - 1, get_state_address(workspace), get_address(steps)
        copy, end = state + STATE_BYTES, first_step + 4 * STEP_FIELDS * len(steps)
        zeros, digits = copy + bits * TILE_BYTES, planes - 1 - bits
        allowed, bias_planes = state + ALLOWED * TILE_BYTES, copy + 2 * planes * TILE_BYTES
        for digit_index in range(_BIAS_DIGITS):
            store(bias_planes + digit_index * TILE_BYTES, splat(TileWords, 0))
        for query in range(len(steps)):
            _update_step(
                digit_count,
                query,
                weights,
                layout,
                min_scale,
                max_scale,
                planes,
                unpack_float_distance(heaps[query, 0]),
                steps,
                lists,
            )
        for _ in range(max_blocks):
            block = fetch_add(get_address(cursor), 1)
            if block >= len(table):
                return False
            for tile in range(count_tiles(table, block)):
                if not load_allowed_rows(table, block, tile, state):
                    continue
                copy_tile(table, block, tile, used, copy, planes)
                if min_scale < max_scale:
                    _write_bias_planes(zeros, digits, popcount_biases, allowed, bias_planes)
                step_address = first_step
                while True:
                    step_address = run_steps(digit_count, copy, get_address(lists), state, step_address, end)
                    if step_address == end:
                        break
                    query = (step_address - first_step) // (4 * STEP_FIELDS)
                    previous_key = heaps[query, 0]
                    for word in range(TILE_WORDS):
                        passed = make_pointer(state, np.int64)[PASSED * TILE_WORDS + word]
                        while passed:
                            lane, total = count_trailing_zeros(passed), 0.0
                            passed &= passed - 1
                            for slot in range(layout[query, _NONZERO]):
                                bit = extract_count(
                                    copy + layout[query, _ACTIVE + slot] * TILE_BYTES, 1, word, lane
                                )
                                total += np.float64(weights[query, slot]) * bit
                            distance = 1.0 - scales[bits - extract_count(zeros, digits, word, lane)] * total
                            first_address = table[block, FIRST_ADDRESS] + tile * TILE_ROWS + 64 * word + lane
                            push_heap(heaps[query], pack_float_key(max(distance, 0.0), first_address))
                    if heaps[query, 0] != previous_key:
                        kth_distance = unpack_float_distance(heaps[query, 0])
                        _update_step(
                            digit_count,
                            query,
                            weights,
                            layout,
                            min_scale,
                            max_scale,
                            planes,
                            kth_distance,
                            steps,
                            lists,
                        )
                    step_address += 4 * STEP_FIELDS
        return True

    return kernel_variant(scan_weighted, digit_count)
