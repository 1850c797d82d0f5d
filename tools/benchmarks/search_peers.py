"""The indexes that the search benchmarks compare, behind one interface. Each is built once in a cache.

An engine has `settings`, a list of sequences that each rise in recall and in cost, and `configure(setting)`,
which returns a function from float32 queries to ids.
"""

import json
import time
from itertools import product

import numpy as np

import streamhash as sh
from tools.benchmarks.measure import convert_to_float32, load_corpus

K = 10
_MIN_SYMPHONY_DIMENSION = 64


class Corpus:
    """Evenly spaced rows of a corpus. "dino96" is DINOv2 reduced by PCA and normalized, as DEEP1B is."""

    def __init__(self, data_directory, cache_directory, specification):
        """`specification` is NAME or NAME:ROW_COUNT."""
        self.name, _, row_count = specification.partition(":")
        base, queries, self.metric = load_corpus(data_directory, self.name.removesuffix("96"))
        self.row_count = int(row_count or len(base))
        self._base = base[:: len(base) // self.row_count][: self.row_count]
        self._projection = None
        if self.name == "dino96":
            sample = convert_to_float32(base[:: len(base) // 5000], self.metric)
            self._mean = sample.mean(axis=0)
            self._projection = np.linalg.eigh(np.cov(sample.T))[1][:, -96:].astype(np.float32)
        self.queries = convert_to_float32(self._project(queries), self.metric)
        self._cache_directory = cache_directory
        cache_directory.mkdir(parents=True, exist_ok=True)

    def _project(self, vectors):
        if self._projection is None:
            return vectors
        return (convert_to_float32(vectors, self.metric) - self._mean) @ self._projection

    def load_base(self):
        return self._project(self._base)

    def get_cache_path(self, suffix):
        return self._cache_directory / f"{self.name}-{self.row_count}.{suffix}"

    def build_once(self, suffix, build):
        """Call `build(path)` unless its result is cached. Return the path and the CPU seconds."""
        path, seconds_path = self.get_cache_path(suffix), self.get_cache_path(f"{suffix}.seconds")
        if not seconds_path.exists():
            start = time.process_time()
            build(path)
            seconds_path.write_text(json.dumps(time.process_time() - start))
        return path, json.loads(seconds_path.read_text())

    def find_exact_neighbors(self, index, queries, name):
        """Return the ids from `recall=1`, after checking the first queries against NumPy."""

        def save_neighbors(path):
            ids = index.search(queries, K, recall=1).ids
            base = self.load_base()
            blocks = (
                convert_to_float32(base[i : i + 50_000], self.metric) for i in range(0, len(base), 50_000)
            )
            scores = np.concatenate([np.vecdot(b, b)[:, None] - 2 * b @ queries[:4].T for b in blocks]).T
            expected = np.sort(np.partition(scores, K)[:, :K])
            np.testing.assert_allclose(
                np.take_along_axis(scores, ids[:4], 1), expected, atol=1e-4 * np.abs(expected).max()
            )
            np.save(path, ids)

        return np.load(self.build_once(f"{name}{len(queries)}.npy", save_neighbors)[0])


def get_directory_size(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


class Streamhash:
    settings = ((0.8, 0.9, 0.93, 0.95, 0.97, 0.98, 0.99, 0.996),)

    def __init__(self, corpus, sample_queries=None):
        def build(path):
            sh.build(path, corpus.load_base(), metric=corpus.metric, sample_queries=sample_queries)

        self.name = "streamhash" if sample_queries is None else "streamhash with sample queries"
        path, self.build_seconds = corpus.build_once(
            "idx" if sample_queries is None else "sampled.idx", build
        )
        self.size = get_directory_size(path)
        self.index = sh.open(path)

    def configure(self, recall, threads=1):
        return lambda queries: self.index.search(queries, K, recall=recall, threads=threads).ids


class SymphonyQG:
    name = "SymphonyQG"
    settings = ((10, 12, 14, 16, 19, 23, 30, 40, 55, 75, 100, 140, 200, 300, 450),)

    def __init__(self, corpus):
        from rabitqlib import SymqgIndex

        def build(path):
            base = convert_to_float32(corpus.load_base(), corpus.metric)
            index = SymqgIndex(base.shape[1], max_degree=32, ef_construction=200, seed=0)
            index.add(base, num_threads=1)
            index.save(path)

        assert corpus.queries.shape[1] >= _MIN_SYMPHONY_DIMENSION
        path, self.build_seconds = corpus.build_once("symqg", build)
        self.size = path.stat().st_size
        self.index = SymqgIndex.load(path)

    def configure(self, ef_search):
        return lambda queries: self.index.search(queries, K, ef_search)[0]


class Faiss:
    """`key` is a factory string. Rows are normalized under cosine, and compared by inner product."""

    def __init__(self, corpus, key):
        import faiss

        def build(path):
            base = convert_to_float32(corpus.load_base(), corpus.metric)
            metric = faiss.METRIC_INNER_PRODUCT if corpus.metric == "cosine" else faiss.METRIC_L2
            index = faiss.index_factory(base.shape[1], key, metric)
            if "IVF" in key:
                inverted_lists = faiss.extract_index_ivf(index)
                inverted_lists.cp.niter = 8
                index.train(base[:: max(1, len(base) // (40 * inverted_lists.nlist))])
            index.add(base)
            faiss.write_index(index, str(path))

        self.name = f"FAISS {key}"
        path, self.build_seconds = corpus.build_once(f"{key}.faiss", build)
        self.size = path.stat().st_size
        self.index = faiss.read_index(str(path))
        faiss.omp_set_num_threads(1)
        if "IVF" in key:
            self._inverted_lists = faiss.extract_index_ivf(self.index)
            nprobes = [round(self._inverted_lists.nlist * 0.004 * 1.5**step) for step in range(14)]
            self.settings = [list(product(nprobes, [k_factor])) for k_factor in (5, 15, 40)]
        else:
            self.settings = [[round(10 * 1.6**step) for step in range(14)]]

    def configure(self, setting):
        if isinstance(setting, tuple):
            self._inverted_lists.nprobe, self.index.k_factor = setting
        else:
            self.index.hnsw.efSearch = setting
        return lambda queries: self.index.search(queries, K)[1]
