"""Times every public call and every command, with peak private memory, beside a peer or a baseline.

    python -m tools.benchmarks sweep [--rows 1000 100000 1000000] [--only WORD ...]

The rows are generated, and nothing was tuned on them: 200 columns, 40 classes of unequal size, each
spread along 20 directions of its own, with string ids. Each call runs in a process of its own, with
its kernels cached. A command is a whole process, and "first run" is one with an empty kernel cache.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil

from tools.benchmarks.measure import measure_peak_memory, measure_seconds, print_row, run_measured
from tools.benchmarks.sweep_cases import Inputs, list_calls, list_commands

_MIN_TOTAL_SECONDS, _LONG_SECONDS, _MAX_RUNS = 0.2, 4, 200


def measure_median(call):
    """Return the median time of repeated runs. The first loads kernels, and counts only if it is long."""
    if (first := measure_seconds(call)) > _LONG_SECONDS:
        return first
    times = [measure_seconds(call)]
    while sum(times) < _MIN_TOTAL_SECONDS and len(times) < _MAX_RUNS:
        times.append(measure_seconds(call))
    return np.median(times)


def measure_in_child(prepare):
    """Seconds and peak private bytes of the call that `prepare` returns, in a process of its own."""
    read_descriptor, write_descriptor = os.pipe()
    if (child := os.fork()) == 0:
        try:
            prepared = prepare()
            call, factor = prepared if isinstance(prepared, tuple) else (prepared, 1)
            os.write(write_descriptor, str(factor * measure_median(call)).encode())
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(0)
    os.close(write_descriptor)
    process = psutil.Process(child)
    peak = measure_peak_memory(process, lambda: os.waitpid(child, os.WNOHANG)[0])
    with open(read_descriptor) as report:
        return float(report.read()), peak


def format_seconds(seconds):
    for unit, factor in (("s", 1), ("ms", 1e3), ("µs", 1e6)):
        if seconds * factor >= 1 or unit == "µs":
            return f"{seconds * factor:,.{0 if seconds * factor >= 10 else 1}f} {unit}"


def run_command(arguments, directory, **options):
    arguments = [sys.executable, "-m", "streamhash", *arguments.split()]
    return run_measured(arguments, cwd=directory, stdout=subprocess.DEVNULL, **options)


def is_selected(name, only):
    return not only or any(word in name for word in only)


def measure_cases(inputs, only):
    baseline_times = {}

    def print_result(name, seconds, peak, parts):
        for part in parts:
            if part.__doc__ not in baseline_times:
                baseline_times[part.__doc__] = measure_in_child(part)[0]
        names = [part.__doc__ for part in parts]
        baseline_seconds = sum(map(baseline_times.get, names))
        figures = (
            format_seconds(seconds),
            f"{peak / 1e6:.0f}",
            " + ".join(names),
            format_seconds(baseline_seconds),
        )
        print_row(f"{inputs.rows:,}", name, *figures, f"{seconds / baseline_seconds:.3g}")

    for name, prepare, parts in list_calls(inputs):
        if is_selected(name, only):
            print_result(name, *measure_in_child(prepare), parts)
    for arguments, parts in list_commands(inputs):
        if is_selected(arguments, only):
            print_result(f"`{arguments}`", *run_command(arguments, inputs.directory), parts)
    if is_selected("first run", only) and inputs.rows < 1_000_000:
        empty = os.environ | {"NUMBA_CACHE_DIR": str(inputs.directory / "kernels")}
        for arguments in ("build first.idx rows.npy", "search first.idx one.npy"):
            seconds, peak = run_command(arguments, inputs.directory, env=empty)
            if arguments.startswith("build"):
                shutil.rmtree(inputs.directory / "first.idx")
            second_seconds = run_command(arguments, inputs.directory, env=empty)[0]
            figures = (
                format_seconds(seconds),
                f"{peak / 1e6:.0f}",
                "the second run",
                format_seconds(second_seconds),
            )
            print_row(
                f"{inputs.rows:,}", f"first run, `{arguments}`", *figures, f"{seconds / second_seconds:.3g}"
            )


def run_in_process(work, *arguments):
    """In a process of its own, so that what it leaves in memory is charged to no call."""
    process = get_context("fork").Process(target=work, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == 0


def compile_kernels(only):
    with tempfile.TemporaryDirectory() as directory:
        for name, prepare, _ in list_calls(Inputs.create(Path(directory), 12_000)):
            if is_selected(name, only):
                prepare()()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", nargs="+", type=int, default=[1000, 100_000, 1_000_000])
    parser.add_argument("--only", nargs="+", default=[], help="only the cases whose names have such a word")
    options = parser.parse_args()
    run_in_process(compile_kernels, options.only)
    print_row("rows", "call or command", "time", "private MB", "baseline", "its time", "ratio")
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as directory:
            run_in_process(Inputs.create, Path(directory), rows)
            measure_cases(Inputs(Path(directory), rows), options.only)


if __name__ == "__main__":
    main()
