import numpy as np
import pytest
import zarr
from support.training import compute_nearest_code_accuracy, generate_clusters, insert_markers, unpack_codes

import streamhash as sh
from streamhash.graph.laplacian import Laplacian
from streamhash.runtime.scratch import open_scratch
from streamhash.training.ksph import solver
from streamhash.training.ksph.dictionary import initialize_atoms

VECTORS, CLASSES = generate_clusters(500)


def encode_bits(model, vectors):
    return unpack_codes(model.encode(vectors), model.bits).astype(bool)


@pytest.fixture(scope="module")
def model():
    return sh.fit_ksph(VECTORS, 44)


@pytest.mark.parametrize(
    ("vectors", "options"),
    [
        (VECTORS, {"kernel": "linear"}),
        (np.exp(VECTORS), {"kernel": "chi2"}),
        (np.exp(VECTORS), {"metric": "ip"}),
        (VECTORS, {"graph_weight": 0}),
        (VECTORS, {"metric": "cosine", "active": 8}),
        (VECTORS + 1e5, {}),
        (VECTORS * 1e-28, {}),
        (VECTORS[:, :2], {}),
        (VECTORS[:32], {}),
        (generate_clusters(500, noise=0.01)[0], {}),
    ],
)
def test_fit_converges_to_sparse_codes_that_use_every_atom(vectors, options):
    model = sh.fit_ksph(vectors, 32, **options)
    bits = encode_bits(model, vectors)
    assert len(model.objective) >= 4  # an increase would have ended the fit
    assert (np.diff(model.objective) <= 0).all()
    assert np.linalg.norm(model.atoms, axis=1).max() <= 1 + 1e-6
    assert bits.any(axis=0).all()
    assert bits.any(axis=1).all()
    assert bits.sum(axis=1).mean() == pytest.approx(options.get("active", 3), rel=0.1)
    np.testing.assert_array_equal([model.encode(row)[0] for row in vectors[:30]], model.encode(vectors)[:30])


@pytest.mark.parametrize("marker", [-9999, 1e14])
@pytest.mark.filterwarnings("error")
def test_fit_is_robust_to_missing_value_markers(marker):
    codes = sh.fit_ksph(insert_markers(VECTORS, marker, step=20), 32).encode(VECTORS)
    assert compute_nearest_code_accuracy(codes[:400], CLASSES[:400], codes[400:], CLASSES[400:]) > 0.97


def test_recorded_objective_matches_the_dense_formula(monkeypatch):
    codes = np.zeros((300, 16))
    sum_neighbor_regression = solver._sum_neighbor_regression

    def record_codes(embedded, stored, *arguments):
        np.add.at(codes, (np.arange(300)[:, None], stored.atoms.array), stored.values.array)
        return sum_neighbor_regression(embedded, stored, *arguments)

    monkeypatch.setattr(solver, "_sum_neighbor_regression", record_codes)
    vectors = VECTORS[:300] / np.linalg.norm(VECTORS[:300], axis=1, keepdims=True)
    neighbors, _ = sh.knn_graph(vectors, 5)
    graph = Laplacian.from_neighbors([(neighbors, np.full((300, 5), 0.1))])
    with open_scratch("test") as scratch:
        embedded = scratch.create_array(vectors.shape, np.float32)
        embedded[:] = vectors
        dictionary = solver.learn_dictionary(embedded, vectors, graph, 1.5, 16, 3, 0, scratch)

    _, penalty = initialize_atoms(vectors, 16, 3, 0)
    expected = np.square(vectors - codes @ dictionary.atoms).sum() + penalty * codes.sum()
    expected += 1.5 * 0.1 * np.square(codes[:, None] - codes[neighbors]).sum()
    assert dictionary.objective[-1] == pytest.approx(expected / 300, rel=1e-5)


def test_coefficients_of_new_rows_meet_the_optimality_conditions(model):
    vectors = VECTORS[:200] + np.float32(0.1)
    embedded = model.embedding(vectors)
    coefficients = model.coefficients(vectors)
    slopes = (embedded - coefficients @ model.atoms) @ model.atoms.T - model.penalty / 2
    slopes += model.graph_weight * (
        embedded @ model.neighbor_weights + model.neighbor_intercept - coefficients
    )
    assert slopes.max() < 1e-4
    assert np.abs(slopes[coefficients > 1e-20]).max() < 1e-4
    np.testing.assert_array_equal(coefficients > 0, encode_bits(model, vectors))


def test_graph_term_makes_neighbors_share_bits(model):
    neighbors, _ = sh.knn_graph(VECTORS)

    def compute_jaccard_index(model):
        bits = encode_bits(model, VECTORS)
        return ((bits[:, None] & bits[neighbors]).sum(2) / (bits[:, None] | bits[neighbors]).sum(2)).mean()

    assert compute_jaccard_index(model) > compute_jaccard_index(sh.fit_ksph(VECTORS, 44, graph_weight=0))


def test_fit_is_independent_of_chunks(model, tmp_path):
    zarr.create_array(tmp_path / "vectors.zarr", data=VECTORS, chunks=(97, 7))
    chunked_model = sh.fit_ksph(tmp_path / "vectors.zarr", 44)
    assert chunked_model.objective == model.objective
    np.testing.assert_array_equal(chunked_model.encode(VECTORS), model.encode(VECTORS))


@pytest.mark.parametrize("vectors", [np.zeros((40, 3)), np.eye(2)[np.arange(40) % 2], np.ones((1, 5))])
def test_degenerate_rows_get_a_bit_and_finite_weights(vectors):
    model = sh.fit_ksph(vectors, min(8, len(vectors)))
    assert encode_bits(model, np.vstack([vectors, vectors + 1e9])).any(axis=1).all()
    weights = model.compute_query_weights({"features": vectors})
    np.testing.assert_allclose(np.linalg.norm(weights, axis=1), 1, rtol=1e-5)


def test_search_by_code_ranks_by_the_cosine_of_weights_and_codes(model, tmp_path):
    queries = VECTORS[:50]
    weights = model.compute_query_weights({"features": queries})
    bits = encode_bits(model, VECTORS)
    expected = 1 - weights @ (bits / np.sqrt(bits.sum(axis=1, keepdims=True))).T

    hits = sh.build(tmp_path / "index", VECTORS, model=model).search(queries, 20, rescore=False)

    assert np.count_nonzero(weights, axis=1).max() <= model.active + 4
    np.testing.assert_allclose(hits.distances, np.sort(expected, axis=1)[:, :20], atol=1e-5)
    assert (CLASSES[hits.ids] == CLASSES[:50, None]).mean() > 0.98


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        (VECTORS[:63], {}, "63 rows, fewer than the 64 atoms"),
        (np.abs(VECTORS) * np.where(np.arange(500) == 412, -1, 1)[:, None], {"kernel": "chi2"}, "row 412"),
        (VECTORS, {"kernel": "cubic"}, "kernel"),
        (VECTORS, {"active": 65}, "active"),
        (VECTORS, {"graph_weight": float("nan")}, "graph_weight"),
        ({"image": VECTORS, "text": VECTORS}, {}, "one view"),
    ],
)
def test_invalid_arguments_raise_input_error(features, options, message):
    with pytest.raises(sh.InputError, match=message):
        sh.fit_ksph(features, **options)
