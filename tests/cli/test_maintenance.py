import os

from support.cli import ROW_COUNT, invoke_command, run_command


def test_info_matches_the_api(index):
    assert run_command("info a.idx") == [index.info()]


def test_compact_reports_the_freed_bytes(index):
    run_command("delete a.idx", *map(str, range(100)))
    initial_bytes = index.refresh().info()["bytes"]
    (record,) = run_command("compact a.idx")
    assert record["freed"] == initial_bytes - index.refresh().info()["bytes"] > 0


def test_refit_changes_the_code_length(index):
    records = run_command("refit a.idx --bits 16 --sample-queries rows.npy")
    assert records == [{"index": "a.idx", "rows": ROW_COUNT, "bits": 16}]


def test_verify_names_a_truncated_file(index):
    assert run_command("verify a.idx")[0]["intact"]
    largest = max(os.scandir("a.idx"), key=lambda file: file.stat().st_size)
    os.truncate(largest, largest.stat().st_size // 2)
    result = invoke_command("verify a.idx")
    assert result.exit_code == 1
    assert largest.name in result.stderr
