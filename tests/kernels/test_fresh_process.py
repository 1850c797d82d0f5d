"""Behavior that only a new process shows: other compilation targets, the kernel cache and imports."""

import os
import subprocess
import sys

import numpy as np
import pytest

import streamhash as sh

SEARCHES = """
import sys
import numpy as np
import streamhash as sh

index, vectors, codes = sh.open("index"), np.load("vectors.npy"), np.load("codes.npy")
ids = {"batch": index.search_codes(codes).ids, "single": index.search_codes(codes[:1]).ids}
ids |= {"vectors": index.search(vectors[:200]).ids, "graph": sh.knn_graph(vectors[:600]).neighbours}
np.savez(sys.argv[1], **ids)
"""
CALL_KERNEL = """
import numpy as np
from streamhash.kernels.hamming.clustering import add_bit_votes

add_bit_votes(np.ones((1, 1), np.int64), np.zeros(1, np.int32), np.zeros((1, 64), np.int32))
"""


def run_python(code, directory, *arguments, **environment):
    command = [sys.executable, "-c", code, *arguments]
    options = {"cwd": directory, "env": os.environ | environment, "check": True, "text": True}
    return subprocess.run(command, stdout=subprocess.PIPE, **options).stdout


@pytest.fixture(scope="module")
def index_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fresh_process")
    rng = np.random.default_rng(0)
    vectors = 3 * rng.normal(size=(30, 40))[np.arange(11_000) % 30] + rng.normal(size=(11_000, 40))
    index = sh.build(directory / "index", vectors)
    assert index.info()["partitioned"]
    index.search(vectors[0])
    np.save(directory / "vectors.npy", vectors)
    np.save(directory / "codes.npy", index.model.encode(vectors[:20]))
    return directory


def test_portable_kernels_match_native_kernels(index_directory):
    run_python(SEARCHES, index_directory, "native")
    run_python(SEARCHES, index_directory, "generic", NUMBA_CPU_NAME="generic")

    native, generic = np.load(index_directory / "native.npz"), np.load(index_directory / "generic.npz")
    for name in ("batch", "single", "graph"):
        np.testing.assert_array_equal(generic[name], native[name])
    assert (generic["vectors"] == native["vectors"]).mean() > 0.99  # rounding can change a termination


def test_search_imports_no_compiler_trainer_or_table_library(index_directory):
    code = "import sys, numpy, streamhash as s; s.open('index').search(numpy.ones(40)); print(*sys.modules)"

    modules = set(run_python(code, index_directory).split())

    assert "streamhash.search.ivf" in modules
    assert not modules & {"numba.np.arraymath", "scipy.linalg", "dask", "pyarrow", "streamhash.training"}


def test_truncated_kernel_cache_entry_is_rewritten(tmp_path):
    run_python(CALL_KERNEL, tmp_path, NUMBA_CACHE_DIR=str(tmp_path))
    (cache_index,) = tmp_path.rglob("*.nbi")
    cache_index.write_bytes(b"")

    run_python(CALL_KERNEL, tmp_path, NUMBA_CACHE_DIR=str(tmp_path))

    assert cache_index.stat().st_size > 0
