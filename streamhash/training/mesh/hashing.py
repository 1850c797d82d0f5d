"""The second step of MESH: a hash function per view, by ridge regression on streamed features."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from streamhash.core.source import Source
from streamhash.models.mesh.views import FeatureMap, PcaEmbedding, ViewModel
from streamhash.runtime.executor import map_blocks
from streamhash.runtime.memory import get_block_row_count, split_range
from streamhash.runtime.scratch_array import ScratchArray
from streamhash.training.linalg import compute_principal_axes, estimate_principal_axes
from streamhash.training.mesh.kernel_selection import KernelSelection
from streamhash.training.ridge import GramSums
from streamhash.training.sampling import compute_statistics

_COMPONENT_COUNT = 48
_COMPONENT_VARIANCE = 1 / 16  # in total; small, so that the stereographic projection preserves distances
_BLOCKS_PER_TASK = 16
_MAX_LINEAR_NORM_RATIO = 30  # to the RMS norm; a linear regression omits the rows beyond it


def fit_pca_embedding(sample: np.ndarray, rng: np.random.Generator) -> PcaEmbedding:
    mean, rms_radius = compute_statistics(sample)
    scale = float(np.float32(rms_radius)) or 1.0
    centered = sample - mean
    centered /= scale
    basis = estimate_principal_axes(centered, min(2 * _COMPONENT_COUNT, *centered.shape), rng)
    reduced = centered @ basis
    axes = basis @ compute_principal_axes(reduced.T @ reduced, _COMPONENT_COUNT)
    variance = float(np.square(centered @ axes).sum() / len(sample)) or 1.0
    return PcaEmbedding(mean, axes * np.float32((_COMPONENT_VARIANCE / variance) ** 0.5 / scale))


@dataclass(frozen=True, eq=False)
class _RegressionTask:
    source: Source
    feature_map: FeatureMap
    feature_shift: np.ndarray
    max_squared_norm: float | None
    other_views: list[tuple[Source, PcaEmbedding]]
    class_weights: csr_array
    latent: ScratchArray

    def __call__(self, row_range: tuple[int, int]) -> GramSums:
        dimensions = [self.source.dimension, *(source.dimension for source, _ in self.other_views)]
        block_size = get_block_row_count(max(len(self.feature_map), *dimensions))
        first_range, *other_ranges = split_range(row_range[1], block_size, row_range[0])
        sums = self._sum_block(*first_range)
        for start, stop in other_ranges:
            sums += self._sum_block(start, stop)
        return sums

    def _sum_block(self, start: int, stop: int) -> GramSums:
        features = self.feature_map(self.source.read(start, stop))
        features -= self.feature_shift
        embeddings = [embedding(source.read(start, stop)) for source, embedding in self.other_views]
        dense_targets = np.hstack([self.latent[start:stop], *embeddings], dtype=np.float32)
        class_weights = self.class_weights[start:stop]
        if self.max_squared_norm is None:
            return GramSums.from_rows(features, [class_weights, dense_targets])
        inliers = np.flatnonzero(np.einsum("ij,ij->i", features, features) <= self.max_squared_norm)
        return GramSums.from_rows(features[inliers], [class_weights[inliers], dense_targets[inliers]])


def fit_view_model(
    name: str,
    views: Mapping[str, Source],
    embeddings: Mapping[str, PcaEmbedding],
    selection: KernelSelection,
    class_weights: csr_array,
    latent: ScratchArray,
    codewords: np.ndarray | None,
    literal: bool,
) -> ViewModel:
    """Regress the class weights, `latent` and the other views' embeddings on one view's features (Eq. 20).

    With `codewords`, `latent` holds the codes, and the model predicts their residual after the codewords.
    """
    feature_map = selection.feature_map
    kernel = feature_map.kernel
    # With the anchors' kernel matrix as the penalty, this is the regression that the ridge was selected for.
    penalty = None if kernel is None else kernel(kernel.anchors)
    shift = np.zeros(len(feature_map), np.float32) if penalty is None else penalty.mean(axis=0)
    task = _RegressionTask(
        source=views[name],
        feature_map=feature_map,
        feature_shift=shift,
        max_squared_norm=selection.mean_squared_norm
        and _MAX_LINEAR_NORM_RATIO**2 * selection.mean_squared_norm,
        other_views=[(source, embeddings[other]) for other, source in views.items() if other != name],
        class_weights=class_weights,
        latent=latent,
    )
    task_size = _BLOCKS_PER_TASK * get_block_row_count(max(len(feature_map), latent.shape[1]))
    results = map_blocks(task, split_range(len(latent), task_size), label=f"Fitting {name}")
    sums = next(results)
    sums.gram = sums.gram.astype(np.float64)
    for result in results:
        sums += result
    weights, intercept = sums.solve_ridge(selection.ridge, None if literal else penalty)
    intercept -= shift @ weights
    if codewords is not None:
        class_count, bits = codewords.shape
        for outputs in (weights, intercept):
            outputs[..., class_count : class_count + bits] -= outputs[..., :class_count] @ codewords
    return ViewModel(
        feature_map,
        embeddings[name],
        np.ascontiguousarray(weights, np.float32),
        intercept.astype(np.float32),
        selection.ridge,
        selection.inverse_temperature,
    )
