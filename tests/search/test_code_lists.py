"""Approximate search by code, against brute force."""

import numpy as np
import pytest
from support.code_indexes import all_distances, index_of

from streamhash.search.hamming import code_lists, list_searcher, searcher
from streamhash.search.hamming.list_searcher import ListSearcher, ListSearchParameters
from streamhash.search.hamming.searcher import CodeSearcher
from streamhash.store.row_filter import select_live_rows

BITS = 100


@pytest.fixture(autouse=True)
def small_lists(monkeypatch):
    monkeypatch.setattr(searcher, "_MIN_LIST_SEARCH_ROWS", 1000)
    monkeypatch.setattr(code_lists, "_CODES_PER_LIST", 32)
    monkeypatch.setattr(list_searcher, "_MAX_SCANNED_FRACTION", 1)


def generate_codes(row_count, seed):
    """Signs of a random projection of 8-dimensional points."""
    projection = np.random.default_rng(0).normal(size=(8, BITS))
    return np.random.default_rng(seed).normal(size=(row_count, 8)) @ projection > 0


def test_probing_every_list_is_exact_with_duplicates_and_deletes(tmp_path):
    rng = np.random.default_rng(0)
    rows = generate_codes(1500, seed=1)[rng.zipf(1.2, 4000) % 1500]
    deleted = np.arange(0, 4000, 5)
    snapshot = index_of(tmp_path, rows, commits=3, deleted=deleted).snapshot
    live_ids = np.delete(np.arange(4000), deleted)
    expected = live_ids[np.argsort(all_distances(rows[:50], rows[live_ids]), axis=1, kind="stable")[:, :20]]

    lists = ListSearcher(snapshot, select_live_rows(snapshot.shards), 1)
    keys, _ = lists.search(np.packbits(rows[:50], axis=1), 20, ListSearchParameters(1000.0, BITS), 1)

    np.testing.assert_array_equal(snapshot.read_ids(keys & 0xFFFFFFFF), expected)


@pytest.mark.parametrize("k", [1, 10, 100])
@pytest.mark.parametrize("flip_probability", [0, 0.03, 0.1, 0.5])
def test_search_reaches_target_recall_for_noisy_queries(tmp_path, k, flip_probability):
    rows = generate_codes(8000, seed=1)
    queries = generate_codes(400, seed=2) ^ (np.random.default_rng(3).random((400, BITS)) < flip_probability)
    snapshot = index_of(tmp_path, rows).snapshot
    kth_distances = np.sort(all_distances(queries, rows), axis=1)[:, k - 1 : k]

    _, distances = CodeSearcher(snapshot).find_nearest(
        np.packbits(queries, axis=1), k, select_live_rows(snapshot.shards), 2, 0.95
    )

    assert (distances <= kth_distances).mean() >= 0.94


def test_list_search_scans_a_small_fraction_of_the_rows(tmp_path):
    snapshot = index_of(tmp_path, generate_codes(8000, seed=1)).snapshot
    lists, parameters = CodeSearcher(snapshot)._plan_list_search(
        select_live_rows(snapshot.shards), 10, 0.95, 1
    )

    _, scanned_count = lists.search(np.packbits(generate_codes(100, seed=2), axis=1), 10, parameters, 1)

    assert scanned_count < 0.15 * 100 * 8000
