"""Open plus one query with the index evicted from the page cache, against LanceDB's IVF-RaBitQ. Linux only.

    python -m tools.benchmarks cold_search DATA --cache DIRECTORY [--corpus dino:250000]

Libraries are loaded beforehand. LanceDB uses its cheapest setting that reaches recall 0.95. Requests are
counted for the whole disk, so nothing else should be reading from it.
"""

import argparse
import gc
import os
import time
from itertools import product
from pathlib import Path

import lancedb
import numpy as np
import psutil
import pyarrow as pa
from lancedb.index import IvfRq

import streamhash as sh
from tools.benchmarks.measure import compute_recall, convert_to_float32, print_row
from tools.benchmarks.search_peers import Corpus, K, Streamhash

TARGET = 0.95
TUNING_QUERY_COUNT = 200
TRIAL_COUNT = 20
CACHE_FRACTION = 0.1


def evict_directory(path):
    gc.collect()  # mapped pages stay cached
    for file in path.rglob("*"):
        if file.is_file():
            with file.open("rb") as stream:
                os.fsync(stream.fileno())
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_counters():
    """Return the time, the bytes that this process has read from disk, and the disk's read requests."""
    requests = psutil.disk_io_counters().read_count
    return np.array([time.perf_counter(), psutil.Process().io_counters().read_bytes, requests])


def build_lancedb(corpus, path):
    base = convert_to_float32(corpus.load_base(), corpus.metric)
    vectors = pa.FixedSizeListArray.from_arrays(pa.array(base.ravel()), base.shape[1])
    table = lancedb.connect(path).create_table(
        "rows", pa.table({"id": np.arange(len(base)), "vector": vectors})
    )
    table.create_index("vector", config=IvfRq(num_partitions=round(len(base) ** 0.5), sample_rate=32))


def open_lancedb(path, nprobe, refine_factor):
    table = lancedb.connect(path).open_table("rows")

    def search(query):
        request = table.search(query).limit(K).select(["id", "_distance"])
        return request.nprobes(nprobe).refine_factor(refine_factor).to_arrow()["id"].to_numpy()

    return search


def open_streamhash(path):
    index = sh.open(path)
    return lambda query: index.search(query, K).ids[0]


def measure_recall(search, queries, expected):
    return compute_recall(list(map(search, queries)), expected)


def measure_cache_fill(path, open_index, queries, byte_limit):
    """Return the queries a second from an empty cache until `byte_limit` bytes have been read."""
    evict_directory(path)
    search, start, count = open_index(), read_counters(), 0
    while count < len(queries) and (read_counters() - start)[1] < byte_limit:
        for query in queries[count : count + 5]:
            search(query)
        count += 5
    return count / (read_counters() - start)[0]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, required=True, help="keeps the indexes between runs")
    parser.add_argument("--corpus", default="dino")
    parser.add_argument("--prepare", action="store_true", help="only build the indexes")
    arguments = parser.parse_args()
    corpus = Corpus(arguments.data, arguments.cache, arguments.corpus)
    engine = Streamhash(corpus)
    path, size = engine.index.path, engine.size
    queries = corpus.queries[:TUNING_QUERY_COUNT]
    expected = corpus.find_exact_neighbors(engine.index, queries, "cold")
    del engine
    peer_path = corpus.build_once("lance", lambda path: build_lancedb(corpus, path))[0]
    if arguments.prepare:
        return

    setting = next(
        setting
        for setting in product((3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64), (2, 4))
        if measure_recall(open_lancedb(peer_path, *setting), queries, expected) >= TARGET
    )
    engines = {
        "streamhash": (path, lambda: open_streamhash(path)),
        "LanceDB, nprobe {} and refine factor {}".format(*setting): (
            peer_path,
            lambda: open_lancedb(peer_path, *setting),
        ),
    }
    recalls = {
        name: measure_recall(open_index(), queries, expected) for name, (_, open_index) in engines.items()
    }
    trials = {name: [] for name in engines}
    for query, (name, (directory, open_index)) in product(queries[:TRIAL_COUNT], engines.items()):
        evict_directory(directory)
        start = read_counters()
        open_index()(query)
        trials[name].append(read_counters() - start)

    print_row(
        "Engine", "Recall", "Open and one query, ms", "MB read", "Read requests", "Queries a second, cold"
    )
    for name, (directory, open_index) in engines.items():
        seconds, byte_count, request_count = np.median(trials[name], axis=0)
        throughput = measure_cache_fill(directory, open_index, corpus.queries, CACHE_FRACTION * size)
        cells = f"{1e3 * seconds:.1f}", f"{byte_count / 1e6:.2f}", f"{request_count:.0f}", f"{throughput:.0f}"
        print_row(name, f"{recalls[name]:.3f}", *cells)


if __name__ == "__main__":
    main()
