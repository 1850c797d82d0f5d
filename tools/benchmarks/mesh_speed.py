"""Speed of MESH: a fit with 1% of the rows labeled, beside pynndescent and label spreading; and encoding.

DATA holds sift-base.npy. Those rows have no classes, so each gets the nearest of 20 rows as its class.
Run `fit` and `peer` as separate processes, since each reports its own peak private memory.
"""

import argparse
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from threadpoolctl import threadpool_limits

import streamhash as sh
from tools.benchmarks.measure import measure_paired, measure_peak_memory, print_row

CLASS_COUNT = 20
LABEL_STEP = 100
NEIGHBOR_COUNT = 10
WARM_UP_ROW_COUNT = 3000
TEST_ROWS = slice(1, None, 200)


def load_labeled_rows(directory, row_count):
    vectors = np.load(Path(directory, "sift-base.npy"), mmap_mode="r")[:row_count]
    centers = np.float32(vectors[:: row_count // CLASS_COUNT][:CLASS_COUNT])
    offsets = np.square(centers).sum(axis=1) / 2
    blocks = np.array_split(vectors, -(-row_count // 20_000))
    return vectors, np.concatenate([(block @ centers.T - offsets).argmax(axis=1) for block in blocks])


def hide_labels(classes, marker):
    return np.where(np.arange(len(classes)) % LABEL_STEP == 0, classes, marker)


def fit_mesh(vectors, classes):
    """Return a function that predicts the classes of the test rows from their codes."""
    model = sh.fit_mesh(vectors, hide_labels(classes, np.nan))

    def predict_classes():
        class_codes = model.encode({}, model.classes.names)
        distances = np.bitwise_count(model.encode(vectors[TEST_ROWS])[:, None] ^ class_codes).sum(axis=2)
        return np.array(model.classes.names)[distances.argmin(axis=1)]

    return predict_classes


def fit_peer(vectors, classes):
    from pynndescent import NNDescent
    from scipy.sparse import csr_array
    from sklearn.semi_supervised import LabelSpreading

    neighbors = NNDescent(np.float32(vectors), n_neighbors=NEIGHBOR_COUNT + 1).neighbor_graph[0][:, 1:]
    start_time = time.thread_time()
    offsets = np.arange(0, neighbors.size + 1, NEIGHBOR_COUNT)
    graph = csr_array(
        (np.ones(neighbors.size), neighbors.ravel().clip(0), offsets), shape=(len(vectors),) * 2
    )
    graph = graph + graph.T
    spreading = LabelSpreading(kernel=lambda *_: graph, alpha=0.9)
    spreading.fit(np.zeros((len(vectors), 1)), hide_labels(classes, -1))
    print(f"Label spreading, on one thread: {time.thread_time() - start_time:.1f} CPU seconds", flush=True)
    return lambda: spreading.transduction_[TEST_ROWS]


def run_fit(arguments):
    fit = fit_peer if arguments.command == "peer" else fit_mesh
    vectors, classes = load_labeled_rows(arguments.directory, arguments.rows)
    fit(vectors[:WARM_UP_ROW_COUNT], np.arange(WARM_UP_ROW_COUNT) // LABEL_STEP % 2)  # loads the kernels
    has_ended = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        peak_bytes = pool.submit(measure_peak_memory, psutil.Process(), has_ended.is_set)
        start_time = time.perf_counter()
        start_cpu_time = time.process_time()
        try:
            predict_classes = fit(vectors, classes)
        finally:
            has_ended.set()
        seconds = time.perf_counter() - start_time
        cpu_seconds = time.process_time() - start_cpu_time
    accuracy = (predict_classes() == classes[TEST_ROWS]).mean()
    print_row("run", "rows", "seconds", "CPU seconds", "private GB", "accuracy on unlabeled rows")
    print_row(
        arguments.command,
        len(vectors),
        f"{seconds:.1f}",
        f"{cpu_seconds:.1f}",
        f"{peak_bytes.result() / 1e9:.2f}",
        f"{accuracy:.3f}",
    )


def run_encode(arguments):
    """The arithmetic of encoding is two matrix products: with the anchors, and with the regression."""
    vectors, classes = load_labeled_rows(arguments.directory, min(arguments.rows, 50_000))
    vectors = np.float32(vectors)
    model = sh.fit_mesh(vectors[::25], classes[::25], settings=sh.MeshSettings(kernel="rbf", anchors=1024))
    anchors = model.views["features"].feature_map.kernel.anchors
    weights = model.views["features"].weights
    blocks = np.array_split(vectors, len(vectors) // 1024)

    def multiply_blocks():
        with threadpool_limits(1), ThreadPoolExecutor(psutil.cpu_count()) as pool:
            list(pool.map(lambda block: block @ anchors.T @ weights, blocks))

    encode_seconds, product_seconds = measure_paired([lambda: model.encode(vectors), multiply_blocks], 3)
    print_row("anchors", "rows per second", "time relative to the two products")
    print_row(
        len(anchors), f"{len(vectors) / encode_seconds:,.0f}", f"{encode_seconds / product_seconds:.2f}"
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=["fit", "peer", "encode"])
    parser.add_argument("directory", metavar="DATA")
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    (run_encode if arguments.command == "encode" else run_fit)(arguments)


if __name__ == "__main__":
    main()
