"""Class probabilities for unlabeled rows, by Poisson learning (Calder et al., ICML 2020) with screening.

The labels are centered point sources b, and (L + screening * D) u = b is solved per class. Without
screening that is Poisson learning, which works with a single label per class. Screening limits the range
of a label to about the distance between labels, and bounds the iteration count.
"""

from math import ceil, log, sqrt

import numpy as np
from scipy.sparse import csr_array
from scipy.special import softmax

from streamhash.graph.laplacian import Laplacian
from streamhash.kernels.training.diffusion import COLUMN_BLOCK_SIZE, apply_recurrence
from streamhash.runtime.progress import track_progress
from streamhash.runtime.scratch_array import create_mapped_array
from streamhash.training.mesh.blocks import split_rows, sum_row_blocks

_MIN_SCREENING = 1e-4
_MAX_SCREENING = 1e-2
_MANY_LABELS_PER_CLASS = 50  # every region of a class then has a label nearby, and the range can be shorter
_MANY_LABELS_SCREENING_FACTOR = 4
_TOLERANCE = 0.05
_MAX_ITERATIONS = 300
_PROBE_ROW_COUNT = 4096
_MAX_RELATIVE_CHANGE = 0.1  # of a row over two iterations
_MAX_CHANGING_FRACTION = 0.01
CLASSES_PER_ROW = 4
_INVERSE_TEMPERATURE = 6  # of a row's potentials at unit norm


def create_column_block(row_count: int) -> np.ndarray:
    """Return zeros in which each row is one aligned cache line, which halves the cost of a random read."""
    values = create_mapped_array(((row_count + 1) * COLUMN_BLOCK_SIZE,), np.float32)
    start = -values.ctypes.data // values.itemsize % COLUMN_BLOCK_SIZE
    return values[start : start + row_count * COLUMN_BLOCK_SIZE].reshape(row_count, COLUMN_BLOCK_SIZE)


def step_recurrence(
    graph: Laplacian, current: np.ndarray, previous: np.ndarray, coefficients: tuple[float, float, float]
) -> None:
    """Set previous = a D^-1 W current + b current + c previous."""
    arguments = (
        graph.offsets,
        graph.columns,
        graph.weights,
        current,
        previous,
        np.array(coefficients, np.float32),
    )
    sum_row_blocks(lambda rows: apply_recurrence(rows.start, rows.stop, *arguments), len(graph))


def solve_screened_poisson(
    graph: Laplacian, source_rows: np.ndarray, sources: np.ndarray, screening: float
) -> np.ndarray:
    """Solve (L + screening * D) u = b by Chebyshev iteration, where b is `sources` at `source_rows`."""
    damping = 1 / (1 + screening)  # the spectral radius of the Jacobi iteration
    scaled_sources = damping * sources / graph.degrees[source_rows, None]
    current = create_column_block(len(graph))
    previous = create_column_block(len(graph))
    current[source_rows] = scaled_sources
    min_iterations = ceil(log(2 / _TOLERANCE) / sqrt(2 * screening))
    relaxation = 2.0
    probe_rows = slice(None, None, 1 + len(graph) // _PROBE_ROW_COUNT)
    for iteration in range(1, _MAX_ITERATIONS):
        relaxation = 1 / (1 - damping**2 * relaxation / 4)
        earlier_values = previous[probe_rows].astype(np.float64)
        step_recurrence(graph, current, previous, (relaxation * damping, 0, 1 - relaxation))
        previous[source_rows] += np.float32(relaxation) * scaled_sources
        current, previous = previous, current
        if iteration >= min_iterations and _has_converged(current[probe_rows], earlier_values):
            break
    return current


def _has_converged(values: np.ndarray, earlier_values: np.ndarray) -> bool:
    """Test each row against its own norm, because potentials are tiny far from the labels."""
    changes = np.linalg.norm(values - earlier_values, axis=1)
    is_changing = changes > _MAX_RELATIVE_CHANGE * np.linalg.norm(earlier_values, axis=1)
    return bool(is_changing.mean() <= _MAX_CHANGING_FRACTION)


def propagate_labels(
    graph: Laplacian, labeled_rows: np.ndarray, label_weights: csr_array, row_indices: np.ndarray
) -> csr_array:
    """Return the probabilities of the most likely classes of `row_indices`, given those of `labeled_rows`.

    A row is empty if its connected component has no label.
    """
    class_count = label_weights.shape[1]
    screening = max(min(len(labeled_rows) / len(graph), _MAX_SCREENING), _MIN_SCREENING)
    if len(labeled_rows) >= _MANY_LABELS_PER_CLASS * class_count:
        screening *= _MANY_LABELS_SCREENING_FACTOR
    top_count = min(CLASSES_PER_ROW, class_count)
    top_potentials = np.full((len(row_indices), top_count), -np.inf, np.float32)
    top_classes = np.zeros((len(row_indices), top_count), np.int32)
    squared_norms = np.zeros(len(row_indices))
    column_blocks = split_rows(class_count, COLUMN_BLOCK_SIZE)
    for columns in track_progress(column_blocks, "Propagating labels", len(column_blocks)):
        sources = label_weights[:, columns].toarray()
        sources -= sources.mean(axis=0, dtype=np.float64)
        column_count = sources.shape[1]
        sources = np.pad(sources, [(0, 0), (0, COLUMN_BLOCK_SIZE - column_count)])
        solution = solve_screened_poisson(graph, labeled_rows, sources, screening)
        for rows in split_rows(len(row_indices)):
            potentials = solution[row_indices[rows], :column_count]
            squared_norms[rows] += np.square(potentials, dtype=np.float64).sum(axis=1)
            classes = np.broadcast_to(np.arange(columns.start, columns.stop), potentials.shape)
            potentials = np.hstack([top_potentials[rows], potentials])
            order = np.argsort(-potentials, axis=1, kind="stable")[:, :top_count]
            top_potentials[rows] = np.take_along_axis(potentials, order, axis=1)
            top_classes[rows] = np.take_along_axis(np.hstack([top_classes[rows], classes]), order, axis=1)
    is_reached = squared_norms > 0
    logits = _INVERSE_TEMPERATURE * top_potentials[is_reached] / np.sqrt(squared_norms[is_reached, None])
    offsets = np.cumulative_sum(top_count * is_reached, include_initial=True)
    probabilities = softmax(logits, axis=1).astype(np.float32)
    return csr_array(
        (probabilities.ravel(), top_classes[is_reached].ravel(), offsets),
        shape=(len(row_indices), class_count),
    )
