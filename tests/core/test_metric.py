import numpy as np
import pytest

from streamhash.core.metric import Metric, parse_metric
from streamhash.errors import InputError


@pytest.mark.parametrize("value", ["L2", "dot", None, ["l2"]])
def test_parse_metric_rejects_other_values(value):
    with pytest.raises(InputError, match="metric must be"):
        parse_metric(value)


def test_normalize_keeps_the_direction_at_extreme_magnitudes():
    vectors = np.array([[3e-30, 4e-30], [3e30, 4e30], [0, 0]], np.float32)
    np.testing.assert_allclose(Metric.COSINE.normalize(vectors), [[0.6, 0.8], [0.6, 0.8], [0, 0]], rtol=1e-6)
