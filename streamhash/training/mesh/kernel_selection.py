"""Selects a view's kernel, bandwidth and ridge by the leave-one-out error of its class predictions."""

from dataclasses import dataclass, replace
from functools import cache, lru_cache
from math import inf
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from streamhash.models import schema
from streamhash.models.anchors import AnchorKernel
from streamhash.models.mesh.views import FeatureMap
from streamhash.training.mesh.settings import MeshSettings
from streamhash.training.ridge import predict_leave_one_out

_BANDWIDTH_SCALES = [2.0**power for power in range(-7, 4)]
_RIDGES = [0.4 * 4.0**power for power in range(-3, 5)]
_INITIAL_BANDWIDTH_INDEX = 6
_INITIAL_RIDGE_INDEX = 3
_INVERSE_TEMPERATURES = (2 ** np.arange(0, 6.1, 0.25)).tolist()
_MAX_CHI_SQUARED_DIMENSION = 256  # above this, that kernel is too slow to be a default candidate
_MAX_PRIMAL_DIMENSION = 4096  # above this, a linear map is expressed through the anchors
_MAX_DEVIATION_RATIO = 5  # of the largest column to the lower quartile, before standardizing is a candidate
_MIN_IMPROVEMENT = 1e-4


@dataclass(frozen=True)
class KernelSelection:
    feature_map: FeatureMap
    ridge: float
    inverse_temperature: float
    mean_squared_norm: float | None  # of the anchors' features, if the map is linear and so unbounded


class _GridPoint(NamedTuple):
    candidate_index: int
    bandwidth_index: int
    ridge_index: int


def create_identity_map(dimension: int) -> FeatureMap:
    return FeatureMap(schema.NO_TRANSFORM, np.zeros(dimension, np.float32), np.ones(dimension, np.float32))


def fit_standardization(sample: np.ndarray, max_deviation_ratio: float) -> FeatureMap | None:
    """Return a map that equalizes the columns if their scales suggest different units, and else None."""
    deviations = sample.std(axis=0, dtype=np.float64)
    nonzero = deviations[deviations > 0]
    if not len(nonzero) or nonzero.max() <= max_deviation_ratio * (quartile := np.quantile(nonzero, 0.25)):
        return None
    mean = sample.mean(axis=0, dtype=np.float64).astype(np.float32)
    return FeatureMap(schema.NO_TRANSFORM, mean, (1 / np.maximum(deviations, quartile)).astype(np.float32))


def select_kernel(anchors: np.ndarray, class_weights: np.ndarray, settings: MeshSettings) -> KernelSelection:
    """Return the feature map on `anchors` that best predicts their dense `class_weights`."""
    candidates = _list_candidates(anchors, settings)
    bandwidth_scales = _BANDWIDTH_SCALES if settings.bandwidth is None else [settings.bandwidth]
    ridges = _RIDGES if settings.ridge is None else [settings.ridge]

    @lru_cache(1)
    def create_kernel(candidate_index: int, bandwidth_index: int) -> tuple[AnchorKernel, np.ndarray]:
        """Return the kernel and its matrix on the anchors."""
        feature_map, kind = candidates[candidate_index]
        scale = 1.0 if kind == schema.LINEAR_KERNEL else bandwidth_scales[bandwidth_index]
        kernel = AnchorKernel.from_anchors(feature_map.preprocess_vectors(anchors), kind, scale)
        return kernel, kernel(kernel.anchors)

    def predict_classes(point: _GridPoint) -> np.ndarray | None:
        _, matrix = create_kernel(point.candidate_index, point.bandwidth_index)
        return predict_leave_one_out(matrix, class_weights, ridges[point.ridge_index])

    @cache
    def compute_error(point: _GridPoint) -> float:
        is_in_grid = 0 <= point.bandwidth_index < len(bandwidth_scales) and 0 <= point.ridge_index < len(
            ridges
        )
        predicted = predict_classes(point) if is_in_grid else None
        return inf if predicted is None else float(np.square(predicted - class_weights).sum() / len(anchors))

    def run_coordinate_descent(point: _GridPoint) -> _GridPoint:
        previous = None
        while point != previous:
            previous = point
            for bandwidth_step, ridge_step in ((0, 1), (0, -1), (-1, 0), (1, 0)):
                while True:
                    neighbor = point._replace(
                        bandwidth_index=point.bandwidth_index + bandwidth_step,
                        ridge_index=point.ridge_index + ridge_step,
                    )
                    if not compute_error(neighbor) < compute_error(point) - _MIN_IMPROVEMENT:
                        break
                    point = neighbor
        return point

    bandwidth_index = min(_INITIAL_BANDWIDTH_INDEX, len(bandwidth_scales) - 1)
    best = run_coordinate_descent(_GridPoint(0, bandwidth_index, min(_INITIAL_RIDGE_INDEX, len(ridges) - 1)))
    alternatives = [best._replace(candidate_index=index) for index in range(len(candidates))]
    best = run_coordinate_descent(min(alternatives, key=compute_error))
    predicted = predict_classes(best)
    kernel, _ = create_kernel(best.candidate_index, best.bandwidth_index)
    feature_map = _attach_kernel(candidates[best.candidate_index][0], kernel, settings)
    mean_squared_norm = None
    if kernel.kind == schema.LINEAR_KERNEL:
        mean_squared_norm = (
            float(np.square(feature_map(anchors), dtype=np.float64).sum() / len(anchors)) or None
        )
    inverse_temperature = _calibrate_temperature(
        class_weights if predicted is None else predicted, class_weights
    )
    return KernelSelection(feature_map, ridges[best.ridge_index], inverse_temperature, mean_squared_norm)


def _list_candidates(anchors: np.ndarray, settings: MeshSettings) -> list[tuple[FeatureMap, str]]:
    """Return the pairs of preprocessing and kernel that suit `anchors`."""
    identity = create_identity_map(anchors.shape[1])
    kind = settings.kernel or schema.RBF_KERNEL
    is_non_negative = anchors.min() >= 0
    candidates = [(identity, kind)]
    if not settings.literal and kind != schema.CHI_SQUARED_KERNEL:
        if (standardization := fit_standardization(anchors, _MAX_DEVIATION_RATIO)) is not None:
            candidates.append((standardization, kind))
        if is_non_negative and ((anchors > 0) & (anchors < anchors.max())).any():
            candidates.append((replace(identity, transform=schema.SQUARE_ROOT_TRANSFORM), kind))
    if settings.kernel is None:
        totals = anchors.sum(axis=1)
        is_histogram = is_non_negative and np.ptp(totals) < 0.02 * totals.max()
        if is_histogram and anchors.shape[1] <= _MAX_CHI_SQUARED_DIMENSION:
            candidates.append((replace(identity, transform=schema.CLIP_TRANSFORM), schema.CHI_SQUARED_KERNEL))
        candidates.append((identity, schema.LINEAR_KERNEL))
    return candidates


def _calibrate_temperature(predicted: np.ndarray, class_weights: np.ndarray) -> float:
    """Return the inverse temperature that maximizes the likelihood of the held-out predictions."""
    return max(
        _INVERSE_TEMPERATURES,
        key=lambda factor: np.vdot(class_weights, log_softmax(factor * predicted, axis=1)),
    )


def _attach_kernel(feature_map: FeatureMap, kernel: AnchorKernel, settings: MeshSettings) -> FeatureMap:
    """A linear kernel becomes a shift and a scale, unless the dimension is too large for a Gram matrix."""
    if kernel.kind != schema.LINEAR_KERNEL or len(feature_map.origin) > _MAX_PRIMAL_DIMENSION:
        return replace(feature_map, kernel=kernel)
    origin = feature_map.origin + kernel.anchors.mean(axis=0) / feature_map.scales
    scales = feature_map.scales * (1 if settings.literal else kernel.bandwidth**-0.5)
    return FeatureMap(feature_map.transform, origin, scales)
