"""Segments and calibration as an index changes."""

from dataclasses import replace

import numpy as np
import pytest
from support.vectors import compute_exact_distances, compute_recall, generate_low_rank_vectors

import streamhash as sh
from streamhash.indexing.ivf_builder import is_calibration_due, update_search_index
from streamhash.indexing.policy import MaintenancePolicy
from streamhash.search.calibration_curves import MissRateCurve, decode_calibration
from streamhash.search.flat import MAX_FLAT_ROWS
from streamhash.store.inverted_lists import resolve_segments

QUERIES = generate_low_rank_vectors(200, seed=1)


def create_index(directory, vectors, metric="l2", sample_queries=None):
    index = sh.create(directory / "index", dimension=vectors.shape[1], metric=metric)
    with index.writer() as writer:
        writer.add(vectors)
        if sample_queries is not None:
            writer.set_sample_queries(sample_queries)
    return index


def test_drifting_stream_meets_target_recall_after_every_commit(tmp_path):
    vectors = generate_low_rank_vectors(6 * MAX_FLAT_ROWS)
    vectors = vectors[np.argsort(vectors[:, 0])]
    exact_distances = compute_exact_distances(QUERIES, vectors)
    index = sh.create(tmp_path / "index", dimension=vectors.shape[1], metric="l2")
    with index.writer() as writer:
        for batch in np.array_split(vectors, 12):
            writer.add(batch)
            writer.commit()
            assert compute_recall(index.search(QUERIES), exact_distances[:, : len(index)]) >= 0.94
        writer.delete(range(0, len(vectors), 2))

    exact_distances[:, ::2] = np.inf
    hits = index.search(QUERIES)
    assert compute_recall(hits, exact_distances) >= 0.94
    assert hits.statistics.rows_scanned < len(QUERIES) * len(index) / 2


def test_rows_without_a_segment_are_found(tmp_path):
    vectors = generate_low_rank_vectors(MAX_FLAT_ROWS + 300)
    index = create_index(tmp_path, vectors[:-100])
    with index.writer() as writer:
        writer.add(vectors[-100:])

    assert resolve_segments(index.snapshot)[1] == [1]
    for _ in range(2):
        assert index.search(vectors[-1]).ids[0, 0] == len(vectors) - 1
    assert (
        compute_recall(index.search(vectors[-200:]), compute_exact_distances(vectors[-200:], vectors)) >= 0.95
    )


def test_segment_spans_shards_and_ignores_one_that_is_gone(tmp_path):
    vectors = generate_low_rank_vectors(3 * MAX_FLAT_ROWS)
    index = sh.create(tmp_path / "index", dimension=vectors.shape[1], metric="l2")
    with index.writer() as writer:
        for batch in np.split(vectors, 3):
            writer.add(batch)
            writer.commit(maintain=False)
        snapshot = index.snapshot
        snapshot = update_search_index(snapshot, lambda kind: tmp_path / kind, MaintenancePolicy.INCREMENTAL)
    assert [len(segment.shards) for segment in resolve_segments(snapshot)[0]] == [3]

    hits = sh.Index(replace(snapshot, shards=snapshot.shards[::2])).search(QUERIES)

    exact_distances = compute_exact_distances(QUERIES, vectors)
    exact_distances[:, MAX_FLAT_ROWS : 2 * MAX_FLAT_ROWS] = np.inf
    assert hits.statistics.lists_probed > 0
    assert compute_recall(hits, exact_distances) >= 0.95


def test_calibration_of_another_algorithm_is_not_used(tmp_path):
    snapshot = create_index(tmp_path, generate_low_rank_vectors(MAX_FLAT_ROWS + 1)).snapshot
    snapshot = replace(snapshot, calibration=snapshot.calibration | {"algorithm": -1})

    assert sh.Index(snapshot).search(QUERIES[:1]).statistics.rows_scanned == len(snapshot)
    assert is_calibration_due(snapshot, MaintenancePolicy.DEFERRED)


def test_sample_queries_calibrate_their_own_distribution_only(tmp_path):
    random = np.random.default_rng(0)
    vectors = generate_low_rank_vectors(2 * MAX_FLAT_ROWS)
    texts = (random.normal(0, 1, (700, 40)) + random.normal(0, 3, 40)).astype(np.float32)
    index = create_index(tmp_path, vectors, "cosine", texts[200:])
    calibration = decode_calibration(index.snapshot.calibration)
    without_samples = sh.Index(
        replace(index.snapshot, calibration=index.snapshot.calibration | {"sample": None})
    )

    hits = index.search(texts[:200])

    assert calibration.sample_curves
    assert compute_recall(hits, compute_exact_distances(texts[:200], vectors, "cosine")) >= 0.95
    assert hits.statistics != without_samples.search(texts[:200]).statistics
    assert index.search(QUERIES).statistics == without_samples.search(QUERIES).statistics


@pytest.mark.parametrize(
    ("max_miss_rate", "expected"), [(0.5, 1), (0.1, 2), (0.1 / 10**0.5, 8**0.5), (0.001, 4 * 10**0.55)]
)
def test_curve_interpolates_and_extrapolates_the_factor(max_miss_rate, expected):
    curve = MissRateCurve(10, [1, 2, 4], [0.3, 0.1, 0.01])
    assert curve.find_factor(max_miss_rate) == pytest.approx(expected, rel=1e-3)
