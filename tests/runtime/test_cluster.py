"""Real worker processes, with every listener on loopback."""

import os
import signal
from pathlib import Path

import distributed
import numpy as np
import pytest
from support.storage import (
    assert_no_orphan_files,
    create_small_model,
    generate_byte_vectors,
    generate_names,
    read_contents,
)

import streamhash as sh
from streamhash.api.refit import refit
from streamhash.core.source import Source
from streamhash.indexing import shard_writer

ROW_COUNT = 3000


@pytest.fixture(scope="module")
def client(local_cluster):
    with local_cluster(2) as cluster, distributed.Client(cluster) as client:
        yield client


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    """Clustered rows in a file, and their classes."""
    random, path = np.random.default_rng(0), tmp_path_factory.mktemp("features") / "features.npy"
    labels = random.integers(0, 5, ROW_COUNT)
    hidden = 3 * random.normal(size=(5, 12))[labels] + random.normal(size=(ROW_COUNT, 12))
    np.save(path, (hidden @ random.normal(size=(12, 24))).astype(np.float32))
    return path, labels


def test_every_listener_is_on_loopback(client):
    import psutil

    processes = [psutil.Process(pid) for pid in (os.getpid(), *client.run(os.getpid).values())]
    sockets = [socket for process in processes for socket in process.net_connections()]
    assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}


def test_workers_write_the_shards_and_the_client_only_commits(client, tmp_path, monkeypatch):
    np.save(tmp_path / "rows.npy", generate_byte_vectors(140_000))
    np.save(tmp_path / "ids.npy", generate_names(0, 139_000) + generate_names(0, 1000))

    def write_index(name, client):
        index = sh.create(tmp_path / name, create_small_model(), codes_only=True)
        with index.writer(client=client) as writer:
            writer.add(tmp_path / "rows.npy", ids=tmp_path / "ids.npy", labels=np.arange(140_000) % 3)
            writer.delete(generate_names(500, 138_000))
            writer.compact()
        return read_contents(index)

    expected = write_index("threads", None)
    monkeypatch.setattr(shard_writer, "ShardBuilder", None)  # in this process only
    assert write_index("cluster", client) == expected and len(expected[1]) == 1500
    assert_no_orphan_files(tmp_path / "cluster")


@pytest.mark.parametrize("method", ["itq", "ksph", "mesh"])
def test_builds_and_searches_agree_with_the_threaded_run(client, features, tmp_path, method):
    path, labels = features
    options = {"labels": labels, "method": method, "bits": 16}
    local_index, cluster_index = (
        sh.build(tmp_path / "here", path, **options),
        sh.build(tmp_path / "there", path, client=client, **options),
    )
    queries = np.load(path)[:600]
    codes = local_index.model.encode(queries)
    assert np.unpackbits(codes ^ cluster_index.model.encode(queries, client=client)).mean() < 0.01
    assert [row[::3] for row in read_contents(cluster_index)[1]] == [
        row[::3] for row in read_contents(local_index)[1]
    ]
    assert (cluster_index.search(queries, client=client).ids == cluster_index.search(queries).ids).all()
    assert (
        cluster_index.search_codes(codes, client=client).ids == cluster_index.search_codes(codes).ids
    ).all()
    assert cluster_index.duplicates(0, client=client) == cluster_index.duplicates(0) != []


def test_refit_and_partition_on_workers(client, tmp_path):
    rows = generate_byte_vectors(12_000)
    index = sh.create(tmp_path, create_small_model())
    with index.writer(client=client) as writer:
        writer.add(rows)
    refit(index, bits=16, client=client).verify()
    assert index.info()["partitioned"] and index.bits == 16
    assert index.search(rows[:100], 1, client=client).ids.ravel().tolist() == list(range(100))


def test_invalid_row_on_worker_leaves_index_unchanged(client, tmp_path):
    rows = generate_byte_vectors(140_000)
    rows[-1] = np.nan
    np.save(tmp_path / "rows.npy", rows)
    index = sh.create(tmp_path / "index", create_small_model())
    with index.writer(client=client) as writer:
        writer.add(rows[:2])
        with pytest.raises(sh.InputError, match="row 139999"):
            writer.add(tmp_path / "rows.npy")
        writer.add(rows[2:3])
    index.verify()
    assert [row[0] for row in read_contents(index)[1]] == [0, 1, 2]


def test_killed_worker_loses_and_duplicates_no_rows(client, tmp_path):
    class WorkerKillingSource(Source):
        """Kills the first worker to read its last row, when part of a shard has been written."""

        name, row_count, dimension = "killing source", 200_000, 8

        def read_raw(self, start, stop):
            if stop == self.row_count and not Path(tmp_path, "killed").exists():
                Path(tmp_path, "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return np.arange(start, stop)[:, None] >> np.arange(0, 24, 3) & 255

    index = sh.create(tmp_path / "index", create_small_model())
    with index.writer(client=client) as writer:
        writer.add(WorkerKillingSource())
        assert (tmp_path / "killed").exists()
    snapshot, row_addresses = index.snapshot, np.arange(WorkerKillingSource.row_count)
    assert (
        len(snapshot) == WorkerKillingSource.row_count
        and (snapshot.read_ids(row_addresses) == row_addresses).all()
    )
    assert (
        snapshot.read_vectors(row_addresses)
        == WorkerKillingSource().read_raw(0, WorkerKillingSource.row_count)
    ).all()
    index.verify()
    assert_no_orphan_files(tmp_path / "index")
