"""Peak private memory of every long operation under a memory budget, at several collection sizes.

Each operation runs in a new process, first on a small collection to load its libraries and kernels. The
figure is the growth of anonymous memory after that, so it excludes code and mapped files.
"""

import argparse
import ctypes
import gc
import multiprocessing
import tempfile
import threading
from collections import deque
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import streamhash as sh
from tools.benchmarks.measure import convert_to_float32, load_corpus, print_row

WARM_UP_ROW_COUNT = 12_000
ROW_GROUP_SIZE = 20_000


def write_inputs(directory, base):
    """Write the vectors as .npy, and as Parquet with string ids, labels and two columns."""
    directory.mkdir()
    vectors = convert_to_float32(base, "l2") + np.float32(0.5)  # not integers, so not stored as bytes
    rows = np.arange(len(vectors))
    table = {
        "id": [f"photos/{row // 1000}/{row}.jpg" for row in rows],
        "vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1]),
        "label": rows % 100,
        "price": np.random.default_rng(0).random(len(rows)),
        "caption": [
            f"A photograph, number {row} of the collection, with a caption of usual length" for row in rows
        ],
    }
    np.save(directory / "vectors.npy", vectors)
    np.save(directory / "queries.npy", vectors[:: max(1, len(vectors) // 200)] + 1)
    pq.write_table(pa.table(table), directory / "rows.parquet", row_group_size=ROW_GROUP_SIZE)


def open_index(directory):
    return sh.open(directory / "index")


def modify_index(directory, modify):
    with open_index(directory).writer() as writer:
        modify(writer)


def search_wide_radius(directory):
    index = open_index(directory)
    deque(index.iter_within(next(index.iter_rows(limit=20)).codes, index.bits // 2), maxlen=0)


def update_all_rows(directory):
    table = directory / "rows.parquet"
    modify_index(directory, lambda writer: writer.update(table, columns=f"{table}:price"))


# In order: later operations use the index that the earlier ones leave.
OPERATIONS = {
    "build from .npy": lambda directory: sh.build(directory / "plain", directory / "vectors.npy"),
    "build from Parquet": lambda directory: sh.build(directory / "index", directory / "rows.parquet"),
    "search": lambda directory: open_index(directory).search(
        np.load(directory / "vectors.npy", mmap_mode="r")[:50_000], k=1
    ),
    "exact search": lambda directory: open_index(directory).search(directory / "queries.npy", recall=1),
    "filters": lambda directory: [
        index.count_rows(f"price < 0.{digit} and caption like '%{digit}%' and id like '%1.jpg'")
        for index in [open_index(directory)]
        for digit in range(4)
    ],
    "wide radius": search_wide_radius,
    "export to Parquet": lambda directory: sh.export(directory / "index", directory / "export.parquet"),
    "export to .npz": lambda directory: sh.export(directory / "index", directory / "export.npz"),
    "verify": lambda directory: open_index(directory).verify(),
    "evaluate": lambda directory: sh.evaluate(open_index(directory), directory / "queries.npy"),
    "duplicates": lambda directory: open_index(directory).duplicates(),
    "ingest": lambda directory: sh.ingest(directory / "rows.zarr", directory / "rows.parquet"),
    "update": update_all_rows,
    "delete": lambda directory: modify_index(directory, lambda writer: writer.delete(where="price < 0.2")),
    "compact": lambda directory: modify_index(directory, lambda writer: writer.compact()),
    "refit": lambda directory: sh.refit(directory / "index", bits=64),
    "add": lambda directory: modify_index(directory, lambda writer: writer.add(directory / "rows.parquet")),
}


def measure_operation(name, warm_up_directory, directory, budget):
    """Return the peak growth of this process's private memory during the operation, in bytes."""
    process = psutil.Process()
    finished = threading.Event()
    samples = []

    def sample_memory():
        memory = process.memory_info()
        samples.append(memory.rss - memory.shared)

    def sample_until_finished():
        while not finished.wait(0.003):
            sample_memory()

    with sh.memory_limit(budget):
        OPERATIONS[name](warm_up_directory)
        release_free_memory()
        sample_memory()
        threading.Thread(target=sample_until_finished, daemon=True).start()
        OPERATIONS[name](directory)
        finished.set()
    return max(samples) - samples[0]


def release_free_memory():
    """Otherwise the measured run would reuse, unseen, what the warm-up has freed."""
    gc.collect()
    pa.default_memory_pool().release_unused()
    ctypes.CDLL(None).malloc_trim(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--corpus", default="sift")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--memory", default="64MiB")
    parser.add_argument("--skip", nargs="*", default=[], choices=OPERATIONS)
    arguments = parser.parse_args()
    base = load_corpus(arguments.data_directory, arguments.corpus)[0]
    context = multiprocessing.get_context("spawn")
    print_row("Rows", "Operation", "Peak MiB")
    for row_count in arguments.rows:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directories = [Path(temporary_directory, name) for name in ("warm-up", "measured")]
            write_inputs(directories[0], base[:WARM_UP_ROW_COUNT])
            write_inputs(directories[1], base[:row_count])
            for name in (name for name in OPERATIONS if name not in arguments.skip):
                with context.Pool(1) as pool:
                    peak_bytes = pool.apply(measure_operation, (name, *directories, arguments.memory))
                print_row(f"{row_count:,}", name, peak_bytes >> 20)


if __name__ == "__main__":
    main()
