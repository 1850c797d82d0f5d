import numpy as np
import pytest
from scipy.special import erf, softmax

from streamhash.kernels.encoder.attention import apply_gelu, compute_attention


@pytest.mark.parametrize(("token_count", "query_count"), [(1, 1), (32, 32), (51, 51), (50, 1)])
@pytest.mark.parametrize("scale", [0.125, 1.0])
def test_compute_attention_equals_the_definition(token_count, query_count, scale):
    queries, keys, values = np.random.default_rng(0).standard_normal((3, 2, token_count, 3, 64), np.float32)

    actual = compute_attention(queries, keys, values, scale, query_count)

    weights = softmax(scale * np.einsum("bqhd,bkhd->bhqk", queries, keys, dtype=np.float64), axis=3)
    expected = np.einsum("bhqk,bkhd->bqhd", weights, values)
    expected[:, query_count:] = 0
    np.testing.assert_allclose(actual, expected, atol=0.015 * scale)


def test_apply_gelu_approximates_the_exact_function():
    inputs = np.concatenate([np.linspace(-20, 20, 4092), [-1e6, 1e6, 0, np.nan]]).astype(np.float32)
    actual = inputs.copy()

    apply_gelu(actual, 1.5957691, 0.0713548)

    np.testing.assert_allclose(actual, inputs * (1 + erf(inputs / 2**0.5)) / 2, atol=6e-4)
