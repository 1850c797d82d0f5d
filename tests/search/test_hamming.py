"""Bit planes and the exact scans, against distances computed row by row."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.code_indexes import all_distances, clustered_bits, index_of

import streamhash as sh
from streamhash.kernels import planes
from streamhash.kernels.planes import MAX_BLOCK_ROWS, codes_at, plane_blocks
from streamhash.search.hamming import block_table, multi_index, scan
from streamhash.search.hamming.searcher import CodeSearcher
from streamhash.store.row_filter import select_live_rows


@pytest.fixture
def small_blocks(monkeypatch):
    """Small inputs take the paths of large ones: several blocks and threads, and one block a call."""
    monkeypatch.setattr(planes, "_BLOCK_BITS", 100_000)
    monkeypatch.setattr(scan, "_MIN_WORK_PER_THREAD", 1)
    monkeypatch.setattr(scan, "_WORK_PER_CALL", 1)


def assert_nearest(hits, distances, allowed, k):
    order = np.argsort(distances[:, allowed], axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(hits[0], allowed[order])
    np.testing.assert_array_equal(hits[1], np.take_along_axis(distances[:, allowed], order, axis=1))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.integers(1, 200),
    st.sampled_from([0, 1, 65, MAX_BLOCK_ROWS, MAX_BLOCK_ROWS + 1]),
    st.integers(0, 300),
)
def test_planes_round_trip(bits, rows, requested):
    rng = np.random.default_rng(bits)
    codes = np.packbits(rng.random((rows, bits)) < 0.5, axis=1)
    blocks = np.concatenate(list(plane_blocks(codes, bits)))
    np.testing.assert_array_equal(codes_at(blocks, bits, np.arange(rows)), codes)
    row_indices = rng.integers(0, max(1, rows), requested if rows else 0)
    np.testing.assert_array_equal(codes_at(blocks, bits, row_indices), codes[row_indices])


@pytest.mark.parametrize("bits", [1, 7, 64, 127, 128, 256, 511, 1000, 4096])
def test_search_codes_matches_brute_force(tmp_path, small_blocks, bits):
    rng = np.random.default_rng(bits)
    rows = clustered_bits(rng, 600 if bits > 600 else 9000, bits)
    queries = np.concatenate([rows[:40], ~rows[:10], rng.random((30, bits)) < rng.random((30, 1))])
    rows[-2:] = queries[-2:] = [[False], [True]]
    index, distances = index_of(tmp_path, rows, commits=2), all_distances(queries, rows)
    for count, k, threads in [(1, 3, 1), (3, 1, 3), (20, 100, 2), (80, 10, 2), (9, len(rows) + 5, 2)]:
        hits = index.search_codes(np.packbits(queries[-count:], axis=1), k, threads=threads)
        assert_nearest(hits, distances[-count:], np.arange(len(rows)), k)


def test_search_codes_preserves_query_order(tmp_path):
    rows = clustered_bits(np.random.default_rng(0), 700, 40)
    hits = index_of(tmp_path, rows).search_codes(np.packbits(rows, axis=1), 4)
    assert_nearest(hits, all_distances(rows, rows), np.arange(700), 4)


@pytest.mark.parametrize("selectivity", [0, 0.0002, 0.02, 0.9])
@pytest.mark.parametrize("gather_cost", [0, 10**9])
def test_filters_and_deletes_apply_inside_the_scan(
    tmp_path, monkeypatch, small_blocks, selectivity, gather_cost
):
    monkeypatch.setattr(block_table, "_GATHER_COST", gather_cost)
    rng = np.random.default_rng(1)
    rows = clustered_bits(rng, 20_000, 48)
    index = index_of(tmp_path, rows, commits=3, deleted=np.arange(0, len(rows), 7))
    requested = np.flatnonzero(rng.random(len(rows)) < selectivity)
    allowed, codes, distances = (
        requested[requested % 7 != 0],
        np.packbits(rows[:12], axis=1),
        all_distances(rows[:12], rows),
    )
    assert_nearest(index.search_codes(codes, 10, ids=requested), distances, allowed, 10)
    for hits, row in zip(index.within(codes, 20, ids=requested).ids, distances, strict=True):
        assert sorted(hits) == allowed[row[allowed] <= 20].tolist()


@pytest.mark.parametrize("bits", [5, 64, 300])
@pytest.mark.parametrize("kind", ["sparse", "signed", "signed and scaled", "some scales zero"])
def test_weighted_search_is_exact(tmp_path, small_blocks, bits, kind):
    rng = np.random.default_rng(bits)
    rows = rng.random((9000, bits)) < 4 / bits if kind == "sparse" else clustered_bits(rng, 9000, bits)
    # Multiples of a power of two add up exactly in any order, so that even ties must agree.
    weights = rng.integers(-64, 65, (24, bits)) / 2 ** rng.integers(6, 14, (24, 1))
    if kind == "sparse":
        weights = np.abs(weights) * rows[:24]
    weights[0], weights[1] = 0, -np.abs(weights[1])
    scales = (np.maximum(1, np.arange(bits + 1)) ** (0 if kind == "signed" else -0.5)).astype(np.float32)
    if kind == "some scales zero":
        scales[::3] = 0
    distances = np.maximum(0, 1 - scales[rows.sum(axis=1)] * (weights @ rows.T)).astype(np.float32)
    snapshot = index_of(tmp_path, rows, commits=2, deleted=[2, 3]).snapshot
    for count, k in [(24, 10), (3, 1), (4, 10_000)]:
        hits = CodeSearcher(snapshot).find_nearest_weighted(
            weights[:count], scales, k, select_live_rows(snapshot.shards), 2
        )
        ids = snapshot.read_ids(hits[0])
        assert_nearest((ids, hits[1]), distances[:count], np.delete(np.arange(9000), [2, 3]), k)


@pytest.mark.parametrize("strategy", ["scan", "tables", "both"])
def test_radius_search_matches_brute_force(tmp_path, monkeypatch, strategy):
    monkeypatch.setattr(multi_index, "_SCAN_BIT_NS", 0 if strategy == "scan" else 100)
    monkeypatch.setattr(multi_index, "_LARGE_BUCKET_COMPARE_NS", 100 * 64 * 60 if strategy == "both" else 0)
    rows = clustered_bits(np.random.default_rng(3), 3000, 64)
    snapshot = index_of(tmp_path, rows, commits=2, deleted=[0]).snapshot
    searcher = CodeSearcher(snapshot)
    codes = np.packbits(rows[:300], axis=1)
    distances = all_distances(rows[:300], rows)

    offsets, row_addresses, hit_distances = searcher.find_within(
        codes, 3, select_live_rows(snapshot.shards), 2
    )

    queries, expected_ids = np.nonzero(distances[:, 1:] <= 3)
    expected_distances = distances[queries, expected_ids + 1]
    order = np.lexsort((expected_ids, expected_distances, queries))
    assert np.diff(offsets).tolist() == np.bincount(queries, minlength=300).tolist()
    assert snapshot.read_ids(row_addresses).tolist() == (expected_ids[order] + 1).tolist()
    assert hit_distances.tolist() == expected_distances[order].tolist()
    tables = searcher._radius_workload.multi_index
    assert (tables is None) == (strategy == "scan")
    if strategy == "both":
        assert 0 < len(tables.search(codes, 3, np.inf, 1)[1]) < len(codes)


def test_radius_search_splits_batches_to_fit_the_budget(tmp_path):
    rows = np.zeros((1000, 64), bool)
    snapshot = index_of(tmp_path, rows).snapshot

    with sh.memory_limit("64MiB"):
        batches = list(
            CodeSearcher(snapshot).iter_within(
                np.packbits(rows, axis=1), 0, select_live_rows(snapshot.shards), 1
            )
        )

    hit_counts = [len(row_addresses) for _, row_addresses, _ in batches]
    assert sum(hit_counts) == 1000 * 1000
    assert max(hit_counts) <= (64 << 20) // 512


def test_empty_index_or_batch_returns_no_hits(tmp_path):
    codes = np.zeros((2, 8), np.uint8)
    empty = sh.create(tmp_path / "empty", bits=64)
    assert empty.search_codes(codes).ids.shape == (2, 0)
    assert [len(ids) for ids in empty.within(codes, 3).ids] == [0, 0]
    index = index_of(tmp_path, np.ones((3, 64), bool))
    assert index.search_codes(codes[:0]).ids.shape == (0, 3)
    assert len(index.within(codes[:0], 3)) == 0


def test_corrupt_planes_raise_damage_error(tmp_path):
    index = index_of(tmp_path, clustered_bits(np.random.default_rng(0), 30_000, 64))
    file = index.snapshot.shards[0].file
    data = bytearray(file.path.read_bytes())
    data[file.get_offset("planes") + 150_000] ^= 1
    file.path.unlink()
    file.path.write_bytes(data)
    for read in (lambda index: index.search_codes(np.zeros(8, np.uint8)), lambda index: index.duplicates(1)):
        with pytest.raises(sh.DamageError, match=file.path.name):
            read(sh.open(index.path))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_and_forked_child_agree(tmp_path, small_blocks):
    rows = clustered_bits(np.random.default_rng(2), 13_000, 64)
    index, codes = index_of(tmp_path, rows), np.packbits(rows[:10], axis=1)

    def search(_=None):
        return index.search_codes(codes, threads=2).ids.tolist()

    expected = search()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(search, range(32))) == [expected] * 32
    if not (child := os.fork()):
        signal.alarm(30)
        os._exit(search() != expected)
    assert os.waitpid(child, 0)[1] == 0


def test_keyboard_interrupt_stops_all_workers(small_blocks):
    blocks, claimed = np.ones((1000, 5), np.int64), []

    def scan_one_block(table, counters, _):
        if threading.current_thread() is threading.main_thread() and claimed:
            raise KeyboardInterrupt
        claimed.append(counters[0])
        counters[0] += 1
        time.sleep(0.005)
        return counters[0] < len(table)

    schedule = scan.ScanSchedule(block_table.BlockTable(blocks, []), 1000, 64, 2, 10)
    with pytest.raises(KeyboardInterrupt):
        schedule.run_scans(lambda *_: scan_one_block, range(len(schedule.groups)))
    assert len(claimed) < len(blocks)
