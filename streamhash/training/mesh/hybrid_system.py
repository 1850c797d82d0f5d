"""The hybrid Laplacian of Eq. 5, as a sparse matrix plus a low-rank operator, and its linear solver.

W = S + S12. S is the neighbor graph. S12 links every two rows by (1 + cos) / 2 of their class embeddings,
which equals Z G Z' for a sparse Z (row_count, class_count + 1) and a small G.
"""

from collections.abc import Callable

import numpy as np
from scipy import linalg, sparse
from scipy.sparse import csr_array

from streamhash.graph.laplacian import Laplacian
from streamhash.kernels.training.diffusion import COLUMN_BLOCK_SIZE
from streamhash.runtime.memory import get_block_row_count
from streamhash.runtime.scratch_array import create_mapped_array
from streamhash.training.mesh.blocks import split_rows, sum_row_blocks
from streamhash.training.mesh.settings import MeshSettings

_MEAN_CLASS_DEGREE = 0.1  # of S12, relative to 1 for S
_TOLERANCE = 1e-2
_LITERAL_TOLERANCE = 1e-5
_MAX_ITERATIONS = 200


def compute_inner_product(left: np.ndarray, right: np.ndarray) -> float:
    """Return the Frobenius inner product, summed over rows in float64."""
    return float(np.einsum("ij,ij->i", left, right).sum(dtype=np.float64))


def _sum_columns(values: np.ndarray) -> np.ndarray:
    return np.einsum("ij->j", values).astype(np.float64)


class HybridSystem:
    """L + alpha I, applied to COLUMN_BLOCK_SIZE columns at a time, so that memory is independent of bits."""

    def __init__(
        self, graph: Laplacian, class_weights: csr_array, class_gram: np.ndarray, settings: MeshSettings
    ) -> None:
        self._graph = graph
        self._alpha = settings.alpha
        self._row_count = row_count = len(graph)
        self._tolerance = _LITERAL_TOLERANCE if settings.literal else _TOLERANCE
        self._factors = {
            rows.start: _compute_class_factor(class_weights[rows], class_gram)
            for rows in split_rows(row_count)
        }
        factor_sums = sum(factor.sum(axis=0, dtype=np.float64) for factor in self._factors.values())
        self._core = linalg.block_diag(class_gram, 1) / 2
        self._graph_scale = 1.0
        if not settings.literal:  # as published, the degree of S12 grows with the row count and dominates S
            self._graph_scale = 1 / float(graph.degrees.mean(dtype=np.float64))
            self._core *= _MEAN_CLASS_DEGREE * row_count / (factor_sums @ self._core @ factor_sums)
        core_sums = self._core @ factor_sums
        self._mean_degree = 1 + factor_sums @ core_sums / row_count
        self._class_degrees = create_mapped_array((row_count, 1), np.float32)
        self._preconditioner = create_mapped_array((row_count, 1), np.float32)
        for rows in split_rows(row_count):
            self._class_degrees[rows, 0] = degrees = self._factors[rows.start] @ core_sums
            self._preconditioner[rows, 0] = 1 / (
                self._graph_scale * graph.degrees[rows] + degrees + self._alpha
            )
        self._residual = create_mapped_array((row_count, COLUMN_BLOCK_SIZE), np.float32)
        self._direction = create_mapped_array((row_count, COLUMN_BLOCK_SIZE), np.float32)
        self._product = create_mapped_array((row_count, COLUMN_BLOCK_SIZE), np.float32)

    def solve_columns(self, read_targets: Callable[[slice], np.ndarray], solution: np.ndarray) -> float:
        """Solve (L + alpha I) V = alpha T by conjugate gradients, and return tr(V' L V).

        `solution` holds the initial V and receives the result. `read_targets(rows)` returns rows of T.
        """
        residual, preconditioner = self._residual, self._preconditioner

        def load_targets(rows: slice) -> np.ndarray:
            residual[rows] = read_targets(rows)
            return np.array([_sum_columns(residual[rows]), _sum_columns(solution[rows])])

        # L maps constants to zero, so V has the mean of T, and only the centered part is solved for.
        means = sum_row_blocks(load_targets, self._row_count) / self._row_count
        target_mean, initial_mean = means.astype(np.float32)

        def center_block(rows: slice) -> float:
            residual[rows] -= target_mean
            residual[rows] *= self._alpha
            solution[rows] -= initial_mean
            return compute_inner_product(residual[rows] * preconditioner[rows], residual[rows])

        def initialize_direction(rows: slice) -> float:
            residual[rows] -= self._product[rows]
            np.multiply(residual[rows], preconditioner[rows], out=self._direction[rows])
            return compute_inner_product(self._direction[rows], residual[rows])

        max_error = self._tolerance**2 * sum_row_blocks(center_block, self._row_count)
        quadratic_form = self._multiply_columns(solution)
        error = sum_row_blocks(initialize_direction, self._row_count)
        if error > max_error:
            self._run_conjugate_gradients(solution, error, max_error)
            quadratic_form = self._multiply_columns(solution)
        squared_norm = sum_row_blocks(
            lambda rows: compute_inner_product(solution[rows], solution[rows]), self._row_count
        )
        solution += target_mean
        return quadratic_form - self._alpha * squared_norm

    def _multiply_columns(self, signals: np.ndarray) -> float:
        """Set `_product` to (L + alpha I) @ signals, which are centered, and return their inner product."""

        def project_block(rows: slice) -> np.ndarray:
            return np.vstack([self._factors[rows.start].T @ signals[rows], _sum_columns(signals[rows])])

        projections = sum_row_blocks(project_block, self._row_count)
        class_terms = (self._core @ projections[:-1]).astype(np.float32)
        # Constants have the eigenvalue alpha, which may be below the rounding error. This term raises it.
        constant_term = (self._mean_degree * projections[-1] / self._row_count).astype(np.float32)

        def multiply_block(rows: slice) -> float:
            product = self._graph.multiply(signals, rows.start, rows.stop)
            product *= self._graph_scale
            product += constant_term
            product += (self._class_degrees[rows] + self._alpha) * signals[rows]
            np.subtract(product, self._factors[rows.start] @ class_terms, out=self._product[rows])
            return compute_inner_product(self._product[rows], signals[rows])

        return sum_row_blocks(multiply_block, self._row_count)

    def _run_conjugate_gradients(self, solution: np.ndarray, error: float, max_error: float) -> None:
        residual, direction, product = self._residual, self._direction, self._product

        def update_solution(rows: slice) -> float:
            solution[rows] += np.float32(step_size) * direction[rows]
            residual[rows] -= np.float32(step_size) * product[rows]
            np.multiply(residual[rows], self._preconditioner[rows], out=product[rows])
            return compute_inner_product(product[rows], residual[rows])

        def update_direction(rows: slice) -> None:
            direction[rows] *= np.float32(error / previous_error)
            direction[rows] += product[rows]

        for _ in range(_MAX_ITERATIONS):
            curvature = self._multiply_columns(direction)
            if curvature <= 0:  # only rounding errors remain
                return
            step_size = error / curvature
            previous_error = error
            error = sum_row_blocks(update_solution, self._row_count)
            if error <= max_error:
                return
            sum_row_blocks(update_direction, self._row_count)


def _compute_class_factor(class_weights: csr_array, class_gram: np.ndarray) -> csr_array:
    """Return rows of Z: the class weights scaled to a class embedding of unit norm, and a column of ones."""
    row_count = class_weights.shape[0]
    blocks = [class_weights[rows] for rows in split_rows(row_count, get_block_row_count(2 * len(class_gram)))]
    squared_norms = np.concatenate([block.multiply(block @ class_gram).sum(axis=1) for block in blocks])
    scaled = sparse.diags_array(np.where(squared_norms > 0, squared_norms, np.inf) ** -0.5) @ class_weights
    return sparse.hstack([scaled, csr_array(np.ones((row_count, 1)))], format="csr", dtype=np.float32)
