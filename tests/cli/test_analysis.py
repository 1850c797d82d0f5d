import os

import numpy as np
from support.cli import VECTORS, invoke_command, run_command

import streamhash as sh


def test_evaluate_reports_recall_and_writes_a_plot(index):
    assert run_command("evaluate a.idx queries.npy -k 5 --recall 1 --plot curves.png")[0]["recall"] == 1
    assert os.path.getsize("curves.png")
    assert "recall@10" in invoke_command("evaluate a.idx queries.npy --format table").stdout


def test_evaluate_on_a_cluster_gives_the_same_report(index, local_cluster):
    with local_cluster(1, processes=False, protocol="tcp") as cluster:
        report = run_command(f"evaluate a.idx queries.npy --scheduler {cluster.scheduler_address}")
        assert cluster.scheduler.n_tasks > 0
    assert report == run_command("evaluate a.idx queries.npy")


def test_bits_lists_rows_that_have_each_bit_set():
    run_command("fit m.model rows.npy --method ksph --bits 16 --active 3 --kernel linear")
    run_command("build a.idx rows.npy --model m.model")

    records = run_command("bits a.idx 3 7 -k 4 --html bits.html")

    bits = np.unpackbits(sh.load_model("m.model").encode(VECTORS), axis=1)
    assert [(record["bit"], len(record["ids"])) for record in records] == [(3, 4), (7, 4)]
    assert all(bits[record["ids"], record["bit"]].all() for record in records)
