"""Detects the delimiter and the header of a text table from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from streamhash.readers.location import Location
from streamhash.readers.names import ID_NAMES, LABEL_NAMES, UNNAMED_COLUMN, Role, normalize_name

type Row = list[str]

NULL_WORDS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")
# A list of numbers as Python, NumPy, PyTorch or PostgreSQL prints it.
VECTOR_TEXT = re.compile(
    r"""(\w+\()? [\[({]+ \s*                                # the opening bracket
    ((np\.\w+\()? [-+]?\.?\d[-+.\deE]* \)? [,\s\])}]+){2}  # two numbers
    ([^a-df-z"\t;|] | np\. | float | int | dtype=)*+       # the rest, up to any cell delimiter
    (?<=[\])}])""",
    re.VERBOSE,
)
_NUMBER = re.compile(
    r"[-+\N{MINUS SIGN}]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf|infinity)", re.IGNORECASE
)
_LEADING_PATH = re.compile(r"(.*\.[A-Za-z]{2}\w{0,3})\s+(?=[-+]?\d)")  # may contain spaces
_UNAMBIGUOUS_NAMES = ("id", "ids", "label", "labels")  # a plain list may begin with a word such as "class"
_MAX_TITLE_ROWS = 12
_NO_DELIMITER = "\x1f"  # the unit separator, which makes a CSV parser return whole lines

csv.field_size_limit(max(csv.field_size_limit(), 1 << 22))  # one cell may contain a whole vector


@dataclass(frozen=True)
class TextLayout:
    delimiter: str  # " " means any run of whitespace; "" means that each line is one unquoted value
    header: Row | None
    skipped_line_count: int
    column_count: int


def is_number_text(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def split_rows(lines: Sequence[str], delimiter: str, *, strict: bool = False) -> Iterator[tuple[int, Row]]:
    """Yield (number of lines consumed, cells), with cells stripped and trailing empty cells removed."""
    if delimiter in ("", " "):
        for line_count, line in enumerate(map(str.strip, lines), 1):
            if delimiter and (path := _LEADING_PATH.match(line)):
                yield line_count, [path[1], *line[path.end() :].split()]
            else:
                yield line_count, line.split() if delimiter or not line else [line]
        return
    padding = re.compile(f'(?<=") +(?={re.escape(delimiter)}|$)')
    reader = csv.reader(
        (padding.sub("", line) for line in lines), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    for cells in reader:
        row = [cell.strip() for cell in cells]
        while row and not row[-1]:
            row.pop()
        yield reader.line_num, row


def detect_layout(lines: list[str], location: Location, role: Role) -> TextLayout:
    is_csv = location.suffix in (".csv", ".tsv")
    declaration = re.fullmatch(r'"?sep=(.)"?\n', lines[0]) if lines else None  # as Excel reads it
    lines = ["\n", *lines[1:]] if declaration else lines
    whole_lines = _NO_DELIMITER if is_csv else ""
    delimiter = declaration[1] if declaration else _detect_delimiter(lines) or whole_lines
    numbered_rows = [(line_count, row) for line_count, row in split_rows(lines, delimiter) if row]
    rows = [row for _, row in numbered_rows]
    follows_blank = [
        count == 1 or not lines[count - 2].strip(f"\n {delimiter}") for count, _ in numbered_rows
    ]
    header_index, first_data_index = _HeaderDetector(rows, follows_blank, is_csv, role).find_header(
        location.name
    )
    skipped_line_count = (
        numbered_rows[first_data_index - 1][0] if first_data_index else int(bool(declaration))
    )
    body = rows[first_data_index:]
    if header_index is not None:
        header = [rows[header_index][0].removeprefix("#").strip(), *rows[header_index][1:]]
        # Under a one-cell header, a delimiter belongs to the values, unless it pads the header or blank rows.
        is_padded = any(line.strip().endswith(delimiter) for line in lines[skipped_line_count - 1 :])
        delimiter = delimiter if len(header) > 1 or (is_padded and delimiter != " ") else whole_lines
        return TextLayout(delimiter, header, skipped_line_count, len(header))
    is_path_list = delimiter == " " and all(_is_path_with_numbers(row) for row in body)
    if role == "ids" and not (is_csv or location.name or delimiter == "\t" or is_path_list):
        return TextLayout("", None, 0, 1)
    column_counts = map(len, body[:1] if role in ("features", "codes") else body)
    return TextLayout(delimiter, None, skipped_line_count, max(column_counts, default=1))


def _is_path_with_numbers(row: Row) -> bool:
    """Whether `row` is like `a.jpg 3` or `a 0 1 0`, as in ImageNet's and deep hashing's lists."""
    has_flags = len(row) > 2 and set(row[1:]) <= {"0", "1", "-1"}
    return has_flags or (bool(_LEADING_PATH.match(" ".join(row))) and all(map(is_number_text, row[1:])))


def _get_mode(counts: list[int]) -> tuple[int, int]:
    """Return the most frequent count, preferring the larger, and its frequency."""
    return max(Counter(counts).items(), key=lambda item: item[::-1], default=(0, 0))


def _detect_delimiter(lines: list[str]) -> str | None:
    """Return the delimiter that splits the most rows alike. Whitespace counts only between numbers."""
    lines = [line for line in lines if line.strip()]
    if all(VECTOR_TEXT.fullmatch(line.strip().strip('"')) for line in lines[1:] or lines):
        return None
    scores = {}
    for delimiter in "\t;,|":
        last_line = next((line for line in reversed(lines) if delimiter in line), None)
        counts = [len(row) for row in csv.reader(lines, delimiter=delimiter)] if last_line else []
        if last_line and (frequency := _get_mode([count for count in counts if count > 1])[1]):
            cells = re.split("[;\t]", last_line.strip().rstrip(";"))
            is_decimal_comma = delimiter == "," and all(map(is_number_text, cells))
            scores[delimiter] = (
                frequency / len(counts),
                delimiter == "\t",
                not is_decimal_comma,
                -last_line.index(delimiter),
            )
    best = max(scores, key=scores.__getitem__, default=None)
    rows = [row for _, row in split_rows(lines, " ") if len(row) > 1 and all(map(is_number_text, row[1:]))]
    # "cat.jpg 3" is an id and a class, whereas "class 3", whose first word repeats, is one name.
    words = [row[0] for row in rows if not is_number_text(row[0])]
    is_spaced = 2 * len(rows) > len(lines) and len(set(words)) == len(words)
    return " " if is_spaced and (best is None or scores[best][0] <= 0.5) else best


def _is_value(cell: str) -> bool:
    return is_number_text(cell) or VECTOR_TEXT.fullmatch(cell) is not None


class _HeaderDetector:
    """Examines the non-blank `rows` at the top of a file. `follows_blank[i]` is true after a blank line."""

    def __init__(self, rows: list[Row], follows_blank: list[bool], is_csv: bool, role: Role) -> None:
        self._rows, self._follows_blank = rows, follows_blank
        self._is_csv, self._role = is_csv, role
        self._column_count = _get_mode([len(row) for row in rows])[0]
        tail = [row for row in rows[len(rows) // 2 :][-20:] if len(row) >= self._column_count]
        self._value_columns = [  # those that hold numbers or vectors
            column
            for column in range(self._column_count)
            if 2 * sum(_is_value(row[column]) for row in tail) > len(tail)
        ]

    def find_header(self, requested_name: str | None) -> tuple[int | None, int]:
        """Return the indices of the header, if there is one, and of the first data row."""
        if (index := self._find_named_header(normalize_name(requested_name or ""))) is not None:
            return index, index + 1
        candidates, first_data_index = [], 0
        for index, row in enumerate(self._rows[:_MAX_TITLE_ROWS]):
            if len(row) < self._column_count or row[0] == "#":
                continue
            if self._is_numbered_header(index) or (self._role == "columns" and not self._value_columns):
                return index, index + 1
            if self._is_data(row):
                first_data_index = index
                break
            if not any(_is_value(row[column]) for column in self._value_columns):
                candidates.append(index)
        if candidates and (self._column_count > 1 or self._is_csv or self._role not in ("ids", "labels")):
            index = max(candidates, key=lambda index: (self._follows_blank[index] and index > 0, index))
            return index, index + 1
        return None, first_data_index if self._is_below_title(first_data_index) else 0

    def _find_named_header(self, requested_name: str) -> int | None:
        """Return the index of the row that has the most conventional or requested column names."""
        scores = {}
        for index, row in enumerate(self._rows[:_MAX_TITLE_ROWS]):
            above = self._rows[:index]
            names = {normalize_name(cell.removeprefix("#")) for cell in row} - {""}
            known_names = ID_NAMES + LABEL_NAMES if len(row) > 1 or self._is_csv else _UNAMBIGUOUS_NAMES
            score = len(names.intersection(known_names))
            score += 2 * (requested_name in names and not requested_name.isdecimal())
            is_on_top = self._follows_blank[index] or all(len(other) < len(row) for other in above)
            is_above_values = self._value_columns and len(row) >= 3 and not any(map(_is_value, row))
            is_below_data = any(len(other) >= len(row) > 2 and any(map(_is_value, other)) for other in above)
            if score > 1 or (score and (is_on_top or is_above_values) and not is_below_data):
                scores[index] = (score, len(row) >= self._column_count)
        return max(scores, key=scores.__getitem__, default=None)

    def _is_data(self, row: Row) -> bool:
        cells = [row[column] for column in self._value_columns]
        if 0 in self._value_columns:
            has_values = _is_value(row[0])
        else:  # a row that begins like a file name is data with a mistake in it, not a header
            id_pattern = r"[./\d]" if self._role == "labels" else r"/|\.\w{3,4}$"
            has_values = any(map(_is_value, cells)) or re.search(id_pattern, row[0]) is not None
        is_index_header = not row[0] and all(row[1:])
        return has_values or (all(cell.lower() in NULL_WORDS for cell in cells) and not is_index_header)

    def _is_below_title(self, index: int) -> bool:
        above = self._rows[:index]
        if all(row[0].split()[:1] == ["#"] for row in above):
            return bool(self._value_columns)
        has_data = any(is_number_text(row[0]) or _LEADING_PATH.match(f"{row[0]} 0") for row in above)
        is_set_apart = self._follows_blank[index] or all(len(row) == 1 for row in above)
        return bool(self._value_columns) and self._column_count > 1 and is_set_apart and not has_data

    def _is_numbered_header(self, index: int) -> bool:
        """Whether a row is the header 0,1,2... that pandas writes for unnamed columns, or 1,2,3..."""
        row, *body = self._rows[index:]
        numbers = [cell for cell in row if is_number_text(cell)]
        first = int(numbers[:1] == ["1"] and len(numbers) >= 4 and len(body) >= 8 and self._role != "labels")
        if not body or not numbers or numbers != list(map(str, range(first, first + len(numbers)))):
            return False
        if not row[0] or UNNAMED_COLUMN.fullmatch(row[0]):
            return True
        columns = [row.index(number) for number in numbers[:8]]
        cells = {other[column] for other in body for column in columns if column < len(other)}
        if len(numbers) == 1:
            return self._is_csv and len(row) == 1 and not any(map(is_number_text, cells))
        if self._role == "labels":
            return len(numbers) > 2 and cells <= {"0", "1", "-1", "0.0", "1.0"}
        if len(numbers) > 2:  # in a reshaped range, the next row continues the count
            return body[0][:2] != [str(first + len(numbers)), str(first + len(numbers) + 1)]
        if any(not _is_value(row[column]) for column in self._value_columns) or all(
            "." in cell for cell in cells
        ):
            return True
        if len(body) >= 8 and not cells <= {"0", "1"}:
            raise ValueError("the first row, 0,1, could be a header or data; write a header such as x,y")
        return False
