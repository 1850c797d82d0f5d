"""The MESH solver against dense, literal versions of the paper's equations."""

import numpy as np
import pytest
from scipy.linalg import solve_sylvester
from scipy.spatial.distance import cdist

import streamhash as sh
from streamhash.training.mesh import blocks
from streamhash.training.mesh import fit as mesh_fit
from streamhash.training.mesh.solver import learn_codes


def generate_problem(is_multi_label):
    rng = np.random.default_rng(0)
    labels = np.eye(4)[np.arange(90) % 4]
    if is_multi_label:
        labels = np.maximum(labels, rng.random(labels.shape) < 0.15)
    views = {
        name: (labels @ rng.normal(size=(4, dimension)) + rng.normal(size=(90, dimension))).astype(np.float32)
        for name, dimension in (("image", 12), ("text", 7))
    }
    return views, labels, rng.normal(size=(4, 6)).astype(np.float32).astype(float)


def compute_dense_lle_graph(vectors, k):
    graph = np.zeros((len(vectors),) * 2)
    for row, neighbors in enumerate(cdist(vectors, vectors).argsort(axis=1)[:, 1 : k + 1]):
        differences = vectors[neighbors] - vectors[row].astype(float)
        gram = differences @ differences.T
        weights = np.linalg.solve(gram + 1e-3 * np.trace(gram) * np.eye(k), np.ones(k))
        graph[row, neighbors] = np.abs(weights / weights.sum())
    return graph + graph.T


def run_dense_algorithm(views, labels, class_vectors, codes, settings):
    """Run Algorithm 1 in the paper's notation. Return B, R V, M'A and the objective, with samples as rows."""
    alpha, beta, shrinkage = settings.alpha, settings.beta, settings.shrinkage
    a = class_vectors.T @ labels.T / labels.sum(axis=1)
    w = 1 - cdist(a.T, a.T, "cosine") / 2
    w += sum(compute_dense_lle_graph(vectors, settings.neighbours) for vectors in views.values())
    laplacian = np.diag(w.sum(axis=0)) - w
    b = codes.T.astype(float)
    r = np.eye(len(b))
    objective = []
    for _ in range(settings.iterations):
        m = beta * np.linalg.solve(beta * a @ a.T + shrinkage * np.eye(len(a)), a @ b.T)
        v = solve_sylvester(alpha * r.T @ r, laplacian, alpha * r.T @ b)
        left, _, right = np.linalg.svd(b @ v.T)
        r = left @ right
        b = np.sign(alpha * r @ v + beta * m.T @ a)
        squared_norms = [np.square(term).sum() for term in (b - r @ v, b - m.T @ a, m)]
        objective.append(np.trace(v @ laplacian @ v.T) + np.dot((alpha, beta, shrinkage), squared_norms))
    return b.T, (r @ v).T, (m.T @ a).T, objective


@pytest.fixture
def solver_calls(monkeypatch):
    """Records the initial codes and the result of each call of the solver."""
    calls = []

    def record_call(codes, *arguments):
        calls.append((codes.copy(), learn_codes(codes, *arguments)))
        return calls[-1][1]

    monkeypatch.setattr(mesh_fit, "learn_codes", record_call)
    return calls


@pytest.mark.parametrize("is_multi_label", [False, True])
@pytest.mark.parametrize("changes", [{}, {"alpha": 30.0, "beta": 20.0, "shrinkage": 5.0}])
def test_paper_settings_match_a_dense_sylvester_solution(is_multi_label, changes, solver_calls, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ROW_COUNT", 32)
    views, labels, class_vectors = generate_problem(is_multi_label)
    settings = sh.MeshSettings.paper(**changes)

    sh.fit_mesh(views, labels, class_vectors, bits=20, settings=settings)

    ((initial_codes, actual),) = solver_calls
    codes, embedding, class_codes, objective = run_dense_algorithm(
        views, labels, class_vectors, initial_codes, settings
    )
    np.testing.assert_array_equal(actual.codes, codes)
    np.testing.assert_allclose(actual.read_embedding(slice(None)) @ actual.rotation, embedding, atol=1e-3)
    np.testing.assert_allclose(
        labels / labels.sum(axis=1)[:, None] @ actual.codewords, class_codes, atol=1e-4
    )
    np.testing.assert_allclose(actual.objective, objective, rtol=1e-3)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_paper_settings_encode_by_equations_20_and_21(kernel, solver_calls):
    views, labels, class_vectors = generate_problem(is_multi_label=False)
    model = sh.fit_mesh(views, labels, class_vectors, bits=16, settings=sh.MeshSettings.paper(kernel=kernel))
    codes = solver_calls[0][1].codes
    features = views["image"].astype(float)
    if kernel == "rbf":
        squared_distances = cdist(features, features, "sqeuclidean")
        features = np.exp(-squared_distances / squared_distances.mean())
    features -= features.mean(axis=0)
    expected = features @ np.linalg.solve(
        features.T @ features + np.eye(features.shape[1]), features.T @ codes
    )
    is_unambiguous = np.abs(expected) > 1e-3

    actual = np.unpackbits(model.encode({"image": views["image"]}), axis=1)

    assert is_unambiguous.mean() > 0.5
    np.testing.assert_array_equal(actual[is_unambiguous], expected[is_unambiguous] > 0)
    np.testing.assert_array_equal(model.encode(views, labels), np.packbits(codes > 0, axis=1))


@pytest.mark.parametrize("is_multi_label", [False, True])
def test_default_objective_never_increases(is_multi_label):
    objective = sh.fit_mesh(*generate_problem(is_multi_label), settings=sh.MeshSettings(alpha=0.2)).objective
    assert len(objective) >= 2
    assert (np.diff(objective) <= 1e-5 * objective[0]).all()
