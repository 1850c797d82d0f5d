"""Indexes of precomputed codes, and the naive distances that tests compare them with."""

import numpy as np

import streamhash as sh


def clustered_bits(rng, rows, bits, cluster_count=20):
    """Bool (rows, bits), from exact copies of a centroid to rows that are unlike any other."""
    flips = rng.random((rows, bits), np.float32) < rng.random((rows, 1)) ** 3 / 2
    return (rng.random((cluster_count, bits)) < 0.5)[rng.integers(0, cluster_count, rows)] ^ flips


def all_distances(queries, rows):
    signs = 2 * queries.astype(np.float32) - 1, 2 * rows.astype(np.float32) - 1
    return (rows.shape[1] - (signs[0] @ signs[1].T).astype(np.int32)) // 2


def index_of(directory, rows, commits=1, deleted=()):
    """An index of bool rows whose ids are their row numbers."""
    index = sh.create(directory / "codes.idx", bits=rows.shape[1])
    with index.writer() as writer:
        for part in np.array_split(np.packbits(rows, axis=1), commits):
            writer.add_codes(part)
            writer.commit()
        if len(deleted):
            writer.delete(deleted)
    return index
