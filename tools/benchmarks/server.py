"""`streamhash serve`: latency against the library, throughput against FastAPI with FAISS, and memory.

python -m tools.benchmarks server speed DATA [--corpus sift] [--rows N] [--keep DIRECTORY]
python -m tools.benchmarks server memory INDEX QUERIES.npy [--requests 1000000]
python -m tools.benchmarks server page PHOTO_INDEX
"""

import argparse
import multiprocessing
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil

import streamhash as sh
from tools.benchmarks import server_peer
from tools.benchmarks.http_load import encode_requests, send_requests
from tools.benchmarks.measure import (
    compute_exact_neighbors,
    compute_recall,
    convert_to_float32,
    load_corpus,
    measure_seconds,
    print_row,
)

K = server_peer.K
CONNECTION_COUNT = 32
QUERY_COUNT = 1000
TEXT_QUERIES = ["a red bus", "a dog", "mountains at sunset", "a flower", "the sea", "a map", "food", "a city"]
IS_GRID_COMPLETE = """text => {
    const visible = [...document.querySelectorAll(".tile img")]
        .filter(image => image.getBoundingClientRect().top < innerHeight);
    return document.title.includes(text) && visible.length > 0 && visible.every(image => image.naturalWidth);
}"""


@contextmanager
def start_streamhash_server(index_path):
    """Yield the process and its port."""
    command = [sys.executable, "-m", "streamhash", "serve", str(index_path), "--port", "0"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, urlsplit(process.stdout.readline().strip()).port
        finally:
            process.terminate()


@contextmanager
def start_faiss_server(index_path, parameters):
    """Yield the port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.get_context("spawn").Process(
            target=server_peer.run_faiss_server, args=(index_path, parameters, listener)
        )
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.terminate()
            process.join()


def create_search_requests(path, queries):
    return encode_requests(path, ({"vector": query.tolist(), "k": K} for query in queries))


def prepare_indexes(directory, arguments):
    """Build whatever `directory` lacks. Return the queries and their exact neighbors."""
    base, queries, metric = load_corpus(arguments.data, arguments.corpus)
    base = base[: arguments.rows]
    queries = convert_to_float32(queries[:QUERY_COUNT], metric)
    if not (directory / "neighbors.npy").exists():
        np.save(directory / "neighbors.npy", compute_exact_neighbors(base, queries, metric, K))
    if not (directory / "faiss.index").exists():
        server_peer.build_faiss_index(directory / "faiss.index", base, metric)
    if not (directory / "streamhash.idx").exists():
        sh.build(directory / "streamhash.idx", base, metric=metric)
    return queries, np.load(directory / "neighbors.npy")


def measure_speed(arguments):
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(arguments.keep or temporary_directory)
        directory.mkdir(exist_ok=True)
        queries, neighbors = prepare_indexes(directory, arguments)
        index = sh.open(directory / "streamhash.idx")
        recall = compute_recall(index.search(queries, K).ids, neighbors)
        parameters = server_peer.tune_faiss_index(directory / "faiss.index", queries, neighbors, recall)
        with (
            start_streamhash_server(index.path) as (_, port),
            start_faiss_server(directory / "faiss.index", parameters) as faiss_port,
        ):
            servers = {
                "streamhash serve": (port, create_search_requests("/api/search", queries)),
                "FastAPI and FAISS, `def`": (faiss_port, create_search_requests("/threaded", queries)),
                "FastAPI and FAISS, `async def`": (faiss_port, create_search_requests("/inline", queries)),
            }
            print(f"{len(index):,} rows. FAISS: {parameters}.")
            compare_servers(index, queries, neighbors, servers, arguments)


def compare_servers(index, queries, neighbors, servers, arguments):
    """Measure the servers and the library in turn, and print the medians of the rounds."""
    recalls = {}
    for name, (port, requests) in servers.items():
        responses = send_requests(port, requests, len(requests), CONNECTION_COUNT)[1]
        recalls[name] = compute_recall([response["ids"] for response in responses], neighbors)
    rounds = {name: [] for name in servers}
    library_seconds = []
    for _ in range(arguments.repeats):
        library_seconds.append(measure_seconds(lambda: [index.search(query, K) for query in queries]))
        for name, (port, requests) in servers.items():
            latency = send_requests(port, requests, len(requests), 1)[0] / len(requests)
            seconds = send_requests(port, requests, arguments.requests, CONNECTION_COUNT)[0]
            rounds[name].append((latency, arguments.requests / seconds))
    print_row(
        "Server", "Recall@10", "One connection, ms a query", f"{CONNECTION_COUNT} connections, queries/s"
    )
    print_row(*["---"] * 4)
    print_row("Library call", "", f"{1000 * np.median(library_seconds) / len(queries):.2f}", "")
    for name, measurements in rounds.items():
        latency, throughput = np.median(measurements, axis=0)
        print_row(name, f"{recalls[name]:.3f}", f"{1000 * latency:.2f}", f"{throughput:,.0f}")


def measure_memory(arguments):
    requests = create_search_requests(
        "/api/search", np.load(arguments.queries)[:QUERY_COUNT].astype(np.float32)
    )
    step = arguments.requests // 10
    print_row("Requests", "Private memory, MiB")
    print_row(*["---"] * 2)
    with start_streamhash_server(arguments.index) as (process, port):
        for request_count in range(step, arguments.requests + 1, step):
            send_requests(port, requests, step, CONNECTION_COUNT)
            memory = process.memory_info()
            print_row(f"{request_count:,}", f"{(memory.rss - memory.shared) / 2**20:.1f}")


def measure_page(arguments):
    """Time from Enter to the last visible thumbnail. Excludes the query that loads the encoder."""
    from playwright.sync_api import sync_playwright

    with start_streamhash_server(arguments.index) as (_, port), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.goto(f"http://127.0.0.1:{port}/?q=warm-up")
        page.wait_for_function(IS_GRID_COMPLETE, arg="warm-up", timeout=120_000)
        print_row("Thumbnails", "Median seconds from a text query to a full grid")
        print_row(*["---"] * 2)
        for label in ("first request", "cached"):
            durations = []
            for text in TEXT_QUERIES:
                page.fill("#search-input", text)
                start = time.perf_counter()
                page.keyboard.press("Enter")
                page.wait_for_function(IS_GRID_COMPLETE, arg=text)
                durations.append(time.perf_counter() - start)
                time.sleep(0.5)  # lets the thumbnails below the viewport finish
            print_row(label, f"{np.median(durations):.2f}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    speed = commands.add_parser("speed")
    speed.set_defaults(run=measure_speed)
    speed.add_argument("data")
    speed.add_argument("--corpus", default="sift", choices=["sift", "dino", "fashion"])
    speed.add_argument("--rows", type=int)
    speed.add_argument("--requests", type=int, default=4000, help="per round and server")
    speed.add_argument("--repeats", type=int, default=3)
    speed.add_argument("--keep", help="a directory in which to keep the indexes for another run")
    memory = commands.add_parser("memory")
    memory.set_defaults(run=measure_memory)
    memory.add_argument("index")
    memory.add_argument("queries")
    memory.add_argument("--requests", type=int, default=1_000_000)
    page = commands.add_parser("page")
    page.set_defaults(run=measure_page)
    page.add_argument("index")
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
