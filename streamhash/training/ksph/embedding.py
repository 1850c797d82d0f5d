"""The kernel space of KSpH: centered Nystrom features with a flattened spectrum."""

import numpy as np

from streamhash.core.kmeans import train_kmeans
from streamhash.models import schema
from streamhash.models.anchors import AnchorKernel, apply_transform
from streamhash.models.ksph import KernelEmbedding
from streamhash.runtime.executor import sum_blocks_locally
from streamhash.runtime.memory import get_block_row_count, split_range
from streamhash.runtime.scratch_array import create_mapped_array
from streamhash.training.sampling import compute_statistics, split_sample

_MIN_ANCHOR_COUNT = 512
_KMEANS_ITERATION_COUNT = 4
_AXES_PER_WHITENED_AXIS = 3
_MAX_BANDWIDTH_SCALE = 3.0
_BANDWIDTH_CANDIDATE_COUNT = 6  # each is a quarter of the last; beyond these, float32 exponents are noise
_MIN_VARIANCE_RATIO = 1e-3  # of the last whitened axis to the first
_RELATIVE_ERROR = 1e-6  # of the eigenvalues of a float32 kernel matrix, relative to the largest


def get_whitened_axis_count(bits: int) -> int:
    """Return how many leading axes get about equal variance. More atoms can resolve more axes."""
    return min(128, max(32 if bits < 64 else 48, bits // 4))


def fit_embedding(sample: np.ndarray, bits: int, kind: str, seed: int) -> KernelEmbedding:
    """Fit the embedding on `sample`, which is overwritten.

    In a raw kernel space a few axes hold most of the variance, and the atoms would concentrate on them.
    So an axis of variance v is rescaled to a standard deviation of v / (v + cutoff), where the cutoff is
    the variance of the last whitened axis.
    """
    transform = schema.NO_TRANSFORM
    # On intensities and counts, the square root (Hellinger distance) separates classes better.
    if kind == schema.RBF_KERNEL and sample.min() >= 0:
        transform = schema.SQUARE_ROOT_TRANSFORM
        for rows in split_sample(sample):
            sample[rows] = apply_transform(sample[rows], transform)
    whitened_count = get_whitened_axis_count(bits)
    dimension = _AXES_PER_WHITENED_AXIS * whitened_count
    anchors = _train_anchors(sample, max(_MIN_ANCHOR_COUNT, 2 * dimension), kind, seed)
    kernel = _select_bandwidth(AnchorKernel.from_anchors(anchors, kind, _MAX_BANDWIDTH_SCALE), whitened_count)
    eigenvalues, eigenvectors = np.linalg.eigh(kernel(anchors).astype(np.float64))
    nystrom_map = eigenvectors / np.sqrt(np.abs(eigenvalues) + _RELATIVE_ERROR * eigenvalues[-1] + 1e-30)
    mean, scatter = _compute_feature_moments(sample, kernel, nystrom_map.astype(np.float32))
    variances, axes = np.linalg.eigh(scatter)
    variances = np.abs(variances[::-1][:dimension])
    axes = axes[:, ::-1][:, :dimension]
    cutoff = max(
        variances[min(whitened_count, len(variances) // 2)], _MIN_VARIANCE_RATIO * variances[0], 1e-30
    )
    basis = nystrom_map @ axes * (np.sqrt(variances * len(sample)) / (variances + cutoff))
    return KernelEmbedding(kernel, mean, np.ascontiguousarray(basis, np.float32), transform)


def _train_anchors(sample: np.ndarray, count: int, kind: str, seed: int) -> np.ndarray:
    """Run k-means on a standardized copy, so that the offset and the scale cost no precision."""
    origin, rms_radius = compute_statistics(sample)
    if kind == schema.CHI_SQUARED_KERNEL:  # rounding must not make an anchor negative
        origin[:] = 0
    scale = np.float32(rms_radius) or np.float32(1)
    standardized = np.subtract(sample, origin, out=create_mapped_array(sample.shape, np.float32))
    standardized /= scale
    return train_kmeans(standardized, count, seed, _KMEANS_ITERATION_COUNT) * scale + origin


def _compute_feature_moments(
    sample: np.ndarray, kernel: AnchorKernel, nystrom_map: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of the kernel features, and the scatter matrix of the centered Nystrom features."""
    features = create_mapped_array((len(sample), len(kernel)), np.float32)
    block_size = get_block_row_count(2 * max(len(kernel), sample.shape[1]))
    blocks = [slice(*bounds) for bounds in split_range(len(sample), block_size)]

    def compute_features(rows: slice) -> tuple[np.ndarray]:
        features[rows] = kernel(sample[rows])
        return (features[rows].sum(axis=0, dtype=np.float64),)

    def compute_scatter(rows: slice) -> tuple[np.ndarray]:
        projected = (features[rows] - mean) @ nystrom_map
        return ((projected.T @ projected).astype(np.float64),)

    mean = (sum_blocks_locally(compute_features, blocks)[0] / len(sample)).astype(np.float32)
    return mean, sum_blocks_locally(compute_scatter, blocks)[0]


def _select_bandwidth(widest_kernel: AnchorKernel, whitened_count: int) -> AnchorKernel:
    """Return the widest kernel with `whitened_count` significant axes.

    Data that is low-dimensional or tightly clustered needs a narrower one.
    """
    if widest_kernel.kind == schema.LINEAR_KERNEL:
        return widest_kernel
    variance_ratios = {}
    for step in range(_BANDWIDTH_CANDIDATE_COUNT):
        kernel = widest_kernel.scale_bandwidth(4.0**-step)
        matrix = kernel(kernel.anchors).astype(np.float64)
        matrix -= matrix.mean(axis=0)
        matrix -= matrix.mean(axis=1, keepdims=True)
        eigenvalues = np.linalg.eigvalsh(matrix)[::-1]
        last_eigenvalue = eigenvalues[min(whitened_count, len(eigenvalues) // 4)]
        is_significant = last_eigenvalue > _RELATIVE_ERROR * len(eigenvalues)
        variance_ratios[kernel] = last_eigenvalue / eigenvalues[0] if is_significant else 0
        if variance_ratios[kernel] >= _MIN_VARIANCE_RATIO:
            break
    return max(variance_ratios, key=variance_ratios.__getitem__)
