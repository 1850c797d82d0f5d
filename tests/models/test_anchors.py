import numpy as np
import pytest
from scipy.spatial.distance import cdist

from streamhash.errors import InputError
from streamhash.models.anchors import KERNELS, AnchorKernel


def compute_expected_features(kind, vectors, anchors, bandwidth):
    vectors = vectors.astype(float)
    anchors = anchors.astype(float)
    if kind == "linear":
        return (vectors - anchors.mean(0)) @ (anchors - anchors.mean(0)).T / bandwidth
    if kind == "rbf":
        return np.exp(-cdist(vectors, anchors, "sqeuclidean") / bandwidth)
    sums = vectors[:, None] + anchors
    return np.exp(-((vectors[:, None] - anchors) ** 2 / np.where(sums > 0, sums, 1)).sum(2) / bandwidth)


@pytest.mark.parametrize("kind", KERNELS)
@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e4, 1), (0, 1e-28), (0, 1e12)])
def test_kernel_matches_its_formula(kind, offset, scale):
    vectors = (np.random.default_rng(0).normal(size=(60, 13)).clip(0) * scale + offset).astype(np.float32)
    kernel = AnchorKernel.from_anchors(vectors[:20], kind, 0.5)
    expected = compute_expected_features(kind, vectors, vectors[:20], kernel.bandwidth)
    assert expected.std() > 0.05
    np.testing.assert_allclose(kernel(vectors), expected, atol=2e-3 if kind == "linear" else 1e-5)


def test_bandwidth_is_the_mean_squared_distance():
    anchors = np.random.default_rng(0).normal(size=(30, 4)).astype(np.float32)
    assert AnchorKernel.from_anchors(anchors).bandwidth == pytest.approx(
        cdist(anchors, anchors, "sqeuclidean").mean()
    )


@pytest.mark.parametrize("kind", KERNELS)
@pytest.mark.parametrize("anchors", [np.ones((5, 3)), 1e-28 * np.eye(3)], ids=["equal", "tiny"])
@pytest.mark.filterwarnings("error")
def test_features_of_an_outlier_are_finite(kind, anchors):
    assert np.isfinite(AnchorKernel.from_anchors(anchors, kind)(np.full((1, 3), 1e14, np.float32))).all()


def test_chi_squared_rejects_negative_values():
    histograms = np.eye(3, dtype=np.float32)
    with pytest.raises(InputError, match="column 0 is negative"):
        AnchorKernel.from_anchors(-histograms, "chi2")
    with pytest.raises(InputError, match="negative"):
        AnchorKernel.from_anchors(histograms, "chi2")(-histograms)
