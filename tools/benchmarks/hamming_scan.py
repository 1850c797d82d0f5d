"""The exact Hamming scan beside faiss.IndexBinaryFlat in its faster mode, with equal threads."""

import argparse
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import faiss
import numpy as np

import streamhash as sh
from tools.benchmarks.code_sets import add_arguments, load_code_set
from tools.benchmarks.measure import load_corpus, measure_paired, measure_seconds, print_row

BATCH_SIZE = 128


def create_flat_peer(codes):
    peer = faiss.IndexBinaryFlat(8 * codes.shape[1])
    peer.add(np.asarray(codes))
    return peer


def compare_with_peer(search, peer, batches, k, repeats):
    """Our microseconds a query, and how many times as long the peer takes in its faster mode."""

    def run_peer(use_heap, queries=BATCH_SIZE):
        peer.use_heap = use_heap
        for _, codes in batches:
            peer.search(codes[:queries], k)

    def run_streamhash():
        for queries, _ in batches:
            search(queries, k)

    use_heap = min(
        (True, False), key=lambda mode: min(measure_seconds(partial(run_peer, mode, 32)) for _ in range(2))
    )
    our_seconds, peer_seconds = measure_paired([run_streamhash, partial(run_peer, use_heap)], repeats)
    query_count = sum(len(codes) for _, codes in batches)
    return f"{our_seconds / query_count * 1e6:,.0f} us, {peer_seconds / our_seconds:.1f}x"


def compare_batch_sizes(search, peer, queries, codes, repeats):
    batch = [(queries[:BATCH_SIZE], codes[:BATCH_SIZE])]
    singles = [(queries[row : row + 1], codes[row : row + 1]) for row in range(4 * repeats)]
    return [
        compare_with_peer(search, peer, *case, repeats) for case in ((batch, 10), (batch, 100), (singles, 10))
    ]


def measure_widths(options):
    print_row("codes", "rows", "bits", "batch, k=10", "batch, k=100", "one query, k=10")
    for millions, name, bits in product(options.millions, options.sets, options.bits):
        codes, queries, index = load_code_set(options, name, bits, millions)
        if not options.prepare:
            peer, search = create_flat_peer(codes), partial(index.search_codes, threads=options.threads)
            assert (search(queries[:16], 10).distances == peer.search(queries[:16], 10)[0]).all()
            cases = compare_batch_sizes(search, peer, queries, queries, 7 if millions == 1 else 3)
            print_row(name, f"{millions}M", bits, *cases)


def measure_sparse_codes(options):
    base, queries, _ = load_corpus(options.data, "sift")
    path = options.work / "ksph"
    index = sh.open(path) if path.exists() else sh.build(path, base, method="ksph", bits=256, codes_only=True)
    if not options.prepare:
        stored, codes = index.get(np.arange(len(index))).codes, index.model.encode(queries)
        peer, weighted = (
            create_flat_peer(stored),
            partial(index.search, rescore=False, threads=options.threads),
        )
        print(f"KSpH codes of sift, 256 bits, {np.bitwise_count(stored).sum() / len(stored):.1f} set")
        hamming = partial(index.search_codes, threads=options.threads)
        print_row("search_codes", *compare_batch_sizes(hamming, peer, codes, codes, 7))
        print_row(
            "search(rescore=False), encoding included",
            *compare_batch_sizes(weighted, peer, queries, codes, 7),
        )


def measure_filters(options):
    """Time against the plain scan of the same million codes."""
    codes, queries, index = load_code_set(options, options.sets[0], 256, 1)
    with tempfile.TemporaryDirectory(dir=options.work) as directory:
        sharded_index = sh.create(Path(directory, "index"), bits=256)
        with sharded_index.writer() as writer:
            for part in np.array_split(codes, 25):
                writer.add_codes(part)
                writer.commit()
            writer.delete(np.arange(0, len(codes), 100))
        searches = {
            f"filter keeps {label_count / 10}%": partial(index.search_codes, labels=range(label_count))
            for label_count in (900, 500, 100, 10, 1)
        }
        searches[f"{sharded_index.info()['shards']} shards, 1% deleted"] = sharded_index.search_codes
        print_row("case", "batch", "one query")
        for name, search in searches.items():
            ratios = []
            for batch, repeats in ((queries[:BATCH_SIZE], 15), (queries[:1], 51)):
                calls = [
                    partial(call, batch, threads=options.threads) for call in (search, index.search_codes)
                ]
                ratios.append(f"{np.divide(*measure_paired(calls, repeats)):.2f}")
            print_row(name, *ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {"widths": measure_widths, "sparse": measure_sparse_codes, "filters": measure_filters}
    parser.add_argument("part", choices=parts)
    add_arguments(parser, bits=[64, 128, 256, 512])
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    faiss.omp_set_num_threads(options.threads)
    parts[options.part](options)


if __name__ == "__main__":
    main()
