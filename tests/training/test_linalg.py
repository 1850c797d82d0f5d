import numpy as np
from scipy.linalg import orthogonal_procrustes
from scipy.spatial.distance import cdist

from streamhash.training.linalg import (
    compute_principal_axes,
    estimate_principal_axes,
    fit_itq_rotation,
    solve_procrustes,
)
from streamhash.training.ridge import GramSums, predict_leave_one_out


def test_procrustes_matches_scipy():
    left, right = np.random.default_rng(0).normal(size=(2, 30, 6))
    np.testing.assert_allclose(solve_procrustes(left.T @ right), orthogonal_procrustes(left, right)[0])


def test_estimated_axes_match_the_eigenvectors():
    rng = np.random.default_rng(0)
    vectors = (rng.normal(size=(500, 12)) @ rng.normal(size=(12, 200))).astype(np.float32)
    cosines = (
        estimate_principal_axes(vectors, 16, rng) * compute_principal_axes(vectors.T @ vectors, 16)
    ).sum(0)
    assert np.abs(cosines[:12]).min() > 0.99


def test_itq_rotation_reduces_the_quantization_error():
    rng = np.random.default_rng(0)
    vectors = (np.sign(rng.normal(size=(3000, 8))) + 0.2 * rng.normal(size=(3000, 8))).astype(np.float32)
    initial, learned = (fit_itq_rotation(vectors, 8, count, np.random.default_rng(1)) for count in (0, 6))
    np.testing.assert_allclose(learned.T @ learned, np.eye(8), atol=1e-5)
    assert np.abs(vectors @ learned).mean() > 1.05 * np.abs(vectors @ initial).mean()


def test_streamed_ridge_matches_the_normal_equations():
    rng = np.random.default_rng(0)
    features = rng.normal(1, size=(200, 9)).astype(np.float32)
    targets = rng.normal(3, size=(200, 2)).astype(np.float32)
    centered = features - features.mean(axis=0)
    expected = np.linalg.solve(centered.T @ centered + 5 * np.eye(9), centered.T @ targets)

    sums = GramSums.from_rows(features[:70], [targets[:70]])
    sums += GramSums.from_rows(features[70:], [targets[70:]])
    weights, intercept = sums.solve_ridge(5.0)

    np.testing.assert_allclose(weights, expected, atol=1e-4)
    np.testing.assert_allclose(intercept, targets.mean(axis=0) - features.mean(axis=0) @ expected, atol=1e-4)


def test_leave_one_out_matches_refitting_without_each_row():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(25, 3))
    targets = rng.normal(size=(25, 2))
    kernel = np.exp(-cdist(vectors, vectors))
    expected = [
        (kernel[~others][0, others] + 1)
        @ np.linalg.solve(kernel[others][:, others] + 1 + 0.3 * np.eye(24), targets[others])
        for others in ~np.eye(25, dtype=bool)
    ]
    actual = predict_leave_one_out(kernel.astype(np.float32), targets.astype(np.float32), 0.3)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
