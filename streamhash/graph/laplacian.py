"""The symmetric graph W = S + S' of neighbor lists (MESH Eqs. 2 and 3), and its Laplacian L = D - W."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from streamhash.core.source import RowArray
from streamhash.errors import InputError
from streamhash.kernels.graph.edges import count_edges, insert_edges, merge_edges, multiply_laplacian
from streamhash.runtime.memory import split_range

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_BLOCK_ROWS = 1 << 16
_MAX_ROWS = 2**31 - 1  # column indices are int32


@dataclass(frozen=True, eq=False)
class Laplacian:
    """L = D - W, stored as W in CSR form and the diagonal of D."""

    offsets: np.ndarray  # int64 (row_count + 1,)
    columns: np.ndarray  # int32 (edge_count,)
    weights: np.ndarray  # float32 (edge_count,)
    degrees: np.ndarray  # float32 (row_count,)

    @classmethod
    def from_neighbors(
        cls,
        graphs: Sequence[tuple[RowArray, RowArray]],
        allocate: Callable[..., np.ndarray] = np.zeros,
        scales: Sequence[float] = (),
    ) -> Self:
        """Return the Laplacian of the sum of `graphs`, each a pair (neighbors, weights) of shape (rows, k).

        `allocate(shape, dtype)` returns the zeroed arrays of the result: pass `create_mapped_array` to keep
        them within the memory budget. `scales`, if given, has a factor for the weights of each graph.
        """
        row_count = graphs[0][0].shape[0]
        if row_count > _MAX_ROWS:
            raise InputError(f"A graph has at most {_MAX_ROWS:,} rows, got {row_count:,}. Fit on fewer rows.")
        row_ranges = split_range(row_count, _BLOCK_ROWS)
        offsets = allocate((row_count + 1,), np.int64)
        for neighbors, _ in graphs:
            for start, stop in row_ranges:
                count_edges(start, np.ascontiguousarray(neighbors[start:stop], np.int32), offsets)
        edge_count = int(np.cumsum(offsets, out=offsets)[-1])

        columns = allocate((edge_count,), np.int32)
        values = allocate((edge_count,), np.float32)
        for (neighbors, weights), scale in zip(graphs, scales or [1.0] * len(graphs), strict=True):
            for start, stop in row_ranges:
                block_neighbors = np.ascontiguousarray(neighbors[start:stop], np.int32)
                block_weights = np.ascontiguousarray(scale * weights[start:stop], np.float32)
                insert_edges(start, block_neighbors, block_weights, offsets, columns, values)
        last_edge_indices = allocate((row_count,), np.int64)
        last_edge_indices[:] = -1
        merge_edges(offsets, columns, values, last_edge_indices)

        degrees = allocate((row_count,), np.float32)
        laplacian = cls(offsets, columns[: offsets[-1]], values[: offsets[-1]], degrees)
        for start, stop in row_ranges:
            degrees[start:stop] = laplacian.get_adjacency(start, stop).sum(axis=1)
        return laplacian

    def __len__(self) -> int:
        return len(self.degrees)

    def get_adjacency(self, start: int = 0, stop: int | None = None) -> csr_array:
        """Return rows [start, stop) of W, with a column for every row of the graph."""
        from scipy.sparse import csr_array

        offsets = self.offsets[start : (len(self) if stop is None else stop) + 1]
        edges = slice(offsets[0], offsets[-1])
        arrays = (self.weights[edges], self.columns[edges], offsets - offsets[0])
        return csr_array(arrays, shape=(len(offsets) - 1, len(self)))

    def multiply(self, signals: np.ndarray, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Return rows [start, stop) of L @ signals, for C-ordered float32 `signals` (row_count, any)."""
        products = np.empty(((len(self) if stop is None else stop) - start, signals.shape[1]), np.float32)
        multiply_laplacian(start, self.offsets, self.columns, self.weights, signals, products)
        return products
