"""Decide from their signatures whether two photos are copies of each other.

Photos with detail are aligned, and must then agree at two scales. Photos without detail, such as a clear
sky, cannot be aligned, and must match level for level as they are. The thresholds were chosen on the tuning
split of `python -m tools.benchmarks copies`.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from streamhash.duplicates.signature import LUMA_BYTES, THUMBNAIL_SIZE
from streamhash.kernels.images.alignment import FINE_CELL_COUNT, SIGNAL_ENERGY, align_pairs, sample_contents

DESCRIPTOR_DIMENSION = 32
_COARSE_CELL_COUNT = 12

_MIN_AGREEMENT = 0.6
_MIN_SLOPE_AGREEMENT = 0.7
_MIN_EVIDENCE = 12  # cells, of 576
_MIN_CONTAINMENT = 0.8  # of the image that is most shared
_MIN_COVERAGE = 0.3  # of the other image
_MIN_FULL_COVERAGE = 0.8
_MIN_STRETCHED_CROP_AGREEMENT = 0.88  # with a free aspect ratio, any two horizons can be aligned
_MAX_CROP_STRETCH = 1.1
_MAX_CONFLICT_FRACTION = 0.55
_MIN_CONFLICT_ENERGY = 1.0
_MAX_CONFLICT_ENERGY_RATIO = 50
_MAX_CONFLICT_CORRELATION = 0.5
_CONFLICT_WINDOW = 8  # cells, of 22
_MIN_BLURRY_SMOOTHNESS = 0.6  # the correlation of adjacent cells
_MIN_BLURRY_AGREEMENT = 0.85
_MIN_SYMMETRY = 0.85
_MIN_SYMMETRIC_CORRELATION = 0.9945

_MIN_INLIER_FRACTION = 0.7
_MAX_LEVEL_ERROR = 0.8  # gray levels
_MAX_ERROR_TO_CURVATURE = 0.25
_MAX_COLOR_DIFFERENCE = 4  # levels of a mean channel
_MAX_SMOOTH_DETAIL = 1.5  # gray levels: the median magnitude of high-pass detail


def verify_pairs(signatures: np.ndarray, aspect_ratios: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return whether each of `pairs` (n, 2), which index the rows of `signatures`, is a pair of copies."""
    images = _get_luma_planes(signatures)
    grids = _sample_coarse_grids(images)
    details = _filter_high_pass(grids)
    symmetries = np.minimum(_correlate(details, details[:, ::-1]), _correlate(details, details[..., ::-1]))
    is_symmetric = (symmetries[pairs] >= _MIN_SYMMETRY).any(axis=1)
    is_copy = _verify_aligned(images, aspect_ratios, np.ascontiguousarray(pairs, np.int64), is_symmetric)

    is_smooth = np.median(np.abs(details), axis=(1, 2)) <= _MAX_SMOOTH_DETAIL
    remaining = np.flatnonzero(~is_copy & is_smooth[pairs].any(axis=1))
    first, second = pairs[remaining].T
    color_differences = np.abs(signatures[first, LUMA_BYTES:].astype(int) - signatures[second, LUMA_BYTES:])
    has_same_color = color_differences.max(axis=1) <= _MAX_COLOR_DIFFERENCE
    frames = _downsample(images, THUMBNAIL_SIZE // _COARSE_CELL_COUNT)
    for variant in (grids, frames):
        is_copy[remaining] |= _verify_smooth(variant[first], variant[second], has_same_color)
    is_copy[remaining] |= (signatures[first] == signatures[second]).all(axis=1)
    return is_copy


def compute_descriptors(signatures: np.ndarray) -> np.ndarray:
    """Return unit vectors that borders, contrast, mirroring and rotation by right angles do not change.

    Their nearest neighbors are the candidates that an embedding misses, such as grayscale copies.
    """
    cells = np.arange(_COARSE_CELL_COUNT)
    basis = np.cos(np.pi * np.arange(8)[:, None] * (cells + 0.5) / _COARSE_CELL_COUNT).astype(np.float32)
    magnitudes = np.abs(basis @ _sample_coarse_grids(_get_luma_planes(signatures)) @ basis.T)
    rows, columns = (indices[1 : 1 + DESCRIPTOR_DIMENSION] for indices in np.triu_indices(8))
    descriptors = (magnitudes[:, rows, columns] + magnitudes[:, columns, rows]) * (rows + columns)
    descriptors /= np.linalg.norm(descriptors, axis=1, keepdims=True) + 1e-6
    return descriptors.astype(np.float32, order="C")


def _verify_aligned(
    images: np.ndarray, aspect_ratios: np.ndarray, pairs: np.ndarray, is_symmetric: np.ndarray
) -> np.ndarray:
    agreements = np.full(len(pairs), _MIN_AGREEMENT, np.float32)
    coverages = np.zeros((len(pairs), 2), np.float32)
    grids = np.zeros((len(pairs), 2, FINE_CELL_COUNT, FINE_CELL_COUNT), np.float32)
    stretches = np.ones(len(pairs), np.float32)
    align_pairs(images, aspect_ratios, pairs, agreements, coverages, stretches, grids)
    is_copy = (coverages.max(axis=1) >= _MIN_CONTAINMENT) & (coverages.min(axis=1) >= _MIN_COVERAGE)
    is_undistorted = np.abs(np.log(stretches)) <= np.log(_MAX_CROP_STRETCH)
    is_crop = is_undistorted | (agreements >= _MIN_STRETCHED_CROP_AGREEMENT)
    is_copy &= is_crop | (coverages.min(axis=1) >= _MIN_FULL_COVERAGE)

    grids = grids[is_copy]
    details = _filter_high_pass(grids)
    shared_energies = 2 * np.maximum(details[:, 0] * details[:, 1], 0)
    evidence = ((shared_energies / (shared_energies + SIGNAL_ENERGY)) ** 2).sum(axis=(1, 2))
    # A frame or a caption alone can supply the detail, so the smooth regions must agree as well.
    is_confirmed = (evidence >= _MIN_EVIDENCE) & (_compute_slope_agreement(grids) >= _MIN_SLOPE_AGREEMENT)
    # Symmetric shapes, such as rings, resemble each other far more often than other images do.
    correlations = _correlate(details[:, 0], details[:, 1])
    is_confirmed &= ~is_symmetric[is_copy] | (correlations >= _MIN_SYMMETRIC_CORRELATION)
    is_confirmed &= _compute_conflict_fraction(details) <= _MAX_CONFLICT_FRACTION
    # Blurry detail has few degrees of freedom, so chance agreement is higher.
    smoothness = np.minimum(
        _correlate(details[..., 1:], details[..., :-1]), _correlate(details[..., 1:, :], details[..., :-1, :])
    )
    is_confirmed &= (smoothness.min(axis=1) < _MIN_BLURRY_SMOOTHNESS) | (
        agreements[is_copy] >= _MIN_BLURRY_AGREEMENT
    )
    is_copy[is_copy] = is_confirmed
    return is_copy


def _compute_conflict_fraction(details: np.ndarray) -> np.ndarray:
    """Return the largest fraction of any square window in which both images have detail, but not the same.

    A line of text is thin, and mostly adds detail to one image. Another subject before the same background
    replaces a compact region.
    """
    energies = _average_neighborhoods(details**2)
    products = _average_neighborhoods(details[:, 0] * details[:, 1])
    weaker, stronger = energies.min(axis=1), energies.max(axis=1)
    has_detail = (weaker > _MIN_CONFLICT_ENERGY) & (weaker > stronger / _MAX_CONFLICT_ENERGY_RATIO)
    is_conflict = has_detail & (products < _MAX_CONFLICT_CORRELATION * np.sqrt(weaker * stronger))
    windows = sliding_window_view(np.eye(is_conflict.shape[1], dtype=np.float32), _CONFLICT_WINDOW, axis=0)
    pooling = windows.mean(axis=2)
    return (pooling @ is_conflict.astype(np.float32) @ pooling.T).max(axis=(1, 2))


def _compute_slope_agreement(grids: np.ndarray) -> np.ndarray:
    """Return the mean cosine between the gradients of each pair (n, 2, size, size), ignoring flat cells."""
    coarse = _downsample(grids, 2)
    slopes = np.diff(coarse, axis=2)[..., 1:] + 1j * np.diff(coarse, axis=3)[..., 1:, :]
    directions = slopes / (np.abs(slopes) + 0.3)
    products = (directions[:, 0] * directions[:, 1].conj()).real.sum(axis=(1, 2))
    return 2 * products / ((np.abs(directions) ** 2).sum(axis=(1, 2, 3)) + 1e-6)


def _verify_smooth(first: np.ndarray, second: np.ndarray, has_same_color: np.ndarray) -> np.ndarray:
    """Return whether most cells of each pair of grids match, in some orientation, up to gain and bias."""
    cell_count = _COARSE_CELL_COUNT**2
    orientations = [np.rot90(grid, turns, (1, 2)) for grid in (second, second[:, ::-1]) for turns in range(4)]
    oriented = np.stack(orientations, axis=1)
    differences = oriented - first[:, None]
    costs = sum(np.minimum(np.abs(np.diff(differences, axis=axis)), 3).sum(axis=(2, 3)) for axis in (2, 3))
    y = oriented[np.arange(len(first)), np.argmin(costs, axis=1)].reshape(-1, cell_count)
    x = first.reshape(-1, cell_count)

    rows, columns = np.divmod(np.arange(cell_count), _COARSE_CELL_COUNT)
    plane_basis = np.linalg.qr(np.column_stack([np.ones(cell_count), rows, columns]))[0]
    curvatures = np.minimum(*(np.median(np.abs(v - v @ plane_basis @ plane_basis.T), axis=1) for v in (x, y)))
    tolerances = np.minimum(_MAX_LEVEL_ERROR, _MAX_ERROR_TO_CURVATURE * curvatures)
    affine_errors = np.quantile(np.abs(_fit_affine_residuals(x, y)), _MIN_INLIER_FRACTION, axis=1)
    errors = np.quantile(np.abs(x - y), _MIN_INLIER_FRACTION, axis=1)
    # Without curvature, only equal levels are evidence. A blank background is none.
    spreads = np.minimum(*(np.ptp(np.quantile(v, [0.25, 0.75], axis=1), axis=0) for v in (x, y)))
    is_equal = (errors <= np.minimum(_MAX_LEVEL_ERROR, spreads / 8)) & has_same_color
    return (spreads >= 2) & (is_equal | (affine_errors < tolerances))


def _fit_affine_residuals(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Fit y = gain * x + bias to each row by iteratively reweighted least squares. The gain is near 1."""
    differences = y - x
    residuals = differences - np.median(differences, axis=1, keepdims=True)
    for _ in range(5):
        weights = 1 / (residuals**2 + np.median(residuals**2, axis=1, keepdims=True) + 0.01)
        weights /= weights.sum(axis=1, keepdims=True)
        centered_x, centered_y = (v - (weights * v).sum(axis=1, keepdims=True) for v in (x, y))
        variances = (weights * centered_x**2).sum(axis=1, keepdims=True) + 1e-6
        gains = np.clip((weights * centered_x * centered_y).sum(axis=1, keepdims=True) / variances, 0.5, 2)
        residuals = (centered_y - gains * centered_x) / np.sqrt(gains)
    return residuals


def _get_luma_planes(signatures: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(signatures[:, :LUMA_BYTES]).reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE)


def _sample_coarse_grids(images: np.ndarray) -> np.ndarray:
    grids = np.empty((len(images), _COARSE_CELL_COUNT, _COARSE_CELL_COUNT), np.float32)
    sample_contents(images, grids)
    return grids


def _downsample(grids: np.ndarray, factor: int) -> np.ndarray:
    pooling = np.eye(grids.shape[-1] // factor, dtype=np.float32).repeat(factor, axis=1) / factor
    return pooling @ grids @ pooling.T


def _average_neighborhoods(grids: np.ndarray) -> np.ndarray:
    """Return the mean of the 3 x 3 neighborhood of each interior cell."""
    sums = grids[..., :-2] + grids[..., 1:-1] + grids[..., 2:]
    return (sums[..., :-2, :] + sums[..., 1:-1, :] + sums[..., 2:, :]) / 9


def _filter_high_pass(grids: np.ndarray) -> np.ndarray:
    return grids[..., 1:-1, 1:-1] - _average_neighborhoods(grids)


def _correlate(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the cosine between grids over their last two axes."""
    energies = (first**2).sum(axis=(-2, -1)) * (second**2).sum(axis=(-2, -1))
    return (first * second).sum(axis=(-2, -1)) / np.sqrt(energies + 1e-6)
