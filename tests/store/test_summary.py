import numpy as np
import pytest

import streamhash as sh


@pytest.mark.parametrize("storage", ["vectors", "no model"])
@pytest.mark.parametrize(("shift", "scale"), [(1, 1), (0, 3), (0, 0.3)])
def test_info_reports_drift_of_vectors(tmp_path, storage, shift, scale):
    vectors = np.random.default_rng(0).normal(size=(4000, 16))
    model = sh.fit_itq(vectors[:2000], bits=16) if storage == "vectors" else None
    check_drift(sh.create(tmp_path, model, dimension=16), vectors[:3000], vectors[3000:] * scale + shift)


def test_info_reports_drift_of_codes(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(4000, 16))
    index = sh.create(tmp_path, sh.fit_itq(vectors[:2000], bits=32), codes_only=True)
    check_drift(index, vectors[:3000], vectors[3000:] + 2)


def check_drift(index, stationary_vectors, drifted_vectors):
    with index.writer() as writer:
        writer.add(stationary_vectors)
        writer.delete(range(0, len(stationary_vectors), 7))
        writer.commit()
        assert index.info()["drift"]["drifted"] is False
        writer.add(drifted_vectors)
    assert index.info()["drift"]["drifted"] is True
