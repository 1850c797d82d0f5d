import numpy as np
import pytest

from streamhash.kernels.encoder import int8_matmul
from streamhash.kernels.encoder.int8_matmul import BLOCK_SIZE, TILE_ROWS, QuantizedWeights


def round_trip(values, max_magnitude, max_norm):
    tiles = int8_matmul._quantize(values, max_magnitude, max_norm)
    blocks = tiles.reshape(len(tiles), values.shape[1] // BLOCK_SIZE, -1)
    quantized, scales = np.split(blocks, [TILE_ROWS * BLOCK_SIZE], axis=2)
    levels = quantized.reshape(*blocks.shape[:2], TILE_ROWS, BLOCK_SIZE) - 128.0
    restored = levels * scales.view(np.float32)[:, :, :TILE_ROWS, None]
    return restored.swapaxes(1, 2).reshape(-1, values.shape[1])[: len(values)]


def generate_rows(distribution, shape, seed):
    generator = np.random.default_rng(seed)
    rows = {
        "normal": generator.standard_normal(shape),
        "heavy_tailed": generator.standard_cauchy(shape),
        # These maximize a lane's sum, and one pair of products.
        "constant": np.ones(shape) * generator.choice([-1, 1], (shape[0], 1)),
        "sparse": np.ones(shape) * (np.arange(shape[1]) % BLOCK_SIZE < 2),
    }[distribution]
    return rows.astype(np.float32)


@pytest.mark.parametrize("distribution", ["normal", "heavy_tailed", "constant", "sparse"])
@pytest.mark.parametrize("row_count", [1, 6, 13])
def test_multiply_is_exact_on_the_quantized_operands(distribution, row_count):
    inputs = generate_rows(distribution, (row_count, 192), seed=0)
    weights = generate_rows(distribution, (64, 192), seed=1)
    bias = np.arange(64, dtype=np.float32)

    actual = QuantizedWeights(weights, bias).multiply(inputs)

    expected = round_trip(inputs, 127.0, 210.0) @ round_trip(weights, 64.0, 150.0).T + bias
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())
    exact = inputs @ weights.T + bias
    assert np.linalg.norm(actual - exact) < (
        0.1 if distribution == "heavy_tailed" else 0.02
    ) * np.linalg.norm(exact)


def test_multiply_handles_zero_and_non_finite_rows():
    inputs = np.zeros((3, 64), np.float32)
    inputs[1, 5], inputs[2, 6] = np.nan, np.inf

    outputs = QuantizedWeights(np.ones((32, 64), np.float32), np.ones(32, np.float32)).multiply(inputs)

    assert (outputs[0] == 1).all()
    assert not np.isfinite(outputs[1:]).any()
