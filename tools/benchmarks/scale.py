"""Stream an index of up to 100M descriptors, and report its build, size, recall and latency as it grows.

The first million rows are real SIFT descriptors. Each further million applies to them one of the 8
symmetries of the 4 x 4 grid and one of the 8 rotations of the orientation bins, and from the 65th million
also reverses the bins. Queries are real held-out descriptors under the same transforms.
"""

import argparse
import shutil
import sys
import time
from pathlib import Path

import numpy as np

import streamhash as sh
from tools.benchmarks.measure import compute_recall, load_corpus, measure_paired, print_row, run_measured

QUERY_COUNT = 200
BATCH_SIZE = 250_000
MAX_MILLIONS = 128


def transform_descriptors(descriptors, transform_index):
    columns = np.rot90(np.arange(128).reshape(4, 4, 8), transform_index % 4)
    columns = columns[::-1] if transform_index // 4 % 2 else columns
    columns = np.roll(columns, transform_index // 8 % 8, axis=2)
    columns = columns[:, :, ::-1] if transform_index >= 64 else columns
    return descriptors.take(columns.ravel(), axis=1)


def stream_rows(options):
    """Add millions of rows, with one commit for each, until the index has `options.stream_to` million."""
    base, _, _ = load_corpus(options.data, "sift")
    index = sh.open(options.index)
    with index.writer() as writer:
        for transform_index in range(index.checkpoint or 0, options.stream_to):
            for start in range(0, len(base), BATCH_SIZE):
                batch = transform_descriptors(base[start : start + BATCH_SIZE], transform_index)
                writer.add(batch.astype(options.dtype, copy=False))
            writer.commit(checkpoint=transform_index + 1)


def measure_search(index, queries):
    """Return recall@10, and the microseconds a query on first access and when repeated, on one thread."""
    expected = index.search(queries, recall=1).ids
    index.search(queries[:1] + 1, threads=1)  # loads the kernels
    start_time = time.perf_counter()
    actual = [index.search(query, threads=1).ids[0] for query in queries]
    first_seconds = time.perf_counter() - start_time
    (repeat_seconds,) = measure_paired([lambda: [index.search(query, threads=1) for query in queries]], 3)
    return (
        compute_recall(actual, expected),
        first_seconds / len(queries) * 1e6,
        repeat_seconds / len(queries) * 1e6,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory of the corpora")
    parser.add_argument("index", type=Path, help="a new directory, which is removed afterwards")
    parser.add_argument("--millions", nargs="+", type=int, default=[1, 10, 100])
    parser.add_argument("--dtype", default="float16", help="the type in which rows are added and stored")
    parser.add_argument("--stream-to", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if max(options.millions) > MAX_MILLIONS:
        parser.error(f"--millions must be at most {MAX_MILLIONS}")
    if options.stream_to:
        stream_rows(options)
        return
    real_queries = load_corpus(options.data, "sift")[1][:QUERY_COUNT].astype(np.float32)
    sh.create(options.index, dimension=128, metric="l2")
    print_row("rows", "build, s", "peak private MB", "GB", "recall@10", "first access, µs", "repeated, µs")
    build_seconds = 0
    try:
        for millions in sorted(options.millions):
            command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--stream-to", millions]
            seconds, peak_bytes = run_measured(command)
            build_seconds += seconds
            size = sum(path.stat().st_size for path in options.index.iterdir())
            parts = [
                transform_descriptors(query[None], row % millions) for row, query in enumerate(real_queries)
            ]
            recall, *latencies = measure_search(sh.open(options.index), np.concatenate(parts))
            figures = f"{build_seconds:.0f}", peak_bytes >> 20, f"{size / 1e9:.2f}", f"{recall:.3f}"
            print_row(f"{millions}M", *figures, *(f"{latency:,.0f}" for latency in latencies))
    finally:
        shutil.rmtree(options.index)


if __name__ == "__main__":
    main()
