"""A whole `streamhash search` process for one query, against a bare one that makes one cached Numba call.

python -m tools.benchmarks startup DATA [--corpus sift]
"""

import argparse
import compileall
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import streamhash as sh
from tools.benchmarks.measure import load_corpus, measure_paired, print_row

BARE = """
import numba
import numpy as np

@numba.njit(cache=True)
def compute_sum(values):
    return values.sum()

compute_sum(np.ones(4))
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--corpus", default="sift", choices=["sift", "dino", "fashion"])
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--keep", help="a directory in which to keep the indexes for another run")
    arguments = parser.parse_args()
    compileall.compile_dir(Path(sh.__file__).parent, quiet=1)
    base, queries, metric = load_corpus(arguments.directory, arguments.corpus)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(arguments.keep or temporary_directory)
        directory.mkdir(exist_ok=True)
        if not (directory / "bare.py").exists():
            (directory / "bare.py").write_text(BARE)
        np.save(directory / "query.npy", queries[0])
        commands = {"bare Numba process": [directory / "bare.py"]}
        for rows in (1000, len(base)):
            path = directory / f"{arguments.corpus}-{rows}.idx"
            if not path.exists():
                sh.build(path, base[:rows], metric=metric)
            commands[f"search of {rows:,} rows"] = [
                "-m",
                "streamhash",
                "search",
                path,
                directory / "query.npy",
            ]
        run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
        times = measure_paired(
            [partial(run, [sys.executable, *command]) for command in commands.values()], arguments.repeats
        )
    print_row("Process", "Seconds", "Times bare")
    print_row(*["---"] * 3)
    for name, seconds in zip(commands, times, strict=True):
        print_row(name, f"{seconds:.2f}", f"{seconds / times[0]:.2f}")


if __name__ == "__main__":
    main()
