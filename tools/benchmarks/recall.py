"""The recall promise: the recall delivered for each kind of query, filter and index, at k of 1, 10 and 100.

    python -m tools.benchmarks recall DATA [--corpora sift dino siglip fashion] [--rows 100000]

Exits with status 1 if a case is more than 0.01 below the target, beyond two standard errors of its sample.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

import streamhash as sh
from tools.benchmarks.measure import load_corpus, print_row

KS = (1, 10, 100)
TOLERANCE = 0.01


def build_index(path, base, metric, commit_count=1):
    index = sh.create(path, dimension=base.shape[1], metric=metric)
    with index.writer() as writer:
        for rows in np.array_split(base, commit_count):
            writer.add(rows)
            writer.commit()
    return index


def iter_cases(directory, base, queries, metric, texts):
    """Yield (name, index, queries, selected ids or None)."""
    random = np.random.default_rng(0)
    index = build_index(directory / "plain", base, metric)
    rows = base[random.integers(0, len(base), (10, len(queries)))].astype(np.float32)
    noise = queries.std() * (random.normal(size=queries.shape) + random.normal(size=queries.shape[1]))
    families = {
        "plain": queries,
        "mean of 2": rows[:2].mean(axis=0),
        "mean of 10": rows.mean(axis=0),
        "analogy": rows[0] - rows[1] + rows[2],
        "offset and noise": queries / 4 + noise,
    }
    if metric == "l2":
        families |= {"scaled by 0.3": 0.3 * queries, "scaled by 3": 3 * queries}
    if texts is not None:
        families["text"] = texts
    for name, vectors in families.items():
        yield name, index, vectors, None

    yield "random filter, 5%", index, queries, np.flatnonzero(random.random(len(base)) < 0.05)
    direction = rows[0, 0] - rows[1, 0]
    row_positions, query_positions = base @ direction, queries @ direction
    is_low = query_positions < np.median(query_positions)
    for name, ids, vectors in (
        ("correlated filter, 30%", row_positions < np.quantile(row_positions, 0.3), queries[is_low]),
        ("anti-correlated filter, 10%", row_positions > np.quantile(row_positions, 0.9), queries[is_low]),
    ):
        yield name, index, vectors, np.flatnonzero(ids)
    is_selected = np.ones(len(base), bool)
    is_selected[index.search(queries[:100], len(base) // 500, recall=1).ids] = False
    yield "filter without the queries' neighborhoods", index, queries[:100], np.flatnonzero(is_selected)

    outliers = base.astype(np.float32)
    outliers[77] = 1e9
    outliers[::100, 3] = -9999 * np.abs(queries).max()
    yield "outliers", build_index(directory / "outliers", outliers, metric), queries, None
    yield "grown tenfold", build_index(directory / "grown", base, metric, 10), queries, None
    scaled = base * random.lognormal(0, 0.7, (len(base), 1)).astype(np.float32)
    index = build_index(directory / "ip", scaled, "ip")
    for name in ("plain", "mean of 10", "offset and noise"):
        yield f"ip with varied norms, {name}", index, families[name], None


def measure_case(index, queries, ids, target):
    """Return a table cell for each k, and whether all of them keep the promise."""
    exact_distances = index.search(queries, max(KS), ids=ids, recall=1).distances
    cells, is_kept = [], True
    for k in KS:
        hits = index.search(queries, k, ids=ids, recall=target)
        kth_distances = exact_distances[:, k - 1 : k]
        recalls = (hits.distances <= kth_distances + 1e-6 * np.abs(kth_distances)).mean(axis=1)
        is_kept &= recalls.mean() + 2 * recalls.std() / len(recalls) ** 0.5 >= target - TOLERANCE
        cells.append(f"{recalls.mean():.3f} ({hits.statistics.rows_scanned / len(queries) / len(index):.1%})")
    return cells, is_kept


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--corpora", nargs="+", default=["sift", "dino", "siglip", "fashion"])
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--queries", type=int, default=400)
    parser.add_argument("--recall", type=float, default=0.95)
    arguments = parser.parse_args()
    print_row("Corpus", "Case", *(f"k = {k}: recall (rows scanned)" for k in KS))
    failures = []
    for name in arguments.corpora:
        base, queries, metric = load_corpus(arguments.data, name)
        base = np.array(base[:: max(1, len(base) // arguments.rows)])
        queries = queries[: arguments.queries].astype(np.float32)
        texts = np.load(arguments.data / "siglip-text.npy")[: len(queries)] if name == "siglip" else None
        with tempfile.TemporaryDirectory() as directory:
            for case, index, vectors, ids in iter_cases(Path(directory), base, queries, metric, texts):
                cells, is_kept = measure_case(index, vectors, ids, arguments.recall)
                print_row(name, case, *cells)
                failures += [] if is_kept else [f"{name}: {case}"]
    if failures:
        sys.exit(f"Below the target: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
