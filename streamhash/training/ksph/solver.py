"""The alternating optimization of KSpH, over embedded rows Z, codes Y and atoms D:

    min  |Z - Y D|^2 + penalty * sum(Y) + graph_weight * tr(Y' L Y),    Y >= 0,  |d_j| <= 1

Each row's code is solved exactly against the previous codes of its neighbors. Although all rows change at
once, that cannot increase the objective, because the Laplacian is at most twice its own diagonal. The
atoms are then updated from Y'Y and Y'Z alone.
"""

from dataclasses import dataclass
from functools import partial, reduce
from operator import iadd
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from streamhash.graph.laplacian import Laplacian
from streamhash.kernels.training.lasso import add_neighbor_codes, solve_lasso
from streamhash.models.ksph import get_code_capacity
from streamhash.runtime.executor import map_blocks, sum_blocks
from streamhash.runtime.memory import split_range
from streamhash.runtime.progress import track_progress
from streamhash.runtime.scratch import Scratch
from streamhash.runtime.scratch_array import ScratchArray
from streamhash.training.ksph.dictionary import (
    compute_code_products,
    get_task_row_count,
    initialize_atoms,
    update_atoms,
)
from streamhash.training.ridge import GramSums

_MAX_ITERATIONS = 8
_MIN_RELATIVE_DECREASE = 1e-4


class Dictionary(NamedTuple):
    """The atoms, and a linear prediction of the mean code of a row's neighbors."""

    atoms: np.ndarray
    neighbor_weights: np.ndarray
    neighbor_intercept: np.ndarray
    objective: list[float]


class _StoredCodes(NamedTuple):
    atoms: ScratchArray
    values: ScratchArray


class _GraphBlock(NamedTuple):
    """A range of rows with its edges, so that a worker needs no other part of the graph."""

    rows: slice
    offsets: np.ndarray
    neighbors: np.ndarray
    weights: np.ndarray
    degrees: np.ndarray

    def sum_neighbor_codes(self, codes: _StoredCodes, bits: int) -> np.ndarray:
        sums = np.zeros((len(self.degrees), bits), np.float32)
        offsets = self.offsets - self.offsets[0]
        add_neighbor_codes(offsets, self.neighbors, self.weights, codes.atoms.array, codes.values.array, sums)
        return sums


@dataclass(frozen=True, eq=False)
class _CodeUpdate:
    embedded: ScratchArray
    atoms: np.ndarray
    gram: np.ndarray
    penalty: float
    graph_weight: float
    previous: _StoredCodes | None
    output: _StoredCodes

    def __call__(self, block: _GraphBlock) -> tuple[csr_array, np.ndarray, float, float]:
        """Encode a block. Return Y'Y, Y'Z, the objective's terms without D, and the previous tr(Y'LY)."""
        vectors = self.embedded[block.rows]
        targets = vectors @ self.atoms.T - np.float32(self.penalty / 2)
        ridges = np.zeros_like(block.degrees)
        graph_term = 0.0
        if self.previous is not None and self.graph_weight:
            sums = block.sum_neighbor_codes(self.previous, len(self.atoms))
            values = self.previous.values[block.rows]
            sums_on_support = np.take_along_axis(sums, self.previous.atoms[block.rows], axis=1)
            graph_term = (values * (block.degrees[:, None] * values - sums_on_support)).sum(dtype=np.float64)
            targets += np.float32(self.graph_weight) * sums
            ridges = self.graph_weight * block.degrees
        codes = solve_lasso(self.gram, targets, ridges, self.output.atoms.shape[1])
        self.output.atoms[block.rows] = codes.atoms
        self.output.values[block.rows] = codes.values
        constant_terms = np.einsum("ij,ij->i", vectors, vectors).sum(dtype=np.float64)
        constant_terms += self.penalty * codes.values.sum(dtype=np.float64)
        return (
            *compute_code_products(codes, vectors, len(self.atoms)),
            float(constant_terms),
            float(graph_term),
        )


def learn_dictionary(
    embedded: ScratchArray,
    sample: np.ndarray,
    graph: Laplacian,
    graph_weight: float,
    bits: int,
    active: float,
    seed: int,
    scratch: Scratch,
) -> Dictionary:
    """Learn atoms from all rows of `embedded`, starting from `sample`."""
    atoms, penalty = initialize_atoms(sample, bits, active, seed)
    rng = np.random.default_rng(seed)
    code_shape = (len(graph), min(bits, 2 * get_code_capacity(active)))
    blocks = _split_graph(graph, get_task_row_count(atoms))
    objective: list[float] = []
    accepted: tuple[np.ndarray, _StoredCodes] | None = None
    codes = None
    objective_without_graph = 0.0
    for _ in track_progress(range(_MAX_ITERATIONS + 1), "Learning atoms", _MAX_ITERATIONS + 1):
        output = _StoredCodes(*(scratch.create_array(code_shape, dtype) for dtype in (np.int32, np.float32)))
        update = _CodeUpdate(embedded, atoms, atoms @ atoms.T, penalty, graph_weight, codes, output)
        code_gram, cross_product, constant_terms, graph_term = sum_blocks(update, blocks)
        if codes is not None:  # the graph term of an iteration is known only after the next pass
            value = (objective_without_graph + graph_weight * graph_term) / len(graph)
            decrease = objective[-1] - value if objective else np.inf
            if decrease < 0:  # from rounding, or from codes at their capacity; discard the iteration
                break
            objective.append(value)
            for array in accepted[1] if accepted else ():
                array.discard()
            accepted = (atoms, codes)
            if decrease < _MIN_RELATIVE_DECREASE * value:
                break
        atoms = update_atoms(atoms, code_gram, cross_product, sample, rng)
        codes = output
        precise = atoms.astype(np.float64)
        objective_without_graph = constant_terms + float(
            np.vdot(code_gram @ precise - 2 * cross_product, precise)
        )
    assert accepted is not None
    atoms, codes = accepted
    if not graph_weight:
        return Dictionary(
            atoms, np.zeros(atoms.shape[::-1], np.float32), np.zeros(bits, np.float32), objective
        )
    sums = reduce(iadd, map_blocks(partial(_sum_neighbor_regression, embedded, codes, bits), blocks))
    weights, intercept = sums.solve_ridge(0.0)
    return Dictionary(
        atoms, np.ascontiguousarray(weights, np.float32), intercept.astype(np.float32), objective
    )


def _split_graph(graph: Laplacian, block_size: int) -> list[_GraphBlock]:
    blocks = []
    for start, stop in split_range(len(graph), block_size):
        rows = slice(start, stop)
        offsets = graph.offsets[start : stop + 1]
        edges = slice(offsets[0], offsets[-1])
        blocks.append(
            _GraphBlock(rows, offsets, graph.columns[edges], graph.weights[edges], graph.degrees[rows])
        )
    return blocks


def _sum_neighbor_regression(
    embedded: ScratchArray, codes: _StoredCodes, bits: int, block: _GraphBlock
) -> GramSums:
    means = block.sum_neighbor_codes(codes, bits) / np.maximum(block.degrees, 1e-30)[:, None]
    return GramSums.from_rows(embedded[block.rows], [means])
