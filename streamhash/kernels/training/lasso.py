"""The non-negative lasso, solved exactly by Lawson and Hanson's active-set method.

For atoms D, a row z and a penalty, min |z - y D|^2 + penalty * sum(y) over y >= 0 is

    min  y (G + ridge I) y' - 2 y . target,    G = D D',  target = D z - penalty / 2,  ridge = 0.

The graph term adds to the ridge and to the target. A code with s atoms takes about s steps, each of
which reads s rows of G. Codes are sparse: row i holds `values[i]` for `atoms[i]`, then zeros.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from streamhash.kernels.intrinsics import (
    bitcast_to_float,
    bitcast_to_int,
    get_address,
    make_pointer,
    prefetch,
)
from streamhash.kernels.jit import (
    Floats1,
    Floats2,
    Ints1,
    Ints2,
    Longs1,
    OutFloats1,
    OutFloats2,
    OutInts2,
    inline,
    kernel,
)

_TOLERANCE = 2e-6  # of the largest target: what float32 slopes can resolve
_PREFETCH_DISTANCE = 12
_MIN_PIVOT = 1e-9  # lets an atom that the others already span enter, and replace one of them


@inline
def _find_max_slope(slopes: np.ndarray) -> tuple[np.int64, float]:
    """Return the index and value of the largest slope, provided that it is positive."""
    slope_bits, max_bits = make_pointer(get_address(slopes), np.int32), np.int32(0)
    for atom in range(len(slopes)):
        max_bits = max(
            max_bits, slope_bits[atom]
        )  # positive floats order as their bits do, and integers vectorize
    index = np.int32(0)
    for atom in range(len(slopes)):
        index = max(index, np.int32(atom) if slope_bits[atom] == max_bits else np.int32(0))
    return np.int64(index), bitcast_to_float(max_bits)


@inline
def _update_cholesky_row(
    gram: np.ndarray, ridge: float, support: np.ndarray, lower: np.ndarray, slot: int
) -> None:
    """Compute row `slot` of the support's Cholesky factor, whose diagonal is stored as reciprocals."""
    pivot = gram[support[slot], support[slot]] + ridge
    for column in range(slot):
        total = np.float64(gram[support[slot], support[column]])
        for inner in range(column):
            total -= lower[slot, inner] * lower[column, inner]
        lower[slot, column] = total * lower[column, column]
        pivot -= lower[slot, column] ** 2
    lower[slot, slot] = 1 / np.sqrt(max(pivot, _MIN_PIVOT))


@inline
def _solve_cholesky(
    lower: np.ndarray, target: np.ndarray, support: np.ndarray, support_size: int, candidate: np.ndarray
) -> None:
    for slot in range(support_size):
        total = np.float64(target[support[slot]])
        for inner in range(slot):
            total -= lower[slot, inner] * candidate[inner]
        candidate[slot] = total * lower[slot, slot]
    for slot in range(support_size - 1, -1, -1):
        candidate[slot] *= lower[slot, slot]
        for inner in range(slot):
            candidate[inner] -= lower[slot, inner] * candidate[slot]


@inline
def _step_to_boundary(code: np.ndarray, candidate: np.ndarray, support_size: int) -> int:
    """Move `code` towards `candidate` until a coefficient reaches zero. Returns its index, or -1."""
    step, blocking = 1.0, -1
    for slot in range(support_size):
        if candidate[slot] <= 0 and code[slot] <= step * (code[slot] - candidate[slot]):
            step, blocking = code[slot] / max(code[slot] - candidate[slot], 1e-300), slot
    for slot in range(support_size):
        code[slot] += step * (candidate[slot] - code[slot])
    return blocking


@kernel
def _solve_rows(
    gram: Floats2, targets: Floats2, ridges: Floats1, atoms: OutInts2, values: OutFloats2, margins: OutFloats1
) -> None:
    capacity = atoms.shape[1]
    slopes = np.empty(len(gram), np.float32)
    support = np.empty(capacity, np.int64)
    lower = np.empty((capacity, capacity))
    code = np.empty(capacity)
    candidate = np.empty(capacity)
    for row in range(len(targets)):
        target = targets[row]
        ridge = np.float64(ridges[row])
        support_size = 0
        tolerance = 0.0
        for _ in range(4 * capacity):
            for atom in range(len(slopes)):
                slopes[atom] = target[atom]
            for slot in range(support_size):
                weight, products = np.float32(code[slot]), gram[support[slot]]
                for atom in range(len(slopes)):
                    slopes[atom] -= weight * products[atom]
            for slot in range(support_size):
                slopes[support[slot]] = -code[slot]
            entering, slope = _find_max_slope(slopes)
            tolerance = max(tolerance, _TOLERANCE * slope)
            if not slope > tolerance or support_size == capacity:
                break
            support[support_size], code[support_size] = entering, 0
            _update_cholesky_row(gram, ridge, support, lower, support_size)
            support_size += 1
            while True:
                _solve_cholesky(lower, target, support, support_size, candidate)
                leaving = _step_to_boundary(code, candidate, support_size)
                if leaving < 0:
                    break
                support_size -= 1
                for slot in range(leaving, support_size):
                    support[slot], code[slot] = support[slot + 1], code[slot + 1]
                    _update_cholesky_row(gram, ridge, support, lower, slot)
        for slot in range(support_size):
            atoms[row, slot], values[row, slot] = support[slot], code[slot]
        min_bits = np.int32(0x7F800000)
        for atom in range(len(slopes)):
            min_bits = min(min_bits, np.int32(bitcast_to_int(slopes[atom]) & 0x7FFFFFFF))
        margins[row] = bitcast_to_float(min_bits)


class SparseCodes(NamedTuple):
    atoms: np.ndarray  # int32 (rows, capacity)
    values: np.ndarray  # float32 (rows, capacity)
    margins: np.ndarray  # float32 (rows,): the smallest change that would make an atom enter or leave

    def to_dense(self, atom_count: int, dtype: DTypeLike) -> np.ndarray:
        dense = np.zeros((len(self.atoms), atom_count), dtype)
        row_indices, slots = np.nonzero(self.values > 0)
        dense[row_indices, self.atoms[row_indices, slots]] = self.values[row_indices, slots]
        return dense


def solve_lasso(
    gram: np.ndarray, targets: np.ndarray, ridge: np.ndarray | float, capacity: int
) -> SparseCodes:
    """Return codes for float32 `targets` (rows, atoms), under one ridge or one for each row.

    A code is limited to `capacity` atoms, and is the exact solution if it has fewer.
    """
    shape = (len(targets), min(capacity, len(gram)))
    codes = SparseCodes(
        np.zeros(shape, np.int32), np.zeros(shape, np.float32), np.empty(shape[0], np.float32)
    )
    _solve_rows(gram, targets, np.full(len(targets), ridge, np.float32), *codes)
    return codes


@kernel
def add_neighbor_codes(
    offsets: Longs1, columns: Ints1, weights: Floats1, atoms: Ints2, values: Floats2, sums: OutFloats2
) -> None:
    """Add W Y to `sums`, for some rows of W in CSR form and the sparse codes Y of all rows."""
    for row in range(len(sums)):
        for edge in range(offsets[row], offsets[row + 1]):
            upcoming = columns[min(edge + _PREFETCH_DISTANCE, len(columns) - 1)]
            neighbor = columns[edge]
            prefetch(get_address(atoms[upcoming]))
            prefetch(get_address(values[upcoming]))
            for slot in range(atoms.shape[1]):
                if values[neighbor, slot] == 0:
                    break
                sums[row, atoms[neighbor, slot]] += weights[edge] * values[neighbor, slot]
