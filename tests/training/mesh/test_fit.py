import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist
from scipy.stats import spearmanr
from support.training import (
    compute_hamming_distances,
    compute_nearest_code_accuracy,
    generate_paired_views,
    insert_markers,
    unpack_codes,
)

import streamhash as sh
from streamhash.models.schema import write_model
from streamhash.runtime import scratch
from streamhash.training.mesh import fit as mesh_fit

CLASS_NAMES = np.array(["bird", "bus", "car", "cat", "dog"])
VIEWS, CLASS_INDICES = generate_paired_views(400, 0)
LABELS = CLASS_NAMES[CLASS_INDICES]
FEW_LABELS = [label if row < 10 else None for row, label in enumerate(LABELS)]


def compute_accuracy(model, views, labels, queries, query_labels):
    return compute_nearest_code_accuracy(
        model.encode(views, labels), labels, model.encode(queries), query_labels
    )


@pytest.fixture(scope="module")
def model():
    return sh.fit_mesh(VIEWS, LABELS)


@pytest.mark.parametrize("query_views", [["image"], ["text"], ["text", "image"]])
def test_nearest_code_has_the_query_class(model, query_views):
    views, class_indices = generate_paired_views(100, 1)
    queries = {name: views[name] for name in query_views}
    assert compute_accuracy(model, VIEWS, LABELS, queries, CLASS_NAMES[class_indices]) > 0.97


@pytest.mark.parametrize("bits", [1, 7, 17, 600])
@pytest.mark.parametrize("view_count", [1, 3])
def test_fit_supports_any_bits_and_view_count(bits, view_count):
    views, labels = generate_paired_views(120, 0, 3 * np.eye(2, 8))
    views = dict(list((views | {"third": views["text"] ** 3}).items())[:view_count])
    model = sh.fit_mesh(views, labels, bits=bits)
    assert not unpack_codes(model.encode(views))[:, bits:].any()
    assert compute_accuracy(model, views, labels, {"image": views["image"]}, labels) > 0.97


def test_codes_preserve_distances_within_a_class(model):
    is_cat = LABELS == "cat"
    code_distances = pdist(unpack_codes(model.encode(VIEWS, LABELS)[is_cat]), "cityblock")
    assert spearmanr(pdist(VIEWS["image"][is_cat]), code_distances).statistic > 0.4


def test_encode_with_labels_reproduces_the_solver_codes(monkeypatch):
    solutions = []
    learn_codes = mesh_fit.learn_codes

    def record_solution(*arguments):
        solutions.append(learn_codes(*arguments))
        return solutions[0]

    monkeypatch.setattr(mesh_fit, "learn_codes", record_solution)
    is_equal = unpack_codes(sh.fit_mesh(VIEWS, LABELS).encode(VIEWS, LABELS)) == (solutions[0].codes > 0)
    assert is_equal[:, :56].all()
    assert is_equal[:, 56:].mean() > 0.9


@pytest.mark.parametrize(
    ("stored_views", "query_view"), [(["image", "text"], "image"), (["image"], "image"), (["image"], "text")]
)
@pytest.mark.parametrize("stores_labels", [True, False])
def test_search_orders_a_class_by_distance(model, tmp_path, stored_views, query_view, stores_labels):
    views, class_indices = generate_paired_views(200, 2)
    labels = CLASS_NAMES[class_indices] if stores_labels else None
    index = sh.build(
        tmp_path / "index", {name: views[name] for name in stored_views}, labels=labels, model=model
    )
    queries = views[query_view][:20]

    ids = index.search({query_view: queries}, k=40).ids

    assert (class_indices[ids] == class_indices[:20, None]).mean() > 0.98
    assert (ids[:, 0] == np.arange(20)).mean() > 0.8
    distances = np.take_along_axis(cdist(queries, views[query_view]), ids, axis=1)
    assert np.mean([spearmanr(np.arange(40), row).statistic for row in distances]) > 0.8


def test_build_stores_the_learned_codes(model, tmp_path):
    index = sh.build(tmp_path / "index", VIEWS, labels=LABELS, method="mesh")
    np.testing.assert_array_equal(index.get(np.arange(400)).codes, model.encode(VIEWS, LABELS))


@pytest.mark.parametrize("labels", [LABELS, FEW_LABELS], ids=["all", "few"])
def test_search_by_label_returns_that_class(tmp_path, labels):
    index = sh.build(tmp_path / "index", VIEWS, labels=labels, method="mesh")
    for rescore in (True, False):
        ids = index.search({"labels": ["dog", "bus"]}, k=70, rescore=rescore).ids
        assert (LABELS[ids].T == ["dog", "bus"]).all()


def test_encode_ignores_unknown_and_missing_labels(model):
    views = {name: vectors[:4] for name, vectors in VIEWS.items()}
    codes = model.encode(views, [LABELS[0], None, "zebra", ["zebra", LABELS[3]]])
    np.testing.assert_array_equal(codes[[0, 3]], model.encode(views, LABELS[:4])[[0, 3]])
    np.testing.assert_array_equal(codes[1:3], model.encode(views)[1:3])


def test_multi_label_code_lies_between_its_classes(model):
    codes = model.encode({}, [["cat", "dog"], ["cat"], ["dog"], ["bus"]])
    to_cat, to_dog, to_bus = compute_hamming_distances(codes[:1], codes[1:])[0]
    assert max(to_cat, to_dog) < to_bus


def test_encode_accepts_zero_rows(model):
    assert model.encode({"image": VIEWS["image"][:0]}).shape == (0, 8)


@pytest.mark.parametrize(
    "transform",
    [
        lambda vectors: vectors + 1e5,
        lambda vectors: vectors * 1e-28,
        lambda vectors: vectors * 1e12,
        lambda vectors: np.hstack([vectors, 1e4 * np.random.default_rng(0).normal(size=(len(vectors), 1))]),
        lambda vectors: np.exp(vectors / 3) / np.exp(vectors / 3).sum(axis=1, keepdims=True),
        insert_markers,
        lambda vectors: insert_markers(vectors, 1e14),
    ],
    ids=["offset", "tiny", "huge", "mixed units", "histogram", "markers", "outliers"],
)
@pytest.mark.parametrize("labeled_count", [10, 200])
@pytest.mark.filterwarnings("error")
def test_fit_is_robust_to_the_feature_distribution(transform, labeled_count):
    vectors = transform(VIEWS["image"])
    labels = [label if row < labeled_count else None for row, label in enumerate(LABELS[:200])]
    model = sh.fit_mesh(vectors[:200], labels)
    assert compute_accuracy(model, vectors[:200], LABELS[:200], vectors[200:], LABELS[200:]) > 0.95
    assert model.encode(-vectors[:2]).shape == (2, 8)


def test_linear_kernel_omits_rows_with_markers():
    vectors = insert_markers(VIEWS["image"], step=15)
    model = sh.fit_mesh(vectors, LABELS, settings=sh.MeshSettings(kernel="linear"))
    assert compute_accuracy(model, VIEWS["image"], LABELS, VIEWS["image"], LABELS) > 0.97


@pytest.mark.parametrize(
    ("vectors", "labels"),
    [
        (np.eye(2), [0, 1]),
        (np.eye(3), [0, 1, None]),
        (np.ones((30, 3)), np.arange(30) % 3),
        (np.ones((300, 3)), [0, 1] + [None] * 298),
        (np.repeat(np.eye(6), 50, axis=0), [0] * 50 + [1] + [None] * 249),
        (np.arange(9.0)[:, None], np.eye(4, dtype=int)[np.arange(9) % 3]),
        (np.eye(4), np.ones((4, 2), int)),
        (np.random.default_rng(0).normal(size=(300, 9)), np.arange(300) // 2),
    ],
)
@pytest.mark.filterwarnings("error")
def test_degenerate_inputs_give_unit_vectors(vectors, labels):
    _, search_vectors = sh.fit_mesh(vectors, labels).encode_with_vectors({"features": vectors})
    np.testing.assert_allclose(np.linalg.norm(search_vectors, axis=1), 1, atol=1e-4)


@pytest.mark.parametrize(
    ("kernel", "labels"), [("rbf", LABELS), ("linear", LABELS), ("chi2", LABELS), ("rbf", FEW_LABELS)]
)
def test_saved_model_gives_the_same_outputs(tmp_path, kernel, labels):
    views = {name: np.abs(vectors[:200], dtype=np.float32) for name, vectors in VIEWS.items()}
    model = sh.fit_mesh(views, labels[:200], np.eye(5) + 1, settings=sh.MeshSettings(kernel=kernel))
    model.save(tmp_path / "model")
    loaded = sh.load_model(tmp_path / "model")
    for batch in ({"text": views["text"]}, {"class_vector": np.eye(5, dtype=np.float32)}):
        np.testing.assert_array_equal(loaded.encode_batch(batch), model.encode_batch(batch))
        np.testing.assert_array_equal(loaded.compute_query_vectors(batch), model.compute_query_vectors(batch))


@pytest.mark.parametrize("labels", [LABELS, FEW_LABELS], ids=["all", "few"])
def test_interrupted_fit_resumes_to_the_same_model(tmp_path, monkeypatch, labels):
    expected_digest = write_model(sh.fit_mesh(VIEWS, labels), tmp_path / "expected")
    monkeypatch.setenv("STREAMHASH_SCRATCH", str(tmp_path))
    monkeypatch.setattr(scratch, "_MIN_SAVED_STAGE_SECONDS", 0)

    def interrupt(*_):
        raise KeyboardInterrupt

    for step in ("learn_codes", "fit_view_model"):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(mesh_fit, step, interrupt)
            sh.fit_mesh(VIEWS, labels)
        monkeypatch.setattr(mesh_fit, "build_knn_graph", None)  # a finished stage must not run again
        monkeypatch.setattr(mesh_fit, "build_joint_graph", None)
    monkeypatch.setattr(mesh_fit, "learn_codes", None)
    assert write_model(sh.fit_mesh(VIEWS, labels), tmp_path / "resumed") == expected_digest
    assert not list(tmp_path.glob("streamhash-*/*"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: sh.fit_mesh(VIEWS | {"text": VIEWS["text"][1:]}, LABELS), "399"),
        (lambda model: sh.fit_mesh(VIEWS, LABELS[1:]), "399"),
        (lambda model: sh.fit_mesh(VIEWS, ["cat"] * 400), "single class, 'cat'"),
        (lambda model: sh.fit_mesh(VIEWS, None), "learns from labels"),
        (lambda model: sh.fit_mesh(np.ones((5000, 1)), np.arange(5000)), "up to 4,096"),
        (lambda model: sh.fit_mesh({"labels": VIEWS["text"]}, LABELS), "another name"),
        (lambda model: sh.fit_mesh(VIEWS, LABELS, bits=0), "bits"),
        (
            lambda model: sh.fit_mesh(VIEWS, LABELS, settings=sh.MeshSettings(kernel="chi2")),
            "row 0.*negative",
        ),
        (lambda model: sh.fit_mesh(VIEWS, LABELS, settings=sh.MeshSettings(splits=32)), "splits"),
        (lambda model: sh.MeshSettings(alpha=0), "alpha"),
        (lambda model: model.encode({"sound": VIEWS["text"]}), "no view 'sound'"),
        (lambda model: model.encode(VIEWS["text"]), "'image', 'text'"),
        (lambda model: model.encode(VIEWS, np.arange(400)), "same type"),
        (lambda model: model.encode({}, ["zebra"]), "cannot be encoded"),
        (lambda model: model.encode({"class_vector": np.ones(3)}), "without class vectors"),
    ],
)
def test_invalid_input_raises_input_error(model, call, message):
    with pytest.raises(sh.InputError, match=message):
        call(model)


def test_cluster_fits_the_same_model(tmp_path, monkeypatch, local_cluster):
    monkeypatch.setenv("STREAMHASH_SCRATCH", str(tmp_path))
    labels = [label if row % 7 else None for row, label in enumerate(LABELS)]
    paths = {name: tmp_path / f"{name}.npy" for name in VIEWS}
    for name, path in paths.items():
        np.save(path, VIEWS[name])
    with local_cluster(1) as cluster, cluster.get_client() as client:
        codes = sh.fit_mesh(paths, labels, client=client).encode(paths, labels, client=client)
    np.testing.assert_array_equal(codes, sh.fit_mesh(VIEWS, labels).encode(VIEWS, labels))
    assert not list(tmp_path.glob("streamhash-*/*"))
