"""Iterative quantization (Gong and Lazebnik, 2011), from one pass over the features.

A sample is projected on its principal axes, and then rotated toward the corners of the hypercube.

On raw projections, that rotation aligns every bit with the few strongest axes, and the codes then separate
near neighbors less well than under a random rotation. So it is learned on whitened projections.
"""

import numpy as np

from streamhash.core.metric import parse_metric
from streamhash.limits import MAX_BITS, validate_integer
from streamhash.models.itq import ItqModel
from streamhash.readers.features import Features
from streamhash.runtime.blas import limit_blas_threads
from streamhash.runtime.executor import Client, use_client
from streamhash.runtime.scratch_array import create_mapped_array
from streamhash.training.arguments import open_single_view, validate_seed
from streamhash.training.linalg import compute_principal_axes, estimate_principal_axes, fit_itq_rotation
from streamhash.training.sampling import compute_statistics, draw_sample

_MAX_SAMPLE_ROWS = 1 << 15
_MAX_SAMPLE_VALUES = 1 << 24
_MAX_COVARIANCE_DIMENSION = 1024  # above this, an eigendecomposition costs more than subspace iteration
_ITERATION_COUNT = 6
# Each axis is scaled by its variance to these powers: to learn the rotation, and to encode up to 64 bits.
# Longer codes have enough bits for the weak axes, and are whitened less.
_LEARNING_EXPONENT = -0.5
_ENCODING_EXPONENT = -0.125
_MIN_VARIANCE = 1e-4  # as a fraction of the total; weaker axes hold only rounding errors


def get_default_bits(dimension: int) -> int:
    """Return two bits per dimension, rounded up to a multiple of 64, and at most 256."""
    return min(256, 64 * -(-dimension // 32))


@limit_blas_threads()
def fit_itq(
    features: Features,
    bits: int | None = None,
    metric: str = "l2",
    seed: int = 0,
    *,
    client: Client | None = None,
) -> ItqModel:
    """Fit ITQ codes of `bits` bits, which may exceed the dimension of `features`."""
    metric = parse_metric(metric)
    rng = np.random.default_rng(validate_seed(seed))
    with use_client(client):
        view, source = open_single_view(features, "ITQ")
        dimension = source.dimension
        bits = get_default_bits(dimension) if bits is None else validate_integer("bits", bits, 1, MAX_BITS)
        sample = draw_sample(source, min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // dimension), metric, rng)
    mean, rms_radius = compute_statistics(sample)
    sample -= mean
    sample /= np.float32(rms_radius) or 1
    axis_count = min(bits, dimension)
    if dimension <= _MAX_COVARIANCE_DIMENSION:
        axes = compute_principal_axes(sample.T @ sample, axis_count)
    else:
        axes = estimate_principal_axes(sample, axis_count, rng)
    projected = np.matmul(sample, axes, out=create_mapped_array((len(sample), axis_count), np.float32))
    variances = 1 + np.einsum("ij,ij->j", projected, projected) / (len(projected) * _MIN_VARIANCE)
    projected *= variances**_LEARNING_EXPONENT
    rotation = fit_itq_rotation(projected, bits, _ITERATION_COUNT, rng)
    axes *= variances ** (_ENCODING_EXPONENT * min(1, 64 / bits))
    return ItqModel(view, metric, mean, rms_radius, axes @ rotation)
