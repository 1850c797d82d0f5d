import json

import numpy as np
import pytest
from support.cli import run_command
from support.training import generate_clusters, generate_paired_views

import streamhash as sh

VECTORS, LABELS = generate_clusters(300, 12, noise=1.5, class_count=4)
QUERIES, QUERY_LABELS = generate_clusters(40, 12, noise=1.5, seed=1, class_count=4)


def test_results_match_a_separate_build(tmp_path):
    (result,) = sh.compare(VECTORS, QUERIES, LABELS, query_labels=QUERY_LABELS, methods="ksph", bits=20)
    index = sh.build(tmp_path / "index", VECTORS, labels=LABELS, method="ksph", bits=20)
    expected = sh.evaluate(index, QUERIES, QUERY_LABELS)
    assert result.map == pytest.approx(expected.codes.map)
    assert result.hamming_map == pytest.approx(expected.hamming.map)
    assert result.recall == pytest.approx(expected.code_recall)
    assert result.bytes_per_row == 3


@pytest.mark.parametrize("queries", [None, QUERIES], ids=["no queries", "unlabeled queries"])
def test_labeled_queries_are_held_out(queries):
    labels = np.arange(len(VECTORS))  # a query could only match itself
    with pytest.raises(sh.InputError, match="shares a class"):
        sh.compare(VECTORS, queries, labels, methods="itq", bits=8)


def test_comparison_prints_serializes_and_plots(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMHASH_SCRATCH", str(tmp_path))
    views, labels = generate_paired_views(300, 0)

    comparison = sh.compare(views, labels=labels, bits=[32, 8], max_rows=200)

    records = json.loads(json.dumps(comparison))
    assert [(record["method"], record["bits"]) for record in records] == [
        (method, bits) for method in ("itq", "ksph", "mesh") for bits in (8, 32)
    ]
    assert comparison[1].recall > comparison[0].recall
    assert f"{comparison[0].map:.3f}" in repr(comparison).splitlines()[1]
    assert list(comparison.plot().axes[0].lines[0].get_ydata()) == [
        result.recall for result in comparison[:2]
    ]
    assert not list(tmp_path.glob("streamhash-*/*"))


def test_command_skips_mesh_without_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", VECTORS)
    np.save("queries.npy", QUERIES)
    records = run_command(
        "compare rows.npy --queries queries.npy --methods itq,mesh --bits 8,16 --plot a.png"
    )
    assert [(record["method"], record["map"]) for record in records] == [("itq", None)] * 2
    assert (tmp_path / "a.png").stat().st_size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["lsh"]}, "method must"),
        ({"methods": "mesh"}, "learns from labels"),
        ({"bits": []}, "at least one"),
        ({"bits": [16, 0]}, "bits must"),
        ({"queries": QUERIES[:, 1:]}, "11 columns"),
        ({"query_labels": QUERY_LABELS}, "requires queries"),
        ({"class_vectors": np.eye(4)}, "requires 'mesh'"),
    ],
)
def test_invalid_arguments_raise_input_error(options, message):
    with pytest.raises(sh.InputError, match=message):
        sh.compare(VECTORS, **options)
