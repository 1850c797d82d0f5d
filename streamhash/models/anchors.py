"""Anchor kernels: similarities to a few fixed vectors, as features for a linear model."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import frexp, ldexp
from typing import Self

import numpy as np

from streamhash.errors import InputError
from streamhash.models import schema
from streamhash.runtime.threads import fork_lock

KERNELS = (schema.RBF_KERNEL, schema.LINEAR_KERNEL, schema.CHI_SQUARED_KERNEL)
_BANDWIDTH_SAMPLE_SIZE = 512
_MIN_BANDWIDTH = 1e-70  # its inverse square root fits in float32
_MAX_SCALED_VALUE = 1e12  # after scaling by the bandwidth; the squared norm of an outlier stays finite
# A feature below exp(-30) changes no sum, and products of smaller ones are slow subnormal numbers.
_MIN_EXPONENT = np.float32(-30)


def validate_kernel(kind: str) -> str:
    if kind not in KERNELS:
        raise InputError(f"kernel must be 'rbf', 'linear' or 'chi2', got {kind!r}.")
    return kind


def check_non_negative(vectors: np.ndarray, name: str = "features", first_row: int | None = None) -> None:
    """Raise InputError for a negative value. `first_row` is the index of `vectors[0]` in the input `name`."""
    if vectors.size and vectors.min() < 0:
        row, column = np.argwhere(vectors < 0)[0]
        location = name if first_row is None else f"{name}, row {first_row + row}"
        raise InputError(
            f"{location}: column {column} is negative ({vectors[row, column]:g}), and kernel='chi2' requires "
            "histograms. Pass non-negative features, or use kernel='rbf'."
        )


def apply_transform(vectors: np.ndarray, transform: str) -> np.ndarray:
    """Apply an elementwise transform: none, the signed square root, or clipping at zero."""
    if transform == schema.SQUARE_ROOT_TRANSFORM:
        roots = np.abs(vectors)
        return np.copysign(np.sqrt(roots, out=roots), vectors, out=roots)
    return np.maximum(vectors, 0) if transform == schema.CLIP_TRANSFORM else vectors


@dataclass(frozen=True, eq=False)
class AnchorKernel:
    """Maps float32 (row_count, dimension) to float32 (row_count, anchor_count).

    rbf:     exp(-|x - a|^2 / bandwidth)
    chi2:    exp(-sum((x - a)^2 / (x + a)) / bandwidth)
    linear:  (x - m) . (a - m) / bandwidth, where m is the mean anchor
    """

    kind: str
    anchors: np.ndarray  # float32 (anchor_count, dimension)
    bandwidth: float

    @classmethod
    def from_anchors(cls, anchors: np.ndarray, kind: str = schema.RBF_KERNEL, scale: float = 1.0) -> Self:
        """Set the bandwidth to `scale` times the mean squared (or chi-squared) distance between anchors."""
        anchors = np.ascontiguousarray(anchors, np.float32)
        if validate_kernel(kind) == schema.CHI_SQUARED_KERNEL:
            check_non_negative(anchors)
            sample = anchors[:: -(-len(anchors) // _BANDWIDTH_SAMPLE_SIZE)]
            unit = float(sample.max()) or 1.0
            mean_distance = unit * float(_compute_chi_squared(sample, sample, unit).mean(dtype=np.float64))
        else:
            mean_distance = 2 * float(anchors.var(axis=0, dtype=np.float64).sum())
        return cls(kind, anchors, scale * max(mean_distance or 1.0, _MIN_BANDWIDTH))

    def scale_bandwidth(self, factor: float) -> Self:
        return replace(self, bandwidth=self.bandwidth * factor)

    def __len__(self) -> int:
        return len(self.anchors)

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        if self.kind == schema.CHI_SQUARED_KERNEL:
            check_non_negative(vectors)
            values = _compute_chi_squared(vectors, self.anchors, self.bandwidth)
            np.negative(values, out=values)
        else:
            origin, factors = self._product_form
            values = self._augment_vectors(vectors, origin) @ factors
        if self.kind == schema.LINEAR_KERNEL:
            return values
        return np.exp(np.clip(values, _MIN_EXPONENT, np.float32(0), out=values), out=values)

    def _augment_vectors(self, vectors: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """Return [x, |x|^2, 1] for each x, relative to `origin` so that a large offset costs no precision."""
        limit = np.float32(_MAX_SCALED_VALUE * self.bandwidth**0.5)
        centered = vectors - origin
        np.clip(centered, -limit, limit, out=centered)
        augmented = np.empty((len(vectors), len(origin) + 2), np.float32)
        scaled = np.multiply(centered, np.float32(self.bandwidth**-0.5), out=augmented[:, :-2])
        augmented[:, -2] = np.einsum("ij,ij->i", scaled, scaled)
        augmented[:, -1] = 1
        return augmented

    @cached_property
    def _product_form(self) -> tuple[np.ndarray, np.ndarray]:
        """The origin, and the matrix that maps augmented vectors to exponents in one product."""
        origin = self.anchors.mean(axis=0, dtype=np.float64).astype(np.float32)
        factors = self._augment_vectors(self.anchors, origin)
        if self.kind == schema.LINEAR_KERNEL:
            factors[:, -2:] = 0
        else:
            factors[:, :-2] *= 2
            factors[:, -2:] = -factors[:, :-3:-1]  # [|a|^2, 1] becomes [-1, -|a|^2]
        return origin, factors.T


def _compute_chi_squared(vectors: np.ndarray, anchors: np.ndarray, unit: float) -> np.ndarray:
    """Return the distances in multiples of `unit`, which keeps their squares within the range of float32."""
    with fork_lock:
        from streamhash.kernels.training.chi_squared import compute_chi_squared_distances

    scale = ldexp(1, frexp(unit)[1])  # a power of two, so that scaling is exact
    limit = np.float32(_MAX_SCALED_VALUE * scale)
    scaled = [
        np.ascontiguousarray(np.minimum(values, limit) / np.float32(scale)) for values in (vectors, anchors)
    ]
    distances = np.empty((len(vectors), len(anchors)), np.float32)
    compute_chi_squared_distances(scaled[0], scaled[1], distances)
    distances *= np.float32(scale / unit)
    return distances
