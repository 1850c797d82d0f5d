"""Helpers of the scans: iterating over a block table by tile, and reading a step's result.

A table row is (address of the block's planes, bytes from one to the next, address of its mask or 0,
row address of its first row, row count). The creator of a table keeps that memory alive.
"""

import numpy as np
from numba import types

from streamhash.kernels.hamming.adders import (
    ALLOWED,
    CONSTANT,
    OFFSET,
    SIGN,
    STATE_ROWS,
    TILE_BYTES,
    TILE_ROWS,
    TILE_WORDS,
)
from streamhash.kernels.intrinsics import get_address, make_pointer, prefetch
from streamhash.kernels.jit import inline
from streamhash.kernels.simd import VectorType, load, reduce_or, splat, store

COLUMNS = 5
PLANES, STRIDE, MASK, FIRST_ADDRESS, ROWS = range(COLUMNS)
LINE_BYTES = 64
STATE_BYTES = STATE_ROWS * TILE_BYTES
TileWords = VectorType(types.int64, TILE_WORDS)


def allocate_workspace(planes: int) -> np.ndarray:
    """Allocate a state followed by one tile of `planes` planes."""
    return np.empty((STATE_ROWS + planes) * TILE_WORDS + LINE_BYTES // 8, np.int64)


@inline
def count_tiles(table: np.ndarray, block: int) -> int:
    return (table[block, ROWS] + TILE_ROWS - 1) // TILE_ROWS


@inline
def get_state_address(workspace: np.ndarray) -> int:
    return (get_address(workspace) + LINE_BYTES - 1) & -LINE_BYTES


@inline
def load_allowed_rows(table: np.ndarray, block: int, tile: int, state: int) -> bool:
    """Store the bitmap of a tile's selected rows in the state. Return False if it is empty."""
    mask, rows = table[block, MASK], table[block, ROWS] - tile * TILE_ROWS
    allowed = state + ALLOWED * TILE_BYTES
    store(allowed, load(TileWords, mask + tile * TILE_BYTES) if mask else splat(TileWords, -1))
    for word in range(rows >> 6, TILE_WORDS):
        make_pointer(allowed, np.int64)[word] &= (1 << max(rows - 64 * word, 0)) - 1
    return not mask or reduce_or(load(TileWords, allowed)) != 0


@inline
def copy_tile(table: np.ndarray, block: int, tile: int, used: np.ndarray, copy: int, planes: int) -> None:
    """Gather a tile's `used` planes contiguously, to fit the L1 cache, followed by their complements."""
    source, stride = table[block, PLANES] + tile * TILE_BYTES, table[block, STRIDE]
    for slot in range(len(used)):
        value = load(TileWords, source + used[slot] * stride)
        prefetch(source + used[slot] * stride + 2 * LINE_BYTES)
        store(copy + used[slot] * TILE_BYTES, value)
        store(copy + (planes + used[slot]) * TILE_BYTES, value ^ -1)


@inline
def extract_count(address: int, digits: int, word: int, lane: int) -> int:
    """Return one row's value from the consecutive digit planes of a tile."""
    count = 0
    for digit_index in range(digits):
        count |= (
            (make_pointer(address, np.int64)[digit_index * TILE_WORDS + word] >> lane) & 1
        ) << digit_index
    return count


@inline
def set_limit(steps: np.ndarray, step: int, digits: int, limit: int) -> None:
    """Let a step pass the rows for which SIGN * counter + OFFSET is at most `limit`."""
    max_count = limit - steps[step, OFFSET]
    constant = -max_count - 1 if steps[step, SIGN] > 0 else max_count + (1 << (digits - 1))
    for digit_index in range(digits):
        steps[step, CONSTANT + digit_index] = -((constant >> digit_index) & 1)
