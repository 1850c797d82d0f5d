"""The initial codes of the MESH solver.

The updates change few bits, so the initial codes decide whether similar classes and similar rows get
similar codes. Most bits start as a codeword per class. The last few split each class by hyperplanes.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from streamhash.core.source import Source
from streamhash.graph.laplacian import Laplacian
from streamhash.models.base import ViewBatch
from streamhash.models.mesh.quantization import compute_signs
from streamhash.models.mesh.views import PcaEmbedding
from streamhash.runtime.executor import map_blocks
from streamhash.runtime.memory import get_block_row_count
from streamhash.runtime.scratch_array import create_mapped_array
from streamhash.training.linalg import compute_principal_axes, generate_rotation
from streamhash.training.mesh.blocks import split_rows

_SIMILARITY_DEVIATION = 0.15  # the standard deviation of the cosines between codewords
_MAX_SIMILARITY = 0.6  # the cosine between the codewords of the two nearest classes
_SWEEP_COUNT = 4
_MAX_SEARCH_COST = 1 << 30  # class_count^2 * bits
_SMOOTHING_STEP_COUNT = 3
_MAX_COMPONENT = 2.5  # ten times the RMS norm in a PCA embedding; limits the influence of outliers


def generate_codewords(cosines: np.ndarray, bits: int, rng: np.random.Generator) -> np.ndarray:
    """Return float32 (class_count, bits) of -1 and 1, whose inner products increase with `cosines`.

    Each bit in turn is set by local search, to fit the residual of the target inner products.
    """
    class_count = len(cosines)
    if class_count**2 * bits > _MAX_SEARCH_COST:  # random hyperplanes
        centered = cosines - cosines.mean(axis=0) - cosines.mean(axis=1, keepdims=True) + cosines.mean()
        factor = np.linalg.cholesky(centered + 1e-4 * np.eye(class_count))
        return compute_signs(factor @ rng.standard_normal((class_count, bits)))
    off_diagonal = cosines[~np.eye(class_count, dtype=bool)]
    mean = off_diagonal.mean()
    slope = 0.0
    if (deviation := off_diagonal.std()) > 1e-6:
        slope = min(_SIMILARITY_DEVIATION / deviation, _MAX_SIMILARITY / (off_diagonal.max() - mean))
    residual = (bits * (slope * (cosines - mean) - 1 / (class_count - 1))).astype(np.float32)
    bit_columns = np.zeros((bits, class_count), np.float32)
    for sweep in range(_SWEEP_COUNT):
        for column in bit_columns:
            residual += np.outer(column, column)
            np.fill_diagonal(residual, 0)
            if not sweep:
                column[:] = rng.choice([-1, 1], class_count)
            gradient = residual @ column
            while (agreements := column * gradient)[worst := agreements.argmin()] < -1e-3 * bits:
                gradient -= 2 * column[worst] * residual[worst]
                column[worst] *= -1
            residual -= np.outer(column, column)
    return bit_columns.T


def fit_split_axes(
    embeddings: Mapping[str, PcaEmbedding],
    sample: ViewBatch,
    class_weights: csr_array,
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return `count` directions of largest within-class variance, over the components of all views."""
    residuals = [_compute_components(embedding, sample[name]) for name, embedding in embeddings.items()]
    for values in residuals:
        _subtract_class_means(values, class_weights)
    scales = np.concatenate(
        [np.full(values.shape[1], 1 / (np.linalg.norm(values) + 1e-6)) for values in residuals]
    )
    joined = np.hstack(residuals) * scales
    axes = compute_principal_axes(joined.T @ joined, count)
    return (scales[:, None] * axes @ generate_rotation(axes.shape[1], count, rng)).astype(np.float32)


def project_rows(
    views: Mapping[str, Source], embeddings: Mapping[str, PcaEmbedding], axes: np.ndarray
) -> np.ndarray:
    """Return the coordinates of every row along `axes`."""
    row_count = next(iter(views.values())).row_count
    total_dimension = sum(view.dimension for view in views.values())
    blocks = split_rows(row_count, get_block_row_count(max(axes.shape[1], total_dimension)))
    projections = map_blocks(
        partial(_project_block, views, embeddings, axes), blocks, label="Projecting rows"
    )
    coordinates = create_mapped_array((row_count, axes.shape[1]), np.float32)
    for rows, values in zip(blocks, projections, strict=True):
        coordinates[rows] = values
    return coordinates


def write_split_bits(
    coordinates: np.ndarray, class_weights: csr_array, graph: Laplacian | None, output: np.ndarray
) -> None:
    """Write the sign of each coordinate relative to its class mean, and then the opposite signs.

    `coordinates` is first smoothed on the graph and decorrelated. Those are steps of subspace iteration
    toward the eigenmap of Eq. 5, which move each split to where it separates few neighbors.
    """
    blocks = _split_coordinates(coordinates)
    if graph is not None:
        smoothed = create_mapped_array(coordinates.shape, np.float32)
        for _ in range(_SMOOTHING_STEP_COUNT):
            _subtract_class_means(coordinates, class_weights)
            scatter = np.zeros((coordinates.shape[1],) * 2)
            for rows in blocks:
                differences = graph.multiply(coordinates, rows.start, rows.stop)
                smoothed[rows] = coordinates[rows] - differences / (2 * graph.degrees[rows, None])
                scatter += smoothed[rows].T @ smoothed[rows]
            variances, axes = np.linalg.eigh(scatter)
            whitening = (axes / np.sqrt(variances.clip(0) + 1e-3 * variances[-1] + 1e-30)) @ axes.T
            np.matmul(smoothed, whitening.astype(np.float32), out=coordinates)
    _subtract_class_means(coordinates, class_weights)
    for rows in blocks:
        signs = compute_signs(coordinates[rows])
        output[rows] = np.hstack([signs, -signs])


def compute_class_means(values: np.ndarray, class_weights: csr_array) -> np.ndarray:
    sums = sum(class_weights[rows].T @ values[rows] for rows in _split_coordinates(values))
    return (sums / np.maximum(class_weights.sum(axis=0), 1e-9)[:, None]).astype(np.float32)


def _split_coordinates(values: np.ndarray) -> list[slice]:
    return split_rows(len(values), get_block_row_count(2 * max(values.shape[1], 16)))


def _subtract_class_means(values: np.ndarray, class_weights: csr_array) -> None:
    means = compute_class_means(values, class_weights)
    for rows in _split_coordinates(values):
        values[rows] -= class_weights[rows] @ means


def _compute_components(embedding: PcaEmbedding, vectors: np.ndarray) -> np.ndarray:
    return embedding.compute_components(vectors).clip(-_MAX_COMPONENT, _MAX_COMPONENT)


def _project_block(
    views: Mapping[str, Source], embeddings: Mapping[str, PcaEmbedding], axes: np.ndarray, rows: slice
) -> np.ndarray:
    components = [
        _compute_components(embeddings[name], source.read(rows.start, rows.stop))
        for name, source in views.items()
    ]
    return np.hstack(components) @ axes
