"""CSV and other text tables. Cells are kept as strings and converted on demand, so ids stay as typed."""

import csv
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from streamhash.errors import InputError
from streamhash.readers.formats.table import SAMPLE_ROWS, Table, collect_tables, is_number, is_unnamed
from streamhash.readers.formats.text_layout import Row, detect_layout, is_number_text, split_rows
from streamhash.readers.formats.text_values import CellParser, detect_decimal_mark
from streamhash.readers.location import COMPRESSION_MODULES, Location
from streamhash.readers.names import Role, is_label_name
from streamhash.runtime.memory import get_memory_budget, split_range

_FORMATTED_NUMBER = re.compile(r"[$€£¥] ?[\d.,]+|[\d.,]+ ?[%€]|-?\d{1,3}([.,\s']\d{3})+[.,]\d+")
_COLUMN_OVERHEAD = 4096  # bytes of Python and Arrow objects
_BLOCK_ROWS = 1 << 17
_LINE_COLUMN = "\0line"


def get_text_block_size() -> int:
    return min(16 << 20, get_memory_budget() // 64)


@contextmanager
def open_text_file(path: str) -> Iterator[TextIO]:
    module = import_module(COMPRESSION_MODULES.get(os.path.splitext(path.lower())[1], "io"))
    with module.open(path, "rt", encoding="utf-8-sig") as file:
        try:
            yield file
        except UnicodeDecodeError as error:
            context = error.object[max(0, error.start - 20) : error.end + 20]
            raise InputError(
                f"{path} is not UTF-8 text (near {context!r}). "
                'Save it as UTF-8, or as "CSV UTF-8" in a spreadsheet.'
            ) from error


def _read_block(file: TextIO) -> str:
    """Return the next lines of `file`, ending outside any quoted cell."""
    lines = [file.read(get_text_block_size()) + file.readline()]
    is_quoted = lines[0].count('"') % 2
    while is_quoted and len(lines) < 20_000 and (line := file.readline()):  # or the quote is a literal one
        lines.append(line)
        is_quoted ^= line.count('"') % 2
    return "".join(lines)


class TextTable(Table):
    """Blank rows are dropped. Without a header, the columns are named 1, 2, 3..."""

    is_text = True

    def __init__(self, location: Location, role: Role) -> None:
        self.name = location.path
        with open_text_file(location.path) as file:
            text = _read_block(file)
            lines = io.StringIO(text).readlines(1 << 20)[: 10 * SAMPLE_ROWS if '"[' in text else SAMPLE_ROWS]
            self.layout = layout = detect_layout(lines, location, role)
            self.has_header = layout.header is not None
            self._names = _get_column_names(layout.header, layout.column_count)
            # An unquoted list of labels may run past the last column.
            self._allows_extra_cells = is_label_name(self._names[-1]) if layout.header else role == "labels"
            self.line_count = layout.skipped_line_count
            self._cells = collect_tables(
                self._parse_blocks(text[len("".join(lines[: self.line_count])) :], file)
            )
        self.row_count = self._cells.num_rows
        self.memory_size = self._cells.get_total_buffer_size() + _COLUMN_OVERHEAD * self._cells.num_columns
        if (
            role == "features"
            and self.row_count > 2
            and str(self._cells[0][-1]).lower() in ("total", "totals")
        ):
            raise InputError(
                f"{self.describe_row(self.row_count - 1)} is a row of totals, not an item. Remove it."
            )
        decimal_mark = detect_decimal_mark(
            cell for name in self._names[:64] for cell in self.sample_strings(name)
        )
        self._parsers = {
            name: CellParser(self._cells[name], f"{self.name}, column {name}", decimal_mark)
            for name in self._names
        }
        self.schema = pa.schema({name: parser.infer_type() for name, parser in self._parsers.items()})
        if is_unnamed(first_name := self._names[0]) and self.schema[0].type != pa.null():
            is_default = self.schema[0].type == pa.int64() and all(
                np.array_equal(self._cells[0][start:stop].to_numpy(), np.arange(start, stop).astype(str))
                for start, stop in split_range(self.row_count, _BLOCK_ROWS)
            )
            self.index_name = None if is_default else first_name

    def read_columns(self, names: list[str], start: int, stop: int) -> pa.Table:
        return self._cells.select(names)[start:stop]

    def get_line_numbers(self) -> np.ndarray:
        return self._cells[_LINE_COLUMN].to_numpy()

    def describe_row(self, row: int) -> str:
        return f"{self.name}, line {self._cells[_LINE_COLUMN][row]}"

    def is_numeric(self, name: str) -> bool:
        """A column of numbers with a mistake in it is numeric, so the mistake is reported, not skipped."""
        if (data_type := self.schema.field(name).type) != pa.string():
            return is_number(data_type) or (data_type == pa.null() and not is_unnamed(name))
        cells = self.sample_strings(name)
        return 2 * sum(
            is_number_text(cell) or bool(_FORMATTED_NUMBER.fullmatch(cell)) for cell in cells
        ) > len(cells)

    def convert_column(self, column: pa.ChunkedArray, field: pa.Field, first_row: int) -> pa.ChunkedArray:
        parser = self._parsers[field.name]
        try:
            return parser.parse_cells(column, field.type)
        except pa.ArrowInvalid:
            for row, cell in enumerate(column.to_pylist()):
                if not parser.can_parse(column[row : row + 1], field.type):
                    remedy = (
                        "Write a decimal point and no commas" if "," in cell else "Fix or remove that row"
                    )
                    location = f"{self.describe_row(first_row + row)}, column {field.name}"
                    raise InputError(f"{location}: {cell!r:.80} is not a number. {remedy}.") from None
            raise

    def _parse_blocks(self, text: str, file: TextIO) -> Iterator[pa.Table]:
        yield self._build_table([], [])
        text = text or _read_block(file)
        while text:
            line_count = text.count("\n") + (not text.endswith("\n"))
            table = self._parse_regular_block(text, line_count)
            yield self._parse_irregular_block(text) if table is None else table
            self.line_count += line_count
            text = _read_block(file)

    def _parse_regular_block(self, text: str, line_count: int) -> pa.Table | None:
        """Parse `text` with Arrow, or return None unless every line is one row of the expected length."""
        delimiter, data = self.layout.delimiter, text.encode()
        if (delimiter != " " and f'{delimiter} "' in text) or (delimiter == " " and "\t" in text):
            return None
        try:
            table = pyarrow.csv.read_csv(
                io.BytesIO(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=self._names
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=delimiter or "\x1f",
                    quote_char='"' if delimiter.strip(" ") else False,
                    ignore_empty_lines=False,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(self._names, pa.string())),
            )
        except pa.ArrowInvalid:
            return None
        columns = [pc.utf8_trim_whitespace(column) for column in table.columns]
        if (
            len(table) != line_count
            or table[-1][-1].as_py().endswith("\n")
            or (delimiter == " " and "  " in text)
        ):
            return None
        is_filled = pc.not_equal(columns[0], "")
        for column in columns[1:] if not pc.all(is_filled).as_py() else ():
            is_filled = pc.or_(is_filled, pc.not_equal(column, ""))
        line_numbers = self.line_count + 1 + np.arange(line_count)
        return pa.table([*columns, line_numbers], [*self._names, _LINE_COLUMN]).filter(is_filled)

    def _parse_irregular_block(self, text: str) -> pa.Table:
        """Parse rows that are ragged, padded or span lines, which Arrow rejects or cannot locate."""
        rows, line_numbers, column_count = [], [], len(self._names)
        line_number = self.line_count + 1
        try:
            for line_count, row in split_rows(
                io.StringIO(text).readlines(), self.layout.delimiter, strict=True
            ):
                if len(row) > column_count and not self._allows_extra_cells:
                    raise InputError(
                        f"{self.name}, line {line_number}: {len(row)} cells, expected {column_count}. "
                        "Make all rows equally long, and quote a cell that contains the delimiter."
                    )
                if row:
                    row += [""] * (column_count - len(row))
                    rows.append([*row[: column_count - 1], ",".join(row[column_count - 1 :])])
                    line_numbers.append(line_number)
                line_number = self.line_count + line_count + 1
        except csv.Error as error:
            raise InputError(
                f"{self.name}, line {line_number}: {error}. Look for an unclosed quotation mark."
            ) from error
        return self._build_table(rows, line_numbers)

    def _build_table(self, rows: list[Row], line_numbers: list[int]) -> pa.Table:
        columns = [pa.array([row[index] for row in rows], pa.string()) for index in range(len(self._names))]
        return pa.table([*columns, pa.array(line_numbers, pa.int64())], [*self._names, _LINE_COLUMN])


def _get_column_names(header: Row | None, column_count: int) -> list[str]:
    if header is None:
        return [str(number) for number in range(1, column_count + 1)]
    names: dict[str, None] = {}
    for index, name in enumerate(header):
        names[f"{name}.{index}" if name in names else name or f"Unnamed: {index}"] = None
    return list(names)
