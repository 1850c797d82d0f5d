import numpy as np
import pytest
from scipy import linalg
from scipy.sparse import csr_array
from scipy.special import softmax
from support.training import compute_hamming_distances, generate_clusters, generate_paired_views

import streamhash as sh
from streamhash.graph.laplacian import Laplacian
from streamhash.training.mesh import fit as mesh_fit
from streamhash.training.mesh import manifold, propagation


def build_graph(vectors):
    """Return a Laplacian with random weights, and its dense adjacency matrix."""
    neighbors, _ = sh.knn_graph(vectors, 8)
    weights = np.random.default_rng(0).uniform(0.1, 1, neighbors.shape)
    adjacency = np.zeros((len(vectors),) * 2)
    np.put_along_axis(adjacency, neighbors, weights, axis=1)
    return Laplacian.from_neighbors([(neighbors, weights)]), adjacency + adjacency.T


def predict_classes(model, views, class_count):
    class_codes = model.encode({}, np.arange(class_count))
    return compute_hamming_distances(model.encode(views), class_codes).argmin(axis=1)


def generate_rings():
    """Return two concentric rings, and labels for the rows in one sector only."""
    rng = np.random.default_rng(0)
    classes = np.arange(600) % 2
    angles = rng.uniform(0, 2 * np.pi, 600)
    points = (1 + classes[:, None]) * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    labels = [label if angle < 1.5 else None for label, angle in zip(classes, angles, strict=True)]
    return points + 0.03 * rng.normal(size=(600, 2)), classes, labels


def test_propagation_matches_a_dense_solution_across_column_blocks(monkeypatch):
    monkeypatch.setattr(propagation, "_TOLERANCE", 1e-6)
    graph, adjacency = build_graph(np.random.default_rng(0).normal(size=(200, 4)))
    degrees = np.diag(adjacency.sum(axis=1))
    sources = np.zeros((200, 20))
    sources[:20] = np.eye(20) - 1 / 20
    potentials = np.linalg.solve(1.01 * degrees - adjacency, sources)[20:]
    logits = 6 * potentials / np.linalg.norm(potentials, axis=1, keepdims=True)
    logits[logits < np.sort(logits, axis=1)[:, -4, None]] = -np.inf

    label_weights = csr_array(np.eye(20, dtype=np.float32))
    actual = propagation.propagate_labels(graph, np.arange(20), label_weights, np.arange(20, 200))

    np.testing.assert_allclose(actual.toarray(), softmax(logits, axis=1), atol=2e-3)


def test_component_without_labels_gets_no_class():
    vectors = np.random.default_rng(0).normal(size=(60, 3)) + 100 * (np.arange(60) >= 30)[:, None]
    label_weights = csr_array(np.eye(2, dtype=np.float32))
    actual = propagation.propagate_labels(
        build_graph(vectors)[0], np.arange(2), label_weights, np.arange(2, 60)
    )
    np.testing.assert_allclose(actual.sum(axis=1), np.arange(2, 60) < 30, atol=1e-6)


@pytest.mark.parametrize("noise", [0.1, 2])
def test_eigenvectors_match_a_dense_solver(noise):
    graph, adjacency = build_graph(generate_clusters(400, 6, noise)[0])
    degrees = np.diag(adjacency.sum(axis=1))

    eigenvalues, eigenvectors = manifold.compute_eigenvectors(graph, 16, np.random.default_rng(0))

    np.testing.assert_allclose(eigenvalues, linalg.eigvalsh(degrees - adjacency, degrees)[1:17], atol=1e-4)
    np.testing.assert_allclose(eigenvectors.T @ degrees @ eigenvectors, np.eye(16), atol=1e-3)


def test_labels_propagate_around_rings():
    points, classes, labels = generate_rings()
    assert (predict_classes(sh.fit_mesh(points, labels), points, 2) == classes).mean() > 0.99


def test_graph_improves_accuracy_beside_a_noise_view():
    points, classes, labels = generate_rings()
    views = {"rings": points, "noise": np.random.default_rng(1).normal(size=(600, 5))}
    with_graph, without_graph = (
        (
            predict_classes(sh.fit_mesh(views, labels, settings=sh.MeshSettings(neighbours=k)), views, 2)
            == classes
        )
        for k in (10, 0)
    )
    assert with_graph.mean() > without_graph.mean() + 0.05


def test_manifold_coordinates_compensate_for_a_wrong_label(tmp_path, monkeypatch):
    vectors, classes = generate_clusters(600, noise=1.0, class_count=6)
    labels = [None] * len(classes)
    for label in range(6):  # the only example of class 0 is a row of class 1
        labels[np.flatnonzero(classes == (label or 1))[label]] = label

    def measure_map(name):
        index = sh.build(tmp_path / name, vectors, model=sh.fit_mesh(vectors, labels))
        return sh.evaluate(index, vectors[:100], classes[:100], row_labels=classes).hamming.map

    with_manifold = measure_map("with")
    monkeypatch.setattr(manifold, "_MIN_WEIGHT", np.inf)
    assert with_manifold > measure_map("without") + 0.05


def test_fit_on_a_sample_of_pseudo_labels_is_accurate(monkeypatch):
    monkeypatch.setattr(mesh_fit, "_MAX_PSEUDO_LABELED_ROWS", 150)
    views, classes = generate_paired_views(600, 0)
    model = sh.fit_mesh(views, [label if row < 15 else None for row, label in enumerate(classes)])
    assert (predict_classes(model, {"text": views["text"]}, 5) == classes).mean() > 0.97


def test_misleading_graph_is_ignored_when_labels_are_many():
    vectors = np.random.default_rng(0).normal(size=(1500, 60)) * np.linspace(1, 2, 60)
    classes = (vectors[:, 0] > 0).astype(int)  # the weakest direction, which neighbors do not share
    labels = [label if row < 500 else None for row, label in enumerate(classes)]
    model = sh.fit_mesh(vectors, labels, settings=sh.MeshSettings(anchors=300))
    assert (predict_classes(model, vectors[500:], 2) == classes[500:]).mean() > 0.87
