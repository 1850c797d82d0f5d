import dask.array as da
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from support.training import compute_hamming_distances, insert_markers
from threadpoolctl import threadpool_info, threadpool_limits

import streamhash as sh
from streamhash.training import itq, sampling


def generate_vectors(row_count=1000, dimension=24):
    rng = np.random.default_rng(0)
    low_rank = rng.normal(size=(row_count, 12)) @ rng.normal(size=(12, dimension))
    return low_rank + 0.05 * rng.normal(size=(row_count, dimension))


def compute_code_recall(codes, vectors):
    """Return the fraction of nearest neighbors that are among the 20 nearest codes."""
    nearest = cdist(vectors[:100], vectors).argsort(axis=1)[:, 1:2]
    return (
        (compute_hamming_distances(codes[:100], codes).argsort(axis=1)[:, :20] == nearest).any(axis=1).mean()
    )


@pytest.mark.parametrize(("dimension", "bits"), [(24, 64), (24, 300), (100, 256), (1500, 256)])
def test_codes_preserve_neighbors(dimension, bits):
    vectors = generate_vectors(dimension=dimension)
    model = sh.fit_itq(vectors, None if bits % 64 == 0 else bits)
    assert model.bits == bits
    assert compute_code_recall(model.encode(vectors), vectors) > 0.8


@pytest.mark.parametrize(
    "transform",
    [
        lambda vectors: vectors + 1e5,
        lambda vectors: vectors * 1e-30,
        lambda vectors: vectors * 1e12,
        insert_markers,
        lambda vectors: insert_markers(vectors, 1e14, step=15),
    ],
    ids=["offset", "tiny", "huge", "markers", "outliers"],
)
@pytest.mark.filterwarnings("error")
def test_recall_is_robust_to_scale_offset_and_outliers(transform):
    vectors = np.column_stack([generate_vectors(), np.ones(1000)])
    transformed = transform(vectors)
    is_inlier = np.arange(1000) % 5 > 0
    codes = sh.fit_itq(transformed, 128).encode(transformed[is_inlier])
    assert compute_code_recall(codes, vectors[is_inlier]) > 0.85


def test_cosine_codes_ignore_norms():
    vectors = generate_vectors()
    scaled = vectors * 2.0 ** np.random.default_rng(0).integers(-9, 9, (len(vectors), 1))
    expected = sh.fit_itq(vectors, metric="cosine").encode(vectors)
    np.testing.assert_array_equal(sh.fit_itq(scaled, metric="cosine").encode(scaled), expected)


@pytest.mark.parametrize("metric", ["l2", "cosine", "ip"])
@pytest.mark.parametrize("training_vectors", [generate_vectors(1), generate_vectors(3), np.zeros((5, 24))])
def test_model_of_few_rows_separates_new_rows(training_vectors, metric):
    codes = sh.fit_itq(training_vectors, 64, metric).encode(generate_vectors(100))
    assert len(np.unique(codes, axis=0)) > 95


def test_fit_is_independent_of_chunks(monkeypatch):
    vectors = generate_vectors()
    expected = sh.fit_itq(vectors)
    monkeypatch.setattr(sampling, "get_block_row_count", lambda _: 50)
    actual = sh.fit_itq(da.from_array(vectors, chunks=(333, 7)))
    np.testing.assert_allclose(actual.projection, expected.projection, atol=1e-6)


@pytest.mark.parametrize("scale", [1, 1e-28])
def test_code_on_a_bit_boundary_is_independent_of_the_batch(scale):
    vectors = scale * generate_vectors(100)
    model = sh.fit_itq(vectors, 1000)
    normal = model.projection[:, 0] / np.linalg.norm(model.projection[:, 0])
    on_boundary = vectors - np.outer((vectors - model.mean) @ normal, normal)
    np.testing.assert_array_equal(model.encode(on_boundary), [model.encode(row)[0] for row in on_boundary])


def test_invalid_row_outside_the_sample_is_reported(monkeypatch):
    monkeypatch.setattr(itq, "_MAX_SAMPLE_ROWS", 3)
    vectors = generate_vectors()
    vectors[999, 3] = np.nan
    with pytest.raises(sh.InputError, match="row 999"):
        sh.fit_itq(vectors)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bits": 0}, "bits"),
        ({"bits": 4097}, "bits"),
        ({"metric": "dot"}, "metric"),
        ({"seed": -1}, "seed"),
        ({"features": np.empty((0, 4))}, "no rows"),
        ({"features": {"a": generate_vectors(5), "b": generate_vectors(5)}}, "one view"),
    ],
)
def test_invalid_arguments_raise_input_error(arguments, message):
    with pytest.raises(sh.InputError, match=message):
        sh.fit_itq(**{"features": generate_vectors(5)} | arguments)


def test_fit_limits_blas_threads_and_restores_them(monkeypatch):
    def get_blas_thread_counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    counts_during_fit = set()
    svd = np.linalg.svd

    def record_thread_counts(*arguments, **options):
        counts_during_fit.update(get_blas_thread_counts())
        return svd(*arguments, **options)

    monkeypatch.setattr(np.linalg, "svd", record_thread_counts)
    with threadpool_limits(2, "blas"):
        counts_before = get_blas_thread_counts()
        sh.fit_itq(generate_vectors(50))
        assert (counts_during_fit, get_blas_thread_counts()) == ({1}, counts_before)
