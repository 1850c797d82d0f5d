"""The codebook of an index with `vector_bits`. kernels/quantizer.py describes the encoding.

Centroids are only ever appended, so a row decodes the same under every later codebook.
"""

from functools import cache, cached_property
from pathlib import Path
from statistics import NormalDist

import numpy as np

from streamhash.core.kmeans import assign_centroids
from streamhash.core.metric import Metric
from streamhash.io.sections import SectionFile, SectionWriter
from streamhash.kernels import quantizer as kernels
from streamhash.kernels.quantizer import BLOCK_SIZE
from streamhash.store import schema

_CODE_TABLE_SIZE = 8192
_GAUSSIAN_SAMPLE_SIZE = 1 << 14
_LLOYD_ITERATIONS = 50


def _compute_level_basis(bits: int) -> np.ndarray:
    centered_codes = np.arange(1 << bits) - ((1 << bits) - 1) / 2
    return centered_codes[:, None] ** [1, 3, 5]


@cache
def _compute_quantiles(count: int) -> np.ndarray:
    """Return `count` values that are distributed as a standard Gaussian."""
    return np.array([NormalDist().inv_cdf((index + 0.5) / count) for index in range(count)])


def _find_nearest_levels(levels: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.searchsorted((levels[1:] + levels[:-1]) / 2, values)


@cache
def _fit_level_polynomial(bits: int) -> np.ndarray:
    """Run Lloyd's algorithm on a Gaussian, with the levels restricted to the polynomial's form."""

    basis = _compute_level_basis(bits)
    column_scales = basis[-1]
    samples = _compute_quantiles(_GAUSSIAN_SAMPLE_SIZE)
    levels = 3**0.5 * _compute_quantiles(1 << bits)  # optimal as the number of levels grows
    for _ in range(_LLOYD_ITERATIONS):
        codes = _find_nearest_levels(levels, samples)
        weights = np.sqrt(np.bincount(codes, minlength=len(levels)))
        targets = np.bincount(codes, samples, len(levels)) / np.maximum(weights, 1)
        coefficients = np.linalg.lstsq(basis / column_scales * weights[:, None], targets)[0] / column_scales
        levels = basis @ coefficients
    return coefficients


def _pad_dimension(dimension: int) -> int:
    return dimension + -dimension % BLOCK_SIZE


class Quantizer:
    """Immutable. It pickles as its path."""

    def __init__(self, file: SectionFile) -> None:
        self.file = file
        self.codebook = file.read_array(schema.CODEBOOK)
        self.bits = int(self.codebook[kernels.BITS])
        self.dimension: int = file.meta[schema.META_DIMENSION]
        self._padded_dimension = _pad_dimension(self.dimension)

    def __reduce__(self) -> tuple[type[Quantizer], tuple[SectionFile]]:
        return Quantizer, (self.file,)

    @property
    def centroids(self) -> np.ndarray:
        return self.codebook[BLOCK_SIZE:].reshape(-1, self._padded_dimension)[1:, : self.dimension]

    @cached_property
    def _levels(self) -> np.ndarray:
        coefficients = self.codebook[kernels.LINEAR_TERM : kernels.QUINTIC_TERM + 1]
        return (_compute_level_basis(self.bits) @ coefficients).astype(np.float32)

    def estimate_deviations(self, rows: np.ndarray) -> np.ndarray:
        """Return the standard deviation of each row's error in one coordinate of the normalized vector."""
        samples = _compute_quantiles(_GAUSSIAN_SAMPLE_SIZE)
        distortion = np.mean((samples - self._levels[_find_nearest_levels(self._levels, samples)]) ** 2)
        return rows.view(np.float32)[:, 0] * np.sqrt(distortion * (1 - distortion))

    def assign_centroids(self, normalized: np.ndarray) -> np.ndarray:
        """Return the nearest of the centroids that were appended last."""
        first = self.file.meta[schema.META_FIRST_ACTIVE_CENTROID]
        return first + assign_centroids(normalized, self.centroids[first:])

    def encode_vectors(self, vectors: np.ndarray, metric: Metric) -> np.ndarray:
        """Return uint8 (len(vectors), row size) for float32 `vectors`."""
        normalized = np.ascontiguousarray(metric.normalize(vectors))
        norms = np.ones(len(vectors), np.float32)
        if metric is Metric.COSINE:
            norms = np.vecdot(normalized, vectors)
        table_values = (
            (np.arange(_CODE_TABLE_SIZE) + 0.5) * 2 / _CODE_TABLE_SIZE - 1
        ) * kernels.CODE_TABLE_RANGE
        code_table = _find_nearest_levels(self._levels, table_values).astype(np.uint8)
        row_size = kernels.ROW_HEADER_BYTES + self._padded_dimension * self.bits // 8
        rows = np.empty((len(vectors), row_size), np.uint8)
        buffer = np.empty(self._padded_dimension, np.float32)
        centroid_indices = self.assign_centroids(normalized)
        kernels.encode_rows(
            self.codebook,
            self._levels,
            code_table,
            normalized,
            norms,
            centroid_indices,
            buffer,
            rows,
        )
        return rows

    def decode_rows(self, rows: np.ndarray) -> np.ndarray:
        vectors = np.empty((len(rows), self.dimension), np.float32)
        kernels.decode_rows(self.codebook, rows, np.empty(self._padded_dimension, np.float32), vectors)
        return vectors


def write_quantizer(
    path: Path, previous: Quantizer | None, bits: int, centroids: np.ndarray, training_meta: dict[str, float]
) -> Quantizer:
    """Write the codebook of `previous`, or a new one, with `centroids` appended."""
    centroid_count, dimension = centroids.shape
    padded_dimension = _pad_dimension(dimension)
    if previous is None:
        header = np.zeros(BLOCK_SIZE, np.float32)
        header[kernels.BITS] = bits
        header[kernels.BLOCK_COUNT] = padded_dimension // BLOCK_SIZE
        header[kernels.LINEAR_TERM : kernels.QUINTIC_TERM + 1] = _fit_level_polynomial(bits)
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), padded_dimension)
        codebook = np.concatenate([header, signs])
    else:
        codebook = previous.file.reset_verification().read_array(schema.CODEBOOK).copy()
    first_active = int(codebook[kernels.CENTROID_COUNT])
    codebook[kernels.CENTROID_COUNT] += centroid_count
    writer = SectionWriter(path)
    writer.append(schema.CODEBOOK, codebook)
    writer.append(schema.CODEBOOK, np.pad(centroids, [(0, 0), (0, padded_dimension - dimension)]).ravel())
    meta = {
        schema.META_DIMENSION: dimension,
        schema.META_FIRST_ACTIVE_CENTROID: first_active,
        **training_meta,
    }
    return Quantizer(writer.finish(meta, sync=False))
