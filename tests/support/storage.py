"""What the storage tests share: a small model, an index's contents as plain values, and tiny shards."""

from functools import cache

import numpy as np

import streamhash as sh
from streamhash.indexing import shard_writer, transaction
from streamhash.store import id_index, snapshot

DIMENSION = 8
BITS = 20


@cache
def create_small_model():
    return sh.fit_itq(generate_byte_vectors(200, seed=1000), bits=BITS)


def generate_byte_vectors(row_count, seed=0, *, signed=False):
    """Return whole numbers as float32. An index stores them as uint8, or as float32 if `signed`."""
    vectors = np.random.default_rng(seed).integers(0, 256, (row_count, DIMENSION)).astype(np.float32)
    return vectors - 300 * signed


def generate_codes(row_count, seed=0, code_size=8):
    return np.random.default_rng(seed).integers(0, 256, (row_count, code_size), np.uint8)


def generate_names(start, stop):
    return [f"photos/{number}.jpg" for number in range(start, stop)]


def shrink_shards(monkeypatch, row_count):
    """Make a few dozen rows exercise the code paths of a hundred million."""
    monkeypatch.setattr(shard_writer, "SHARD_ROWS", row_count)
    monkeypatch.setattr(id_index, "MIN_INDEXED_SHARD_ROWS", 2)
    monkeypatch.setattr(id_index, "MIN_INDEXED_SHARDS", 2)
    monkeypatch.setattr(id_index, "_SORT_BATCH_KEYS", 5)
    monkeypatch.setattr(snapshot, "ID_BATCH_SIZE", 7)
    monkeypatch.setattr(transaction, "ID_BATCH_SIZE", 7)


def read_contents(index):
    """Return the checkpoint, and (id, code, vector, labels, non-null columns) of each live row in order."""
    snapshot = (index if isinstance(index, sh.Index) else sh.open(index)).snapshot
    row_addresses = np.concatenate([np.empty(0, np.int64), *snapshot.iter_live_addresses()])
    ids = snapshot.read_ids(row_addresses)
    assert snapshot.find_addresses(ids).tolist() == row_addresses.tolist()
    codes = map(bytes, snapshot.read_codes(row_addresses))
    vectors = snapshot.read_vectors(row_addresses).tolist() if snapshot.has_vectors else [None] * len(ids)
    labels = map(set, snapshot.read_labels(row_addresses).to_lists())
    records = snapshot.take_columns(row_addresses, snapshot.column_names).to_pylist() or [{}] * len(ids)
    columns = [{name: value for name, value in record.items() if value is not None} for record in records]
    return snapshot.checkpoint, list(zip(ids.tolist(), codes, vectors, labels, columns, strict=True))


def read_ids(index):
    return [row[0] for row in read_contents(index)[1]]


def assert_no_orphan_files(path):
    assert {file.name for file in path.iterdir()} == {"manifest.json", *sh.open(path).snapshot.files}


def flip_bit(path, offset):
    """Corrupt a file in place, so that open mappings see the change."""
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 4]))
