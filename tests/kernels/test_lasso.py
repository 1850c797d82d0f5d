import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import random_array
from sklearn.linear_model import Lasso

from streamhash.kernels.training.lasso import add_neighbor_codes, solve_lasso


def generate_problem(seed, atom_count, dimension, row_count=20):
    """Return unit atoms and unit signals."""
    rng = np.random.default_rng(seed)
    arrays = (rng.normal(size=(atom_count, dimension)), rng.normal(size=(row_count, dimension)))
    return [array / np.linalg.norm(array, axis=1, keepdims=True) for array in arrays]


def solve_problem(atoms, signals, penalty, ridge=0.0, capacity=4096):
    targets = signals @ atoms.T - penalty / 2
    return solve_lasso((atoms @ atoms.T).astype(np.float32), targets.astype(np.float32), ridge, capacity)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.integers(0, 10**6),
    st.integers(1, 90),
    st.integers(1, 40),
    st.sampled_from([0.01, 0.1, 0.6, 3]),
    st.sampled_from([0, 0.5, 4]),
    st.booleans(),
)
def test_lasso_meets_the_optimality_conditions(seed, atom_count, dimension, penalty, ridge, has_duplicates):
    atoms, signals = generate_problem(seed, atom_count, dimension)
    if has_duplicates:
        atoms[atom_count // 2 :] = atoms[: atom_count - atom_count // 2]
    sparse_codes = solve_problem(atoms, signals, penalty, ridge)
    codes = sparse_codes.to_dense(atom_count, float)
    slopes = (signals - codes @ atoms) @ atoms.T - penalty / 2 - ridge * codes
    assert sparse_codes.values.min() >= 0
    assert slopes.max() < 1e-4
    assert np.abs(slopes[codes > 0]).max(initial=0) < 1e-4


@pytest.mark.parametrize(
    ("atom_count", "dimension", "penalty"), [(16, 40, 0.1), (64, 24, 0.2), (200, 64, 0.3)]
)
def test_lasso_matches_scikit_learn(atom_count, dimension, penalty):
    atoms, signals = generate_problem(1, atom_count, dimension)
    oracle = Lasso(penalty / 2 / dimension, fit_intercept=False, positive=True, tol=1e-12, max_iter=10**5)
    actual = solve_problem(atoms, signals, penalty).to_dense(atom_count, float)
    np.testing.assert_allclose(actual, oracle.fit(atoms.T, signals.T).coef_, atol=1e-4)


def test_code_is_limited_to_its_capacity():
    codes = solve_problem(*generate_problem(2, 50, 30), 0.01, capacity=3)
    assert (codes.values > 0).sum(axis=1).tolist() == [3] * 20


def test_margin_is_the_distance_to_a_change_of_support():
    atoms, signals = generate_problem(2, 50, 30)
    sparse_codes = solve_problem(atoms, signals, 0.3)
    codes = sparse_codes.to_dense(50, float)
    distances = np.where(codes > 0, codes, 0.15 - (signals - codes @ atoms) @ atoms.T)
    np.testing.assert_allclose(sparse_codes.margins, distances.min(axis=1), atol=1e-5)


def test_neighbor_sums_match_the_sparse_product():
    codes = solve_problem(*generate_problem(3, 30, 10, row_count=40), 0.3)
    graph = random_array((15, 40), density=0.1, format="csr", dtype=np.float32, random_state=0)
    sums = np.zeros((15, 30), np.float32)
    offsets = graph.indptr.astype(np.int64)
    add_neighbor_codes(offsets, graph.indices.astype(np.int32), graph.data, codes.atoms, codes.values, sums)
    np.testing.assert_allclose(sums, graph @ codes.to_dense(30, float), atol=1e-6)
