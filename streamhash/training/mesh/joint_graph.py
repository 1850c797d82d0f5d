"""One neighbor graph over all views, along which labels propagate.

Each view is reduced to its partly whitened principal components, and the views are concatenated.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from streamhash.core.source import ArraySource, Source
from streamhash.graph.build import build_knn_graph
from streamhash.graph.laplacian import Laplacian
from streamhash.models import schema
from streamhash.models.base import ViewBatch
from streamhash.models.mesh.views import FeatureMap, PcaEmbedding
from streamhash.runtime.executor import map_blocks
from streamhash.runtime.memory import get_block_row_count
from streamhash.runtime.scratch import Scratch
from streamhash.runtime.scratch_array import ScratchArray, create_mapped_array
from streamhash.training.mesh.blocks import split_rows
from streamhash.training.mesh.hashing import fit_pca_embedding
from streamhash.training.mesh.kernel_selection import create_identity_map, fit_standardization

_WHITENING_EXPONENT = -0.125  # of each component's variance
_MIN_RELATIVE_VARIANCE = 1e-4
_MAX_DEVIATION_RATIO = 50  # of the largest column to the lower quartile, before columns are standardized
_MIN_NORM_OFFSET = 0.25  # relative to the mean squared norm
_NORMALIZATION_DIMENSION = 8
_PRIOR_AGREEMENT_COUNT = 3  # with fewer labels than this to compare, the views count about equally
_EDGE_DECAY = 4  # the weight of the farthest neighbor is exp(-_EDGE_DECAY)
_GRAPH_RECALL = 0.8


@dataclass(frozen=True, eq=False)
class _ViewProjection:
    feature_map: FeatureMap
    pca_embedding: PcaEmbedding
    weight: float = 1.0

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        """Return components whose norms are pulled toward `weight`, by an invertible map.

        Cosine neighbors are more reliable in many dimensions, but in few the norm carries information.
        """
        components = self.pca_embedding.compute_components(self.feature_map(vectors))
        squared_norms = np.einsum("ij,ij->i", components, components)[:, None]
        offset = max(_MIN_NORM_OFFSET, (_NORMALIZATION_DIMENSION / components.shape[1]) ** 2)
        return components * (self.weight * np.sqrt((1 + offset) / (squared_norms + offset)))


def join_views(
    views: Mapping[str, Source],
    samples: ViewBatch,
    labeled_sample: ViewBatch,
    class_weights: csr_array,
    rng: np.random.Generator,
    scratch: Scratch,
) -> ScratchArray:
    """Return the joint vector of every row. `class_weights` belongs to `labeled_sample`."""
    projections = {name: _fit_projection(sample, rng) for name, sample in samples.items()}
    scores = {
        name: _score_view(projection(labeled_sample[name]), class_weights)
        for name, projection in projections.items()
    }
    projections = {
        name: replace(projection, weight=(scores[name] / max(scores.values())) ** 0.5)
        for name, projection in projections.items()
    }
    row_count = next(iter(views.values())).row_count
    dimension = sum(projection.pca_embedding.axes.shape[1] for projection in projections.values())
    joined = scratch.create_array((row_count, dimension), np.float32)
    blocks = split_rows(row_count, get_block_row_count(2 * sum(view.dimension for view in views.values())))
    for _ in map_blocks(partial(_join_block, views, projections, joined), blocks, label="Joining views"):
        pass
    return joined


def build_joint_graph(joined: ScratchArray, k: int, seed: int) -> Laplacian:
    """Link each row to `k` neighbors with Gaussian weights, whose bandwidth is the distance of the k-th."""
    neighbors, distances = build_knn_graph(
        ArraySource(joined, "the joined views"), k, recall=_GRAPH_RECALL, seed=seed
    )
    weights = create_mapped_array(distances.shape, np.float32)
    for rows in split_rows(len(weights)):
        relative_distances = distances[rows] / np.maximum(distances[rows, -1:], np.float32(1e-6))
        weights[rows] = np.exp(-_EDGE_DECAY * np.square(relative_distances))
    return Laplacian.from_neighbors([(neighbors, weights)], create_mapped_array)


def _fit_projection(sample: np.ndarray, rng: np.random.Generator) -> _ViewProjection:
    identity = create_identity_map(sample.shape[1])
    if sample.min() >= 0:  # intensities or counts, for which the Hellinger distance is more informative
        feature_map = replace(identity, transform=schema.SQUARE_ROOT_TRANSFORM)
    else:
        feature_map = fit_standardization(sample, _MAX_DEVIATION_RATIO) or identity
    preprocessed = feature_map(sample)
    embedding = fit_pca_embedding(preprocessed, rng)
    variances = np.square(embedding.compute_components(preprocessed)).mean(axis=0)
    scales = (variances + _MIN_RELATIVE_VARIANCE * variances.max() + 1e-30) ** _WHITENING_EXPONENT
    scales /= np.sqrt(variances @ np.square(scales)) or scales.max()
    return _ViewProjection(feature_map, replace(embedding, axes=embedding.axes * scales))


def _score_view(vectors: np.ndarray, class_weights: csr_array) -> float:
    """Count the labeled rows whose nearest labeled neighbor shares their class, in excess of chance."""
    distances = np.einsum("ij,ij->i", vectors, vectors) - 2 * vectors @ vectors.T
    np.fill_diagonal(distances, np.inf)
    agreement_count = class_weights.multiply(class_weights[distances.argmin(axis=1)]).sum()
    pair_agreement = np.square(class_weights.sum(axis=0)).sum() - class_weights.power(2).sum()
    expected_count = pair_agreement / max(1, len(vectors) - 1)
    return max(float(agreement_count - expected_count), 0) + _PRIOR_AGREEMENT_COUNT


def _join_block(
    views: Mapping[str, Source], projections: Mapping[str, _ViewProjection], output: ScratchArray, rows: slice
) -> None:
    output[rows] = np.hstack(
        [projections[name](view.read(rows.start, rows.stop)) for name, view in views.items()]
    )
