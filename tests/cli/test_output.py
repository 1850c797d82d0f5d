import csv
import io

import numpy as np
import pytest
from support.cli import invoke_command, run_command

import streamhash as sh
from streamhash.cli.output import Printer

IDS = ["=1+1", "@x", " -2", 'a,b\n\r"c', "\udca4.jpg", "\x1b[31m[red]é"]
SEARCH = "search text.idx -k 6 --id =1+1 --format"


@pytest.fixture
def text_index():
    sh.build("text.idx", np.arange(6.0)[:, None] * [1, 1], IDS, bits=8)


def test_jsonl_keeps_ids_exactly(text_index):
    assert run_command(SEARCH, "jsonl")[0]["ids"] == IDS


def test_csv_escapes_formulas_and_keeps_file_name_bytes(text_index):
    text = invoke_command(SEARCH, "csv").stdout_bytes.decode(errors="surrogateescape")
    rows = list(csv.DictReader(io.StringIO(text, newline="")))
    assert [row["id"] for row in rows] == ["'=1+1", "'@x", "' -2", *IDS[3:]]
    assert [row["rank"] for row in rows] == list("123456")


def test_table_escapes_control_characters(text_index):
    lines = invoke_command(SEARCH, "table").stdout.splitlines()
    assert len(lines) == 1 + len(IDS)
    assert all(map(str.isprintable, lines))
    assert lines[5].endswith(r"\xa4.jpg")
    assert lines[6].endswith(r"\x1b[31m[red]é")


def test_csv_escapes_column_names_lists_and_unencodable_text(capsys):
    Printer("csv").write_rows(["id", "=cmd", "tags"], [["party \ud83c", None, ["é", "b"]]])
    assert capsys.readouterr().out == '"id","\'=cmd","tags"\n"party \\ud83c",,"[""é"", ""b""]"\n'


def test_table_aligns_text_left_and_numbers_right(capsys):
    Printer("table").write_rows(["id", "price", "title"], [["a", 1.5, "x"], ["long", None, "y"]])
    assert capsys.readouterr().out.splitlines() == [
        "id         price  title",
        "a            1.5  x",
        "long              y",
    ]


def test_record_is_flattened_in_table_and_csv(index):
    assert "model.metric" in invoke_command("info a.idx --format table").stdout
    (row,) = csv.DictReader(io.StringIO(invoke_command("info a.idx --format csv").stdout))
    assert (row["rows"], row["model.method"]) == ("400", "itq")
