"""Retrieval quality of MESH: protocols, ablations, class vectors and few labels.

DATA holds wiki.npz and clipart.npz (image_*, text_* and label_* for train and test, and class_names) and
glove-50d.txt. For the few-label benchmark it also holds mfeat-pix.csv and mfeat-fou.csv, from the UCI
Multiple Features set as the mvlearn package ships it. A pair of figures is image-to-text / text-to-image.
"""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.spatial.distance import cdist
from scipy.special import log_softmax, softmax
from scipy.stats import spearmanr
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.preprocessing import normalize

import streamhash as sh
from streamhash.readers.class_vectors import open_class_vectors
from tools.benchmarks.measure import load_fashion_mnist, print_row

RANKINGS = ("hamming", "codes", "search")
TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


class DataSet(NamedTuple):
    """Views by name, and labels as 0/1 matrices."""

    train: dict
    train_labels: np.ndarray
    test: dict
    test_labels: np.ndarray
    class_names: list


def load_data_set(directory, name):
    if name == "fashion":
        (train, train_labels), (test, test_labels) = map(load_fashion_mnist, ("train", "t10k"))
        one_hot = np.eye(10, dtype=int)
        train_views, test_views = {"image": np.float32(train[-5000:])}, {"image": np.float32(test[:1000])}
        return DataSet(
            train_views, one_hot[train_labels[-5000:]], test_views, one_hot[test_labels[:1000]], []
        )
    if name == "mfeat":
        tables = {
            view: np.loadtxt(Path(directory, f"mfeat-{view}.csv"), np.float32, delimiter=",", skiprows=1)
            for view in ("pix", "fou")
        }
        labels = np.eye(10, dtype=int)[tables["pix"][:, -1].astype(int)]
        is_test = np.arange(len(labels)) % 4 == 0
        train, test = (
            {view: table[mask, :-1] for view, table in tables.items()} for mask in (~is_test, is_test)
        )
        return DataSet(train, labels[~is_test], test, labels[is_test], [])
    arrays = np.load(Path(directory, f"{name}.npz"))
    fields = []
    for split in ("train", "test"):
        labels = arrays[f"label_{split}"]
        fields.append({view: arrays[f"{view}_{split}"].astype(np.float32) for view in ("image", "text")})
        fields.append(np.eye(labels.max() + 1, dtype=int)[labels] if labels.ndim == 1 else labels)
    return DataSet(*fields, arrays["class_names"].tolist())


def load_glove_vectors(directory, class_names):
    return open_class_vectors(Path(directory, "glove-50d.txt"), class_names)


def list_directions(data):
    """Return (query view, database view) pairs."""
    views = list(data.train)
    return list(zip(views, reversed(views), strict=True))


def split_test_rows(data):
    """Return the query and database rows of the unseen protocol. One view needs disjoint halves."""
    return (slice(None), slice(None)) if len(data.test) > 1 else (slice(0, None, 2), slice(1, None, 2))


def measure_map(model, rows, row_labels, queries, query_labels, rankings, stores_labels=False):
    with tempfile.TemporaryDirectory() as directory:
        index = sh.build(
            Path(directory, "index"), rows, labels=row_labels if stores_labels else None, model=model
        )
        report = sh.evaluate(index, queries, query_labels, recall=1, row_labels=row_labels, rankings=rankings)
        return [report[ranking].map for ranking in rankings]


def score_protocol(model, data, protocol, rankings=RANKINGS):
    """Return mAP as (rankings, directions)."""
    query_rows, database_rows = split_test_rows(data)
    scores = []
    for query_view, database_view in list_directions(data):
        rows, row_labels = {
            "learned": (data.train, data.train_labels),
            "re-encoded": ({database_view: data.train[database_view]}, data.train_labels),
            "unseen": (
                {database_view: data.test[database_view][database_rows]},
                data.test_labels[database_rows],
            ),
        }[protocol]
        queries = {query_view: data.test[query_view][query_rows]}
        query_labels = data.test_labels[query_rows]
        scores.append(
            measure_map(model, rows, row_labels, queries, query_labels, rankings, protocol == "learned")
        )
    return np.transpose(scores)


def format_scores(scores):
    return " / ".join(f"{score:.3f}".lstrip("0") for score in np.ravel(scores))


def run_protocols(arguments):
    print_row("data", "protocol", "bits", *RANKINGS)
    for name in arguments.sets or ("wiki", "clipart"):
        data = load_data_set(arguments.directory, name)
        for bits in arguments.bits:
            models = [
                sh.fit_mesh(data.train, data.train_labels, bits=bits, seed=seed) for seed in arguments.seeds
            ]
            for protocol in ("learned", "re-encoded", "unseen"):
                scores = np.mean([score_protocol(model, data, protocol) for model in models], axis=0)
                print_row(name, protocol, bits, *map(format_scores, scores))


def convert_to_signs(codes):
    return np.unpackbits(codes, axis=1) * np.float32(2) - 1


def measure_class_recall(codes, vectors, labels, k=10):
    """Return the recall@k by code among rows with the same labels. Ties count by their probability."""
    recalls = []
    groups = np.unique(labels, axis=0, return_inverse=True)[1]
    for group in np.flatnonzero(np.bincount(groups) > 4 * k):
        signs = convert_to_signs(codes[groups == group])
        distances = cdist(vectors[groups == group], vectors[groups == group])
        code_distances = -signs @ signs.T
        np.fill_diagonal(distances, np.inf)
        np.fill_diagonal(code_distances, np.inf)
        kth_distances = np.sort(code_distances, axis=1)[:, k - 1 : k]
        is_nearer = code_distances < kth_distances
        is_tied = code_distances == kth_distances
        probabilities = is_nearer + is_tied * ((k - is_nearer.sum(axis=1)) / is_tied.sum(axis=1))[:, None]
        recalls.append(
            np.take_along_axis(probabilities, distances.argsort(axis=1)[:, :k], axis=1).mean(axis=1)
        )
    return np.concatenate(recalls).mean()


def measure_class_correlation(codes, labels, class_vectors):
    """Return Spearman's correlation between the class vectors' cosines and the similarity of their codes."""
    means = labels.T @ convert_to_signs(codes) / labels.sum(axis=0)[:, None]
    pairs = np.triu_indices(len(class_vectors), 1)
    return spearmanr(
        (means @ means.T)[pairs], -cdist(class_vectors, class_vectors, "cosine")[pairs]
    ).statistic


def run_ablations(arguments):
    print_row("data", "variant", "learned mAP", "recall within a class", "class correlation")
    for name in arguments.sets or ("wiki", "clipart"):
        data = load_data_set(arguments.directory, name)
        glove_vectors = load_glove_vectors(arguments.directory, data.class_names)
        for variant, class_vectors, settings in (
            ("all terms", glove_vectors, sh.MeshSettings()),
            ("one-hot labels", None, sh.MeshSettings()),
            ("no graph", glove_vectors, sh.MeshSettings(neighbours=0)),
            ("splits=12", glove_vectors, sh.MeshSettings(splits=12)),
            ("paper()", glove_vectors, sh.MeshSettings.paper()),
        ):
            results = []
            for seed in arguments.seeds:
                model = sh.fit_mesh(
                    data.train, data.train_labels, class_vectors, seed=seed, settings=settings
                )
                codes = model.encode(data.train, data.train_labels)
                recalls = [
                    measure_class_recall(codes, rows, data.train_labels) for rows in data.train.values()
                ]
                correlation = measure_class_correlation(codes, data.train_labels, glove_vectors)
                results.append(
                    [*score_protocol(model, data, "learned", ("hamming",))[0], *recalls, correlation]
                )
            means = np.mean(results, axis=0)
            print_row(name, variant, format_scores(means[:2]), format_scores(means[2:4]), f"{means[4]:.2f}")


def compute_chance_precision(relevant_count, row_count):
    """Return the expected average precision of a random ranking."""
    harmonic = (1 / np.arange(1, row_count + 1)).sum()
    return (relevant_count - 1 + harmonic / row_count * (row_count - relevant_count)) / (row_count - 1)


def run_zero_shot(arguments):
    """Leave each class out of the fit, and search the test rows by its vector."""
    from streamhash.photos.encoding.pipeline import encode_texts

    print_row("data", "class vectors", "AP", "chance", "ratio", "classes above chance")
    for name in arguments.sets or ("clipart",):
        data = load_data_set(arguments.directory, name)
        class_count = len(data.class_names)
        chance = compute_chance_precision(data.test_labels.sum(axis=0, dtype=int), len(data.test_labels))
        for encoder in arguments.encoders:
            if encoder == "glove":
                vectors = load_glove_vectors(arguments.directory, data.class_names)
            else:
                vectors = encode_texts(data.class_names, sh.load_encoder(encoder))
            scores = []
            for held_out in range(class_count):
                is_kept = data.train_labels[:, held_out] == 0
                is_known = np.arange(class_count) != held_out
                views = {view: rows[is_kept] for view, rows in data.train.items()}
                model = sh.fit_mesh(views, data.train_labels[is_kept][:, is_known], vectors[is_known])
                query = {"class_vector": vectors[held_out]}
                scores += measure_map(model, data.test, data.test_labels, query, [held_out], ("search",))
            means = format_scores(np.mean(scores)), format_scores(chance.mean())
            print_row(name, encoder, *means, f"{np.mean(scores) / chance.mean():.1f}", sum(scores > chance))


class KernelClassifier:
    """RBF kernel ridge regression on all training rows, calibrated by leave-one-out predictions."""

    def __init__(self, train, test):
        if train.min() >= 0:
            train, test = np.sqrt(train), np.sqrt(test)
        distances = euclidean_distances(train, squared=True)
        bandwidth = distances.mean() / 2
        kernel = np.exp(-distances / bandwidth) + 1
        identity = np.eye(len(train), dtype=np.float32)
        self.inverses = [linalg.inv(kernel + ridge * identity, assume_a="pos") for ridge in (0.4, 3.0)]
        self.test_kernel = np.exp(-euclidean_distances(test, train, squared=True) / bandwidth) + 1

    def predict_embeddings(self, targets):
        """Return two embeddings of the test rows: probabilities, and centered scores at unit norm."""
        fits = [
            (weights := inverse @ targets, weights / np.diag(inverse)[:, None]) for inverse in self.inverses
        ]
        weights, residuals = min(fits, key=lambda fit: np.square(fit[1]).sum())
        factor = max(
            np.geomspace(1, 32, 11),
            key=lambda factor: np.vdot(targets, log_softmax(factor * (targets - residuals), 1)),
        )
        scores = self.test_kernel @ weights
        return softmax(factor * scores, axis=1), normalize(scores - targets.mean(axis=0))


def build_baseline_graphs(data):
    """Return Gaussian 10-NN graphs on the concatenated views, and on each view."""
    import graphlearning

    views = [(rows - rows.mean(axis=0)) / np.sqrt(rows.var(axis=0).sum()) for rows in data.train.values()]
    graphs = []
    for vectors in [np.hstack(views), *views] if len(views) > 1 else views:
        distances = euclidean_distances(vectors)
        neighbors = distances.argsort(axis=1)[:, :11]
        knn_data = (neighbors, np.take_along_axis(distances, neighbors, axis=1) + 1e-6)
        graphs.append(graphlearning.weightmatrix.knn(None, 10, knn_data=knn_data))
    return graphs


def spread_labels(graph, label_weights, alpha):
    """Label spreading (Zhou et al., 2003), iterated to a relative error of 0.001."""
    scaling = sparse.diags_array(np.ravel(graph.sum(axis=1)) ** -0.5)
    normalized = sparse.csr_array(scaling @ graph @ scaling)
    scores = label_weights
    for _ in range(int(np.log(1e-3) / np.log(alpha))):
        scores = alpha * (normalized @ scores) + label_weights
    return scores


def score_baselines(data, graphs, classifiers, labeled_rows, classes):
    """Return mAP as (Poisson learning or label spreading, variant). A variant is a graph and a similarity."""
    import graphlearning

    one_hot = np.eye(data.train_labels.shape[1], dtype=np.float32)
    label_weights = np.zeros(data.train_labels.shape, np.float32)
    label_weights[labeled_rows] = normalize(data.train_labels[labeled_rows], "l1")
    query_rows, database_rows = split_test_rows(data)
    is_relevant = data.test_labels[query_rows] @ data.test_labels[database_rows].T > 0
    scores = ([], [])
    for graph in graphs:
        poisson = graphlearning.ssl.poisson(graph, solver="conjugate_gradient").fit_predict(
            labeled_rows, classes
        )
        spreading = spread_labels(graph, label_weights, 0.9).argmax(axis=1)
        for method_scores, predicted in zip(scores, (poisson, spreading), strict=True):
            targets = one_hot[predicted]
            targets[labeled_rows] = label_weights[labeled_rows]
            embeddings = {
                view: classifier.predict_embeddings(targets) for view, classifier in classifiers.items()
            }
            for variant in range(2):
                similarities = [
                    embeddings[query_view][variant][query_rows]
                    @ embeddings[database_view][variant][database_rows].T
                    for query_view, database_view in list_directions(data)
                ]
                method_scores.append(np.mean([compute_map(values, is_relevant) for values in similarities]))
    return scores


def compute_map(similarities, is_relevant):
    hits = np.take_along_axis(is_relevant, np.argsort(-similarities, axis=1), axis=1)
    precisions = hits.cumsum(axis=1) / np.arange(1, hits.shape[1] + 1)
    return ((precisions * hits).sum(axis=1) / hits.sum(axis=1)).mean()


def draw_labeled_rows(labels, count_per_class, seed):
    """Return distinct rows, and the class for which each was drawn."""
    rng = np.random.default_rng([seed, count_per_class])
    rows = []
    for column in labels.T:
        rows += rng.choice(
            np.setdiff1d(np.flatnonzero(column), rows), count_per_class, replace=False
        ).tolist()
    return np.array(rows), np.repeat(np.arange(labels.shape[1]), count_per_class)


def run_few_labels(arguments):
    """Each baseline reports its best variant on the test rows, while MESH runs with default settings."""
    print_row("data", "labels per class", "Poisson learning", "label spreading", *RANKINGS)
    for name in arguments.sets or ("wiki", "clipart", "fashion", "mfeat"):
        data = load_data_set(arguments.directory, name)
        graphs = build_baseline_graphs(data)
        classifiers = {view: KernelClassifier(data.train[view], data.test[view]) for view in data.train}
        for count_per_class in arguments.labels:
            baseline_scores = []
            mesh_scores = []
            for seed in arguments.seeds:
                rows, classes = draw_labeled_rows(data.train_labels, count_per_class, seed)
                baseline_scores.append(score_baselines(data, graphs, classifiers, rows, classes))
                labels = np.zeros_like(data.train_labels)
                labels[rows] = data.train_labels[rows]
                mesh_scores.append(score_protocol(sh.fit_mesh(data.train, labels, seed=seed), data, "unseen"))
            means = [*np.mean(baseline_scores, axis=0).max(axis=1), *np.mean(mesh_scores, axis=(0, 2))]
            print_row(name, count_per_class, *map(format_scores, means))


def main():
    commands = {
        "protocols": run_protocols,
        "ablations": run_ablations,
        "zero-shot": run_zero_shot,
        "few-labels": run_few_labels,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=commands)
    parser.add_argument("directory", metavar="DATA")
    parser.add_argument("--sets", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--bits", nargs="+", type=int, default=[64])
    parser.add_argument("--labels", nargs="+", type=int, default=[1, 3, 10], help="labels per class")
    parser.add_argument("--encoders", nargs="+", default=[TEXT_ENCODER], help='text encoders, or "glove"')
    arguments = parser.parse_args()
    commands[arguments.command](arguments)


if __name__ == "__main__":
    main()
