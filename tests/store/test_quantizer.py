import numpy as np
import pytest
from scipy.spatial.distance import cdist

import streamhash as sh

LLOYD_MAX_DISTORTION = {1: 0.3634, 2: 0.1175, 3: 0.03454, 4: 0.009497, 6: 0.000640, 8: 0.0000412}


def generate_vectors(row_count, dimension=96, seed=0):
    """Low-rank, heavy-tailed rows whose columns differ in scale."""
    basis = np.random.default_rng(dimension).normal(size=(12, dimension)) * np.geomspace(3, 0.3, dimension)
    random = np.random.default_rng(seed)
    return (random.laplace(size=(row_count, 12)) @ basis + random.normal(size=(row_count, dimension))).astype(
        "f4"
    )


def build_index(path, vectors, vector_bits, metric="l2"):
    index = sh.create(path, dimension=vectors.shape[1], metric=metric, vector_bits=vector_bits)
    with index.writer() as writer:
        writer.add(vectors)
    return index


def read_vectors(index):
    return index.snapshot.read_vectors(np.concatenate(list(index.snapshot.iter_live_addresses())))


def compute_relative_error(actual, expected):
    expected = expected.astype(np.float64)
    return np.square(actual - expected).sum() / np.square(expected - expected.mean(axis=0)).sum()


@pytest.mark.parametrize(("vector_bits", "distortion"), LLOYD_MAX_DISTORTION.items())
def test_error_is_near_the_optimum_of_a_scalar_quantizer(tmp_path, vector_bits, distortion):
    vectors = generate_vectors(200, dimension=128)
    index = build_index(tmp_path, vectors, vector_bits)

    # The unbiased scale raises the error from D to D / (1 - D).
    assert compute_relative_error(read_vectors(index), vectors) < 1.25 * distortion / (1 - distortion)
    assert index.snapshot.shards[0].file.size < 200 * (16 * vector_bits + 12) + 1000


@pytest.mark.parametrize(("dimension", "scale"), [(1, 1), (33, 1e-25), (100, 1e12), (384, 1)])
@pytest.mark.parametrize("metric", ["l2", "cosine", "ip"])
def test_any_dimension_and_scale_is_reconstructed(tmp_path, dimension, scale, metric):
    vectors = generate_vectors(50, dimension) * np.float32(scale)
    assert compute_relative_error(read_vectors(build_index(tmp_path, vectors, 8, metric)), vectors) < 1e-4


def test_a_zero_vector_stays_zero_under_cosine(tmp_path):
    vectors = generate_vectors(20)
    vectors[3] = 0
    assert not read_vectors(build_index(tmp_path, vectors, 4, "cosine"))[3].any()


def test_merges_and_refits_never_requantize(tmp_path):
    index = build_index(tmp_path, generate_vectors(300), 3)
    expected = read_vectors(index)

    with index.writer() as writer:
        writer.add(generate_vectors(2000, seed=1) + 100)
        writer.compact()
    sh.refit(index, bits=8)

    assert read_vectors(index)[:300].tobytes() == expected.tobytes()


def test_drifted_rows_get_new_centroids(tmp_path):
    index = build_index(tmp_path, generate_vectors(3000), 4)
    drifted = generate_vectors(1500, seed=1) + 1000

    with index.writer() as writer:
        writer.add(drifted)

    assert compute_relative_error(read_vectors(index)[3000:], drifted) < 0.012


@pytest.mark.parametrize(("vector_bits", "metric"), [(2, "l2"), (4, "cosine"), (4, "ip"), (6, "l2")])
def test_search_reaches_the_reported_ceiling_and_refuses_more(tmp_path, vector_bits, metric):
    vectors = generate_vectors(4000)
    queries = generate_vectors(500, seed=1)
    index = build_index(tmp_path, vectors, vector_bits, metric)
    max_recall = index.info()["max_recall"]
    distances = (
        -queries @ vectors.T if metric == "ip" else cdist(queries, vectors, metric.replace("l2", "euclidean"))
    )

    hit_distances = np.take_along_axis(distances, index.search(queries, recall=max_recall).ids, axis=1)

    recall = (hit_distances <= np.sort(distances)[:, 9:10]).mean()
    assert max_recall <= recall <= max_recall + (1 - max_recall) / 2
    for query in (queries, queries[0], queries[0]):
        with pytest.raises(sh.InputError, match=f"above {max_recall}.*more vector_bits"):
            index.search(query, recall=max_recall + 0.001)
