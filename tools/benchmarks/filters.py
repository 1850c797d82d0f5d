"""Filtered single-query search against LanceDB with scalar indexes, for new and for repeated filters.

Both get the same float32 vectors, columns and SQL text. LanceDB's search parameters are the fastest that
reach the target recall on separate tuning queries; streamhash runs with its defaults. Indexes and tuned
parameters are kept in the work directory.
"""

import argparse
import json
import operator
import time
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import streamhash as sh
from tools.benchmarks.measure import convert_to_float32, load_corpus, print_row

K = 10
TARGET_RECALL = 0.95
SELECTIVITIES = (0.001, 0.01, 0.1, 0.9)
CATEGORY_COUNT = 10
MAX_PRICE = 1000
TUNING_QUERY_COUNT = 20
WARM_UP_QUERY_COUNT = 5
NPROBES = (8, 16, 32, 64, 128, 256, 1024)
REFINE_FACTORS = (3, 10)


class Filter(NamedTuple):
    text: str
    expression: pc.Expression


class Workload:
    """Vectors with a uniform price and one of ten categories, both independent of the vector."""

    def __init__(self, base, queries, metric):
        self.vectors = convert_to_float32(base, metric)
        self.queries = convert_to_float32(queries, metric)
        random = np.random.default_rng(0)
        self.prices = random.uniform(0, MAX_PRICE, len(base))
        self.categories = random.integers(CATEGORY_COUNT, size=len(base))
        norms = np.einsum("ij,ij->i", self.vectors, self.vectors)
        self.scores = norms - 2 * self.queries @ self.vectors.T  # ordered like the distances

    def build_table(self):
        names = pa.array([f"category {index}" for index in range(CATEGORY_COUNT)])
        vectors = pa.FixedSizeListArray.from_arrays(self.vectors.ravel(), self.vectors.shape[1])
        ids = np.arange(len(vectors))
        return pa.table(
            {"id": ids, "vector": vectors, "price": self.prices, "category": names.take(self.categories)}
        )

    def generate_filter(self, random, kind, selectivity):
        """Return a filter as SQL text, as an Arrow expression, and as the flags of its rows."""
        is_broad = selectivity > 0.5
        price_fraction = selectivity
        category = int(random.integers(CATEGORY_COUNT))
        if kind == "category and range":
            category_fraction = 1 - 1 / CATEGORY_COUNT if is_broad else 1 / CATEGORY_COUNT
            price_fraction = min(0.999, selectivity / category_fraction)
        low = round(random.uniform(0, MAX_PRICE * (1 - price_fraction)), 6)
        high = round(low + MAX_PRICE * price_fraction, 6)
        text = f"price >= {low} and price < {high}"
        expression = (pc.field("price") >= low) & (pc.field("price") < high)
        flags = (self.prices >= low) & (self.prices < high)
        if kind == "category and range":
            compare, symbol = (operator.ne, "!=") if is_broad else (operator.eq, "=")
            text = f"category {symbol} 'category {category}' and {text}"
            expression = compare(pc.field("category"), f"category {category}") & expression
            flags &= compare(self.categories, category)
        return Filter(text, expression), flags

    def generate_cases(self, query_indices, kind, selectivity, is_repeated):
        """Return (query index, filter, ids that count as correct) for each query."""
        random = np.random.default_rng([query_indices[0], is_repeated])
        cases = []
        for query_index in query_indices:
            if not (cases and is_repeated):
                where, flags = self.generate_filter(random, kind, selectivity)
                matching_ids = np.flatnonzero(flags)
            scores = self.scores[query_index, matching_ids]
            cases.append((query_index, where, matching_ids[scores <= np.partition(scores, K - 1)[K - 1]]))
        return cases

    def run_cases(self, search, cases):
        """Return the mean milliseconds per query and the recall, after the warm-up queries."""
        seconds, recalls = [], []
        for query_index, where, correct_ids in cases:
            start = time.perf_counter()
            ids = search(self.queries[query_index], where)
            seconds.append(time.perf_counter() - start)
            recalls.append(len(set(ids.tolist()) & set(correct_ids.tolist())) / K)
        return 1e3 * np.mean(seconds[WARM_UP_QUERY_COUNT:]), np.mean(recalls)


def open_lance_table(directory, workload):
    import lancedb
    from lancedb.index import Bitmap, BTree, IvfRq

    database = lancedb.connect(directory)
    if "rows" in database.list_tables().tables:
        return database.open_table("rows")
    table = database.create_table("rows", workload.build_table())
    table.create_index("vector", config=IvfRq(num_partitions=round(len(table) ** 0.5), sample_rate=64))
    table.create_index("price", config=BTree())
    table.create_index("category", config=Bitmap())
    return table


def create_lance_search(table, strategy, nprobes, refine_factor):
    def search(query, where):
        is_post_filter = strategy == "post-filter"
        request = (
            table.search(query).where(where.text, prefilter=not is_post_filter).select(["id", "_distance"])
        )
        request = request.limit(2 * K if is_post_filter else K)
        if strategy == "flat":
            request = request.bypass_vector_index()
        else:
            request = request.nprobes(nprobes).refine_factor(refine_factor)
        return request.to_arrow()["id"].to_numpy()[:K]

    return search


def tune_lance(table, workload, kind, selectivity):
    """Return the fastest (strategy, nprobes, refine factor) that reaches the target recall."""
    cases = workload.generate_cases(range(TUNING_QUERY_COUNT), kind, selectivity, is_repeated=False)
    strategies = ["prefilter", *(["post-filter"] if selectivity > 0.5 else [])]
    ladders = [
        [(strategy, nprobes, refine_factor) for nprobes in NPROBES]
        for strategy, refine_factor in product(strategies, REFINE_FACTORS)
    ]
    if selectivity <= 0.01:
        ladders.insert(0, [("flat", 0, 0)])
    best_milliseconds, best_parameters = np.inf, None
    for ladder in ladders:
        for parameters in ladder:
            milliseconds, recall = workload.run_cases(create_lance_search(table, *parameters), cases)
            if recall >= TARGET_RECALL and milliseconds < best_milliseconds:
                best_milliseconds, best_parameters = milliseconds, parameters
            if recall >= TARGET_RECALL or milliseconds > 1.5 * best_milliseconds:
                break
    return best_parameters


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--corpus", default="sift")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--queries", type=int, default=100)
    parser.add_argument("--prepare", action="store_true", help="Only build and tune LanceDB.")
    arguments = parser.parse_args()
    base, queries, metric = load_corpus(arguments.data_directory, arguments.corpus)
    query_indices = range(TUNING_QUERY_COUNT, TUNING_QUERY_COUNT + arguments.queries)
    workload = Workload(base[: arguments.rows], queries[: query_indices.stop], metric)
    directory = arguments.work_directory / f"{arguments.corpus}-{arguments.rows}"
    lance_table = open_lance_table(directory / "lance", workload)
    scenarios = list(product(["range", "category and range"], SELECTIVITIES))
    parameters_path = directory / "lance-parameters.json"
    if not parameters_path.exists():
        parameters_path.write_text(
            json.dumps([tune_lance(lance_table, workload, *scenario) for scenario in scenarios])
        )
    if arguments.prepare:
        return
    index_path = directory / "streamhash"
    index = sh.open(index_path) if index_path.exists() else sh.build(index_path, workload.build_table())
    # A first read of a page verifies its checksum. Other queries than the measured ones pay for that here.
    index.search(convert_to_float32(queries[query_indices.stop :], metric), K)

    searches = {
        "text": lambda query, where: index.search(query, K, where=where.text).ids[0],
        "expression": lambda query, where: index.search(query, K, where=where.expression).ids[0],
    }
    headings = ["Filter", "Matches", "Use", "streamhash ms", "Recall", "LanceDB ms", "Recall", "Ratio"]
    print_row(*headings, "Expression ms", "LanceDB parameters")
    lance_parameters = json.loads(parameters_path.read_text())
    for (kind, selectivity), parameters in zip(scenarios, lance_parameters, strict=True):
        for is_repeated in (False, True):
            cases = workload.generate_cases(query_indices, kind, selectivity, is_repeated)
            own_time, own_recall = workload.run_cases(searches["text"], cases)
            peer_time, peer_recall = workload.run_cases(create_lance_search(lance_table, *parameters), cases)
            expression_time, _ = workload.run_cases(searches["expression"], cases)
            print_row(
                kind,
                f"{100 * selectivity:g}%",
                "repeated" if is_repeated else "new",
                f"{own_time:.2f}",
                f"{own_recall:.3f}",
                f"{peer_time:.1f}",
                f"{peer_recall:.3f}",
                f"{peer_time / own_time:.1f}x",
                f"{expression_time:.2f}",
                parameters,
            )


if __name__ == "__main__":
    main()
