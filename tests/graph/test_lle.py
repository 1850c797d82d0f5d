import numpy as np
import pytest

from streamhash.graph.lle import compute_lle_weights


@pytest.mark.parametrize(("dimension", "k"), [(20, 5), (3, 8)])
def test_lle_weights_match_a_dense_solve(dimension, k):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(50, dimension)).astype(np.float32)
    neighbors = (np.arange(10, 50)[:, None] + np.arange(1, k + 1)) % 50
    differences = vectors[neighbors].astype(np.float64) - vectors[10:, None]
    grams = differences @ differences.transpose(0, 2, 1)
    grams += 1e-3 * np.trace(grams, axis1=1, axis2=2)[:, None, None] * np.eye(k)
    expected = np.linalg.solve(grams, np.ones(k))
    expected /= expected.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(compute_lle_weights(vectors, neighbors, 10), expected, atol=1e-3)


def test_lle_weights_of_coincident_neighbors_are_uniform():
    weights = compute_lle_weights(np.ones((5, 3), np.float32), np.array([[1, 2, 3, 4]]))
    np.testing.assert_array_equal(weights, [[0.25] * 4])
