import numpy as np
import pytest
from scipy.spatial.distance import cdist

import streamhash as sh
from streamhash.duplicates import screening


@pytest.fixture(params=["direct", "screened"])
def candidate_selection(request, monkeypatch):
    if request.param == "screened":
        monkeypatch.setattr(screening, "MIN_SCREENED_ROWS", 100)


def create_index(directory, vectors, metric="l2", **options):
    index = sh.create(directory / "index", dimension=vectors.shape[1], metric=metric)
    with index.writer() as writer:
        writer.add(vectors, **options)
    return index


def generate_unrelated_vectors(distribution, rng):
    vectors = rng.normal(size=(1500, 64))
    match distribution:
        case "outlier":
            vectors[-1] = -9999
        case "sentinel column":
            vectors[-5:, 0] = -9999
        case "heavy tails":
            vectors[20:] *= rng.lognormal(0, 2, (1480, 1))
        case "nonnegative heavy tails":
            vectors = np.abs(vectors)
            vectors[20:] *= rng.lognormal(0, 2, (1480, 1))
        case "two scales":
            vectors[750:] *= 1000
        case "tight clusters":
            vectors += 10 * rng.normal(size=(12, 64))[np.arange(1500) % 12]
        case "offset":
            vectors += 1000
        case "low rank":
            vectors = vectors[:, :12] @ np.linalg.qr(rng.normal(size=(64, 12)))[0].T * 3
    return vectors


@pytest.mark.parametrize(
    "distribution",
    [
        *("normal", "outlier", "sentinel column", "heavy tails", "nonnegative heavy tails", "two scales"),
        *("tight clusters", "offset", "low rank"),
    ],
)
def test_duplicates_finds_only_planted_copies(tmp_path, candidate_selection, distribution):
    rng = np.random.default_rng(0)
    vectors = generate_unrelated_vectors(distribution, rng)
    vectors[10:20] = vectors[:10] + 0.05 * rng.normal(size=(10, 64))
    assert create_index(tmp_path, vectors).duplicates() == [[row, row + 10] for row in range(10)]


@pytest.mark.parametrize("dimension", [1, 2, 4, 8, 16])
def test_duplicates_ignores_chance_neighbors_in_few_dimensions(tmp_path, dimension):
    vectors = np.random.default_rng(0).permutation(np.linspace(0, 1, 2000 * dimension)).reshape(2000, -1)
    vectors[7] = vectors[3]
    assert create_index(tmp_path, vectors).duplicates() == [[3, 7]]


@pytest.mark.parametrize("scale", [1e-25, 1e12])
def test_duplicates_does_not_depend_on_the_scale(tmp_path, candidate_selection, scale):
    vectors = np.random.default_rng(0).normal(size=(500, 64))
    vectors[400] = vectors[3] + 0.01
    assert create_index(tmp_path, vectors * scale).duplicates() == [[3, 400]]


@pytest.mark.parametrize(("copy_count", "noise"), [(12, 0), (500, 0), (30, 0.1), (500, 0.01)])
@pytest.mark.parametrize("near_row", [0, 999])
def test_duplicates_finds_a_near_copy_beside_a_large_group(
    tmp_path, candidate_selection, copy_count, noise, near_row
):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(1000, 64))
    vectors[near_row] = vectors[1] + 0.15 * rng.normal(size=64)
    vectors[2 : 1 + copy_count] = vectors[1] + noise * rng.normal(size=(copy_count - 1, 64))
    assert create_index(tmp_path, vectors).duplicates() == [sorted([near_row, *range(1, 1 + copy_count)])]


def test_duplicates_when_every_row_has_many_copies(tmp_path, candidate_selection):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(60, 64)).repeat(25, axis=0) + 0.05 * rng.normal(size=(1500, 64))
    assert create_index(tmp_path, vectors).duplicates() == np.arange(1500).reshape(60, 25).tolist()


def test_duplicates_groups_many_identical_rows(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(30_000, 8)).astype(np.float32)
    vectors[5000:] = 0
    assert create_index(tmp_path, vectors, "cosine").duplicates() == [list(range(5000, 30_000))]


@pytest.mark.parametrize("metric", ["l2", "cosine", "ip"])
def test_max_distance_gives_the_greedy_groups(tmp_path, metric):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(600, 3))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    vectors[300:320] = vectors[5]
    sizes = rng.permutation(600)
    distances = cdist(vectors, vectors, "euclidean" if metric == "l2" else "cosine")
    max_distance = 0.3 if metric == "l2" else 0.045
    expected = []
    remaining = np.argsort(-sizes)
    while len(remaining):
        is_member = distances[remaining[0], remaining] <= max_distance
        expected.append([remaining[0], *sorted(remaining[is_member][1:])])
        remaining = remaining[~is_member]
    expected = sorted(group for group in expected if len(group) > 1)

    index = create_index(tmp_path, vectors, metric, columns={"file_size": sizes})
    plan = sh.plan_deduplication(index, "largest", max_distance=max_distance).to_pydict()

    rows = [(number, row, group[0]) for number, group in enumerate(expected) for row in group]
    assert list(zip(plan["group"], plan["id"], plan["keep"], strict=True)) == [
        (number, row, row == kept) for number, row, kept in rows
    ]
    np.testing.assert_allclose(plan["distance"], [distances[row, kept] for _, row, kept in rows], atol=1e-6)


def test_max_distance_finds_planted_copies(tmp_path, candidate_selection):
    vectors = np.random.default_rng(0).normal(size=(1000, 64))
    vectors[500:510] = vectors[:10] + np.arange(10)[:, None] / 80
    index = create_index(tmp_path, vectors)
    assert index.duplicates(max_distance=0) == [[0, 500]]
    assert index.duplicates(max_distance=0.45) == [[row, 500 + row] for row in range(5)]


def test_duplicates_reports_a_threshold_that_bounds_the_plan(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(500, 64))
    vectors[400] = vectors[3] + 0.1
    index = create_index(tmp_path, vectors)
    groups, plan = index.duplicates(), sh.plan_deduplication(index)
    assert plan.to_pydict() == {
        "group": [0, 0],
        "id": [3, 400],
        "keep": [True, False],
        "distance": [0, pytest.approx(0.8)],
    }
    assert 0.8 < groups.max_distance == float(plan.schema.metadata[b"max_distance"]) < 6
    assert index.duplicates(max_distance=groups.max_distance) == groups


def test_duplicates_respects_where_and_deletes(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(200, 64))
    vectors[[50, 60, 70]] = vectors[3] + np.array([[0], [0.01], [0.02]])
    index = create_index(tmp_path, vectors, columns={"year": np.arange(200)})
    assert index.duplicates(where="year > 3") == [[50, 60, 70]]
    assert index.duplicates(where="year < 0") == []
    with index.writer() as writer:
        writer.delete([3, 60])
    assert index.duplicates() == [[50, 70]]


def test_duplicates_in_tiny_indexes(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(3, 50))
    index = sh.create(tmp_path / "index", sh.fit_itq(vectors))
    assert index.duplicates() == index.duplicates(3) == []
    assert len(sh.plan_deduplication(index)) == 0
    assert [len(index.copies_of(vectors, radius).ids[0]) for radius in (None, 3)] == [0, 0]
    for vector, expected in zip([*vectors, vectors[1] + 0.05], [[], [], [], [[1, 3]]], strict=True):
        with index.writer() as writer:
            writer.add(vector[None])
        assert index.duplicates() == expected


def test_mesh_index_is_compared_by_its_original_features(tmp_path):
    rng = np.random.default_rng(0)
    labels = np.arange(300) % 3
    views = {
        name: 3 * np.eye(size)[labels] + rng.normal(size=(300, size)) for name, size in [("a", 40), ("b", 24)]
    }
    views["b"] *= 1000
    for vectors in views.values():
        vectors[100] = vectors[5]  # under another label
    views["b"][200] = views["b"][8]  # one equal view is not enough
    index = sh.build(tmp_path / "index", views, labels=labels, method="mesh", bits=8)
    assert index.duplicates() == [[5, 100]]
    assert index.copies_of({name: vectors[7] for name, vectors in views.items()}).ids[0].tolist() == [7]


def test_duplicates_on_a_cluster_matches_threads(tmp_path, local_cluster):
    vectors = np.random.default_rng(0).normal(size=(5000, 64))
    vectors[4000:4100] = vectors[:100] + 0.01
    index = sh.build(tmp_path / "index", vectors)
    with local_cluster(2, processes=False, protocol="tcp") as cluster, cluster.get_client() as client:
        for radius in (None, 0, 6):
            assert index.duplicates(radius, client=client) == index.duplicates(radius) != []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_distance": -1}, "max_distance"),
        ({"max_distance": np.nan}, "max_distance"),
        ({"max_distance": 1, "radius": 1}, "not both"),
        ({"radius": 1}, "no model"),
        ({"keep": "newest"}, "keep"),
    ],
)
def test_plan_deduplication_names_an_invalid_argument(tmp_path, options, message):
    with pytest.raises(sh.InputError, match=message):
        sh.plan_deduplication(create_index(tmp_path, np.eye(3)), **options)
