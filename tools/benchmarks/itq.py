"""ITQ's fit and encoding beside FAISS's ITQTransform with IndexLSH, from float32 rows in memory."""

import argparse
import time
from itertools import groupby

import faiss
import numpy as np

import streamhash as sh
from tools.benchmarks.measure import (
    compute_exact_neighbors,
    compute_recall,
    convert_to_float32,
    load_corpus,
    print_row,
)

QUERY_COUNT = 1000
DEFAULT_CASES = ["sift:64", "sift:128", "dino:64", "dino:256", "fashion:64"]


def fit_streamhash(vectors, bits, metric):
    return sh.fit_itq(vectors, bits, metric).encode


def fit_faiss(vectors, bits, _):
    transform = faiss.ITQTransform(vectors.shape[1], bits, True)
    index = faiss.IndexPreTransform(transform, faiss.IndexLSH(bits, bits, False, False))
    index.train(vectors)
    return index.sa_encode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "directory", metavar="DATA", help="holds sift-base.npy, dino-base.npy and their queries"
    )
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES, metavar="CORPUS:BITS")
    arguments = parser.parse_args()
    libraries = {"streamhash": fit_streamhash, "FAISS": fit_faiss}
    warm_up_vectors = np.random.default_rng(0).random((70_000, 8), np.float32)
    for fit in libraries.values():
        fit(warm_up_vectors, 8, "cosine")(warm_up_vectors)
    print_row(
        "corpus", "bits", "library", "fit seconds", "encode seconds", "10 true neighbors in the top 100"
    )
    for name, cases in groupby((case.split(":") for case in arguments.cases), key=lambda case: case[0]):
        vectors, queries, metric = load_corpus(arguments.directory, name)
        expected_ids = compute_exact_neighbors(vectors, queries[:QUERY_COUNT], metric, 10)
        vectors = convert_to_float32(vectors, metric)
        queries = convert_to_float32(queries[:QUERY_COUNT], metric)
        for _, bits in cases:
            for library, fit in libraries.items():
                start_time = time.perf_counter()
                encode = fit(vectors, int(bits), metric)
                fit_seconds = time.perf_counter() - start_time
                codes = encode(vectors)
                encode_seconds = time.perf_counter() - start_time - fit_seconds
                recall = compute_recall(faiss.knn_hamming(encode(queries), codes, 100)[1], expected_ids)
                print_row(name, bits, library, f"{fit_seconds:.2f}", f"{encode_seconds:.2f}", f"{recall:.3f}")


if __name__ == "__main__":
    main()
