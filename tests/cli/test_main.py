import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from support.cli import ROW_COUNT, VECTORS, invoke_command, write_lines

from streamhash.cli.main import commands

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("build a.idx rows.npy", "already"),
        ("build b.idx absent.zarr", "absent.zarr"),
        ("build b.idx nan.npy", "nan.npy, row 399"),
        ("build b.idx rows.npy --ids few.txt", "2 ids"),
        ("build b.idx rows.npy --memory 1kB", "memory"),
        ("build b.idx rows.npy --bit-order little", "without --codes"),
        ("build b.idx rows.npy --encoder x", "only to photos"),
        ("build b.idx rows.npy --codes --vector-bits 4", "--vector-bits does not apply"),
        ("build b.idx image=rows.npy rows.npy", "Name every view"),
        ("build b.idx 0.tar 1.tar", "quoted glob"),
        ("create b.idx", "--dimension"),
        ("add a.idx nan.npy", "nan.npy, row 399"),
        ("fit rows.npy queries.npy", "is not a model"),
        ("search a.idx", "QUERIES"),
        ("search absent.idx queries.npy", "absent.idx"),
        ("search a.idx few.txt", "few.txt"),
        ("search a.idx --id 007", "not an integer"),
        ("search a.idx --id 400", "id 400"),
        ("search a.idx queries.npy -k 0", "-k"),
        ("search a.idx queries.npy --html rows.npy", ".html"),
        ("search a.idx queries.npy --where 'size > 1'", "size"),
        ("search a.idx queries.npy --columns size", "size"),
        ("search a.idx --text bus", "encoder"),
        ("update a.idx --labels few.txt", "--ids"),
        ("delete a.idx few.txt", "--ids few.txt"),
        ("delete a.idx 1 --where 'id > 1'", "either"),
        ("delete a.idx --where ''", "empty"),
        ("export a.idx rows.npy", "already exists"),
        ("bits a.idx", "ksph"),
        ("sync a.idx", "a.idx"),
    ],
)
def test_failure_names_the_cause_and_changes_nothing(index, command_line, expected_message):
    np.save("nan.npy", np.vstack([VECTORS[1:], VECTORS[0] * np.nan]))
    write_lines("few.txt", [1, 2])
    initial_files = sorted(os.listdir())

    result = invoke_command(command_line)

    assert result.exit_code in (1, 2)
    assert expected_message in result.stderr
    assert "STREAMHASH_TRACEBACK" not in result.stderr
    assert not result.stdout
    assert sorted(os.listdir()) == initial_files
    assert len(index.refresh()) == ROW_COUNT


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("build b.idx rows.npy --device cpu", "--device has no effect"),
        ("build b.idx rows.npy --method itq", "no effect on a default search"),
        ("build b.idx codes.npy --codes --codes-only", "--codes-only has no effect"),
        ("fit m.model rows.npy --labels absent.txt", "--labels has no effect"),
        ("search a.idx --id 1 --encoder x", "--encoder has no effect"),
        ("search a.idx queries.npy --bit-order big", "--bit-order has no effect"),
        ("search a.idx codes.npy --codes --no-rescore", "--no-rescore has no effect"),
        ("search a.idx codes.npy --codes --radius 1 -k 10", " -k has no effect"),
        ("export a.idx a.parquet --bit-order little", "--bit-order has no effect"),
        ("list a.idx --count --limit 1", "--limit has no effect"),
    ],
)
def test_option_without_effect_is_reported(index, command_line, expected_message):
    np.save("codes.npy", index.get([0, 1]).codes)
    result = invoke_command(command_line)
    assert result.exit_code == 0
    assert expected_message in result.stderr


@pytest.mark.parametrize("name", commands.commands)
def test_every_option_has_help(name):
    assert invoke_command(f"{name} --help").exit_code == 0
    assert all(option.help for option in commands.commands[name].params if option.opts[0].startswith("-"))


def test_search_process_streams_answers_imports_little_and_stops_on_sigint(index):
    index.search(VECTORS[0])  # compiles the kernels, so that the process only loads them
    command = [sys.executable, "-X", "importtime", "-m", "streamhash", "search", "a.idx", "-", "-k", "1"]
    with open("stderr.log", "w+") as log, subprocess.Popen(command, **PIPES | {"stderr": log}) as process:
        for row in (4, 8):
            print(json.dumps(VECTORS[row].tolist()), file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["ids"] == [row]
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        log.seek(0)
        stderr = log.read()

    imported = {line.rpartition("|")[2].strip() for line in stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"dask", "zarr", "pyarrow", "rich", "scipy.sparse", "sqlglot", "starlette", "PIL"}
    assert "Traceback" not in stderr


def test_closed_pipe_exits_silently_with_status_141(index):
    command = [sys.executable, "-m", "streamhash", "search", "a.idx", "rows.npy", "-k", "400"]
    with subprocess.Popen(command, **PIPES) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == ""
        assert process.wait() == 141
