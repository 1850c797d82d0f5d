"""This checkout beside another one: build, search, Hamming scan and start-up, in alternating processes."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tools.benchmarks.measure import load_corpus, measure_seconds, print_row

# Uses only calls that every release has. Each call runs once before it is timed, to load its kernels.
WORKER = """
import json, sys, timeit
import numpy as np
import streamhash as sh

queries, metric = np.load("queries.npy"), sys.argv[1]
sh.build("warm-up.idx", np.load("base.npy", mmap_mode="r")[::25], metric=metric)
times = {"build": timeit.timeit(lambda: sh.build("main.idx", "base.npy", metric=metric), number=1)}
index = sh.open("main.idx")
codes = index.model.encode(queries)
calls = {
    "search, batch": lambda: index.search(queries, threads=1),
    "search, single": lambda: [index.search(query, threads=1) for query in queries],
    "scan, batch": lambda: index.search_codes(codes[:256], threads=1),
    "scan, single": lambda: [index.search_codes(code, threads=1) for code in codes[:64]],
}
times |= {name: min(timeit.repeat(call, number=1, repeat=5)[1:]) for name, call in calls.items()}
print(json.dumps(times))
"""


def measure_checkout(checkout, directory, metric):
    def run_python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
        options = {"cwd": directory, "env": environment, "check": True, "stdout": subprocess.PIPE}
        return subprocess.run([sys.executable, *arguments], **options).stdout

    times = json.loads(run_python("-c", WORKER, metric))
    command = ["-m", "streamhash", "search", "main.idx", "query.npy"]
    times["start-up"] = min(measure_seconds(lambda: run_python(*command)) for _ in range(4))
    for index_directory in directory.glob("*.idx"):
        shutil.rmtree(index_directory)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    parser.add_argument("data", type=Path, help="the directory of the corpora")
    parser.add_argument("--corpus", default="sift")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    base, queries, metric = load_corpus(options.data, options.corpus)
    checkouts = Path(__file__).parents[2], options.other
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        np.save(directory / "base.npy", base[:: len(base) // options.rows])
        np.save(directory / "queries.npy", queries[:1000].astype(np.float32))
        np.save(directory / "query.npy", queries[0])
        runs = [
            [measure_checkout(path, directory, metric) for path in checkouts] for _ in range(options.repeats)
        ]
    print_row("work", "this checkout, s", "the other, s", "ratio")
    for work in runs[0][0]:
        ours, other = (min(run[side][work] for run in runs) for side in (0, 1))
        print_row(work, f"{ours:.4f}", f"{other:.4f}", f"{ours / other:.2f}")


if __name__ == "__main__":
    main()
