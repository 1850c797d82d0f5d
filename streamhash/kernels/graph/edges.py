"""Sparse graphs in CSR form: filling one from neighbor lists, and multiplying by its Laplacian."""

import numpy as np

from streamhash.kernels.intrinsics import get_address, prefetch
from streamhash.kernels.jit import (
    Floats1,
    Floats2,
    Ints1,
    Ints2,
    Longs1,
    OutFloats1,
    OutFloats2,
    OutInts1,
    OutLongs1,
    kernel,
)
from streamhash.kernels.simd import F32x8, load, splat, store

_PREFETCH_DISTANCE = 24  # edges: about the number of outstanding cache misses that a core supports


@kernel
def count_edges(first_row: int, neighbors: Ints2, counts: OutLongs1) -> None:
    """Add each edge to the counts of both of its rows."""
    for i in range(neighbors.shape[0]):
        counts[first_row + i] += neighbors.shape[1]
        for neighbor in neighbors[i]:
            counts[neighbor] += 1


@kernel
def insert_edges(
    first_row: int,
    neighbors: Ints2,
    weights: Floats2,
    cursors: OutLongs1,
    columns: OutInts1,
    values: OutFloats1,
) -> None:
    """Store each edge under both of its rows, filling each row from its end towards its start."""
    for i in range(neighbors.shape[0]):
        row = first_row + i
        for j in range(neighbors.shape[1]):
            neighbor = neighbors[i, j]
            cursors[row] -= 1
            columns[cursors[row]], values[cursors[row]] = neighbor, weights[i, j]
            cursors[neighbor] -= 1
            columns[cursors[neighbor]], values[cursors[neighbor]] = row, weights[i, j]


@kernel
def merge_edges(
    offsets: OutLongs1, columns: OutInts1, values: OutFloats1, last_edge_indices: OutLongs1
) -> None:
    """Add up a row's edges to the same column, in place. `last_edge_indices` (rows,) must be negative."""
    edge_count = 0
    for row in range(len(offsets) - 1):
        first, offsets[row] = offsets[row], edge_count
        for edge in range(first, offsets[row + 1]):
            column = columns[edge]
            if last_edge_indices[column] >= offsets[row]:
                values[last_edge_indices[column]] += values[edge]
            else:
                columns[edge_count], values[edge_count], last_edge_indices[column] = (
                    column,
                    values[edge],
                    edge_count,
                )
                edge_count += 1
    offsets[len(offsets) - 1] = edge_count


@kernel
def multiply_laplacian(
    first_row: int, offsets: Longs1, columns: Ints1, values: Floats1, signals: Floats2, products: OutFloats2
) -> None:
    """Write rows of (D - W) @ signals from `first_row` on. Subtracting first maps a constant to exactly 0."""
    column_count, base = signals.shape[1], get_address(signals)
    vectorized_count = column_count - column_count % 16
    for i in range(products.shape[0]):
        row = first_row + i
        for first in range(0, vectorized_count, 16):
            row_address = base + 4 * (row * column_count + first)
            row_low, row_high = load(F32x8, row_address), load(F32x8, row_address + 32)
            low, high = splat(F32x8, np.float32(0)), splat(F32x8, np.float32(0))
            for edge in range(offsets[row], offsets[row + 1]):
                next_address = base + 4 * (
                    columns[min(edge + _PREFETCH_DISTANCE, len(columns) - 1)] * column_count + first
                )
                prefetch(next_address)
                prefetch(next_address + 60)
                neighbor_address = base + 4 * (columns[edge] * column_count + first)
                low = low + (row_low - load(F32x8, neighbor_address)) * values[edge]
                high = high + (row_high - load(F32x8, neighbor_address + 32)) * values[edge]
            store(get_address(products) + 4 * (i * column_count + first), low)
            store(get_address(products) + 4 * (i * column_count + first) + 32, high)
        for column in range(vectorized_count, column_count):
            total = np.float32(0)
            for edge in range(offsets[row], offsets[row + 1]):
                total += values[edge] * (signals[row, column] - signals[columns[edge], column])
            products[i, column] = total
