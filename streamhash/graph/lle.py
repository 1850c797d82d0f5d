"""Locally linear embedding weights (MESH Eq. 1): each row as an affine combination of its neighbors."""

from functools import partial

import numpy as np

from streamhash.core.source import Source
from streamhash.kernels.graph.reconstruction import solve_reconstruction_weights
from streamhash.runtime.executor import map_blocks
from streamhash.runtime.memory import get_block_row_count, split_range
from streamhash.runtime.scratch import Scratch
from streamhash.runtime.scratch_array import ScratchArray

_RIDGE = 1e-3  # makes the weights unique when neighbors coincide or outnumber the dimensions


def compute_lle_weights(vectors: np.ndarray, neighbors: np.ndarray, first_row: int = 0) -> np.ndarray:
    """Return float32 weights that sum to 1 for the `neighbors` of each row from `first_row` on."""
    weights = np.empty(neighbors.shape, np.float32)
    neighbors = np.ascontiguousarray(neighbors, np.int64)
    solve_reconstruction_weights(vectors, first_row, neighbors, _RIDGE, weights)
    return weights


def build_lle_graph(source: Source, neighbors: np.ndarray, scratch: Scratch) -> dict[str, ScratchArray]:
    """Return S = |W| as int32 "neighbors" and float32 "weights", each (row_count, k)."""
    # Few input formats support random reads.
    vectors = scratch.create_array((source.row_count, source.dimension), np.float32)
    for _ in map_blocks(partial(_copy_rows, source, vectors), source.split_blocks(), label="Copying rows"):
        pass
    row_ranges = split_range(source.row_count, get_block_row_count(max(source.dimension, neighbors.shape[1])))
    shared_neighbors = scratch.create_array(neighbors.shape, np.int32)
    weights = scratch.create_array(neighbors.shape, np.float32)
    for start, stop in row_ranges:
        shared_neighbors[start:stop] = neighbors[start:stop]
    write_weights = partial(_write_weights, vectors, shared_neighbors, weights)
    for _ in map_blocks(write_weights, row_ranges, label="Computing edge weights"):
        pass
    vectors.discard()
    return {"neighbors": shared_neighbors, "weights": weights}


def _copy_rows(source: Source, vectors: ScratchArray, row_range: tuple[int, int]) -> None:
    vectors[slice(*row_range)] = source.read(*row_range)


def _write_weights(
    vectors: ScratchArray, neighbors: ScratchArray, weights: ScratchArray, row_range: tuple[int, int]
) -> None:
    start, stop = row_range
    weights[start:stop] = np.abs(compute_lle_weights(vectors.array, neighbors[start:stop], start))
