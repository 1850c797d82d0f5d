"""The one-bit estimator and the rotation against NumPy."""

import numpy as np
import pytest

from streamhash.indexing.segment_builder import create_rotation
from streamhash.kernels.intrinsics import get_address
from streamhash.kernels.ivf import codes
from streamhash.kernels.ivf.encoding import encode_centroids, rotate_vectors
from streamhash.kernels.jit import Bytes2, Floats2, OutFloats2, kernel
from streamhash.kernels.simd import store


@kernel
def estimate_products(points: Floats2, blocks: Bytes2, tables: OutFloats2, out: OutFloats2) -> None:
    """`points` holds a query and a zero vector."""
    query, dimension = get_address(points), points.shape[1]
    squared_norm = codes.compute_dot_product(query, query, dimension)
    slope, intercept = codes.build_tables(
        query, get_address(points[1]), squared_norm, dimension, get_address(tables)
    )
    for index in range(len(blocks)):
        block = get_address(blocks[index])
        sums = codes.sum_plane(block, block, dimension, get_address(tables))
        store(get_address(out[index]), (sums * slope + intercept) * codes.load_factors(block, dimension)[1])


def rotate(vectors):
    rotated = vectors.astype(np.float32)
    rotate_vectors(rotated, np.zeros(vectors.shape[1], np.float32), create_rotation(vectors.shape[1]))
    return rotated


@pytest.mark.parametrize("dimension", [64, 192, 768])
def test_rotation_preserves_inner_products(dimension):
    vectors = np.random.default_rng(0).normal(size=(20, dimension))
    np.testing.assert_allclose(
        rotate(vectors) @ rotate(vectors).T, vectors @ vectors.T, atol=1e-5 * dimension
    )


@pytest.mark.parametrize("dimension", [64, 192, 768, 8192])
@pytest.mark.parametrize("density", [1, 0.05])
def test_estimates_are_unbiased_with_the_stated_standard_error(dimension, density):
    random = np.random.default_rng(0)
    vectors = random.normal(size=(641, dimension)) * (random.random((641, dimension)) < density)
    vectors[np.arange(641), random.integers(0, dimension, 641)] = 1
    rotated = rotate(vectors)
    query, rows = rotated[0], rotated[1:]
    blocks = np.zeros((20, codes.get_block_size(dimension)), np.uint8)
    encode_centroids(rows, np.zeros(len(rows), np.float32), blocks)
    estimates = np.empty((20, 32), np.float32)

    estimate_products(np.stack([query, 0 * query]), blocks, np.empty((2, dimension), np.float32), estimates)

    factors = (rows**2).sum(axis=1) / np.abs(rows).sum(axis=1)
    z_scores = (estimates.ravel() - 2 * rows @ query) / (codes.ERROR_FACTOR * factors * np.linalg.norm(query))
    assert abs(z_scores.mean()) < 0.2
    assert 0.85 < z_scores.std() < 1.15
