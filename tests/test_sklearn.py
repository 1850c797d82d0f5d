import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator
from support.training import generate_clusters

import streamhash as sh
from streamhash.sklearn import ITQ, MESH, KSpH

VECTORS, LABELS = generate_clusters(200, class_count=4)


@pytest.mark.parametrize("estimator", [ITQ(), KSpH(bits=12), MESH()], ids=repr)
def test_estimator_passes_the_scikit_learn_checks(estimator):
    results = check_estimator(estimator, on_skip=None, on_fail=None)
    assert results
    assert {
        result["check_name"]: result["exception"] for result in results if result["status"] == "failed"
    } == {}


@pytest.mark.parametrize("estimator_type", [ITQ, KSpH, MESH])
def test_grid_search_prefers_the_longer_code(estimator_type):
    pipeline = make_pipeline(estimator_type(), KNeighborsClassifier(metric="hamming"))
    parameter = f"{estimator_type.__name__.lower()}__bits"
    search = GridSearchCV(pipeline, {parameter: [1, 16]}, cv=2).fit(VECTORS, LABELS)
    assert search.best_params_ == {parameter: 16}
    assert search.best_score_ > 0.9


def test_transform_unpacks_the_codes_of_the_model():
    bits = ITQ(bits=20, random_state=3).fit_transform(VECTORS)
    assert bits.shape == (200, 20)
    np.testing.assert_array_equal(np.packbits(bits, axis=1), sh.fit_itq(VECTORS, 20, seed=3).encode(VECTORS))


@pytest.mark.parametrize(
    ("targets", "expected_classes"),
    [(np.where(np.arange(200) < 40, LABELS, -1), (0, 1, 2, 3)), (LABELS % 2 * 2 - 1, (-1, 1))],
)
def test_minus_one_is_unlabeled_unless_the_problem_is_binary(targets, expected_classes):
    assert MESH().fit(VECTORS, targets).model_.classes.names == expected_classes
