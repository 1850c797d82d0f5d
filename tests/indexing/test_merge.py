import numpy as np
import pytest
from support.storage import assert_no_orphan_files, generate_codes, generate_names, read_ids

import streamhash as sh
from streamhash.io import disk


@pytest.fixture(autouse=True)
def skip_syncs(monkeypatch):
    monkeypatch.setattr(disk, "_sync_descriptor", lambda descriptor: None)


def test_small_commits_leave_few_shards(tmp_path):
    index = sh.create(tmp_path, bits=64)
    shard_counts = []
    with index.writer() as writer:
        for seed in range(200):
            writer.add_codes(generate_codes(40, seed))
            writer.commit()
            shard_counts.append(len(index.snapshot.shards))

    assert max(shard_counts) <= 9
    assert read_ids(index) == list(range(8000))


def test_calls_that_flush_leave_few_shards(tmp_path):
    index = sh.create(tmp_path, bits=64)
    with index.writer() as writer:
        for row in range(100):
            writer.add_codes(generate_codes(1))
            writer.update([row], labels=[row])
        writer.commit(maintain=False)
        assert len(index.snapshot.shards) <= 33

    assert index.get(range(100)).labels == [[row] for row in range(100)]


def test_compaction_frees_space_and_keeps_results(tmp_path):
    index = sh.create(tmp_path, bits=64)
    codes = generate_codes(10_000)
    ids = generate_names(0, len(codes))
    with index.writer() as writer:
        writer.add_codes(codes, ids)
        writer.commit()
        writer.delete([row_id for row, row_id in enumerate(ids) if row % 10])
        writer.commit()
        expected_ids = index.search_codes(codes[:50], 20).ids.tolist()
        initial_size = index.info()["bytes"]
        writer.compact()

    assert index.info()["bytes"] < initial_size / 5
    assert index.search_codes(codes[:50], 20).ids.tolist() == expected_ids
    assert_no_orphan_files(tmp_path)


def test_compaction_of_automatic_ids_frees_more_than_their_runs_cost(tmp_path):
    index = sh.create(tmp_path, bits=128)
    with index.writer() as writer:
        writer.add_codes(generate_codes(100_000, code_size=16))
        writer.commit()
        initial_size = index.info()["bytes"]
        writer.delete(range(0, 100_000, 10))
        writer.compact()

    assert index.info()["bytes"] < initial_size < 100_000 * 18


def test_disk_use_stays_level_while_rows_are_replaced(tmp_path):
    index = sh.create(tmp_path, bits=256)
    random = np.random.default_rng(0)
    with index.writer() as writer:
        writer.add_codes(generate_codes(20_000, code_size=32))
    for _ in range(60):
        with index.writer() as writer:
            writer.add_codes(generate_codes(1000, code_size=32), random.choice(20_000, 1000, replace=False))
        assert index.info()["deleted_rows"] <= len(index) == 20_000


def test_shard_size_follows_the_memory_budget(tmp_path):
    with sh.memory_limit("64MiB"), sh.create(tmp_path, bits=4096).writer() as writer:
        writer.add_codes(np.zeros((50_000, 512), np.uint8))

    shards = sh.open(tmp_path).snapshot.shards
    assert len(shards) > 1
    assert all(shard.row_count * 512 < 20 << 20 for shard in shards)
