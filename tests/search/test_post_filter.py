import numpy as np
import pytest

import streamhash as sh
from streamhash.search import column_filter, post_filter

ROW_COUNT = 3000
VECTORS = np.random.default_rng(0).normal(size=(ROW_COUNT, 4)).astype(np.float32)
PRICES = np.random.default_rng(1).random(ROW_COUNT)


@pytest.fixture
def index(tmp_path, monkeypatch):
    monkeypatch.setattr(post_filter, "MIN_ROW_COUNT", 0)
    monkeypatch.setattr(post_filter, "_ROWS_PER_CANDIDATE", 1)
    return sh.build(tmp_path / "index", VECTORS, columns={"price": PRICES, "x": VECTORS[:, 0]})


def compute_nearest_ids(queries, flags, k):
    distances = np.linalg.norm(queries[:, None] - VECTORS, axis=2)
    return np.argsort(np.where(flags, distances, np.inf), axis=1)[:, :k].tolist()


def test_broad_filter_is_evaluated_on_candidates_only(index, monkeypatch):
    monkeypatch.delattr(column_filter.BoundFilter, "row_filter")
    hits = index.search(VECTORS[:5], k=10, where="price < 0.8", columns="price")
    assert hits.ids.tolist() == compute_nearest_ids(VECTORS[:5], PRICES < 0.8, 10)
    np.testing.assert_array_equal(hits.columns["price"], PRICES[hits.ids])


def test_broad_filter_that_excludes_the_neighborhood_still_fills_k(index):
    queries = np.float32([[-1, 0, 0, 0], [4, 0, 0, 0]])
    hits = index.search(queries, k=10, where="x < 0.5")
    assert hits.ids.tolist() == compute_nearest_ids(queries, VECTORS[:, 0] < 0.5, 10)


def test_broad_filter_accepts_an_empty_batch(index):
    assert index.search(VECTORS[:0], k=10, where="price < 0.8").ids.shape == (0, 10)
