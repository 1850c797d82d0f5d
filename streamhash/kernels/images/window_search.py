"""A coarse search for one image as a window of another, in all eight orientations.

A window is summarized by the signs of the differences between adjacent cells of an 8 x 8 grid, which
brightness and contrast do not change, and an overlay changes only locally.
"""

import numpy as np

from streamhash.kernels.images.sampling import resample_rows
from streamhash.kernels.intrinsics import popcount
from streamhash.kernels.jit import allocating, outline

GRID_SIZE = 8
ORIENTATION_COUNT = 8  # bit 0 flips the vertical axis, bit 1 the horizontal one, and bit 2 transposes first
_DEAD_ZONE = np.float32(0.4)  # gray levels: a smaller difference has no sign
# Start and stop of each interval along one axis, as fractions. A window is a pair of intervals.
INTERVALS = np.array(
    [
        (start, start + extent)
        for extent, count in ((1.0, 1), (0.92, 3), (0.84, 4), (0.76, 5), (0.68, 6), (0.6, 7), (0.52, 6))
        for start in np.linspace(0, 1 - extent, count)
    ]
)


@allocating
def hash_windows(integral: np.ndarray, box: np.ndarray, hashes: np.ndarray) -> None:
    """Write `hashes[x interval, word, y interval]`: the positive and negative signs along each axis."""
    count = len(INTERVALS)
    strip = np.empty((GRID_SIZE, len(integral)), np.float32)
    strips = np.empty((len(integral), GRID_SIZE * count), np.float32)
    cells = np.empty((GRID_SIZE, GRID_SIZE * count), np.float32)  # [x, y * count + y interval]
    height, width = box[0, 1] - box[0, 0], box[1, 1] - box[1, 0]
    for i in range(count):
        start, stop = box[0, 0] + height * INTERVALS[i, 0], box[0, 0] + height * INTERVALS[i, 1]
        resample_rows(integral, start, stop, GRID_SIZE, strip)
        for y in range(GRID_SIZE):
            for x in range(len(integral)):
                strips[x, y * count + i] = strip[y, x]
    for j in range(count):
        start, stop = box[1, 0] + width * INTERVALS[j, 0], box[1, 0] + width * INTERVALS[j, 1]
        resample_rows(strips, start, stop, GRID_SIZE, cells)
        for word in range(4):
            for i in range(count):
                hashes[j, word, i] = 0
        for axis in range(2):
            positive, negative = hashes[j, 2 * axis], hashes[j, 2 * axis + 1]
            for x in range(GRID_SIZE - axis):
                for y in range(GRID_SIZE - 1 + axis):
                    bit = 1 << (GRID_SIZE * y + x)
                    current, following = cells[x, y * count :], cells[x + axis, (y + 1 - axis) * count :]
                    for i in range(len(positive)):
                        difference = following[i] - current[i]
                        positive[i] |= bit & -np.int64(difference > _DEAD_ZONE)
                        negative[i] |= bit & -np.int64(difference < -_DEAD_ZONE)


@outline
def _get_oriented_cell(grid: np.ndarray, orientation: int, y: int, x: int) -> np.float32:
    y = GRID_SIZE - 1 - y if orientation & 1 else y
    x = GRID_SIZE - 1 - x if orientation & 2 else x
    return grid[x, y] if orientation & 4 else grid[y, x]


@outline
def hash_grid(grid: np.ndarray, orientation: int, words: np.ndarray) -> None:
    """Write the four words of `grid[:8, :8]` in `orientation`."""
    for axis in range(2):
        positive = negative = 0
        for y in range(GRID_SIZE - 1 + axis):
            for x in range(GRID_SIZE - axis):
                difference = _get_oriented_cell(grid, orientation, y + 1 - axis, x + axis)
                difference -= _get_oriented_cell(grid, orientation, y, x)
                positive |= np.int64(difference > _DEAD_ZONE) << (GRID_SIZE * y + x)
                negative |= np.int64(difference < -_DEAD_ZONE) << (GRID_SIZE * y + x)
        words[2 * axis], words[2 * axis + 1] = positive, negative


@outline
def find_best_window(hashes: np.ndarray, words: np.ndarray) -> tuple[int, int, int]:
    """Return the Hamming distance, y interval and x interval of the nearest, then largest, window."""
    best_key = 1 << 62
    for j in range(len(INTERVALS)):
        for i in range(len(INTERVALS)):
            distance = popcount(hashes[j, 0, i] ^ words[0]) + popcount(hashes[j, 1, i] ^ words[1])
            distance += popcount(hashes[j, 2, i] ^ words[2]) + popcount(hashes[j, 3, i] ^ words[3])
            best_key = min(best_key, distance << 24 | (i + j) << 16 | i << 8 | j)
    return best_key >> 24, best_key >> 8 & 0xFF, best_key & 0xFF
