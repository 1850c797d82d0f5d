import numpy as np
import pytest
from scipy.spatial.distance import pdist
from scipy.stats import spearmanr
from support.training import generate_paired_views, unpack_codes

import streamhash as sh

CLASS_VECTORS = np.random.default_rng(0).normal(size=(21, 8))
VIEWS, LABELS = generate_paired_views(
    630, 0, 2 * CLASS_VECTORS / np.linalg.norm(CLASS_VECTORS, axis=1)[:, None]
)
HELD_OUT_CLASS = 20
IS_TRAINING_ROW = LABELS != HELD_OUT_CLASS


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    views = {name: vectors[IS_TRAINING_ROW] for name, vectors in VIEWS.items()}
    model = sh.fit_mesh(views, LABELS[IS_TRAINING_ROW], CLASS_VECTORS[:HELD_OUT_CLASS])
    return sh.build(tmp_path_factory.mktemp("mesh") / "index", {"image": VIEWS["image"]}, model=model)


def test_codeword_distances_follow_the_class_vectors(index):
    codewords = unpack_codes(index.model.encode({}, labels=np.arange(HELD_OUT_CLASS)))
    assert spearmanr(pdist(codewords, "cityblock"), pdist(CLASS_VECTORS[:-1], "cosine")).statistic > 0.8


@pytest.mark.parametrize(("class_index", "min_precision"), [(HELD_OUT_CLASS, 0.6), (3, 0.9)])
def test_class_vector_finds_its_class(index, class_index, min_precision):
    ids = index.search({"class_vector": CLASS_VECTORS[class_index]}, k=20).ids
    assert (LABELS[ids] == class_index).mean() > min_precision


def test_aligned_view_separates_two_held_out_classes(tmp_path):
    rng = np.random.default_rng(0)
    class_vectors = rng.normal(size=(8, 48))
    labels = np.arange(400) % 8
    views = {
        "image": (rng.normal(size=(8, 48))[labels] + rng.normal(size=(400, 48))),
        "text": class_vectors[labels] + rng.normal(size=(400, 48)),
    }
    is_known = labels < 6
    model = sh.fit_mesh(
        {name: rows[is_known] for name, rows in views.items()}, labels[is_known], class_vectors[:6]
    )

    ids = (
        sh.build(tmp_path / "index", views, model=model).search({"class_vector": class_vectors[6:]}, k=40).ids
    )

    assert model.zero_shot.aligned_view == "text"
    assert (labels[ids].T == [6, 7]).mean() > 0.95
