import json
import tracemalloc

import numpy as np
import pyarrow.compute as pc
import pytest
from sklearn.metrics import average_precision_score
from support.training import generate_clusters, insert_markers

import streamhash as sh
from streamhash.core.metric import Metric
from streamhash.evaluation import ranking, rows

VECTORS, LABELS = generate_clusters(300, 12, noise=1.5, class_count=4)
QUERIES, QUERY_LABELS = generate_clusters(70, 12, noise=1.5, seed=1, class_count=4)


def compute_map(is_relevant):
    """Return the mAP of rankings without ties, given as (query_count, row_count) flags."""
    precisions = is_relevant.cumsum(axis=1) / np.arange(1, is_relevant.shape[1] + 1)
    return ((precisions * is_relevant).sum(axis=1) / is_relevant.sum(axis=1)).mean()


def create_code_index(path, codes, bits, labels):
    index = sh.create(path, bits=bits)
    with index.writer() as writer:
        writer.add_codes(codes, labels=labels)
    return index


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    path = tmp_path_factory.mktemp("evaluate") / "index"
    return sh.build(path, VECTORS, labels=LABELS, bits=16, columns={"price": np.arange(300) % 50})


def test_multi_label_relevance_and_code_statistics(tmp_path):
    codes = np.packbits([[0, 0, 0], [0, 0, 1], [0, 1, 1], [1, 1, 1], [1, 1, 1]], axis=1)
    index = create_code_index(tmp_path / "index", codes, 3, [["a"], ["b"], ["a", "c"], [], []])

    report = sh.evaluate(index, codes[[0, 0, 0]], [["a"], ["b", "c"], ["unseen"]], k=2, codes=True)

    assert report.map == pytest.approx(np.mean([(1 + 2 / 3) / 2, (1 / 2 + 2 / 3) / 2]))
    assert report.hamming.precision_at[2] == 0.5
    assert (report.unmatched_queries, report.distinct_codes, report.recall) == (1, 4, None)
    assert report.bit_balance == pytest.approx([0.4, 0.6, 0.8])


def test_scores_are_independent_of_the_order_of_tied_rows(tmp_path):
    codes = np.zeros((32, 2), np.uint8)
    labels = np.arange(32) // 16
    forward, backward = (
        sh.evaluate(
            create_code_index(tmp_path / str(step), codes, 16, labels[::step]), codes[:1], [1], codes=True
        )
        for step in (1, -1)
    )
    assert forward == backward
    assert forward.hamming.precision_at[10] == 0.5


@pytest.mark.parametrize(
    ("method", "metric"), [("itq", "ip"), ("itq", "cosine"), ("ksph", "l2"), ("mesh", None)]
)
def test_scores_match_the_order_of_each_search(tmp_path, monkeypatch, method, metric):
    monkeypatch.setattr(rows, "_MAX_BATCH_SIZE", 100)
    index = sh.build(
        tmp_path / "index", VECTORS[:200], labels=LABELS[:200], method=method, metric=metric, bits=16
    )
    with index.writer() as writer:
        writer.add(VECTORS[200:], labels=LABELS[200:])
        writer.delete(np.arange(0, 300, 7))

    report = sh.evaluate(index, QUERIES, QUERY_LABELS, top=[50])

    is_relevant = LABELS[index.search(QUERIES, k=300, recall=1).ids] == QUERY_LABELS[:, None]
    assert report.map == pytest.approx(compute_map(is_relevant), abs=1e-4)
    assert report.search.precision_at[50] == pytest.approx(is_relevant[:, :50].mean(), abs=1e-3)
    recalls = (is_relevant.cumsum(axis=1) / is_relevant.sum(axis=1, keepdims=True)).mean(axis=0)
    assert report.search.curve["recall"] == pytest.approx(
        recalls[np.array(report.search.curve["depth"]) - 1], abs=1e-3
    )
    rng = np.random.default_rng(0)
    for scores, (ids, distances) in (
        (report.codes, index.search(QUERIES, k=300, rescore=False)),
        (report.hamming, index.search_codes(index.model.encode(QUERIES), k=300)),
    ):
        shuffled = [
            np.take_along_axis(ids, np.lexsort((rng.random(ids.shape), distances)), 1) for _ in range(20)
        ]
        expected = np.mean([compute_map(LABELS[order] == QUERY_LABELS[:, None]) for order in shuffled])
        assert scores.map == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("metric", list(Metric))
@pytest.mark.parametrize(
    "transform",
    [
        lambda vectors: vectors + 30,
        lambda vectors: vectors * 1e-25,
        lambda vectors: vectors * 1e12,
        insert_markers,
    ],
    ids=["offset", "tiny", "huge", "markers"],
)
def test_map_of_an_index_without_a_model_matches_float64(tmp_path, metric, transform):
    vectors = transform(VECTORS).astype(np.float64)
    queries = transform(QUERIES)[1:11].astype(np.float64)
    index = sh.create(tmp_path / "index", dimension=12, metric=metric)
    with index.writer() as writer:
        writer.add(vectors, labels=LABELS)
    similarities = {
        "l2": -np.linalg.norm(queries[:, None] - vectors, axis=2),
        "cosine": queries @ vectors.T / np.linalg.norm(vectors, axis=1),
        "ip": queries @ vectors.T,
    }[metric]

    report = sh.evaluate(index, queries, QUERY_LABELS[1:11])

    expected = average_precision_score(LABELS[:, None] == QUERY_LABELS[1:11], similarities.T)
    assert report.map == pytest.approx(expected, abs=2e-4)
    assert (report.hamming, report.code_recall, report.bit_balance) == (None, None, [])
    assert "recall@10" in repr(report)


def test_recall_is_measured_against_exact_neighbors(index):
    expected_ids = np.linalg.norm(QUERIES[:, None] - VECTORS, axis=2).argsort(axis=1)[:, :5]
    report = sh.evaluate(index.path, QUERIES, k=5)
    for field, options in [("recall", {}), ("code_recall", {"rescore": False})]:
        ids = index.search(QUERIES, k=5, **options).ids
        assert report[field] == pytest.approx((ids[:, :, None] == expected_ids[:, None]).any(axis=2).mean())
    assert report.code_recall < 0.9 < report.recall
    assert report.map is None


@pytest.mark.parametrize("where", ["price < 20", pc.field("price") < 20], ids=["sql", "expression"])
@pytest.mark.parametrize("row_labels", [None, LABELS[::-1]], ids=["stored", "row_labels"])
def test_filter_equals_an_index_of_the_matching_rows(index, tmp_path, where, row_labels):
    is_matching = np.arange(300) % 50 < 20
    labels = LABELS if row_labels is None else row_labels
    subset = sh.build(tmp_path / "index", VECTORS[is_matching], labels=labels[is_matching], model=index.model)
    actual = sh.evaluate(index, QUERIES, QUERY_LABELS, where=where, row_labels=row_labels)
    assert actual == sh.evaluate(subset, QUERIES, QUERY_LABELS)


def test_view_with_low_recall_gets_a_warning(index, monkeypatch):
    search = sh.Index.search

    def search_far_queries_badly(self, batch, k, recall=0.95, **options):
        (queries,) = batch.values()
        return search(
            self, -queries if queries.mean() > 3 and recall < 1 else queries, k, recall=recall, **options
        )

    monkeypatch.setattr(sh.Index, "search", search_far_queries_badly)
    with pytest.warns(UserWarning, match="text queries") as caught:
        report = sh.evaluate(index, {"image": QUERIES, "text": QUERIES + 5})
    assert report.views["text"].recall < 0.5 < report.views["image"].recall
    assert report.recall == pytest.approx((report.views["text"].recall + report.views["image"].recall) / 2)
    assert report.warnings == [str(warning.message) for warning in caught] == report.views["text"].warnings


def test_cross_modal_views_are_scored_separately(tmp_path):
    model = sh.fit_mesh({"image": VECTORS, "text": VECTORS[:, :5] ** 3}, LABELS, bits=16)
    index = sh.build(tmp_path / "index", {"image": VECTORS}, model=model)
    queries = {"image": QUERIES, "text": QUERIES[:, :5] ** 3}
    with pytest.raises(sh.InputError, match="row_labels"):
        sh.evaluate(index, queries, QUERY_LABELS)

    report = sh.evaluate(index, queries, QUERY_LABELS, row_labels=LABELS, rankings=["search"])

    text_report = sh.evaluate(index, {"text": queries["text"]}, QUERY_LABELS, row_labels=LABELS)
    assert report.views["text"].map == text_report.map != report.views["image"].map
    assert report.hamming is None


def test_report_prints_serializes_and_plots(tmp_path):
    index = sh.build(tmp_path / "index", VECTORS, labels=LABELS, bits=16, codes_only=True)
    report = sh.evaluate(index, {"$x^": QUERIES}, QUERY_LABELS.astype(str), k=np.int64(4))
    assert report.recall is None
    assert json.loads(json.dumps(report))["search"]["map"] == report["map"] == report.codes.map
    assert f"mAP {report.map:.3f}" in repr(report)
    figure = report.plot(tmp_path / "curves.png")
    assert list(figure.axes[0].lines[0].get_ydata()) == report.search.curve["precision"]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_plot_replaces_only_an_earlier_plot(index, tmp_path, suffix):
    report = sh.evaluate(index, QUERIES)
    path = tmp_path / f"plot.{suffix}"
    report.plot(path)
    report.plot(path)
    path.write_bytes(b"a photo")
    with pytest.raises(sh.InputError, match="not a streamhash plot"):
        report.plot(path)
    assert path.read_bytes() == b"a photo"


def test_memory_follows_the_budget(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(10_000, 8)).astype(np.float32)[rng.integers(0, 10_000, 20_000)]
    labels = rng.integers(0, 5, len(vectors))
    index = sh.build(tmp_path / "index", vectors, labels=labels, bits=72)
    expected = sh.evaluate(index, vectors[:100], labels[:100])
    monkeypatch.setattr(
        sh.Index, "search", lambda *_, **__: sh.Hits(np.zeros((100, 1), int), np.zeros((100, 1)))
    )
    monkeypatch.setattr(rows, "_MAX_BATCH_SIZE", 2048)
    for module in (ranking, rows):
        monkeypatch.setattr(module, "get_memory_budget", lambda: 1 << 19)

    tracemalloc.start()
    actual = sh.evaluate(index, vectors[:100], labels[:100], rankings=["search"])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak_bytes < 25 * len(vectors) * 4
    assert actual.map == pytest.approx(expected.map)
    assert actual.distinct_codes == len(np.unique(index.model.encode(vectors), axis=0))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((QUERIES, QUERY_LABELS[1:]), {}, "69"),
        ((QUERIES[:, 1:],), {}, "11 columns"),
        ((QUERIES[:0],), {}, "no queries"),
        ((QUERIES,), {"k": 0}, "k must"),
        ((QUERIES,), {"where": "price < 0"}, "No row"),
        ((QUERIES, QUERY_LABELS), {"rankings": ["best"]}, "rankings"),
        ((QUERIES, QUERY_LABELS + 10), {}, "shares a class"),
    ],
)
def test_invalid_arguments_raise_input_error(index, arguments, options, message):
    with pytest.raises(sh.InputError, match=message):
        sh.evaluate(index, *arguments, **options)


def test_empty_index_raises_input_error(index, tmp_path):
    with pytest.raises(sh.InputError, match="empty"):
        sh.evaluate(sh.create(tmp_path / "index", index.model), QUERIES)
