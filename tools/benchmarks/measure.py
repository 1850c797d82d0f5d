"""What the benchmarks share: paired timing, peak private memory, data sets and tables."""

import gzip
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil

FASHION_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")  # where Debian's dataset-fashion-mnist puts it
_PAUSE_SECONDS = 0.02  # OpenMP threads spin for a while after their work, on a core that the next call needs


def measure_seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _measure_after_pause(call):
    time.sleep(_PAUSE_SECONDS)
    return measure_seconds(call)


def measure_paired(calls, repeats):
    """Median seconds of each call, run in turn after one warm-up so that all see the same noise."""
    for call in calls:
        call()
    return np.median([[_measure_after_pause(call) for call in calls] for _ in range(repeats)], axis=0)


def measure_peak_memory(process, has_ended):
    """Return the peak private (anonymous) memory of `process` in bytes, sampled until it ends."""
    peak = 0
    while not has_ended():
        memory = process.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.005)
    return peak


def run_measured(command, **options):
    """Run a command. Returns its seconds and its peak private memory."""
    start = time.perf_counter()
    process = psutil.Popen([str(argument) for argument in command], **options)
    peak = measure_peak_memory(process, lambda: process.poll() is not None)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, peak


def load_fashion_mnist(part):
    """Pixels uint8 (n, 784) and labels of the "train" or "t10k" part."""
    pixels = gzip.decompress((FASHION_DIRECTORY / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((FASHION_DIRECTORY / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    return np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 784), np.frombuffer(
        labels, np.uint8, offset=8
    )


def load_corpus(directory, name):
    """Base rows, queries and metric of "sift", "dino", "siglip" or "fashion"."""
    if name == "fashion":
        return load_fashion_mnist("train")[0], load_fashion_mnist("t10k")[0][:2000], "l2"
    base, queries = (
        np.load(Path(directory, f"{name}-{part}.npy"), mmap_mode="r") for part in ("base", "queries")
    )
    return base, np.array(queries), "cosine" if name in ("dino", "siglip") else "l2"


def convert_to_float32(rows, metric):
    rows = np.array(rows, np.float32)
    if metric == "cosine":
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    return rows


def compute_exact_neighbors(base, queries, metric, k):
    """Exact neighbors by FAISS, from blocks of the base so that it may be larger than memory."""
    import faiss
    from faiss.contrib.exhaustive_search import knn_ground_truth

    faiss.omp_set_num_threads(psutil.cpu_count())
    blocks = (
        convert_to_float32(base[start : start + 200_000], metric)
        for start in range(0, base.shape[0], 200_000)
    )
    return knn_ground_truth(convert_to_float32(queries, metric), blocks, k, ngpu=0)[1]


def compute_recall(actual, expected):
    """Return the fraction of `expected` (queries, k) that is in `actual` (queries, any)."""
    return float(
        np.mean(
            [
                np.isin(expected_ids, actual_ids).mean()
                for actual_ids, expected_ids in zip(actual, expected, strict=True)
            ]
        )
    )


def print_row(*cells):
    """One row of a Markdown table."""
    print("| " + " | ".join(str(cell) for cell in cells) + " |", flush=True)
