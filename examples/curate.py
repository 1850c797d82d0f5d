"""Curate an image data set: remove duplicates, find train/test leakage, outliers and likely wrong labels.

    python examples/curate.py                      # the UCI optical digits of E. Alpaydin and C. Kaynak
    python examples/curate.py FASHION_MNIST_DIRECTORY [OUTPUT.parquet]    # Zalando Research's idx files

The features here are pixels. For photographs, build the indexes from their directories instead.
"""

import gzip
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

import streamhash as sh

NEIGHBOR_COUNT = 10
SHOWN_COUNT = 5


def load_fashion_mnist(directory: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    pixels = gzip.decompress((directory / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((directory / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    return np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 784), np.frombuffer(
        labels, np.uint8, offset=8
    )


def load_splits() -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the pixels and labels of the training set and of the test set."""
    if len(sys.argv) > 1:
        return [load_fashion_mnist(Path(sys.argv[1]), part) for part in ("train", "t10k")]
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    return [(pixels[:1500], labels[:1500]), (pixels[1500:], labels[1500:])]


(train_pixels, train_labels), (test_pixels, test_labels) = load_splits()

with tempfile.TemporaryDirectory() as directory:
    train = sh.build(Path(directory, "train.idx"), train_pixels, labels=train_labels)
    test = sh.build(Path(directory, "test.idx"), test_pixels, labels=test_labels)

    plan = sh.plan_deduplication(train, keep="first")
    duplicate_ids = plan.filter(~pc.field("keep"))["id"].to_numpy()
    print(f"{len(duplicate_ids)} of {len(train):,} training images are duplicates.")

    leaks = train.copies_of(test).to_arrow()
    leaked_ids = np.unique(leaks["id"].to_numpy())
    print(f"{len(leaks['query_id'].unique())} of {len(test):,} test images have a copy in the training set.")

    with train.writer() as writer:
        writer.delete(np.union1d(duplicate_ids, leaked_ids))

    graph = sh.knn_graph(train, k=NEIGHBOR_COUNT)
    outlier_scores = graph.distances.mean(axis=1)
    print("The most isolated images:", graph.ids[np.argsort(-outlier_scores)[:SHOWN_COUNT]].tolist())

    # A label is suspect if at least nine of the ten neighbors agree on another one.
    labels = train_labels[graph.ids]
    votes = (labels[graph.neighbours][..., None] == np.arange(labels.max() + 1)).sum(axis=1)
    suggested_labels = votes.argmax(axis=1)
    is_suspect = (suggested_labels != labels) & (votes.max(axis=1) >= NEIGHBOR_COUNT - 1)
    print(f"{is_suspect.sum()} labels are likely to be wrong, such as:")
    for row in np.flatnonzero(is_suspect)[:SHOWN_COUNT]:
        print(
            f"  image {graph.ids[row]} has the label {labels[row]}, and its neighbors {suggested_labels[row]}"
        )

    with train.writer() as writer:
        writer.update(graph.ids, columns={"outlier_score": outlier_scores, "is_suspect": is_suspect})
    output_path = Path(sys.argv[2]) if len(sys.argv) > 2 else Path(directory, "clean.parquet")
    sh.export(train, output_path, where="not is_suspect")
    print(f"Exported {train.count_rows('not is_suspect'):,} images to {output_path.name}.")
