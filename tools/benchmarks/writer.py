"""The cost of adding rows, of updating a column, and of opening an index.

python -m tools.benchmarks writer DATA_DIRECTORY [--data sift] [--rows 300000]
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import streamhash as sh
from tools.benchmarks.measure import load_corpus, measure_paired, measure_seconds, print_row

BATCH_SIZE = 1000
OPEN_COUNT = 50


def benchmark_add(directory, model, vectors):
    """Batches with string ids in no order, as file names would be, in one commit."""
    numbers = np.random.default_rng(0).permutation(len(vectors))
    ids = [f"photos/{number % 997:03}/IMG_{number:08}.jpg" for number in numbers]
    batches = [
        (vectors[start : start + BATCH_SIZE], ids[start : start + BATCH_SIZE])
        for start in range(0, len(ids), BATCH_SIZE)
    ]

    def encode_batches():
        for batch, _ in batches:
            model.encode(batch)

    def add_batches(*, codes_only, maintain):
        with tempfile.TemporaryDirectory(dir=directory) as path:
            writer = sh.create(path, model, codes_only=codes_only).writer()
            writer.extend(batches)
            writer.commit(maintain=maintain)
            writer.close()

    calls = {
        "model.encode alone": encode_batches,
        "Codes only": partial(add_batches, codes_only=True, maintain=True),
        "Codes and vectors": partial(add_batches, codes_only=False, maintain=False),
        "Codes, vectors and inverted lists": partial(add_batches, codes_only=False, maintain=True),
    }
    print_row(f"Add {len(vectors):,} rows", "Rows per second")
    for name, seconds in zip(calls, measure_paired(list(calls.values()), 1), strict=True):
        print_row(name, f"{len(vectors) / seconds:,.0f}")


def open_repeatedly(path):
    for _ in range(OPEN_COUNT):
        sh.open(path)


def update_prices(writer, ids):
    writer.update(ids, columns={"price": np.zeros(len(ids))})
    writer.commit()


def benchmark_index_sizes(directory):
    random = np.random.default_rng(0)
    print_row("Rows", "Open, ms", "Update 10 rows and commit, ms", "Update 1,000 rows and commit, ms")
    for row_count in (10_000, 1_000_000, 10_000_000):
        index = sh.create(directory / str(row_count), bits=64)
        with index.writer() as writer:
            writer.add_codes(
                random.integers(0, 256, (row_count, 8), np.uint8), columns={"price": random.random(row_count)}
            )
            writer.commit()
            seconds = [measure_paired([partial(open_repeatedly, index.path)], 5)[0] / OPEN_COUNT]
            for count in (10, 1000):
                updates = [
                    partial(update_prices, writer, random.choice(row_count, count, replace=False))
                    for _ in range(16)
                ]
                seconds.append(np.median(list(map(measure_seconds, updates))))
        print_row(f"{row_count:,}", *(f"{1000 * value:.2f}" for value in seconds))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--data", default="sift")
    parser.add_argument("--rows", type=int, default=300_000)
    arguments = parser.parse_args()
    base, _, metric = load_corpus(arguments.directory, arguments.data)
    vectors = np.array(base[: arguments.rows], np.float32)
    with tempfile.TemporaryDirectory() as directory:
        benchmark_add(Path(directory), sh.fit_itq(vectors[::10], metric=metric), vectors)
        benchmark_index_sizes(Path(directory))


if __name__ == "__main__":
    main()
