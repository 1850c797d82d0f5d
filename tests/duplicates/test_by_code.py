import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from support.code_indexes import all_distances, clustered_bits, index_of

import streamhash as sh
from streamhash.duplicates import by_code
from streamhash.kernels.hamming.components import list_components, union_pairs
from streamhash.runtime import scratch_array


def compute_components(adjacency, ids):
    labels = connected_components(coo_array(adjacency))[1]
    return sorted(ids[labels == label].tolist() for label in np.flatnonzero(np.bincount(labels) > 1))


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 29), st.integers(0, 29)), max_size=40))
def test_union_find_matches_scipy(pairs):
    forest, adjacency = np.zeros(30, np.uint32), np.zeros((30, 30), bool)
    pairs = np.array(pairs, np.int64).reshape(-1, 2)
    union_pairs(forest, pairs)
    adjacency[tuple(pairs.T)] = True
    roots, rows = list_components(forest)
    actual = [rows[roots == root].tolist() for root in np.unique(roots)]
    assert actual == compute_components(adjacency, np.arange(30))


@pytest.mark.parametrize(
    ("bits", "radius"), [(1, 0), (10, 1), (64, 0), (64, 3), (64, 12), (64, 64), (520, 60)]
)
@pytest.mark.parametrize("pair_cost", [0, 2, 5000])
def test_duplicates_by_radius_is_exact_with_any_covering(tmp_path, monkeypatch, bits, radius, pair_cost):
    monkeypatch.setattr(by_code, "_PAIR_NS", pair_cost)
    monkeypatch.setattr(by_code, "_PARTITION_WORDS", 1024)
    monkeypatch.setattr(by_code, "_TASK_WORDS", 2048)
    monkeypatch.setattr(by_code, "_MAX_COMPARISONS_PER_CALL", 5000)
    codes = clustered_bits(np.random.default_rng(bits + radius), 1200, bits, 150)
    ids = np.flatnonzero(np.arange(len(codes)) % 9)
    index = index_of(tmp_path, codes, commits=2, deleted=np.arange(0, len(codes), 9))
    assert index.duplicates(radius) == compute_components(
        all_distances(codes[ids], codes[ids]) <= radius, ids
    )


def test_duplicates_groups_many_equal_codes_from_scratch_files(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch_array, "get_memory_budget", lambda: 0)
    codes = np.random.default_rng(0).random((200_010, 64), np.float32) < 0.5
    codes[10::2], codes[11::2] = codes[10], codes[10] ^ (np.arange(64) < 4)
    index = index_of(tmp_path, codes)
    assert index.duplicates(3) == index.duplicates() == [[*range(10, 200_010, 2)], [*range(11, 200_010, 2)]]
    assert index.duplicates(4) == [[*range(10, 200_010)]]


def test_only_an_explicit_radius_chains_codes(tmp_path):
    codes = np.tile(np.arange(64) % 2 == 0, (4, 1)) ^ (np.arange(64) < 3 * np.arange(4)[:, None])
    index = index_of(tmp_path, codes)
    assert index.duplicates(3) == [[0, 1, 2, 3]]
    assert index.duplicates() == [[0, 1], [2, 3]]
    assert sh.plan_deduplication(index, radius=3)["distance"].to_pylist() == [0, 3, 0, 3]
    assert index.duplicates(3, where="id != 1") == [[2, 3]]
