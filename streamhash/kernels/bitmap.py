"""Turn ranges of a row permutation into a bitmap, for the scalar index of a filtered column."""

import numpy as np

from streamhash.kernels.jit import Bytes1, Ints1, Longs1, OutWords1, Words2, inline, kernel


@inline
def _toggle_rows(bitmap: np.ndarray, row_indices: np.ndarray, start: int, stop: int) -> None:
    for position in range(start, stop):
        row = np.uint32(row_indices[np.uint64(position)])
        bitmap[row >> np.uint32(6)] ^= np.uint64(1) << np.uint64(row & np.uint32(63))


@inline
def _toggle_prefix(
    bitmap: np.ndarray, row_indices: np.ndarray, prefix_bitmaps: np.ndarray, prefix_step: int, stop: int
) -> None:
    """Toggle row_indices[:stop], starting from the nearest precomputed prefix."""
    nearest = (stop + prefix_step // 2) // prefix_step
    for word in range(len(bitmap)):
        bitmap[word] ^= prefix_bitmaps[nearest, word]
    prefix_stop = min(nearest * prefix_step, len(row_indices))
    _toggle_rows(bitmap, row_indices, min(stop, prefix_stop), max(stop, prefix_stop))


@kernel
def set_group_rows(
    bitmap: OutWords1,
    flags: Bytes1,
    offsets: Longs1,
    row_indices: Ints1,
    prefix_bitmaps: Words2,
    prefix_step: int,
) -> None:
    """In the zeroed `bitmap`, set row_indices[offsets[g] : offsets[g + 1]] for each group g with a flag."""
    group = 0
    while group < len(flags):
        first_group = group
        while group < len(flags) and flags[group]:
            group += 1
        start = offsets[first_group]
        stop = offsets[group]
        if stop - start <= prefix_step:
            _toggle_rows(bitmap, row_indices, start, stop)
        else:
            _toggle_prefix(bitmap, row_indices, prefix_bitmaps, prefix_step, start)
            _toggle_prefix(bitmap, row_indices, prefix_bitmaps, prefix_step, stop)
        group += 1
