"""The inverted-list search: its recall promise, and its results at the edges."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
from support.vectors import (
    compute_exact_distances,
    compute_recall,
    generate_clustered_vectors,
    generate_low_rank_vectors,
)

import streamhash as sh
from streamhash.search.flat import MAX_FLAT_ROWS

ROW_COUNT = 20_000
MIN_ROW_COUNT = MAX_FLAT_ROWS + 500
QUERY_COUNT = 300
TOLERANCE = 0.01


class Dataset(NamedTuple):
    index: sh.Index
    metric: str
    vectors: np.ndarray
    clusters: np.ndarray
    queries: np.ndarray
    query_clusters: np.ndarray

    def compute_exact_distances(self, queries):
        return compute_exact_distances(queries, self.vectors, self.metric)


def create_index(directory, vectors, metric="l2", labels=None):
    index = sh.create(directory / "index", dimension=vectors.shape[1], metric=metric)
    with index.writer() as writer:
        writer.add(vectors, labels=labels)
    assert index.snapshot.segments
    return index


def generate_queries(family, vectors, queries):
    random = np.random.default_rng(2)
    samples = random.choice(vectors, (10, len(queries)))
    return {
        "plain": queries,
        "mean of 2": samples[:2].mean(axis=0),
        "mean of 10": samples.mean(axis=0),
        "shrunk": queries / 3,
        "enlarged": queries * 3,
        "analogy": samples[0] - samples[1] + samples[2],
        "other modality": queries / 4
        + random.normal(0, 1.5, queries.shape)
        + random.normal(0, 2, queries.shape[1]),
    }[family].astype(np.float32)


@pytest.fixture(scope="module", params=["l2", "cosine", "ip"])
def dataset(request, tmp_path_factory):
    vectors, clusters = generate_clustered_vectors(ROW_COUNT)
    if request.param == "ip":
        vectors *= np.random.default_rng(0).lognormal(0, 0.7, (ROW_COUNT, 1))
    index = create_index(tmp_path_factory.mktemp("ivf"), vectors, request.param, clusters)
    return Dataset(index, request.param, vectors, clusters, *generate_clustered_vectors(QUERY_COUNT, seed=1))


@pytest.mark.parametrize(
    "family", ["plain", "mean of 2", "mean of 10", "shrunk", "enlarged", "analogy", "other modality"]
)
def test_search_meets_target_recall_for_each_query_family(dataset, family):
    queries = generate_queries(family, dataset.vectors, dataset.queries)
    exact_distances = dataset.compute_exact_distances(queries)
    for k in (1, 10, 100):
        assert compute_recall(dataset.index.search(queries, k), exact_distances) >= 0.95 - TOLERANCE


@pytest.mark.parametrize(("k", "recall"), [(10, 0.8), (10, 0.99), (10, 0.999), (37, 0.95), (500, 0.95)])
def test_search_meets_other_targets_with_exact_distances(dataset, k, recall):
    exact_distances = dataset.compute_exact_distances(dataset.queries)

    hits = dataset.index.search(dataset.queries, k, recall=recall)

    assert compute_recall(hits, exact_distances) >= recall
    np.testing.assert_allclose(hits.distances, np.take_along_axis(exact_distances, hits.ids, 1), 1e-5, 1e-6)
    assert (np.diff(hits.distances) >= 0).all()


@pytest.mark.parametrize("labels", [[0], [1, 2, 3], list(range(1, 12))])
def test_search_meets_target_recall_with_a_filter(dataset, labels):
    is_selected = np.isin(dataset.clusters, labels)
    queries, query_clusters = generate_clustered_vectors(4 * QUERY_COUNT, seed=1)
    for is_correlated in (True, False):
        batch = queries[np.isin(query_clusters, labels) == is_correlated][:QUERY_COUNT]
        exact_distances = np.where(is_selected, dataset.compute_exact_distances(batch), np.inf)

        hits = dataset.index.search(batch, labels=labels)

        assert is_selected[hits.ids].all()
        assert compute_recall(hits, exact_distances) >= 0.95 - TOLERANCE


def test_search_with_recall_1_matches_brute_force(dataset):
    hits = dataset.index.search(dataset.queries, recall=1)
    assert compute_recall(hits, dataset.compute_exact_distances(dataset.queries)) == 1


def test_lower_recall_scans_fewer_rows(dataset):
    low, high, exact = (dataset.index.search(dataset.queries, recall=r).statistics for r in (0.7, 0.99, 1))

    assert QUERY_COUNT <= low.lists_probed < high.lists_probed
    assert (
        10 * QUERY_COUNT <= low.rows_rescored < low.rows_scanned < high.rows_scanned < exact.rows_scanned / 4
    )
    assert exact.rows_scanned == QUERY_COUNT * ROW_COUNT


def test_batches_threads_and_single_queries_agree(dataset):
    index, queries = dataset.index, dataset.queries
    expected = index.search(queries, threads=1)

    with ThreadPoolExecutor(8) as pool:
        singles = list(pool.map(index.search, [*queries[:100], *queries[100:].astype(">f8")[:, None]]))

    np.testing.assert_array_equal(index.search(queries, threads=3), expected)
    np.testing.assert_array_equal(np.concatenate([hits.ids for hits in singles]), expected.ids)
    np.testing.assert_array_equal(np.concatenate([hits.distances for hits in singles]), expected.distances)
    assert sum(hits.statistics.rows_scanned for hits in singles) == expected.statistics.rows_scanned


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_single_query_is_validated_like_a_batch(dataset, value):
    index, query = dataset.index, dataset.queries[0]
    index.search(query)
    with pytest.raises(sh.InputError, match="row 0"):
        index.search(np.where(np.arange(len(query)) == 3, np.float32(value), query))
    with pytest.raises(sh.InputError, match=str(len(query) - 1)):
        index.search(query[1:])


def test_zero_query_gives_the_documented_distances(dataset):
    query = np.zeros((1, dataset.vectors.shape[1]), np.float32)
    exact_distances = dataset.compute_exact_distances(query)
    for _ in range(2):
        hits = dataset.index.search(query)
        np.testing.assert_allclose(hits.distances, np.take_along_axis(exact_distances, hits.ids, 1), 1e-5)
        assert compute_recall(hits, exact_distances) >= 0.8


def test_empty_batch_gives_no_hits(dataset):
    assert dataset.index.search(dataset.queries[:0]).ids.shape == (0, 10)


def corrupt_with_outlier(vectors):
    vectors[77] = 1e9


def corrupt_with_sentinels(vectors):
    vectors[::100, 3] = -1e9


def add_large_offset(vectors):
    vectors += 1e5


def scale_to_underflow(vectors):
    vectors *= 1e-22


def repeat_with_noise(vectors):
    vectors[:MIN_ROW_COUNT] = (
        vectors[: MIN_ROW_COUNT // 25].repeat(25, axis=0) + 0.01 * vectors[:MIN_ROW_COUNT]
    )


@pytest.mark.parametrize(
    "transform",
    [corrupt_with_outlier, corrupt_with_sentinels, add_large_offset, scale_to_underflow, repeat_with_noise],
)
def test_search_meets_target_recall_on_irregular_data(tmp_path, transform):
    vectors = generate_low_rank_vectors(MIN_ROW_COUNT + QUERY_COUNT)
    transform(vectors)
    vectors, new_queries = np.split(vectors, [MIN_ROW_COUNT])
    index = create_index(tmp_path, vectors)

    for queries in (new_queries, vectors[::100]):
        assert (
            compute_recall(index.search(queries), compute_exact_distances(queries, vectors))
            >= 0.95 - TOLERANCE
        )
    assert index.search(vectors[77], k=1).ids.tolist() == [[77]]


def test_zero_rows_never_outrank_similar_rows_under_cosine(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(MIN_ROW_COUNT, 100))
    vectors[::3] = 0
    queries = np.random.default_rng(1).normal(size=(50, 100))

    hits = create_index(tmp_path, vectors, "cosine").search(queries)

    assert compute_recall(hits, compute_exact_distances(queries, vectors, "cosine")) >= 0.95 - TOLERANCE


def test_identical_rows_are_returned_in_insertion_order(tmp_path):
    index = create_index(tmp_path, np.ones((MIN_ROW_COUNT, 3)))
    assert index.search([1, 1, 2], 5).ids.tolist() == [[0, 1, 2, 3, 4]]


@pytest.mark.parametrize("kind", ["shard", "lists"])
def test_corrupt_file_is_named_by_a_search(tmp_path, kind):
    vectors = generate_low_rank_vectors(MIN_ROW_COUNT)
    path = create_index(tmp_path, vectors).path
    (file,) = path.glob(f"{kind}-*")
    original = np.fromfile(file, np.uint8)
    for start in np.linspace(100, 0.98 * len(original), 8, dtype=int):
        corrupt = original.copy()
        corrupt[start : start + 999] ^= 0xFF
        file.unlink()
        corrupt.tofile(file)
        with pytest.raises(sh.DamageError, match=file.name):
            index = sh.open(path)
            for query in vectors[::10]:
                index.search(query)
