"""Connected components by union-find.

`parent_offsets[i]` is the distance from row i back to its parent. An array of zeros is then a forest of
single rows, whose pages use no memory until they are written, and the root of a component is its first row.
"""

from typing import Annotated

import numpy as np

from streamhash.kernels.jit import Longs2, inline, kernel, writes

Forest = Annotated[np.ndarray, writes("uint32", 1)]


@inline
def _find_root(parent_offsets: np.ndarray, row: int) -> int:
    while parent_offsets[row]:
        parent_offsets[row] += parent_offsets[row - np.int64(parent_offsets[row])]  # path halving
        row -= np.int64(parent_offsets[row])
    return row


@kernel
def union_pairs(parent_offsets: Forest, pairs: Longs2) -> None:
    """Merge the components of the two rows of each of `pairs`."""
    for i in range(len(pairs)):
        first = _find_root(parent_offsets, pairs[i, 0])
        second = _find_root(parent_offsets, pairs[i, 1])
        if first != second:
            parent_offsets[max(first, second)] = abs(first - second)


def list_root_pairs(parent_offsets: np.ndarray) -> np.ndarray:
    """Return int64 (n, 2): the root and the index of every row that is not a root, ordered by that index."""
    rows = np.flatnonzero(parent_offsets)
    roots = rows - parent_offsets[rows]
    while (steps := parent_offsets[roots]).any():
        roots -= steps
        parent_offsets[rows] = rows - roots
    return np.column_stack([roots, rows])


def list_components(parent_offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (roots, rows) for every row of a component of two or more, ordered by root and then by row."""
    roots, rows = list_root_pairs(parent_offsets).astype(np.uint64).T
    keys = np.sort(np.concatenate([roots << 32 | rows, np.unique(roots) * ((1 << 32) + 1)]))
    return (keys >> 32).astype(np.int64), (keys & 0xFFFFFFFF).astype(np.int64)
