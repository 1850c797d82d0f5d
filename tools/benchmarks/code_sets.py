"""Code sets for the benchmarks, each with its queries and its index, cached in a work directory."""

from pathlib import Path

import numpy as np

import streamhash as sh
from tools.benchmarks.measure import load_corpus

MILLION = 1_000_000
QUERY_COUNT = 500


def add_arguments(parser, bits):
    parser.add_argument("data", type=Path, help="the directory of the corpora")
    parser.add_argument("work", type=Path, help="where codes and indexes are cached between runs")
    parser.add_argument(
        "--sets", nargs="+", default=["random", "sift", "dino"], help="ITQ codes, or KSpH's as in sift-ksph"
    )
    parser.add_argument("--bits", nargs="+", type=int, default=bits)
    parser.add_argument("--millions", nargs="+", type=int, default=[1])
    parser.add_argument("--prepare", action="store_true", help="only create the codes and indexes")


def _generate_codes(options, name, bits, millions):
    rng = np.random.default_rng(millions)

    def generate_random_codes(row_count):
        return rng.integers(0, 256, (row_count, bits // 8), dtype=np.uint8)

    if name == "random":
        return generate_random_codes(millions * MILLION), generate_random_codes(QUERY_COUNT)
    if millions == 1:
        corpus_name, _, method = name.partition("-")
        base, queries, metric = load_corpus(options.data, corpus_name)
        model = (sh.fit_ksph if method == "ksph" else sh.fit_itq)(base[::20], bits, metric=metric)
        return model.encode(base), model.encode(queries[:QUERY_COUNT])
    # A corpus has a million rows. Each further million is a copy with one bit in 16 flipped.
    codes, queries, _ = load_code_set(options, name, bits, 1)
    copies = [codes]
    for _ in range(millions - 1):
        copies.append(codes ^ np.bitwise_and.reduce([generate_random_codes(MILLION) for _ in range(4)]))
    return np.concatenate(copies), queries


def load_code_set(options, name, bits, millions):
    """Return codes, query codes and an index of the codes, labeled with their row index modulo 1,000."""
    directory = options.work / f"{name}-{bits}-{millions}"
    if not (directory / "queries.npy").exists():
        codes, queries = _generate_codes(options, name, bits, millions)
        directory.mkdir(parents=True)
        with sh.create(directory / "index", bits=bits).writer() as writer:
            writer.add_codes(codes, labels=np.arange(len(codes)) % 1000 if millions == 1 else None)
        np.save(directory / "codes.npy", codes)
        np.save(directory / "queries.npy", queries)
    codes = np.load(directory / "codes.npy", mmap_mode="r")
    return codes, np.load(directory / "queries.npy"), sh.open(directory / "index")
