"""The four alternating updates of MESH. With samples as rows, Eq. 8 is

    tr(V' L V) + alpha |B - V R|^2 + beta |B - Y C M|^2 + lambda |M|^2

Y holds the class weights, so A = Y C (Eq. 4). The class vectors C enter only through their Gram matrix
K = C C', and M only through the codewords C M.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import linalg
from scipy.sparse import csr_array

from streamhash.graph.laplacian import Laplacian
from streamhash.kernels.training.diffusion import COLUMN_BLOCK_SIZE
from streamhash.models.mesh.quantization import compute_signs
from streamhash.runtime.executor import sum_blocks_locally
from streamhash.runtime.memory import get_block_row_count, split_range
from streamhash.runtime.progress import track_progress
from streamhash.runtime.scratch_array import create_mapped_array
from streamhash.training.linalg import solve_procrustes
from streamhash.training.mesh.blocks import split_rows
from streamhash.training.mesh.hybrid_system import HybridSystem, compute_inner_product
from streamhash.training.mesh.settings import MeshSettings

_MIN_RELATIVE_DECREASE = 1e-3
# After an exact Eq. 12, V'B is R times a positive definite matrix, so Eq. 15 only corrects rounding
# errors. For longer codes, that does not justify an SVD.
_MAX_ROTATED_BITS = 1024


@dataclass
class SolverState:
    codes: np.ndarray  # B: int8 (row_count, bits) of -1 and 1
    column_blocks: np.ndarray  # V: float32 (block_count, row_count, COLUMN_BLOCK_SIZE)
    rotation: np.ndarray  # R
    codewords: np.ndarray  # C M
    objective: list[float]

    def read_embedding(self, rows: slice) -> np.ndarray:
        """Return rows of V."""
        return np.concatenate(self.column_blocks[:, rows], axis=1)[:, : self.codes.shape[1]]


def learn_codes(
    codes: np.ndarray,
    class_weights: csr_array,
    class_gram: np.ndarray,
    graph: Laplacian | None,
    settings: MeshSettings,
) -> SolverState:
    """Run Algorithm 1 from the initial `codes`, which are updated in place. Without a graph, L is zero."""
    row_count, bits = codes.shape
    block_count = -(-bits // COLUMN_BLOCK_SIZE)
    column_blocks = create_mapped_array((block_count, row_count, COLUMN_BLOCK_SIZE), np.float32)
    state = SolverState(codes, column_blocks, np.eye(bits, dtype=np.float32), np.empty(0), [])
    system = None if graph is None else HybridSystem(graph, class_weights, class_gram, settings)
    blocks = split_rows(row_count, get_block_row_count(4 * bits))
    solve_codewords = _create_codeword_solver(class_weights, class_gram, settings)

    def sum_class_codes(rows: slice) -> tuple[np.ndarray]:
        return ((class_weights[rows].T @ codes[rows].astype(np.float32)).astype(np.float64),)

    def compute_cross_product(rows: slice) -> tuple[np.ndarray]:
        return ((state.read_embedding(rows).T @ codes[rows].astype(np.float32)).astype(np.float64),)

    def update_codes(rows: slice) -> tuple[float, np.ndarray]:
        weights = class_weights[rows]
        graph_term = state.read_embedding(rows) @ state.rotation
        class_term = weights @ state.codewords
        codes[rows] = signs = compute_signs(settings.alpha * graph_term + settings.beta * class_term)
        graph_term -= signs
        class_term -= signs
        loss = settings.alpha * compute_inner_product(graph_term, graph_term)
        loss += settings.beta * compute_inner_product(class_term, class_term)
        return loss, (weights.T @ signs).astype(np.float64)

    (class_sums,) = sum_blocks_locally(sum_class_codes, blocks)
    for _ in track_progress(range(settings.iterations), "Learning codes", settings.iterations):
        state.codewords, squared_norm = solve_codewords(class_sums)  # Eq. 10
        smoothness = _update_embedding(state, system)  # Eq. 12
        if bits <= _MAX_ROTATED_BITS:
            (cross_product,) = sum_blocks_locally(compute_cross_product, blocks)
            state.rotation = solve_procrustes(cross_product).astype(np.float32)  # Eq. 15
        loss, class_sums = sum_blocks_locally(update_codes, blocks)  # Eq. 18
        state.objective.append(float(smoothness + loss + settings.shrinkage * squared_norm))
        if not settings.literal and _has_converged(state.objective):
            break
    return state


def _has_converged(objective: list[float]) -> bool:
    return len(objective) >= 2 and objective[-2] - objective[-1] <= _MIN_RELATIVE_DECREASE * objective[-2]


def _create_codeword_solver(
    class_weights: csr_array, class_gram: np.ndarray, settings: MeshSettings
) -> Callable[[np.ndarray], tuple[np.ndarray, float]]:
    """Return Eq. 10 as a function from Y'B to C M and |M|^2, by M = C' (Y'Y K + lambda/beta)^-1 Y'B."""
    precise = class_weights.astype(np.float64)
    system = (precise.T @ precise) @ class_gram
    system.flat[:: len(system) + 1] += settings.shrinkage / settings.beta
    factors = linalg.lu_factor(system, overwrite_a=True)

    def solve_codewords(class_sums: np.ndarray) -> tuple[np.ndarray, float]:
        coefficients = linalg.lu_solve(factors, class_sums)
        codewords = class_gram @ coefficients
        return codewords.astype(np.float32), float(np.vdot(coefficients, codewords))

    return solve_codewords


def _update_embedding(state: SolverState, system: HybridSystem | None) -> float:
    """R is orthogonal, so the Sylvester equation is (L + alpha I) V = alpha B R'. Returns tr(V' L V)."""
    row_count, bits = state.codes.shape
    inverse_rotation = np.pad(state.rotation.T, [(0, 0), (0, -bits % COLUMN_BLOCK_SIZE)])
    rotation_blocks = np.hsplit(inverse_rotation, len(state.column_blocks))
    smoothness = 0.0
    for column_block, rotation_block in zip(state.column_blocks, rotation_blocks, strict=True):
        read_targets = partial(_rotate_codes, state.codes, rotation_block)
        if system is None:
            for rows in split_rows(row_count):
                column_block[rows] = read_targets(rows)
        else:
            smoothness += system.solve_columns(read_targets, column_block)
    return smoothness


def _rotate_codes(codes: np.ndarray, rotation: np.ndarray, rows: slice) -> np.ndarray:
    row_ranges = split_range(rows.stop, get_block_row_count(codes.shape[1]), rows.start)
    return np.vstack([codes[start:stop].astype(np.float32) @ rotation for start, stop in row_ranges])
