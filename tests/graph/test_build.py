import pickle

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import streamhash as sh
from streamhash.graph import build

DISTRIBUTIONS = ["normal", "offset", "tiny", "copies", "integer", "sparse", "skewed"]


def validate_and_compute_recall(vectors, graph, metric="euclidean", step=1):
    """Validate the order and distances of every `step`-th row, and return the recall of those rows."""
    neighbors, distances = (array[::step] for array in graph)
    row_indices = np.arange(len(vectors))[::step]
    vectors = vectors.astype(np.float32).astype(np.float64)
    exact = cdist(vectors[row_indices], vectors, metric)
    exact[np.arange(len(row_indices)), row_indices] = np.inf
    tolerance = 1e-6 if metric == "cosine" else 0
    found = np.take_along_axis(exact, neighbors, axis=1)
    np.testing.assert_allclose(distances, found, rtol=1e-5, atol=tolerance)
    assert (np.diff(distances, axis=1) >= 0).all()
    assert (np.diff(np.sort(neighbors, axis=1), axis=1) > 0).all()
    last_rank = neighbors.shape[1] - 1
    kth_distances = np.partition(exact, last_rank, axis=1)[:, last_rank, None]
    return (found <= kth_distances * (1 + 1e-5) + tolerance).mean()


def generate_vectors(distribution, row_count, dimension):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(row_count, dimension))
    match distribution:
        case "offset":
            return noise + 1e5
        case "tiny":
            return noise * 1e-25
        case "copies":
            return np.where(rng.random((row_count, 1)) < 0.6, 0, noise)
        case "integer":
            return rng.integers(0, 3, (row_count, dimension), np.uint8)
        case "sparse":
            return np.abs(noise) * (rng.random(noise.shape) < 0.05)
        case "skewed":  # sorted by cluster, with most rows in one very tight cluster
            clusters = np.sort(rng.zipf(2.5, row_count) % 20)
            scales = np.where(clusters == 1, 1e-3, 1)[:, None]
            return rng.normal(size=(20, dimension))[clusters] * 50 + noise * scales
    return noise


@pytest.fixture
def approximate_search(monkeypatch):
    monkeypatch.setattr(build, "_MAX_EXHAUSTIVE_OPERATIONS", 0)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    st.sampled_from(DISTRIBUTIONS),
    st.integers(2, 900),
    st.integers(1, 150),
    st.sampled_from([1, 10, 40, 10**6]),
)
def test_knn_graph_is_exact_on_small_inputs(distribution, row_count, dimension, k):
    vectors = generate_vectors(distribution, row_count, dimension)
    graph = sh.knn_graph(vectors, k)
    assert graph.neighbours.shape == graph.distances.shape == (row_count, min(k, row_count - 1))
    assert validate_and_compute_recall(vectors, graph) == graph.recall == 1


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_knn_graph_reaches_the_recall_that_it_reports(distribution, approximate_search):
    vectors = generate_vectors(distribution, 12_000, 24)
    graph = sh.knn_graph(vectors)
    measured = validate_and_compute_recall(vectors, graph, step=13)
    assert min(measured, graph.recall) >= 0.89
    assert abs(measured - graph.recall) < 0.03


@pytest.mark.parametrize(("k", "recall"), [(10, 0.6), (10, 0.98), (1, 0.9), (50, 0.9)])
def test_knn_graph_meets_target_recall(k, recall, approximate_search):
    vectors = generate_vectors("normal", 12_000, 10)
    graph = sh.knn_graph(vectors, k, recall=recall)
    assert recall - 0.01 <= validate_and_compute_recall(vectors, graph, step=20) < min(1, recall + 0.25)


def test_knn_graph_with_recall_1_is_exhaustive(approximate_search):
    vectors = generate_vectors("normal", 9000, 10)
    assert validate_and_compute_recall(vectors, sh.knn_graph(vectors, recall=1), step=20) == 1


def test_knn_graph_reports_cosine_distances():
    vectors = generate_vectors("normal", 700, 9) * np.geomspace(0.01, 100, 700)[:, None]
    assert validate_and_compute_recall(vectors, sh.knn_graph(vectors, 5, metric="cosine"), "cosine") == 1


def test_knn_graph_spills_under_a_small_budget_and_cleans_up(tmp_path, monkeypatch, approximate_search):
    monkeypatch.setenv("STREAMHASH_SCRATCH", str(tmp_path))
    vectors = (generate_vectors("normal", 20_000, 4) @ generate_vectors("normal", 4, 120)).astype(np.float32)
    zarr.create_array(tmp_path / "vectors.zarr", data=vectors, chunks=(777, 50))
    with sh.memory_limit("64MiB"):
        spilled = sh.knn_graph(tmp_path / "vectors.zarr", 3)
    np.testing.assert_array_equal(spilled.neighbours, sh.knn_graph(vectors, 3).neighbours)
    assert [list(directory.iterdir()) for directory in tmp_path.glob("streamhash-*")] == [[]]


def test_knn_graph_on_a_cluster_matches_threads(approximate_search, local_cluster):
    vectors = generate_vectors("normal", 9000, 8)
    with local_cluster(1, threads=2) as cluster, cluster.get_client() as client:
        graph = sh.knn_graph(vectors, client=client)
    np.testing.assert_array_equal(graph.neighbours, sh.knn_graph(vectors).neighbours)


def test_knn_graph_of_an_index_uses_its_metric_and_live_rows(tmp_path):
    vectors = generate_vectors("normal", 300, 12)
    index = sh.build(tmp_path / "index", vectors, ids=np.arange(300) * 2, metric="cosine")
    with index.writer() as writer:
        writer.delete([0, 2])
    graph = sh.knn_graph(index, 4, where="id < 400")
    assert graph.ids.tolist() == list(range(4, 400, 2))
    assert validate_and_compute_recall(vectors[2:200], graph, "cosine") == 1


def test_knn_graph_refuses_an_index_of_codes(tmp_path):
    with pytest.raises(sh.InputError, match="only codes"):
        sh.knn_graph(sh.create(tmp_path / "index", bits=64))


def test_knn_graph_of_one_row_has_no_neighbors():
    assert sh.knn_graph(np.ones((1, 3))).neighbours.shape == (1, 0)


def test_knn_graph_survives_pickling():
    assert pickle.loads(pickle.dumps(sh.knn_graph(np.eye(3)))).recall == 1


@pytest.mark.parametrize(
    "options",
    [
        {"k": 0},
        {"k": 1.5},
        {"recall": 0},
        {"metric": "l1"},
        {"metric": "ip"},
        {"seed": -1},
        {"where": "id > 1"},
    ],
)
def test_knn_graph_names_an_invalid_argument(options):
    with pytest.raises(sh.InputError, match=next(iter(options))):
        sh.knn_graph(np.eye(4), **options)


def test_knn_graph_names_an_invalid_row():
    vectors = generate_vectors("normal", 6000, 4)
    vectors[5432, 1] = np.nan
    with pytest.raises(sh.InputError, match="row 5432"):
        sh.knn_graph(vectors)
