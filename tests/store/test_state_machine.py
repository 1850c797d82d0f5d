"""Random sequences of operations on an index, compared with a dictionary."""

import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from support.storage import (
    DIMENSION,
    assert_no_orphan_files,
    create_small_model,
    flip_bit,
    generate_byte_vectors,
    read_contents,
    shrink_shards,
)

import streamhash as sh
from streamhash.indexing import batch, merge, transaction
from streamhash.io import disk

NUMBERS = st.lists(st.integers(-3, 30), max_size=14)
SEEDS = st.integers(0, 99)
ENCODINGS = st.sampled_from(
    [
        "whole",
        "tiny",
        "huge",
        "sentinel",
        np.float16,
        ml_dtypes.bfloat16,
        np.uint8,
        np.int8,
        np.int16,
        np.uint16,
    ]
)
COLUMN_NAMES = st.sets(st.sampled_from(["price", "title", "tags"]))


class Row(NamedTuple):
    vector: list
    labels: set
    columns: dict


def generate_vectors(row_count, seed, encoding):
    vectors = generate_byte_vectors(row_count, seed)
    match encoding:
        case "whole":
            return vectors
        case "tiny" | "huge":
            return (vectors - 99.9) * np.float32(1e-6 if encoding == "tiny" else 1e6)
        case "sentinel":
            return np.where(vectors < 20, np.float32(-9999), vectors / 777)
    return (vectors - 128 * (encoding is not np.uint8 and encoding is not np.uint16)).astype(encoding)


def generate_labels(row_count, seed):
    return [list("abc"[(seed + row) % 3 :][: 1 if seed % 2 else row % 3]) for row in range(row_count)]


def generate_columns(names, row_count, seed):
    """`price` starts as integers or nulls in some runs, and must then be promoted."""
    values = {
        "price": lambda number: number / 2 if seed % 5 == 0 else number,
        "title": lambda number: "é" * (number % 5),
        "tags": lambda number: ["x", "y"][: number % 3],
    }
    return {
        name: [None if (seed + row) % 4 == 0 else values[name](seed + row) for row in range(row_count)]
        for name in sorted(names)
    }


class IndexMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.patches = pytest.MonkeyPatch()
        shrink_shards(self.patches, 6)
        self.patches.setattr(disk, "_sync_descriptor", lambda descriptor: None)
        self.patches.setattr(batch.FeatureReader, "batch_size", 16)
        self.patches.setattr(merge, "_MAX_WIDENED_ROWS", 2)
        self.patches.setattr(transaction, "_MAX_UNMERGED_SHARDS", 4)
        self.path = Path(tempfile.mkdtemp())
        self.index = sh.create(self.path, create_small_model())
        self.writer = self.index.writer()
        self.rows = {}
        self.next_id = 0
        self.committed_rows = {}
        self.committed_next_id = 0
        self.checkpoint = None
        self.readers = []

    def teardown(self):
        self.writer.close()
        self.patches.undo()
        shutil.rmtree(self.path)

    @initialize(has_string_ids=st.booleans())
    def choose_id_type(self, has_string_ids):
        self.has_string_ids = has_string_ids

    def to_ids(self, numbers):
        if not self.has_string_ids:
            return numbers
        return ["é\0\udca4"[: number % 4] * abs(number) for number in numbers]

    def select_existing_ids(self, numbers):
        ids = list(self.rows)
        return [ids[number % len(ids)] for number in numbers]

    def get_expected_contents(self):
        vectors = np.array([row.vector for row in self.committed_rows.values()]).reshape(-1, DIMENSION)
        rows = zip(self.committed_rows.items(), self.index.model.encode(vectors), strict=True)
        return self.checkpoint, [(row_id, bytes(code), *row) for (row_id, row), code in rows]

    def apply_metadata(self, row, index, labels, columns):
        merged = row.columns | {name: values[index] for name, values in columns.items()}
        non_null = {name: value for name, value in merged.items() if value is not None}
        return Row(row.vector, row.labels if labels is None else set(labels[index]), non_null)

    def record_row(self, row_id, row):
        self.rows.pop(row_id, None)
        self.rows[row_id] = row
        if not self.has_string_ids:
            self.next_id = max(self.next_id, row_id + 1)

    def record_add(self, ids, vectors, labels, columns):
        for index, (row_id, vector) in enumerate(zip(ids, vectors.astype(np.float32).tolist(), strict=True)):
            row = self.rows.get(row_id, Row(None, set(), {}))._replace(vector=vector)
            self.record_row(row_id, self.apply_metadata(row, index, labels, columns))

    def reopen_writer(self):
        self.index = sh.open(self.path)
        self.writer = self.index.writer()
        self.rows = dict(self.committed_rows)
        self.next_id = self.committed_next_id

    @rule(
        numbers=NUMBERS,
        seed=SEEDS,
        encoding=ENCODINGS,
        is_sorted=st.booleans(),
        has_labels=st.booleans(),
        names=COLUMN_NAMES,
    )
    def add_or_replace(self, numbers, seed, encoding, is_sorted, has_labels, names):
        ids = self.to_ids(sorted(set(numbers)) if is_sorted else numbers)
        vectors = generate_vectors(len(ids), seed, encoding)
        labels = generate_labels(len(ids), seed) if has_labels else None
        columns = generate_columns(names, len(ids), seed)
        self.writer.add(vectors, ids, labels, columns=columns or None)
        self.record_add(ids, vectors, labels, columns)

    @precondition(lambda self: not self.has_string_ids)
    @rule(row_count=st.integers(1, 20), seed=SEEDS, encoding=ENCODINGS)
    def add_without_ids(self, row_count, seed, encoding):
        vectors = generate_vectors(row_count, seed, encoding)
        self.writer.add(vectors)
        self.record_add(range(self.next_id, self.next_id + row_count), vectors, None, {})

    @precondition(lambda self: self.rows)
    @rule(numbers=NUMBERS, seed=SEEDS, has_labels=st.booleans(), names=COLUMN_NAMES)
    def update(self, numbers, seed, has_labels, names):
        ids = self.select_existing_ids(numbers)
        labels = generate_labels(len(ids), seed) if has_labels or not names else None
        columns = generate_columns(names, len(ids), seed)
        self.writer.update(ids, labels=labels, columns=columns or None)
        for index, row_id in enumerate(ids):
            self.rows[row_id] = self.apply_metadata(self.rows[row_id], index, labels, columns)

    @precondition(lambda self: self.rows)
    @rule(numbers=NUMBERS, seed=SEEDS, names=COLUMN_NAMES)
    def copy(self, numbers, seed, names):
        source_ids = self.select_existing_ids(numbers)
        ids = self.to_ids([number + seed % 7 for number in numbers])
        columns = generate_columns(names, len(ids), seed)
        self.writer.copy(source_ids, ids, columns=columns or None)
        for index, (row_id, row) in enumerate(zip(ids, list(map(self.rows.get, source_ids)), strict=True)):
            self.record_row(row_id, self.apply_metadata(row, index, None, columns))

    @rule(encoding=st.sampled_from(["whole", "tiny", np.float16]), is_stream=st.booleans())
    def fail_after_some_rows(self, encoding, is_stream):
        vectors = generate_vectors(17, 0, encoding)
        vectors[-1] = np.nan
        ids = self.to_ids(list(range(25, 42)))
        with pytest.raises(sh.InputError, match="NaN"):
            if is_stream:
                self.writer.extend([(vectors[:9], ids[:9]), (vectors[9:], ids[9:])])
            else:
                self.writer.add(vectors, ids, ["z"] * 17, columns={"refused": range(17)})

    @precondition(lambda self: self.rows)
    @rule()
    def fail_to_update(self):
        with pytest.raises(sh.InputError, match="no row with the id"):
            self.writer.update([next(iter(self.rows)), *self.to_ids([-97])], columns={"refused": [1, 2]})

    @rule(numbers=NUMBERS)
    def delete(self, numbers):
        self.writer.delete(self.to_ids(numbers))
        for row_id in self.to_ids(numbers):
            self.rows.pop(row_id, None)

    @precondition(lambda self: any("price" in row.columns for row in self.rows.values()))
    @rule(limit=SEEDS)
    def delete_where(self, limit):
        self.writer.delete(where=f"price > {limit}")
        self.rows = {row_id: row for row_id, row in self.rows.items() if row.columns.get("price", 0) <= limit}

    @rule(checkpoint=st.none() | SEEDS, compacts=st.booleans(), keeps_reader=st.booleans())
    def commit(self, checkpoint, compacts, keeps_reader):
        if compacts:
            self.writer.compact()
            assert read_contents(self.path) == self.get_expected_contents()
        self.writer.commit(checkpoint)
        self.committed_rows = dict(self.rows)
        self.committed_next_id = self.next_id
        self.checkpoint = self.checkpoint if checkpoint is None else checkpoint
        expected = self.get_expected_contents()
        assert read_contents(self.index) == expected
        assert "refused" not in self.index.column_names
        assert not compacts or self.index.info()["deleted_rows"] == 0
        if keeps_reader:
            self.readers = [*self.readers[-1:], (sh.open(self.path), expected)]
        for reader, contents in self.readers:
            assert read_contents(reader) == contents

    @rule()
    def reopen(self):
        self.writer.close()
        assert_no_orphan_files(self.path)
        self.reopen_writer()
        self.index.verify()
        assert read_contents(self.index) == self.get_expected_contents()

    @precondition(lambda self: len({tuple(row.vector) for row in self.committed_rows.values()}) > 8)
    @rule(bits=st.sampled_from([3, 8]))
    def refit(self, bits):
        self.writer.close()
        sh.refit(self.path, bits=bits)
        self.reopen_writer()
        assert read_contents(self.index) == self.get_expected_contents()

    @precondition(lambda self: self.committed_rows)
    @rule(seed=SEEDS)
    def corrupt_before_merge(self, seed):
        """The writer has verified every page before the corruption, and must not copy it unnoticed."""
        self.writer.close()
        self.reopen_writer()
        read_contents(self.index)
        files = [file for shard in self.index.snapshot.shards if shard.live_row_count for file in shard.files]
        file = files[seed % len(files)]
        flip_bit(file.path, 64)
        try:
            self.writer.compact()
        except sh.DamageError as error:
            assert file.name in str(error)
        flip_bit(file.path, 64)
        assert read_contents(self.path) == self.get_expected_contents()

    @rule(
        seed=SEEDS,
        k=st.integers(1, 40),
        labels=st.none() | st.sets(st.sampled_from("abz")),
        numbers=st.none() | NUMBERS,
    )
    def search(self, seed, k, labels, numbers):
        query = generate_byte_vectors(1, seed)
        ids = None if numbers is None else self.to_ids(numbers)
        code = self.index.model.encode(query)
        code_distances = {}
        vector_distances = []
        for row_id, row_code, vector, row_labels, _ in self.get_expected_contents()[1]:
            if (labels is None or labels & row_labels) and (ids is None or row_id in ids):
                code_distances[row_id] = (int.from_bytes(row_code) ^ int.from_bytes(code)).bit_count()
                vector_distances.append(np.linalg.norm(query[0] - vector))

        code_hits = self.index.search_codes(code, k, labels=labels, ids=ids)
        vector_hits = self.index.search(query, k, labels=labels, ids=ids, recall=1)

        assert code_hits.ids[0].tolist() == sorted(code_distances, key=code_distances.get)[:k]
        np.testing.assert_allclose(vector_hits.distances[0], sorted(vector_distances)[:k], rtol=1e-5)

    @precondition(lambda self: any("price" in row.columns for row in self.committed_rows.values()))
    @rule(limit=SEEDS)
    def count_where(self, limit):
        expected = sum(row.columns.get("price", 0) > limit for row in self.committed_rows.values())
        assert self.index.count_rows(where=f"price > {limit}") == expected

    @invariant()
    def shows_only_committed_rows(self):
        assert len(self.index) == len(self.committed_rows)


IndexMachine.TestCase.settings = settings(
    max_examples=40,
    stateful_step_count=40,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
TestIndexMachine = IndexMachine.TestCase
