"""Duplicate groups and radius search beside FAISS's IndexBinaryMultiHash and its flat range search.

The radius is 3 at 64 bits and 15 at 256. To find duplicates FAISS must search for every row. It is timed on
an even sample of them and scaled up, and is charged neither for building nor for joining pairs into groups.
"""

import argparse
from functools import partial
from itertools import product

import faiss
import numpy as np

from tools.benchmarks.code_sets import add_arguments, load_code_set
from tools.benchmarks.measure import measure_paired, measure_seconds, print_row

SAMPLE_SIZE = 10_000
FLAT_SAMPLE_SIZE = 500


def iter_peers(bits, radius):
    """Yield the flat index, and the two exact multi-hash settings: no flips in a table, and one."""
    yield "flat", faiss.IndexBinaryFlat(bits), FLAT_SAMPLE_SIZE
    for flips in (0, 1):
        tables = (radius + 1) // (flips + 1)
        peer = faiss.IndexBinaryMultiHash(bits, tables, bits // tables)
        peer.nflip = flips
        yield f"multi-hash, {tables} tables", peer, SAMPLE_SIZE


def measure_fastest_peer(index, codes, bits, radius):
    """Return the seconds per query of the fastest FAISS index, and its name."""
    times = []
    for name, peer, count in iter_peers(bits, radius):
        peer.add(np.asarray(codes))
        queries = np.ascontiguousarray(codes[:: len(codes) // count])
        times.append((measure_seconds(partial(peer.range_search, queries, radius + 1)) / len(queries), name))
        counts = np.diff(peer.range_search(queries[:100], radius + 1)[0])
        assert counts.tolist() == list(map(len, index.within(queries[:100], radius).ids))
    return min(times)


def measure_grouping(index, radius, repeats):
    """Return the median seconds, and the number of rows that are in a group."""
    sizes = []
    times = [
        measure_seconds(lambda: sizes.append(sum(map(len, index.duplicates(radius))))) for _ in range(repeats)
    ]
    return np.median(times), sizes[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, bits=[64, 256])
    options = parser.parse_args()
    print_row(
        "codes", "bits", "rows", "rows in groups", "duplicates", "FAISS", "within, first", "within, repeated"
    )
    for name, bits, millions in product(options.sets, options.bits, options.millions):
        codes, _, index = load_code_set(options, name, bits, millions)
        if options.prepare:
            continue
        radius = bits // 16 - 1
        seconds, grouped_count = measure_grouping(index, radius, 3 if millions == 1 else 1)
        fields = name, bits, f"{millions}M", f"{grouped_count:,}", f"{seconds:.2f} s"
        if millions > 1:
            print_row(*fields)
            continue
        within = partial(index.within, np.ascontiguousarray(codes[:: len(codes) // SAMPLE_SIZE]), radius)
        first_seconds, repeat_seconds = measure_seconds(within), measure_paired([within], 1)[0]
        peer_seconds, peer_name = measure_fastest_peer(index, codes, bits, radius)
        print_row(
            *fields,
            f"{peer_seconds * len(codes):.1f} s ({peer_name}), {peer_seconds * len(codes) / seconds:.0f}x",
            *(
                f"{duration / SAMPLE_SIZE * 1e6:.1f} us, {peer_seconds * SAMPLE_SIZE / duration:.1f}x"
                for duration in (first_seconds, repeat_seconds)
            ),
        )


if __name__ == "__main__":
    main()
