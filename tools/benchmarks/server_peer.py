"""The baseline of the server benchmark: FastAPI around FAISS, with a threaded and an inline handler."""

from bisect import bisect_left
from functools import partial

import faiss
import numpy as np
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

from tools.benchmarks.measure import compute_recall, convert_to_float32, measure_seconds

K = 10


class SearchRequest(BaseModel):
    vector: list[float]
    k: int = K


class SearchResponse(BaseModel):
    ids: list[int]
    distances: list[float]


def build_faiss_index(path, base, metric):
    """Write an IVF index with 4-bit fast-scan codes and exact refinement."""
    row_count, dimension = base.shape
    list_count = 2 ** round(np.log2(2 * row_count**0.5))
    index = faiss.index_factory(dimension, f"IVF{list_count},PQ{dimension // 2}x4fs,RFlat")
    index.train(convert_to_float32(base[:: max(1, row_count // (40 * list_count))], metric))
    for start in range(0, row_count, 100_000):
        index.add(convert_to_float32(base[start : start + 100_000], metric))
    faiss.write_index(index, str(path))


def tune_faiss_index(path, queries, neighbors, target_recall):
    """Return the fastest search parameters that reach `target_recall`."""
    index = faiss.read_index(str(path))
    faiss.omp_set_num_threads(1)
    nprobes = np.unique(np.geomspace(4, 512, 64).astype(int))

    def reaches_target(k_factor, nprobe):
        faiss.ParameterSpace().set_index_parameters(index, f"nprobe={nprobe},k_factor_rf={k_factor}")
        return compute_recall(index.search(queries, K)[1], neighbors) >= target_recall

    seconds = {}
    for k_factor in (5, 10, 20):
        position = bisect_left(nprobes, True, key=partial(reaches_target, k_factor))
        if position < len(nprobes):
            parameters = f"nprobe={nprobes[position]},k_factor_rf={k_factor}"
            faiss.ParameterSpace().set_index_parameters(index, parameters)
            seconds[parameters] = measure_seconds(lambda: [index.search(query[None], K) for query in queries])
    return min(seconds, key=seconds.get)


def run_faiss_server(path, parameters, listener):
    index = faiss.read_index(str(path))
    faiss.ParameterSpace().set_index_parameters(index, parameters)
    app = FastAPI()

    @app.post("/threaded")
    def search_on_thread(request: SearchRequest) -> SearchResponse:
        faiss.omp_set_num_threads(1)  # per thread; OpenMP only slows a single query
        distances, ids = index.search(np.array([request.vector], np.float32), request.k)
        return SearchResponse(ids=ids[0].tolist(), distances=distances[0].tolist())

    @app.post("/inline")
    async def search_on_event_loop(request: SearchRequest) -> SearchResponse:
        return search_on_thread(request)

    uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False)).run([listener])
