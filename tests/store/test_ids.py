import numpy as np
import pytest
from support.storage import generate_codes, generate_names, read_ids, shrink_shards

import streamhash as sh
from streamhash.kernels.ids import PAYLOAD_MASK
from streamhash.store import id_index, ids


@pytest.fixture
def index(tmp_path):
    return sh.create(tmp_path, bits=64)


@pytest.mark.parametrize(
    "row_ids",
    [
        [-(2**63), -1, 0, 2**63 - 2, 2**63 - 1],
        [-(2**63), 1 - 2**63, 2 - 2**63, 2**63 - 3, 2**63 - 2, 2**63 - 1],
        [2**63 - 1, 7, -(2**63), 8],
        [
            "",
            " ",
            "\0",
            "a\0b\0",
            "a\nb",
            "\udca4.jpg",
            "\ud83d\ude00",
            "😀",
            "é",
            "e\u0301",
            "007",
            "x" * 4096,
        ],
    ],
)
def test_ids_round_trip_exactly(index, row_ids):
    with index.writer() as writer:
        writer.add_codes(generate_codes(len(row_ids)), row_ids)
    absent_id = "absent" if isinstance(row_ids[0], str) else 5

    assert read_ids(index) == row_ids
    assert index.contains([absent_id, row_ids[1], row_ids[1]]).tolist() == [False, True, True]

    with index.writer() as writer:
        writer.delete(row_ids[1:2])
        writer.compact()
    assert read_ids(index) == row_ids[:1] + row_ids[2:]


def test_ids_with_equal_hashes_stay_distinct(index, monkeypatch):
    def compute_colliding_keys(packed_ids, compute_keys=ids.compute_sorted_keys):
        return np.sort(compute_keys(packed_ids) & (3 << 61 | PAYLOAD_MASK))

    shrink_shards(monkeypatch, 16)
    monkeypatch.setattr(ids, "compute_sorted_keys", compute_colliding_keys)
    monkeypatch.setattr(id_index, "compute_sorted_keys", compute_colliding_keys)
    with index.writer() as writer:
        writer.add_codes(generate_codes(62), generate_names(0, 60) + generate_names(58, 60))
        writer.add_codes(generate_codes(10), generate_names(0, 10))
        writer.delete(generate_names(20, 30))

    assert read_ids(index) == generate_names(10, 20) + generate_names(30, 60) + generate_names(0, 10)
    assert index.snapshot.id_indexes


def test_a_lookup_reads_few_files_among_many_shards(index, monkeypatch):
    shrink_shards(monkeypatch, 50)
    monkeypatch.setattr(id_index, "_SORT_BATCH_KEYS", 1000)
    with index.writer() as writer:
        writer.add_codes(generate_codes(4000), generate_names(0, 4000))
    searched_files = []
    match_keys = id_index._match_keys
    monkeypatch.setattr(
        id_index, "_match_keys", lambda keys, file: searched_files.append(file) or match_keys(keys, file)
    )

    assert index.contains(["absent", *generate_names(1234, 1235)]).tolist() == [False, True]
    assert len(index.snapshot.shards) == 80
    assert len(searched_files) <= 10
