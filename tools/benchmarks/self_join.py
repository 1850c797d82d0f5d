"""Time `index.duplicates()` on rows with planted copies, beside self-joins in FAISS.

One row in 20 is replaced by a copy of another, within the cosine distance --distance. Half of the change is
noise, and half points to a random row. Pair recall is the fraction of copies that are grouped with their
source. FAISS only lists pairs, and is not charged for grouping them. It assigns each row once, for both
adding and searching, and searches in list order. Rows beyond the corpus are its rows with permuted columns.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import streamhash as sh
from tools.benchmarks.measure import convert_to_float32, load_corpus, print_row

COPY_INTERVAL = 20
BLOCK_SIZE = 100_000


def generate_blocks(base, row_count, dimension, max_distance):
    """Yield blocks of unit rows. In a block, row 20 * i is a copy of the row half a block away, plus one."""
    rng = np.random.default_rng(0)
    for start in range(0, row_count, BLOCK_SIZE):
        repetition, offset = divmod(start, len(base))
        columns = np.random.default_rng(repetition).permutation(base.shape[1]) if repetition else slice(None)
        block = convert_to_float32(base[offset : offset + BLOCK_SIZE][:, columns][:, :dimension], "cosine")
        copies, sources = list_planted_pairs(BLOCK_SIZE).T
        noise = convert_to_float32(rng.normal(size=(len(copies), dimension)), "cosine")
        directions = noise + convert_to_float32(
            block[rng.choice(sources, len(copies))] - block[sources] + 1e-6, "cosine"
        )
        lengths = np.sqrt(2 * rng.uniform(0, max_distance, (len(copies), 1)))
        block[copies] = convert_to_float32(
            block[sources] + lengths * convert_to_float32(directions, "cosine"), "cosine"
        )
        yield block


def list_planted_pairs(row_count):
    copies = np.arange(0, row_count, COPY_INTERVAL)
    return np.column_stack(
        [copies, copies - copies % BLOCK_SIZE + (copies + BLOCK_SIZE // 2 + 1) % BLOCK_SIZE]
    )


def open_index(options, base):
    path = options.work_directory / f"planted-{options.rows}-{options.dimension}-{options.distance}.idx"
    if not path.exists():
        with sh.create(path, dimension=options.dimension, metric="cosine").writer() as writer:
            for block in generate_blocks(base, options.rows, options.dimension, options.distance):
                writer.add(block.astype(np.float16))
    return sh.open(path)


def measure_duplicates(index, max_distance):
    """Return the seconds, the pair recall and the number of grouped rows."""
    index.duplicates(max_distance=max_distance, where="id < 10000")  # loads the kernels
    start = time.perf_counter()
    groups = index.duplicates(max_distance=max_distance)
    seconds = time.perf_counter() - start
    labels = -np.arange(len(index)) - 1
    labels[np.concatenate(groups)] = np.arange(len(groups)).repeat(list(map(len, groups)))
    copies, sources = labels[list_planted_pairs(len(index)).T]
    return seconds, (copies == sources).mean(), int((labels >= 0).sum())


def measure_faiss(vectors, max_distance, setting):
    """Run a setting PCA_DIMENSION,NLIST,NPROBE, where a dimension of 0 means no PCA. Returns as above."""
    import faiss
    from faiss.contrib import ivf_tools

    dimension, nlist, nprobe = map(int, setting.split(","))
    start = time.perf_counter()
    projected = vectors
    if dimension:
        pca = faiss.PCAMatrix(vectors.shape[1], dimension)
        pca.train(vectors[:: len(vectors) // 10_000].copy())
        projected = pca.apply(vectors)
    index = faiss.index_factory(projected.shape[1], f"IVF{nlist},Flat")
    index.cp.niter = 4
    index.train(projected[:: max(1, len(vectors) // (40 * nlist))].copy())
    list_ids = index.quantizer.search(projected, nprobe)[1]
    ivf_tools.add_preassigned(index, projected, list_ids[:, 0].copy())
    index.nprobe = nprobe
    order = np.argsort(list_ids[:, 0])
    squares, neighbors = ivf_tools.search_preassigned(index, projected[order], 3, list_ids[order])
    rows, ranks = np.nonzero((squares <= 2 * max_distance) & (neighbors != order[:, None]))
    pairs = np.column_stack([order[rows], neighbors[rows, ranks]])
    if dimension:
        chunks = np.array_split(pairs, 1 + len(pairs) // 1000)
        products = np.concatenate([np.vecdot(vectors[chunk[:, 0]], vectors[chunk[:, 1]]) for chunk in chunks])
        pairs = pairs[1 - products <= max_distance]
    seconds = time.perf_counter() - start
    keys, planted_keys = (
        np.sort(array) @ [len(vectors), 1] for array in (pairs, list_planted_pairs(len(vectors)))
    )
    return seconds, np.isin(planted_keys, keys).mean(), len(np.unique(pairs))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("work_directory", type=Path, help="keeps the index between runs")
    parser.add_argument("--rows", type=int, default=1_000_000, help="a multiple of 100,000")
    parser.add_argument("--dimension", type=int, default=384, help="keep only the first columns")
    parser.add_argument("--distance", type=float, default=0.005, help="the largest distance of a copy")
    parser.add_argument("--peers", nargs="*", default=["48,2048,1", "48,2048,2", "0,1024,1"])
    parser.add_argument("--prepare", action="store_true", help="only build the index")
    options = parser.parse_args()
    index = open_index(options, load_corpus(options.data_directory, "dino")[0])
    if options.prepare:
        return

    def print_result(method, seconds, recall, row_count):
        print_row(method, f"{seconds:.1f}", f"{recall:.3f}", f"{row_count:,}")

    print_row(f"{len(index):,} rows", "seconds", "pair recall", "rows with copies")
    print_result("duplicates()", *measure_duplicates(index, None))
    print_result(f"duplicates(max_distance={options.distance})", *measure_duplicates(index, options.distance))
    if options.peers:
        vectors = np.concatenate([batch.vectors for batch in index.iter_rows()], dtype=np.float32)
        for setting in options.peers:
            print_result(f"FAISS {setting}", *measure_faiss(vectors, options.distance, setting))


if __name__ == "__main__":
    main()
