"""Time `knn_graph` beside pynndescent, each in a process of its own, and check both against exact search."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tools.benchmarks.measure import (
    compute_exact_neighbors,
    convert_to_float32,
    load_corpus,
    print_row,
    run_measured,
)

K = 10
SAMPLE_SIZE = 1000
WARM_UP_ROWS = 30_000  # enough to compile every kernel


def build_graph(vectors, metric, peer_neighbor_count):
    """Return the neighbors from pynndescent, or from streamhash if `peer_neighbor_count` is 0."""
    if peer_neighbor_count:
        from pynndescent import NNDescent

        index = NNDescent(convert_to_float32(vectors, metric), n_neighbors=peer_neighbor_count, n_jobs=-1)
        return index.neighbor_graph[0]
    import streamhash as sh

    return sh.knn_graph(vectors, K, metric=metric).neighbours


def run_child(vectors, metric, sample_rows, peer_neighbor_count, output_path):
    build_graph(vectors[:WARM_UP_ROWS], metric, peer_neighbor_count)
    start = time.perf_counter()
    neighbors = build_graph(vectors, metric, peer_neighbor_count)
    np.savez(output_path, seconds=time.perf_counter() - start, neighbors=neighbors[sample_rows])


def compute_nearest_squares(vectors, metric, sample_rows, candidates):
    """Return the squared distances of each sampled row's K nearest candidates other than itself."""
    others = convert_to_float32(vectors[candidates.ravel()], metric).reshape(*candidates.shape, -1)
    squares = ((others - convert_to_float32(vectors[sample_rows], metric)[:, None]) ** 2).sum(axis=2)
    return np.sort(np.where(candidates == sample_rows[:, None], np.inf, squares), axis=1)[:, :K]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory")
    parser.add_argument("--set", default="sift", choices=["sift", "dino", "siglip", "fashion"])
    parser.add_argument("--rows", type=int, default=1_000_000, help="take this many evenly spaced rows")
    parser.add_argument("--peer-neighbors", type=int, nargs="*", default=[17], help="n_neighbors to try")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    vectors, _, metric = load_corpus(options.data_directory, options.set)
    vectors = vectors[:: max(1, len(vectors) // options.rows)]
    sample_rows = np.sort(np.random.default_rng(7).choice(len(vectors), SAMPLE_SIZE, replace=False))
    if options.child:
        run_child(vectors, metric, sample_rows, int(options.child[0]), options.child[1])
        return
    true_neighbors = compute_exact_neighbors(vectors, vectors[sample_rows], metric, K + 1)
    kth_squares = compute_nearest_squares(vectors, metric, sample_rows, true_neighbors)[:, -1:]
    print_row(f"{options.set}, {len(vectors):,} rows", "seconds", "recall", "private MB")
    with tempfile.TemporaryDirectory() as directory:
        for neighbor_count in [0, *options.peer_neighbors]:
            output_path = Path(directory, f"{neighbor_count}.npz")
            command = [sys.executable, "-m", "tools.benchmarks", "graph", *sys.argv[1:]]
            _, peak_bytes = run_measured([*command, "--child", neighbor_count, output_path])
            result = np.load(output_path)
            is_found = (
                compute_nearest_squares(vectors, metric, sample_rows, result["neighbors"]) <= kth_squares
            )
            name = f"pynndescent, n_neighbors={neighbor_count}" if neighbor_count else "streamhash"
            print_row(name, f"{result['seconds']:.1f}", f"{is_found.mean():.3f}", f"{peak_bytes / 1e6:.0f}")


if __name__ == "__main__":
    main()
