"""Stream in, search, delete, compact and verify many codes with string ids, under a memory cap.

python -m tools.benchmarks scale_codes NEW_DIRECTORY [--millions 100] [--cap-mb 1024]

The cap is the kernel's limit on private memory (RLIMIT_DATA). Mapped files do not count towards it,
so the index is dropped from the page cache before each step, which then starts from the disk.
"""

import argparse
import os
import resource
import shutil
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import streamhash as sh
from tools.benchmarks.measure import print_row, run_measured

BITS, BATCH_SIZE, BATCHES_PER_COMMIT = 256, 100_000, 10
DELETE_INTERVAL = 100


def generate_codes(batch):
    words = np.random.default_rng(batch).integers(0, 2**64, (BATCH_SIZE, BITS // 64), np.uint64)
    return words.view(np.uint8)


def generate_ids(rows):
    """Distinct names of 28 characters, in no order."""
    digits = (np.asarray(rows, np.uint64) * np.uint64(0x9E3779B97F4A7C15)).astype(">u8").tobytes().hex(" ", 8)
    return f"photos/a{digits.replace(' ', '.jpg photos/a')}.jpg".split()


def stream_codes(index, rows):
    with index.writer() as writer:
        for batch in range(rows // BATCH_SIZE):
            writer.add_codes(
                generate_codes(batch), generate_ids(np.arange(batch * BATCH_SIZE, (batch + 1) * BATCH_SIZE))
            )
            if (batch + 1) % BATCHES_PER_COMMIT == 0:
                writer.commit(checkpoint=batch + 1)
    assert len(index) == rows


def generate_queries(rows):
    """128 rows from all over the index, and their codes with one bit flipped."""
    batches = np.linspace(0, rows // BATCH_SIZE - 1, 8).astype(int)
    row_indices = (batches[:, None] * BATCH_SIZE + np.arange(16)).ravel()
    queries = np.concatenate([generate_codes(batch)[:16] for batch in batches])
    queries[:, 0] ^= 1
    return row_indices, queries


@contextmanager
def time_step(name):
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    print_row(f"- {name}", f"{time.perf_counter() - wall:.3f}", f"{time.process_time() - cpu:.3f}", "", "")


def search_codes(index, rows):
    row_indices, queries = generate_queries(rows)
    is_live = (row_indices % DELETE_INTERVAL != 0) | (len(index) == rows)
    for name, count in (("first query, from disk", 1), ("one query", 1), ("128 queries", 128)):
        with time_step(name):
            hits = index.search_codes(queries[:count], 10)
        assert ((hits.ids[:, 0] == generate_ids(row_indices[:count])) == is_live[:count]).all()
    with time_step("look up 100 ids, from disk"):
        assert (
            np.bitwise_count(
                index.get(generate_ids(row_indices[is_live][:100])).codes ^ queries[is_live][:100]
            ).sum(1)
            == 1
        ).all()


def delete_rows(index, rows):
    with index.writer() as writer:
        for start in range(0, rows, BATCH_SIZE * DELETE_INTERVAL):
            writer.delete(
                generate_ids(
                    np.arange(start, min(rows, start + BATCH_SIZE * DELETE_INTERVAL), DELETE_INTERVAL)
                )
            )
    assert len(index) == rows - rows // DELETE_INTERVAL


def compact_index(index, _rows):
    with index.writer() as writer:
        writer.compact()
    assert index.info()["deleted_rows"] == 0


def verify_index(index, _rows):
    index.verify()


STEPS = {
    "stream": stream_codes,
    "search": search_codes,
    "delete": delete_rows,
    "compact": compact_index,
    "verify": verify_index,
}


def evict_page_cache(directory):
    for path in directory.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def get_child_cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--millions", type=int, default=100)
    parser.add_argument("--cap-mb", type=int, default=1024)
    parser.add_argument("--step", choices=STEPS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.step:
        resource.setrlimit(resource.RLIMIT_DATA, (arguments.cap_mb << 20,) * 2)
        return STEPS[arguments.step](sh.open(arguments.directory), arguments.millions * 1_000_000)
    sh.create(arguments.directory, bits=BITS)
    try:
        print_row("Step", "seconds", "CPU seconds", "peak private MB", "index GB")
        for step in ("stream", "search", "delete", "compact", "search", "verify"):
            evict_page_cache(arguments.directory)
            cpu = get_child_cpu_seconds()
            wall, peak = run_measured([sys.executable, "-m", __spec__.name, *sys.argv[1:], "--step", step])
            size = sum(path.stat().st_size for path in arguments.directory.iterdir())
            print_row(
                step, f"{wall:.1f}", f"{get_child_cpu_seconds() - cpu:.1f}", peak >> 20, f"{size / 1e9:.2f}"
            )
    finally:
        shutil.rmtree(arguments.directory)


if __name__ == "__main__":
    main()
