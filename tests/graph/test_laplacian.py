import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from streamhash.graph.laplacian import Laplacian


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(1, 40), st.integers(1, 6), st.integers(1, 3), st.integers(0, 99))
def test_laplacian_matches_dense_oracle(row_count, k, graph_count, seed):
    rng = np.random.default_rng(seed)
    graphs = [
        (rng.integers(row_count, size=(row_count, k)), rng.random((row_count, k))) for _ in range(graph_count)
    ]
    dense = np.zeros((row_count, row_count))
    for neighbors, weights in graphs:
        np.add.at(dense, (np.arange(row_count)[:, None], neighbors), weights)
    dense += dense.T
    laplacian = Laplacian.from_neighbors(graphs)
    signals = rng.normal(size=(row_count, 1 + seed % 40)).astype(np.float32)
    expected = (np.diag(dense.sum(1)) - dense) @ signals
    assert len(laplacian.columns) == np.count_nonzero(dense)
    np.testing.assert_allclose(laplacian.get_adjacency().toarray(), dense, rtol=1e-5)
    np.testing.assert_allclose(laplacian.degrees, dense.sum(1), rtol=1e-5)
    np.testing.assert_allclose(laplacian.multiply(signals), expected, atol=1e-4)
    np.testing.assert_allclose(
        laplacian.multiply(signals, row_count // 2), expected[row_count // 2 :], atol=1e-4
    )
