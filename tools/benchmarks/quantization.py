"""Size, recall and speed of `vector_bits`, against the original rows, beside FAISS's SQ, PQ and RaBitQ.

python -m tools.benchmarks quantization DATA_DIRECTORY [--data dino] [--rows 1000000] [--bits 4]

The first table has whole indexes from `build`. The second has the recall of an exhaustive search over each
method's codes, which is the most that any index of those codes can reach.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import streamhash as sh
from tools.benchmarks.measure import (
    compute_exact_neighbors,
    compute_recall,
    convert_to_float32,
    load_corpus,
    measure_paired,
    print_row,
)

K = 10
TARGET_RECALL = 0.95
CANDIDATE_COUNT = (
    200  # true neighbors that are reranked by code; a row beyond them is assumed not to be a hit
)
TRAINING_ROW_COUNT = 16_384


def search_each(index, queries, recall):
    return [index.search(query, K, recall=recall) for query in queries]


def compare_indexes(indexes, base, queries, expected_ids):
    recalls = {name: min(TARGET_RECALL, index.info()["max_recall"] or 1) for name, index in indexes.items()}
    calls = [partial(search_each, index, queries, recalls[name]) for name, index in indexes.items()]
    print_row("Index", "Bytes per row", "Of float32", "max_recall", "Requested", "Recall@10", "µs per query")
    for (name, index), seconds in zip(indexes.items(), measure_paired(calls, 7), strict=True):
        info = index.info()
        recall = compute_recall(index.search(queries, K, recall=recalls[name]).ids, expected_ids)
        sizes = f"{info['bytes'] / len(base):.0f}", f"{info['bytes'] / (4 * base.size):.1%}"
        print_row(
            name,
            *sizes,
            info["max_recall"] or "",
            recalls[name],
            f"{recall:.3f}",
            f"{1e6 * seconds / len(queries):.0f}",
        )


def compare_codes(indexes, base, queries, metric, candidate_ids):
    import faiss

    dimension = base.shape[1]
    queries = convert_to_float32(queries, metric)
    sample = convert_to_float32(base[:: max(1, len(base) // TRAINING_ROW_COUNT)], metric)
    row_ids, candidate_indices = np.unique(candidate_ids, return_inverse=True)
    candidates = convert_to_float32(base[row_ids], metric)

    def report_recall(name, code_size, distances):
        hit_ids = np.take_along_axis(candidate_ids, np.argsort(distances, axis=1)[:, :K], axis=1)
        print_row(name, code_size, f"{compute_recall(hit_ids, candidate_ids[:, :K]):.3f}")

    def compute_distances(decoded):
        decoded = convert_to_float32(decoded, metric)
        return [
            np.square(decoded[rows] - query).sum(axis=1)
            for query, rows in zip(queries, candidate_indices, strict=True)
        ]

    print_row("Codes", "Bytes per row", "Recall@10")
    for index in indexes.values():
        if (bits := index.info()["vector_bits"]) is None:
            continue
        snapshot = index.snapshot
        code_size = snapshot.shards[0].read_stored_vectors(slice(0, 1)).nbytes
        report_recall(f"vector_bits={bits}", code_size, compute_distances(snapshot.read_vectors(row_ids)))
        descriptions = [f"SQ{bits}", f"RR{dimension},SQ{bits}"] if bits in (4, 6, 8) else []
        descriptions += [f"PQ{dimension * bits // 8}np"] if 8 % bits == 0 else []
        for description in descriptions:
            peer = faiss.index_factory(dimension, description)
            peer.train(sample)
            report_recall(
                f"FAISS {description}",
                peer.sa_code_size(),
                compute_distances(peer.sa_decode(peer.sa_encode(candidates))),
            )
        rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(dimension, dimension)))[0].astype(
            np.float32
        )
        peer = faiss.IndexRaBitQ(dimension, faiss.METRIC_L2, bits)
        peer.train(sample @ rotation)
        peer.add(candidates @ rotation)
        distances = compute_rabitq_distances(peer, queries @ rotation, candidate_indices)
        report_recall(f"FAISS RaBitQ{bits}, rotated", peer.code_size, distances)


def compute_rabitq_distances(peer, queries, candidate_indices):
    """RaBitQ ranks by its own estimator, not by decoded rows."""
    import faiss

    peer.qb = 0  # do not quantize the query
    computer = peer.get_distance_computer()
    distances = []
    for query, rows in zip(queries, candidate_indices, strict=True):
        computer.set_query(faiss.swig_ptr(query))
        distances.append([computer(row) for row in rows.tolist()])
    return distances


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--data", default="dino")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--queries", type=int, default=500)
    parser.add_argument("--bits", type=int, nargs="+", default=[4])
    parser.add_argument(
        "--cache", type=Path, help="Keep the indexes and the true neighbors here, and reuse them."
    )
    parser.add_argument("--parts", nargs="+", choices=["indexes", "codes"], default=["indexes", "codes"])
    arguments = parser.parse_args()
    base, queries, metric = load_corpus(arguments.directory, arguments.data)
    base = base[:: max(1, len(base) // arguments.rows)][: arguments.rows]
    queries = queries[: arguments.queries].astype(np.float32)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(
            arguments.cache or temporary_directory, f"{arguments.data}-{len(base)}-{len(queries)}"
        )
        indexes = {}
        for bits in (None, *arguments.bits):
            name = "default" if bits is None else f"vector_bits={bits}"
            path = directory / name
            indexes[name] = (
                sh.open(path) if path.exists() else sh.build(path, base, metric=metric, vector_bits=bits)
            )
        if not (directory / "neighbors.npy").exists():
            np.save(
                directory / "neighbors.npy", compute_exact_neighbors(base, queries, metric, CANDIDATE_COUNT)
            )
        candidate_ids = np.load(directory / "neighbors.npy")
        if "indexes" in arguments.parts:
            compare_indexes(indexes, base, queries, candidate_ids[:, :K])
        if "codes" in arguments.parts:
            compare_codes(indexes, base, queries, metric, candidate_ids)


if __name__ == "__main__":
    main()
