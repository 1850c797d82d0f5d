"""Results on standard output as a table, JSON Lines or CSV, and diagnostics on standard error."""

import io
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched
from typing import TYPE_CHECKING

from streamhash.io.serialization import convert_to_json_value, write_csv_rows

if TYPE_CHECKING:
    import pyarrow as pa

FORMATS = ("table", "jsonl", "csv")
_MIN_NUMBER_WIDTH = 10
_MAX_PADDED_WIDTH = 60  # a longer value is printed in full, but does not widen its column
_TABLE_BATCH_SIZE = 1000


def escape_for_terminal(value: object) -> str:
    """Format `value` with its control characters and undecodable bytes as escape sequences."""
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else "".join(map(_escape_character, text))


def _escape_character(character: str) -> str:
    if "\udc80" <= character <= "\udcff":
        return f"\\x{ord(character) & 0xFF:02x}"
    return character if character.isprintable() else ascii(character)[1:-1]


def print_diagnostic(message: str) -> None:
    """Print `message` on standard error, after the program name."""
    print("streamhash:", "\n".join(map(escape_for_terminal, message.split("\n"))), file=sys.stderr)


class Printer:
    """Writes the results of one command in `output_format`, which defaults to a table on a terminal."""

    def __init__(self, output_format: str | None) -> None:
        self.format = output_format or ("table" if sys.stdout.isatty() else "jsonl")
        self._header_written = False
        self._column_widths: dict[int, int] = {}
        if isinstance(sys.stdout, io.TextIOWrapper):
            if self.format == "csv":  # file names keep their original bytes
                sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
            else:
                sys.stdout.reconfigure(errors="backslashreplace")

    def write_json_lines(self, records: Iterable[Mapping[str, object]]) -> None:
        sys.stdout.writelines(json.dumps(record) + "\n" for record in records)

    def write_rows(self, column_names: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Write rows of JSON values. The first call writes the header, even if `rows` is empty."""
        if self.format == "jsonl":
            self.write_json_lines(dict(zip(column_names, row, strict=True)) for row in rows)
        elif self.format == "csv":
            self._write_csv_header(column_names)
            write_csv_rows(sys.stdout, rows)
        else:
            for batch in batched(rows, _TABLE_BATCH_SIZE, strict=False):
                self._write_aligned_rows(column_names, batch)
            if not self._header_written:
                self._write_aligned_rows(column_names, ())

    def write_table(self, table: pa.Table) -> None:
        """Write the rows of an Arrow table."""
        batches = table.to_batches(_TABLE_BATCH_SIZE)
        rows = (row.values() for batch in batches for row in batch.to_pylist())
        self.write_rows(table.column_names, (list(map(convert_to_json_value, row)) for row in rows))

    def write_record(self, record: Mapping[str, object]) -> None:
        """Write the summary of a command. A table or CSV names nested fields as `model.metric`."""
        if self.format == "jsonl":
            self.write_json_lines([record])
            return
        fields = dict(_flatten_record(record))
        if self.format == "csv":
            write_csv_rows(sys.stdout, [list(fields), list(fields.values())])
            return
        width = max(map(len, fields))
        for name, value in fields.items():
            # The part after a dot may be a user's column or view name, whose underscores must stay.
            title = name if name.startswith("columns.") else name.replace("_", " ")
            print(f"{escape_for_terminal(title):<{width}}  {_format_record_value(value)}")

    def _write_csv_header(self, column_names: Sequence[str]) -> None:
        if self._header_written:
            return
        self._header_written = True
        if all(re.fullmatch(r"[\w@]+", name) and name[0] != "@" for name in column_names):
            print(",".join(column_names))
        else:
            write_csv_rows(sys.stdout, [column_names])

    def _write_aligned_rows(self, column_names: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        """Align numbers right and text left. Columns only widen from one batch to the next."""
        lines = list(rows) if self._header_written else [column_names, *rows]
        self._header_written = True
        padded_columns = []
        for index, values in enumerate(zip(*lines, strict=True)):
            texts = ["" if value is None else escape_for_terminal(value) for value in values]
            is_numeric = any(type(value) in (int, float) for value in values)
            width = max(min(_MAX_PADDED_WIDTH, max(map(len, texts))), self._column_widths.get(index, 0))
            self._column_widths[index] = width
            if is_numeric:
                texts = [text.rjust(max(width, _MIN_NUMBER_WIDTH)) for text in texts]
            elif index < len(column_names) - 1:
                texts = [text.ljust(width) for text in texts]
            padded_columns.append(texts)
        sys.stdout.writelines("  ".join(line) + "\n" for line in zip(*padded_columns, strict=True))


def _flatten_record(record: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in record.items():
        if isinstance(value, Mapping):
            yield from _flatten_record(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", json.dumps(value) if isinstance(value, list | tuple) else value


def _format_record_value(value: object) -> str:
    if value is None or isinstance(value, bool):
        return {None: "none", True: "yes", False: "no"}[value]
    return f"{value:,}" if isinstance(value, int) else escape_for_terminal(value)
