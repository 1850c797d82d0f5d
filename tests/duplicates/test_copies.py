import numpy as np
import pytest

import streamhash as sh

RNG = np.random.default_rng(0)
VECTORS = RNG.normal(size=(600, 64))
UNRELATED = RNG.normal(size=(3, 64))


@pytest.mark.parametrize("metric", ["l2", "cosine", "ip"])
def test_copies_of_finds_every_copy_of_new_rows(tmp_path, metric):
    vectors = VECTORS.copy()
    vectors[300:] = vectors[1]
    index = sh.build(tmp_path / "index", vectors, metric=metric)
    hits = index.copies_of(np.vstack([vectors[:2] + 0.15, UNRELATED[0], vectors[1]]))
    large_group = [1, *range(300, 600)]
    assert [sorted(ids) for ids in hits.ids] == [[0], large_group, [], large_group]


def test_copies_of_applies_max_distance_and_where(tmp_path):
    index = sh.build(tmp_path / "index", np.vstack([VECTORS, VECTORS[0] + 0.1, VECTORS[0] + 0.2]))
    hits = index.copies_of(VECTORS[0], max_distance=1)
    assert hits.ids[0].tolist() == [0, 600]
    np.testing.assert_allclose(hits.distances[0], [0, 0.8], atol=1e-5)
    assert index.copies_of(VECTORS[0], where="id > 0").ids[0].tolist() == [600, 601]


def test_copies_of_an_index_names_the_leaked_rows(tmp_path):
    train = sh.build(tmp_path / "train", VECTORS)
    test = sh.build(tmp_path / "test", np.vstack([UNRELATED, VECTORS[9] + 0.01]), ids=list("abcd"))
    with test.writer() as writer:
        writer.delete(["a"])
    for options in ({}, {"max_distance": 0.1}, {"radius": 4}):
        hits = train.copies_of(test, **options)
        assert hits.query_ids.tolist() == ["b", "c", "d"]
        assert hits.to_arrow().select(["query_id", "id"]).to_pylist() == [{"query_id": "d", "id": 9}]


def test_copies_of_refuses_an_index_of_another_dimension(tmp_path):
    with pytest.raises(sh.InputError, match="encoders differ"):
        sh.build(tmp_path / "train", VECTORS).copies_of(sh.build(tmp_path / "test", VECTORS[:, :32]))


def test_copies_of_compares_codes_only_under_one_model(tmp_path):
    train = sh.build(tmp_path / "train", VECTORS, codes_only=True)
    same_model = sh.build(tmp_path / "same", VECTORS[4:6], model=train.model, codes_only=True)
    assert [ids.tolist() for ids in train.copies_of(same_model).ids] == [[4], [5]]
    with pytest.raises(sh.InputError, match="different models"):
        train.copies_of(sh.build(tmp_path / "other", VECTORS, seed=1, codes_only=True))
