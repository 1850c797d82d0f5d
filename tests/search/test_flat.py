"""The exhaustive search against distances in float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from support.vectors import compute_exact_distances, generate_low_rank_vectors

import streamhash as sh

METRICS = ["l2", "cosine", "ip"]


def create_index(directory, vectors, metric):
    index = sh.create(directory / "index", dimension=vectors.shape[1], metric=metric)
    with index.writer() as writer:
        writer.add(vectors)
    return index


def assert_hits_are_exact(hits, exact_distances, atol):
    expected = np.sort(exact_distances, axis=1)[:, : hits.ids.shape[1]]
    np.testing.assert_allclose(hits.distances, expected, rtol=1e-5, atol=atol)
    np.testing.assert_allclose(
        np.take_along_axis(exact_distances, hits.ids, 1), expected, rtol=1e-5, atol=atol
    )


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    row_count=st.integers(1, 150),
    dimension=st.integers(1, 70),
    k=st.integers(1, 200),
    metric=st.sampled_from(METRICS),
    dtype=st.sampled_from([np.float32, np.float16, bfloat16, np.uint8, np.int8, np.uint16, np.int16]),
    query_count=st.sampled_from([1, 2, 7]),
    uses_filter=st.booleans(),
)
def test_search_matches_brute_force(
    tmp_path_factory, row_count, dimension, k, metric, dtype, query_count, uses_filter
):
    random = np.random.default_rng(row_count)
    if np.issubdtype(dtype, np.integer):
        vectors = random.integers(
            np.iinfo(dtype).min, np.iinfo(dtype).max, (row_count, dimension), dtype, True
        )
    else:
        vectors = (
            random.normal(size=(row_count, dimension)) * 10.0 ** random.integers(-7, 3, dimension)
        ).astype(dtype)
    magnitude = np.abs(vectors.astype(np.float64)).max() + 1e-9
    queries = random.normal(0, magnitude, (query_count, dimension)).astype(np.float32)
    index = create_index(tmp_path_factory.mktemp("flat"), vectors, metric)
    exact_distances = compute_exact_distances(queries, vectors, metric)
    exact_distances[:, 1::3] = np.inf
    selected_ids = np.flatnonzero(np.arange(row_count) % 3 != 1)
    if not uses_filter:
        with index.writer() as writer:
            writer.delete(range(1, row_count, 3))

    for _ in range(2):  # the second search for one query takes the low-overhead path
        hits = index.search(queries, k, ids=selected_ids if uses_filter else None)
        assert hits.ids.shape == (query_count, min(k, len(selected_ids)))
        assert_hits_are_exact(hits, exact_distances, 1e-6 * (1 + (metric == "ip") * dimension * magnitude**2))


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    dimension=st.sampled_from([1, 7, 33, 3000]),
    scale=st.sampled_from([1e-25, 1e-18, 1e-15, 1, 1e12]),
    distribution=st.sampled_from(["normal", "bytes", "sparse", "distant clusters", "equal magnitudes"]),
    metric=st.sampled_from(METRICS),
)
def test_int16_prefilter_drops_no_hit(tmp_path_factory, dimension, scale, distribution, metric):
    random = np.random.default_rng(dimension)
    noise = random.normal(size=(221, dimension))
    vectors = {
        "normal": scale * noise,
        "bytes": random.integers(0, 3, noise.shape) * 127,
        "sparse": scale * noise * (random.random(noise.shape) < 2 / dimension),
        "distant clusters": scale * (np.sign(noise[:, :1]) + 1e-4 * noise),
        "equal magnitudes": scale * np.sign(noise),
    }[distribution].astype(np.float32)
    index = create_index(tmp_path_factory.mktemp("prefilter"), vectors[:201], metric)
    queries = vectors[190:]

    prefiltered = index.search(queries, 5, ids=range(200))
    direct = [index.search(query, 5, ids=range(200)) for query in queries]

    assert all(hits.statistics.rows_rescored == 200 for hits in direct)
    np.testing.assert_array_equal(prefiltered.distances, [hits.distances[0] for hits in direct])
    np.testing.assert_array_equal(prefiltered.ids, [hits.ids[0] for hits in direct])


@pytest.mark.parametrize("metric", ["l2", "cosine"])
@pytest.mark.parametrize("scale", [1e-36, 1e-25, 1e-21, 1e13])
def test_search_is_exact_at_extreme_magnitudes(tmp_path, scale, metric):
    vectors = generate_low_rank_vectors(300) * np.float32(scale)
    index = create_index(tmp_path, vectors, metric)

    hits = index.search(vectors[:8], 5)

    assert hits.ids[:, 0].tolist() == list(range(8))
    assert_hits_are_exact(
        hits, compute_exact_distances(vectors[:8], vectors, metric), 0 if metric == "l2" else 1e-6
    )


def test_zero_vectors_are_at_cosine_distance_1_from_everything(tmp_path):
    vectors = generate_low_rank_vectors(100)
    vectors[[7, 8]] = 0
    index = create_index(tmp_path, vectors, "cosine")

    assert (index.search(vectors[:20], ids=[7]).distances == 1).all()
    assert (index.search(vectors[7], k=100).distances == 1).all()
    assert (index.search_ids([8], k=100).distances == 1).all()


def test_threads_share_an_exhaustive_search(tmp_path, monkeypatch):
    monkeypatch.setattr("streamhash.search.flat._MAX_TASK_VALUES", 1)
    vectors, queries = generate_low_rank_vectors(9000), generate_low_rank_vectors(300, seed=1)
    index = create_index(tmp_path, vectors, "l2")

    hits = index.search(queries, ids=range(8000), threads=4)

    assert_hits_are_exact(hits, compute_exact_distances(queries, vectors[:8000]), 0)
    assert hits.statistics.rows_scanned == 300 * 8000
