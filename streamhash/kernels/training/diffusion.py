"""One step of a Chebyshev recurrence in the random-walk matrix of a graph."""

import numpy as np

from streamhash.kernels.intrinsics import get_address, prefetch
from streamhash.kernels.jit import Floats1, Floats2, Ints1, Longs1, OutFloats2, kernel
from streamhash.kernels.simd import F32x8, load, splat, store

COLUMN_BLOCK_SIZE = 16  # float32 columns that fill one cache line
_ROW_BYTES = 4 * COLUMN_BLOCK_SIZE
_PREFETCH_DISTANCE = 24  # in edges
_MIN_MAGNITUDE = np.float32(1e-30)  # smaller values are flushed to zero before they become subnormal


@kernel
def apply_recurrence(
    start: int,
    stop: int,
    offsets: Longs1,
    neighbors: Ints1,
    weights: Floats1,
    current: Floats2,
    previous: OutFloats2,
    coefficients: Floats1,
) -> None:
    """With (a, b, c) = coefficients, set previous = a D^-1 W current + b current + c previous.

    Only rows [start, stop) are written. W is in CSR form, and both signals have COLUMN_BLOCK_SIZE columns.
    """
    base_address = get_address(current)
    last_edge = len(neighbors) - 1
    for row in range(start, stop):
        low = splat(F32x8, np.float32(0))
        high = splat(F32x8, np.float32(0))
        degree = np.float32(0)
        for edge in range(offsets[row], offsets[row + 1]):
            upcoming_address = (
                base_address + _ROW_BYTES * neighbors[min(edge + _PREFETCH_DISTANCE, last_edge)]
            )
            prefetch(upcoming_address)
            address = base_address + _ROW_BYTES * neighbors[edge]
            low = low + load(F32x8, address) * weights[edge]
            high = high + load(F32x8, address + 32) * weights[edge]
            degree += weights[edge]
        scale = coefficients[0] / max(degree, _MIN_MAGNITUDE)
        address = base_address + _ROW_BYTES * row
        output_address = get_address(previous) + _ROW_BYTES * row
        low = low * scale + load(F32x8, address) * coefficients[1]
        high = high * scale + load(F32x8, address + 32) * coefficients[1]
        store(output_address, low + load(F32x8, output_address) * coefficients[2])
        store(output_address + 32, high + load(F32x8, output_address + 32) * coefficients[2])
        for column in range(COLUMN_BLOCK_SIZE):
            is_normal = abs(previous[row, column]) >= _MIN_MAGNITUDE
            previous[row, column] = previous[row, column] if is_normal else np.float32(0)
