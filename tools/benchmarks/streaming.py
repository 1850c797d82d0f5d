"""A stream of durable commits, beside LanceDB's append, with a reader in another process.

python -m tools.benchmarks streaming DATA_DIRECTORY [--rows 1000000] [--parts write read replace]

The rows are sorted along their first principal component, so the distribution moves completely.

write    The time of the whole stream and of each commit, and the bytes written.
read     The recall and latency of a reader that follows the stream, against a fresh build of the same rows.
replace  Disk use and recall while every row is replaced three times.
"""

import argparse
import multiprocessing
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import streamhash as sh
from tools.benchmarks.measure import compute_recall, load_corpus, measure_seconds, print_row

K = 10
QUERY_COUNT = 200
READ_POINT_COUNT = 5
LANCE_FIRST_INDEXED_COMMIT = 20


class Stream:
    """Batches of float32 rows in drifting order, with string ids in no order, as file names would be."""

    def __init__(self, base, queries, metric, row_count, batch_size):
        sample = np.array(base[:row_count:50], np.float32)
        direction = np.linalg.eigh(np.cov(sample.T))[1][:, -1].astype(np.float32)
        blocks = range(0, row_count, 50_000)
        projections = [
            base[start : min(start + 50_000, row_count)].astype(np.float32) @ direction for start in blocks
        ]
        self.vectors = base[np.argsort(np.concatenate(projections))].astype(np.float32)
        numbers = np.random.default_rng(0).permutation(row_count)
        self.ids = [f"photos/{number % 997:03}/IMG_{number:08}.jpg" for number in numbers]
        self.queries = queries[:QUERY_COUNT].astype(np.float32)
        self.metric = metric
        self.batch_size = batch_size

    def __iter__(self):
        for start in range(0, len(self.ids), self.batch_size):
            yield self.vectors[start : start + self.batch_size], self.ids[start : start + self.batch_size]

    def create_index(self, path):
        return sh.create(path, dimension=self.vectors.shape[1], metric=self.metric)


def write_streamhash(path, stream):
    """Return the seconds of each commit."""

    def commit_batch(vectors, ids):
        writer.add(vectors, ids)
        writer.commit()

    with stream.create_index(path).writer() as writer:
        return [measure_seconds(partial(commit_batch, *batch)) for batch in stream]


def write_lancedb(path, stream, *, optimize_interval):
    """optimize() indexes the new rows. With `optimize_interval` None, there is no index."""
    import lancedb
    import pyarrow as pa
    from lancedb.index import IvfRq

    schema = pa.schema({"id": pa.string(), "vector": pa.list_(pa.float32(), stream.vectors.shape[1])})
    table = lancedb.connect(path).create_table("rows", schema=schema)

    def commit_batch(number, vectors, ids):
        table.add(
            pa.table(
                [ids, pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])], schema=schema
            )
        )
        if optimize_interval and number == LANCE_FIRST_INDEXED_COMMIT:
            table.create_index("vector", config=IvfRq(distance_type=stream.metric))
        elif optimize_interval and number > LANCE_FIRST_INDEXED_COMMIT and number % optimize_interval == 0:
            table.optimize()

    return [measure_seconds(partial(commit_batch, number, *batch)) for number, batch in enumerate(stream, 1)]


def benchmark_write(directory, stream, writer_names):
    writers = {
        "streamhash": write_streamhash,
        "lancedb": partial(write_lancedb, optimize_interval=None),
        "lancedb-every-20": partial(write_lancedb, optimize_interval=20),
        "lancedb-current": partial(write_lancedb, optimize_interval=1),
    }
    warm_up = Stream(
        stream.vectors, stream.queries, stream.metric, min(len(stream.ids), 21_000), stream.batch_size
    )
    print_row(
        "Writer", "Total, s", "Median commit, ms", "Longest, ms", "Longest / median", "Write amplification"
    )
    for name in writer_names:
        writers[name](directory / "warm-up", warm_up)
        shutil.rmtree(directory / "warm-up")
        bytes_before = psutil.Process().io_counters().write_bytes
        start_time = time.perf_counter()
        commit_seconds = writers[name](directory / name, stream)
        total_seconds = time.perf_counter() - start_time
        amplification = (psutil.Process().io_counters().write_bytes - bytes_before) / stream.vectors.nbytes
        median, longest = 1000 * np.median(commit_seconds), 1000 * max(commit_seconds)
        print_row(
            name,
            f"{total_seconds:.1f}",
            f"{median:.1f}",
            f"{longest:.0f}",
            f"{longest / median:.0f}",
            f"{amplification:.1f}",
        )
        shutil.rmtree(directory / name)


def measure_reader(path, queries):
    """Return the row count, the recall at the default target, and the median microseconds of one query."""
    index = sh.open(path)
    recall = compute_recall(index.search(queries, K).ids, index.search(queries, K, recall=1).ids)
    seconds = [measure_seconds(partial(index.search, query, K)) for query in (*queries, *queries)]
    return len(index), recall, 1e6 * np.median(seconds[len(queries) :])


def benchmark_read(directory, stream):
    """The stream pauses for each measurement, so the reader sees a commit from its middle."""
    batch_count = -(-len(stream.ids) // stream.batch_size)
    read_points = set(np.linspace(0, batch_count - 1, READ_POINT_COUNT + 1, dtype=int)[1:].tolist())
    results = []
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        with stream.create_index(directory / "stream").writer() as writer:
            for number, batch in enumerate(stream):
                writer.add(*batch)
                writer.commit()
                if number in read_points:
                    results.append(pool.apply(measure_reader, (directory / "stream", stream.queries)))
        results.append(pool.apply(measure_reader, (directory / "stream", stream.queries)))
        shutil.rmtree(directory / "stream")
        print_row("Rows", "Writer", "Recall", "Latency, µs", "Fresh build, µs", "Ratio")
        for number, (row_count, recall, latency) in enumerate(results):
            if number < len(read_points):
                with stream.create_index(directory / "fresh").writer() as writer:
                    writer.add(stream.vectors[:row_count], stream.ids[:row_count])
                fresh_latency = pool.apply(measure_reader, (directory / "fresh", stream.queries))[2]
                shutil.rmtree(directory / "fresh")
            state = "open" if number < len(read_points) else "closed"
            print_row(
                f"{row_count:,}",
                state,
                f"{recall:.3f}",
                f"{latency:.0f}",
                f"{fresh_latency:.0f}",
                f"{latency / fresh_latency:.1f}",
            )


def benchmark_replace(directory, stream):
    """The first quarter of the stream is the index. The other three replace its rows in random order."""
    row_count = len(stream.ids) // 4
    random = np.random.default_rng(0)
    index = stream.create_index(directory / "replace")
    print_row("Times replaced", "Size / float32 rows", "Largest so far", "Recall")
    with index.writer() as writer:
        max_size = 0
        for cycle in range(4):
            ids = [stream.ids[row] for row in random.permutation(row_count)]
            vectors = stream.vectors[cycle * row_count : (cycle + 1) * row_count]
            for start in range(0, row_count, stream.batch_size):
                writer.add(vectors[start : start + stream.batch_size], ids[start : start + stream.batch_size])
                writer.commit()
                size = sum(file.size for file in index.snapshot.files.values()) / vectors.nbytes
                max_size = max(max_size, size)
            recall = measure_reader(index.path, stream.queries)[1]
            print_row(cycle, f"{size:.2f}", f"{max_size:.2f}", f"{recall:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--data", default="dino")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--batch-size", type=int, default=1000)
    parser.add_argument(
        "--parts", nargs="+", choices=["write", "read", "replace"], default=["write", "read", "replace"]
    )
    parser.add_argument(
        "--writers",
        nargs="+",
        help="Also lancedb-current and lancedb-every-20, which keep an index.",
        default=["streamhash", "lancedb"],
    )
    arguments = parser.parse_args()
    stream = Stream(*load_corpus(arguments.directory, arguments.data), arguments.rows, arguments.batch_size)
    parts = {
        "write": partial(benchmark_write, writer_names=arguments.writers),
        "read": benchmark_read,
        "replace": benchmark_replace,
    }
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as directory:
            parts[part](Path(directory), stream)


if __name__ == "__main__":
    main()
