"""KSpH's quality beside ITQ, its encoding beside scikit-learn, and the time and memory of its fit.

DATA holds the corpora. The set "mfeat" is the pixel view of the UCI Multiple Features set, mfeat-pix.csv.
"""

import argparse
import sys
import tempfile
import warnings
from itertools import product
from pathlib import Path

import numpy as np

import streamhash as sh
from tools.benchmarks.measure import (
    compute_exact_neighbors,
    compute_recall,
    convert_to_float32,
    load_corpus,
    load_fashion_mnist,
    measure_paired,
    measure_seconds,
    print_row,
    run_measured,
)
from tools.benchmarks.mesh import load_data_set

KSPH_VARIANTS = {"ksph": {}, "no-kernel": {"kernel": "linear"}, "no-graph": {"graph_weight": 0}}
FIT_ROW_COUNT = 20_000
UNLABELED_QUERY_COUNT = 500


def subsample_rows(vectors, count):
    return vectors if len(vectors) <= count else vectors[np.linspace(0, len(vectors) - 1, count).astype(int)]


def load_queries(directory, name):
    """Return the rows, the queries, the metric, and any (row labels, query labels, precision depth)."""
    if name == "mfeat":
        data = load_data_set(directory, name)
        labels = (data.train_labels.argmax(axis=1), data.test_labels.argmax(axis=1), 100)
        return data.train["pix"], data.test["pix"], "l2", labels
    vectors, queries, metric = load_corpus(directory, name)
    if name != "fashion":
        return vectors, queries[:UNLABELED_QUERY_COUNT], metric, None
    return (
        vectors,
        queries,
        metric,
        (load_fashion_mnist("train")[1], load_fashion_mnist("t10k")[1][: len(queries)], 500),
    )


def search_by_codes(method, bits, seed, vectors, queries, metric, k):
    """Fit on a sample, then encode and search all rows."""
    sample = subsample_rows(vectors, FIT_ROW_COUNT)
    if method == "itq":
        model = sh.fit_itq(sample, bits, metric, seed)
    else:
        model = sh.fit_ksph(sample, bits, seed, metric=metric, **KSPH_VARIANTS[method])
    with tempfile.TemporaryDirectory() as directory:
        index = sh.build(Path(directory, "index"), vectors, model=model, codes_only=True)
        return index.search(queries, k, recall=1, rescore=False).ids


def run_quality(arguments):
    print_row("set", "bits", "method", "10 true neighbors in the top 100", "label precision")
    for name in arguments.sets or ("fashion", "mfeat"):
        vectors, queries, metric, labels = load_queries(arguments.directory, name)
        expected_ids = compute_exact_neighbors(vectors, queries, metric, 10)
        for bits, method in product(arguments.bits, arguments.methods):
            scores = []
            for seed in arguments.seeds:
                ids = search_by_codes(
                    method, bits, seed, vectors, queries, metric, labels[2] if labels else 100
                )
                scores.append([compute_recall(ids[:, :100], expected_ids)])
                if labels:
                    scores[-1].append((labels[0][ids] == labels[1][:, None]).mean())
            print_row(name, bits, method, *(f"{score:.3f}" for score in np.mean(scores, axis=0)))


def compare_encoders(name, vectors, metric, bits):
    """scikit-learn is given the kernel features, while our time includes them."""
    from sklearn.decomposition import SparseCoder

    model = sh.fit_ksph(vectors[::4], bits, metric=metric)
    rate = len(vectors) / measure_paired([lambda: model.encode(vectors)], 3)[0]
    sample = vectors[1::20]
    embedded = model.embedding(convert_to_float32(sample, metric))
    # With the graph term as a second block of columns, the problem is a plain lasso.
    graph_scale = model.graph_weight**0.5
    atoms = np.hstack([model.atoms, graph_scale * np.eye(bits)])
    neighbor_means = embedded @ model.neighbor_weights + model.neighbor_intercept
    targets = np.hstack([embedded, graph_scale * neighbor_means], dtype=np.float64)
    coder = SparseCoder(
        atoms, transform_algorithm="lasso_cd", transform_alpha=model.penalty / 2, positive_code=True
    )
    objectives = [
        (np.square(targets - codes @ atoms).sum() + model.penalty * codes.sum()) / len(sample)
        for codes in (model.coefficients(sample), coder.transform(targets))
    ]
    peer_rate = len(sample) / measure_seconds(lambda: coder.transform(targets))
    print_row(
        name, bits, f"{rate:,.0f}", f"{rate / peer_rate:.1f}", *(f"{value:.6f}" for value in objectives)
    )


def run_encode(arguments):
    from sklearn.exceptions import ConvergenceWarning

    warnings.simplefilter("ignore", ConvergenceWarning)  # the objectives are printed
    print_row("set", "bits", "rows per second", "speedup", "objective", "scikit-learn's objective")
    for name, bits in product(arguments.sets or ("fashion", "sift"), arguments.bits):
        vectors, _, metric = load_corpus(arguments.directory, name)
        compare_encoders(name, np.array(subsample_rows(vectors, FIT_ROW_COUNT)), metric, bits)


def run_fit(arguments):
    """Time the command in a process of its own, start-up included."""
    print_row("set", "bits", "seconds", "private MB")
    for name, bits in product(arguments.sets or ("sift",), arguments.bits):
        with tempfile.TemporaryDirectory() as directory:
            paths = [Path(directory, "model"), Path(arguments.directory, f"{name}-base.npy")]
            command = [sys.executable, "-m", "streamhash", "fit", *paths, "--method", "ksph", "--bits", bits]
            seconds, peak_bytes = run_measured(command)
        print_row(name, bits, f"{seconds:.1f}", f"{peak_bytes / 1e6:.0f}")


def main():
    commands = {"quality": run_quality, "encode": run_encode, "fit": run_fit}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=commands)
    parser.add_argument("directory", metavar="DATA")
    parser.add_argument("--sets", nargs="+", choices=["fashion", "mfeat", "sift", "dino"])
    parser.add_argument("--bits", nargs="+", type=int, default=[64, 256])
    parser.add_argument("--methods", nargs="+", choices=[*KSPH_VARIANTS, "itq"], default=["ksph", "itq"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    commands[arguments.command](arguments)


if __name__ == "__main__":
    main()
