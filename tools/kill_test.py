"""Kill a busy writer with SIGKILL at random moments, and check the index after each kill.

python tools/kill_test.py [--kills 200] [--seed 0]

Commit n adds rows, replaces some, updates a column and deletes others. Merges and segments are built in the
background, and every tenth commit is compacted. After each kill the index must verify, hold exactly the rows
of the commit that its checkpoint names, be no older than the last commit that returned, and accept a writer.

A second phase kills the migration of the frozen format 1 indexes.
"""

import argparse
import os
import shutil
import signal
import tempfile
import time
import traceback
from collections import Counter
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

import streamhash as sh

DIMENSION = 64
BATCH_SIZE = 2000
RETAINED_COMMITS = 12
FORMAT_1_DIRECTORY = Path(__file__).parent.parent / "tests" / "compatibility" / "format_1"


def generate_ids(commit):
    """The first half of a commit's ids are the second half of the previous commit's."""
    return [f"item-{commit * BATCH_SIZE // 2 + row}" for row in range(BATCH_SIZE)]


def generate_vectors(commit):
    return np.random.default_rng(commit).standard_normal((BATCH_SIZE, DIMENSION), np.float32)


def list_expired_ids(commit):
    return generate_ids(commit - RETAINED_COMMITS)[: BATCH_SIZE // 2] if commit > RETAINED_COMMITS else []


def write_commits(path, commits, acknowledge):
    with sh.open(path).writer(wait=0) as writer:
        for commit in commits:
            writer.add(generate_vectors(commit), generate_ids(commit))
            writer.update(generate_ids(commit), columns={"commit": [commit] * BATCH_SIZE})
            writer.delete(list_expired_ids(commit))
            writer.commit(checkpoint=commit)
            acknowledge(commit)
            if commit % 10 == 0:
                writer.compact()


def verify_commit(path):
    """Check that the index holds exactly the commit of its checkpoint, and return that."""
    index = sh.open(path)
    index.verify()
    expected = {}
    for commit in range(max(1, index.checkpoint - RETAINED_COMMITS), index.checkpoint + 1):
        for row_id, vector in zip(generate_ids(commit), generate_vectors(commit), strict=True):
            expected.pop(row_id, None)
            expected[row_id] = vector, commit
        for row_id in list_expired_ids(commit):
            expected.pop(row_id, None)
    vectors, commits = zip(*expected.values(), strict=True)
    assert index.to_arrow().to_pydict() == {"id": list(expected), "commit": list(commits)}
    assert index.get(list(expected)).vectors.tobytes() == np.array(vectors).tobytes()
    assert index.search(vectors[-1], 1).ids[0, 0] == list(expected)[-1]
    return index.checkpoint


def kill_after(work, delay):
    """Run `work` in a child process, and kill that after `delay` seconds."""
    if (child := os.fork()) == 0:
        try:
            work()
            time.sleep(3600)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    time.sleep(delay)
    os.kill(child, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL, (
        "the writer failed by itself"
    )


def kill_writer(path, last_commit, delay):
    """Return the last commit that the killed writer saw succeed."""
    read_descriptor, write_descriptor = os.pipe()

    def acknowledge(commit):
        os.write(write_descriptor, b"%d " % commit)

    kill_after(partial(write_commits, path, count(last_commit + 1), acknowledge), delay)
    os.close(write_descriptor)
    with open(read_descriptor, "rb") as acknowledgments:
        return max(map(int, acknowledgments.read().split()), default=last_commit)


def kill_streams(path, kill_count, random):
    sh.create(path, sh.fit_itq(generate_vectors(0), bits=64))
    write_commits(path, range(1, 16), lambda _: None)  # children inherit the kernels that this loads
    start_time = time.perf_counter()
    write_commits(path, range(16, 21), lambda _: None)
    max_delay = 1.5 * (time.perf_counter() - start_time)
    commit = verify_commit(path)
    outcomes = Counter()
    for _ in range(kill_count):
        acknowledged = kill_writer(path, commit, random.uniform(0, max_delay))
        commit = verify_commit(path)
        assert commit in (acknowledged, acknowledged + 1)
        outcomes[
            "at the last commit that returned" if commit == acknowledged else "at the commit in progress"
        ] += 1
        outcomes["with orphan files"] += len(os.listdir(path)) > len(sh.open(path).snapshot.files) + 2
    sh.open(path).writer(wait=0).close()
    assert len(os.listdir(path)) == len(sh.open(path).snapshot.files) + 1
    print(f"{kill_count} kills over {commit} commits left the index intact: {dict(outcomes)}")


def read_rows(path):
    index = sh.open(path)
    index.verify()
    rows = index.get(index.to_arrow()["id"].to_pylist())
    return rows.ids.tolist(), rows.codes.tobytes(), rows.vectors.tobytes(), rows.labels


def migrate_index(path):
    with sh.open(path).writer(wait=0) as writer:
        writer.compact()


def kill_migrations(directory, kill_count, random):
    versions = Counter()
    for number in range(kill_count):
        original = FORMAT_1_DIRECTORY / ("float", "itq", "ksph", "mesh")[number % 4]
        start_time = time.perf_counter()
        migrate_index(shutil.copytree(original, directory / f"timed-{number}"))
        max_delay = 2 * (time.perf_counter() - start_time)
        path = shutil.copytree(original, directory / f"killed-{number}")
        kill_after(partial(migrate_index, path), random.uniform(0, max_delay))
        versions[f"format {sh.open(path).info()['format_version']}"] += 1
        assert read_rows(path) == read_rows(original)
        migrate_index(path)
        assert read_rows(path) == read_rows(original)
    print(f"{kill_count} kills of a migration left every row intact: {dict(versions)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    random = np.random.default_rng(arguments.seed)
    with tempfile.TemporaryDirectory() as directory:
        kill_streams(Path(directory, "stream"), arguments.kills, random)
        kill_migrations(Path(directory), arguments.kills // 2, random)


if __name__ == "__main__":
    main()
