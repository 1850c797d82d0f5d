"""Search by vector against SymphonyQG and FAISS: time per query at equal recall, on one thread.

    python -m tools.benchmarks search DATA --cache DIRECTORY [--corpora sift dino:250000] [--plot FILE]

A corpus is sift, dino, dino96, siglip, fashion or text, with an optional row count. "text" searches siglip
with text queries, and its peers are FAISS indexes. Each engine is swept over its settings, all engines in
turn, and its time at a target recall is interpolated between the two settings around that recall.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import streamhash as sh
from tools.benchmarks.measure import compute_recall, convert_to_float32, measure_paired, print_row
from tools.benchmarks.search_peers import Corpus, Faiss, K, Streamhash, SymphonyQG

TARGETS = (0.95, 0.99)
QUERY_COUNT = 1000
TEXT_QUERY_COUNT = 200
TEXT_PEERS = ["IVF1024,PQ384x4fs,RFlat", "IVF1024,PQ384x4fsr,RFlat"]


class Point(NamedTuple):
    setting: object
    recall: float
    batch_seconds: float  # per query
    single_seconds: float


def search_batch(engine, setting, queries):
    return engine.configure(setting)(queries)


def search_singly(engine, setting, queries):
    search = engine.configure(setting)
    for query in queries:
        search(query)


def sweep_recall(engine, queries, expected, min_recall, max_recall):
    """Return (setting, recall) from the last setting below `min_recall` to the first above `max_recall`."""
    results = []
    for settings in engine.settings:
        curve = []
        for setting in settings:
            curve.append((setting, compute_recall(search_batch(engine, setting, queries), expected)))
            if curve[-1][1] >= max_recall and not (isinstance(engine, Streamhash) and setting < max_recall):
                break
        first = max([0, *(index for index, (_, recall) in enumerate(curve) if recall < min_recall)])
        results += curve[first:] if not isinstance(engine, Streamhash) else curve
    return results


def measure_points(engines, queries, expected, min_recall, max_recall, repeats):
    """Return each engine's Points by name. Batch and single searches of all engines are interleaved."""
    cases = [
        (engine, setting, recall)
        for engine in engines
        for setting, recall in sweep_recall(engine, queries, expected, min_recall, max_recall)
    ]
    singles = list(queries[:, None])
    calls = [partial(search_batch, engine, setting, queries) for engine, setting, _ in cases]
    calls += [partial(search_singly, engine, setting, singles) for engine, setting, _ in cases]
    seconds = measure_paired(calls, repeats).reshape(2, -1).T / len(queries)
    points = {engine.name: [] for engine in engines}
    for (engine, setting, recall), times in zip(cases, seconds.tolist(), strict=True):
        points[engine.name].append(Point(setting, recall, *times))
    return points


def find_pareto_front(points, field):
    """Return the recalls and times of the points that no faster point matches in recall."""
    front = []
    for point in sorted(points, key=lambda point: getattr(point, field)):
        if not front or point.recall > front[-1][0]:
            front.append((point.recall, getattr(point, field)))
    return np.array(front).T


def interpolate_seconds(points, field, target):
    recalls, seconds = find_pareto_front(points, field)
    log_seconds = np.interp(-np.log(1.001 - target), -np.log(1.001 - recalls), np.log(seconds), right=np.inf)
    return float(np.exp(log_seconds))


def print_comparison(label, points, targets):
    fields = ("batch_seconds", "single_seconds")
    peers = [name for name in points if not name.startswith("streamhash")]
    for target in targets:
        times = {
            name: [interpolate_seconds(points[name], field, target) for field in fields] for name in points
        }
        best = np.min([times[name] for name in peers], axis=0)
        rows = [(name, target, seconds) for name, seconds in times.items()]
        for name in points.keys() - peers:
            (point,) = (point for point in points[name] if point.setting == target)
            rows.append((f"{name}, recall={target}", round(point.recall, 3), point[2:]))
        for name, recall, seconds in rows:
            cells = [
                f"{1e6 * own:.1f} µs ({peer / own:.2f}x)" for own, peer in zip(seconds, best, strict=True)
            ]
            print_row(label, name, recall, *cells)


def print_work_and_scaling(label, engine, queries):
    statistics = engine.index.search(queries).statistics
    calls = [partial(engine.configure(0.95, threads), np.tile(queries, (4, 1))) for threads in (1, 2)]
    one, two = measure_paired(calls, 3)
    counts = ", ".join(f"{name} {count / len(queries):.0f}" for name, count in statistics._asdict().items())
    print(f"{label}, {engine.name}: {counts}; two threads are {one / two:.2f}x one")


def compare_corpus(arguments, specification):
    is_text = specification.startswith("text")
    corpus = Corpus(arguments.data, arguments.cache, specification.replace("text", "siglip"))
    engines = [Streamhash(corpus)]
    if is_text:
        texts = convert_to_float32(np.load(arguments.data / "siglip-text.npy"), "cosine")
        queries, targets = texts[:TEXT_QUERY_COUNT], TARGETS[:1]
        engines += [
            Streamhash(corpus, texts[len(texts) // 2 :]),
            *(Faiss(corpus, key) for key in arguments.text_peers),
        ]
    else:
        queries, targets = corpus.queries[-QUERY_COUNT:], TARGETS
        engines.append(SymphonyQG(corpus))
    expected = corpus.find_exact_neighbors(engines[0].index, queries, "text" if is_text else "neighbors")
    label = f"{specification.partition(':')[0]}, {corpus.row_count:,} rows"
    for engine in engines:
        print(
            f"{label}, {engine.name}: built in {engine.build_seconds:.1f} CPU s, {engine.size / 1e6:.0f} MB"
        )
    if arguments.prepare:
        return
    min_recall = 0.95 if is_text else 0.88
    points = measure_points(engines, queries, expected, min_recall, targets[-1], arguments.repeats)
    print_comparison(label, points, targets)
    print_work_and_scaling(label, engines[0], queries)
    (arguments.cache / f"{specification}.points.json").write_text(json.dumps([label, points]))


def compare_small_indexes(arguments):
    """Exact search of 1,000 and 10,000 rows against FAISS's flat index."""
    import faiss

    faiss.omp_set_num_threads(1)
    for name in ("sift", "dino"):
        for row_count in (1000, 10_000):
            corpus = Corpus(arguments.data, arguments.cache, f"{name}:{row_count}")
            base, queries = convert_to_float32(corpus.load_base(), corpus.metric), corpus.queries[:400]
            peer = faiss.IndexFlat(
                base.shape[1], faiss.METRIC_L2 if name == "sift" else faiss.METRIC_INNER_PRODUCT
            )
            peer.add(base)
            with tempfile.TemporaryDirectory() as directory:
                index = sh.build(Path(directory, "index"), base, metric=corpus.metric)
                searches = [partial(index.search, k=K, threads=1), partial(peer.search, k=K)]
                calls = [partial(search, queries) for search in searches]
                calls += [
                    lambda search=search, rows=queries[:, None]: list(map(search, rows))
                    for search in searches
                ]
                seconds = 1e6 * measure_paired(calls, arguments.repeats).reshape(2, 2) / len(queries)
            cells = [f"{own:.1f} / {flat:.1f} µs ({flat / own:.2f}x)" for own, flat in seconds]
            print_row(f"{name}, {row_count:,} rows", "streamhash / FAISS flat", 1, *cells)


def plot_recall(arguments):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.4 * len(arguments.corpora), 3.6), layout="constrained")
    for axes, name in zip(
        figure.subplots(1, len(arguments.corpora), squeeze=False)[0], arguments.corpora, strict=True
    ):
        label, engines = json.loads((arguments.cache / f"{name}.points.json").read_text())
        for engine, points in engines.items():
            recalls, seconds = find_pareto_front([Point(*point) for point in points], "batch_seconds")
            axes.semilogy(recalls, 1 / seconds, marker=".", label=engine)
        axes.set(title=label, xlabel="recall@10", ylabel="queries a second", xlim=(0.88, 1))
        axes.grid(alpha=0.3, which="both")
        axes.legend(fontsize=6, loc="best")
    figure.savefig(arguments.plot, dpi=100)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--cache", type=Path, required=True, help="keeps the indexes and results between runs"
    )
    parser.add_argument("--corpora", nargs="*", default=["sift", "dino", "siglip", "dino96", "text"])
    parser.add_argument("--text-peers", nargs="+", default=TEXT_PEERS, help="FAISS factory strings")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--prepare", action="store_true", help="only build the indexes")
    parser.add_argument("--small", action="store_true", help="also compare small indexes with FAISS flat")
    parser.add_argument("--plot", type=Path, help="draw the corpora, measuring those that have no result yet")
    arguments = parser.parse_args()
    print_row("Corpus", "Engine", "Recall", "Batch", "Single")
    for specification in arguments.corpora:
        if not (arguments.plot and (arguments.cache / f"{specification}.points.json").exists()):
            compare_corpus(arguments, specification)
    if arguments.small:
        compare_small_indexes(arguments)
    if arguments.plot:
        plot_recall(arguments)


if __name__ == "__main__":
    main()
