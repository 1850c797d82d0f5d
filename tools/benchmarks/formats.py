"""`streamhash build` from each binary format against the build from .npy: time and peak private memory.

python -m tools.benchmarks formats DATA_DIRECTORY [--corpus sift] [--formats zarr parquet]

Each file is written with its library's defaults, holds the same float32 rows unless its format has
a type of its own, and is in the page cache when the build starts.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.io
import scipy.sparse
import zarr

from tools.benchmarks.measure import load_corpus, print_row, run_measured

PART_COUNT = 20


def write_npy_directory(path, rows):
    path.mkdir()
    for number, part in enumerate(np.array_split(rows, PART_COUNT)):
        np.save(path / f"part-{number}.npy", part)


def write_clip_retrieval(path, rows):
    for name in ("img_emb", "metadata"):
        (path / name).mkdir(parents=True)
    for number, row_indices in enumerate(np.array_split(np.arange(len(rows)), PART_COUNT)):
        np.save(path / f"img_emb/img_emb_{number}.npy", rows[row_indices].astype(np.float16))
        names = pa.table({"image_path": [f"{row:09}.jpg" for row in row_indices]})
        pq.write_table(names, path / f"metadata/metadata_{number}.parquet")


def write_parquet(path, rows, **options):
    lists = pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
    pq.write_table(pa.table({"embedding": lists}), path, **options)


def write_hdf5(path, rows, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("rows", data=rows, **options)


def write_matlab_73(path, rows):
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_dataset("rows", data=rows.T, compression="gzip", compression_opts=3)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def write_texmex(path, rows, dtype):
    records = np.empty(len(rows), [("dimension", "<i4"), ("values", dtype, rows.shape[1:])])
    records["dimension"], records["values"] = rows.shape[1], rows
    records.tofile(path)


def write_big_ann(path, rows, dtype):
    with path.open("wb") as file:
        file.write(np.array(rows.shape, "<u4").data)
        file.write(rows.astype(dtype, copy=False).data)


FORMATS = {
    "npy": (".npy", np.save),
    "npy-directory": ("", write_npy_directory),
    "clip-retrieval": ("", write_clip_retrieval),
    "npz": (".npz", np.savez),
    "npz-compressed": (".npz", np.savez_compressed),
    "zarr": (".zarr", lambda path, rows: zarr.create_array(path, data=rows)),
    "parquet": (".parquet", write_parquet),
    "parquet-small-groups": (".parquet", partial(write_parquet, row_group_size=10_000)),
    "hdf5": (".h5", write_hdf5),
    "hdf5-gzip": (".h5", partial(write_hdf5, compression="gzip")),
    "fvecs": (".fvecs", partial(write_texmex, dtype="<f4")),
    "fbin": (".fbin", partial(write_big_ann, dtype="<f4")),
    "bvecs": (".bvecs", partial(write_texmex, dtype="u1")),
    "u8bin": (".u8bin", partial(write_big_ann, dtype="u1")),
    "mat5": (".mat", lambda path, rows: scipy.io.savemat(path, {"rows": rows})),
    "mat5-compressed": (
        ".mat",
        lambda path, rows: scipy.io.savemat(path, {"rows": rows}, do_compression=True),
    ),
    "mat73-compressed": (".mat", write_matlab_73),
    "sparse": (".npz", lambda path, rows: scipy.sparse.save_npz(path, scipy.sparse.csr_array(rows))),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--corpus", default="sift", choices=["sift", "dino", "fashion"])
    parser.add_argument("--formats", nargs="+", default=list(FORMATS), choices=FORMATS)
    parser.add_argument("--rows", type=int, help="use only the first rows of the corpus")
    parser.add_argument("--keep", help="a directory in which to keep the input files for another run")
    parser.add_argument("--write-only", action="store_true", help="only write the files that --keep keeps")
    arguments = parser.parse_args()
    base, _, metric = load_corpus(arguments.directory, arguments.corpus)
    base = base[: arguments.rows]
    names = [name for name in arguments.formats if base.dtype == np.uint8 or name not in ("bvecs", "u8bin")]
    print_row("Format", "File, MB", "Build, s", "Times .npy", "Peak private, MB")
    print_row(*["---"] * 5)
    with tempfile.TemporaryDirectory() as scratch:
        directory, index, baseline = Path(arguments.keep or scratch), Path(scratch, "a.idx"), None
        directory.mkdir(exist_ok=True)
        for name in dict.fromkeys(["npy", *names]):
            suffix, write = FORMATS[name]
            path = directory / f"{arguments.corpus}-{name}{suffix}"
            if not path.exists():
                write(path, np.array(base, np.float32))
            if arguments.write_only:
                continue
            size = sum(len(file.read_bytes()) for file in (path, *path.rglob("*")) if file.is_file())
            command = [sys.executable, "-m", "streamhash", "build", index, path, "--metric", metric]
            runs = []
            for _ in range(2 if baseline is None else 1):  # the very first may have to compile kernels
                runs.append(run_measured(command, stdout=subprocess.DEVNULL))
                shutil.rmtree(index)
            seconds, peak = min(runs)
            baseline = baseline or seconds
            print_row(
                name, f"{size / 1e6:.0f}", f"{seconds:.1f}", f"{seconds / baseline:.2f}", f"{peak / 1e6:.0f}"
            )
            if not arguments.keep:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    main()
