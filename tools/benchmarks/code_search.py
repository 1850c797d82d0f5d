"""`search_codes(recall=)` beside FAISS's binary IVF and HNSW, on one thread at equal tie-aware recall.

Each peer gets the smallest nprobe or efSearch that reaches the recall that streamhash reached.
"""

import argparse
from functools import partial
from itertools import product

import faiss
import numpy as np

from tools.benchmarks.code_sets import add_arguments, load_code_set
from tools.benchmarks.measure import measure_paired, measure_seconds, print_row

K = 10
PEERS = {"BIVF1024": "nprobe", "BIVF4096": "nprobe", "BHNSW16": "efSearch"}


def load_peer(directory, description, codes):
    path = directory / f"{description}.faiss"
    if not path.exists():
        peer = faiss.index_binary_factory(8 * codes.shape[1], description)
        peer.train(np.array(codes[:: max(1, len(codes) // 160_000)]))
        peer.add(np.asarray(codes))
        faiss.write_index_binary(peer, str(path))
    return faiss.read_index_binary(str(path))


def compute_tie_aware_recall(distances, exact_distances):
    return float(((distances >= 0) & (distances <= exact_distances[:, -1:])).mean())


def tune_peer(peer, parameter, queries, exact_distances, target_recall):
    """Set the smallest value of `parameter`, in steps of 10%, that reaches the recall. Return success."""
    for value in np.unique(np.geomspace(1, 2048, 80).astype(int)).tolist():
        setattr(peer.hnsw if parameter == "efSearch" else peer, parameter, value)
        if compute_tie_aware_recall(peer.search(queries, K)[0], exact_distances) >= target_recall:
            return True
    return False


def search_one_by_one(search, queries):
    for row in range(len(queries)):
        search(queries[row : row + 1], K)


def compare_searches(options, name, bits, millions):
    codes, queries, index = load_code_set(options, name, bits, millions)
    directory = options.work / f"{name}-{bits}-{millions}"
    peers = {description: load_peer(directory, description, codes) for description in options.peers}
    if options.prepare:
        return
    faiss.omp_set_num_threads(1)
    searches = {"streamhash": partial(index.search_codes, recall=options.recall, threads=1)}
    searches["exact"] = partial(index.search_codes, threads=1)
    exact_distances = index.search_codes(queries, K).distances
    first_seconds = measure_seconds(partial(index.search_codes, queries[:1], K, recall=options.recall))
    recall = compute_tie_aware_recall(searches["streamhash"](queries, K).distances, exact_distances)
    for description, peer in peers.items():
        if tune_peer(peer, PEERS[description], queries, exact_distances, recall):
            searches[description] = peer.search
    batch = measure_paired([partial(search, queries, K) for search in searches.values()], 3)
    single = measure_paired([partial(search_one_by_one, search, queries) for search in searches.values()], 3)
    cells = (
        f"{engine} {batch_seconds / len(queries) * 1e6:.0f} / {single_seconds / len(queries) * 1e6:.0f}"
        for engine, batch_seconds, single_seconds in zip(searches, batch, single, strict=True)
    )
    print_row(name, f"{millions}M", bits, f"{recall:.3f}", f"{first_seconds:.1f}", *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, bits=[64, 256])
    parser.add_argument("--recall", type=float, default=0.95)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    options = parser.parse_args()
    print_row("codes", "rows", "bits", "recall", "first call, s", "microseconds a query, batch / single")
    for millions, name, bits in product(options.millions, options.sets, options.bits):
        compare_searches(options, name, bits, millions)


if __name__ == "__main__":
    main()
