"""Infers the type of a column of text cells, and converts the cells to it."""

import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from streamhash.readers.formats.text_layout import NULL_WORDS
from streamhash.runtime.memory import split_range

_NULL_WORDS = pa.array(NULL_WORDS)
_STRING_LIST = pa.list_(pa.string())
_DATE_TYPES = (pa.date32(), pa.timestamp("us"), pa.timestamp("us", "UTC"))
# The types to try, by the pattern of a column's first value.
_CANDIDATE_TYPES = {
    r"(?i)[-+\N{MINUS SIGN}]?([\d.,][-+\d.,e\s']*|inf|infinity)": (pa.int64(), pa.float64()),
    r"(?i)true|false": (pa.bool_(),),
    r"(\d{1,2}[-/. ]\w{1,9}[-/. ]|[A-Za-z]{3,9} \d\d?, )\d{4}\b.*|\d{4}[-/]\d.*": _DATE_TYPES,
    r"\[.*\]": (_STRING_LIST,),
}
_DAY_FORMATS = (
    "%Y/%m/%d",
    "%d.%m.%Y",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d-%m-%Y",
    "%d-%b-%Y",
    "%d %b %Y",
    "%b %d, %Y",
)
_TIME_FORMATS = (" %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_DECIMAL_NUMBER = re.compile(
    r"""-?(?: 0([.,])\d+                                   # the mark follows a zero,
    | \d+([.,])(?:\d\d?|\d{4,})                            # does not precede three digits,
    | \d{1,3}(?:[.,\s']\d{3})+(?![.,]\d{3}$)([.,])\d+      # or follows a thousands separator
    )(?:[eE][-+]?\d+)?""",
    re.VERBOSE,
)
_BLOCK_ROWS = 1 << 17


def detect_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the mark that `cells` prove to be decimal. With only 1,234 and 5,678 there is none."""
    marks = {match[match.lastindex or 0] for match in map(_DECIMAL_NUMBER.fullmatch, cells) if match}
    return marks.pop() if len(marks) == 1 else None


class CellParser:
    """Parses slices of `column`. `name` identifies it in warnings."""

    def __init__(self, column: pa.ChunkedArray, name: str, decimal_mark: str | None = None) -> None:
        self._column, self._name, self._decimal_mark = column, name, decimal_mark

    def infer_type(self, *, dates_only: bool = False) -> pa.DataType:
        blocks = [self._column[start:stop] for start, stop in split_range(len(self._column), _BLOCK_ROWS)]
        values = (value for block in blocks for value in pc.filter(block, pc.invert(_is_null(block))))
        if (first_value := next(values, None)) is None:
            return pa.string() if pc.max(pc.binary_length(self._column)).as_py() else pa.null()
        for pattern, data_types in _CANDIDATE_TYPES.items():
            if re.fullmatch(pattern, first_value.as_py()) and (data_types is _DATE_TYPES or not dates_only):
                for data_type in data_types:
                    # Digits that are not an int64, like 007 or a 64-bit hash, would be corrupted as floats.
                    if data_type == pa.float64() and all(_all_match(block, r"^\d*$") for block in blocks):
                        return pa.string()
                    if all(self.can_parse(block, data_type) for block in blocks):
                        return data_type
        return pa.string()

    def can_parse(self, cells: pa.ChunkedArray, data_type: pa.DataType) -> bool:
        try:
            self.parse_cells(cells, data_type)
        except pa.ArrowInvalid:
            return False
        return True

    def parse_cells(self, cells: pa.ChunkedArray, data_type: pa.DataType) -> pa.ChunkedArray:
        """Convert `cells`, or raise ArrowInvalid."""
        if data_type == pa.null():
            return pa.chunked_array([pa.nulls(len(cells))])
        if data_type == pa.string():
            return pc.if_else(pc.equal(cells, ""), None, cells)
        if data_type == pa.float64():
            return self._parse_floats(cells)
        cells = pc.if_else(_is_null(cells), None, cells)
        if data_type == _STRING_LIST:  # as pandas and JSON write lists of plain words
            if not _all_match(cells, r"""^\[(('[^'"\\]*'|"[^'"\\]*")(,? |,|))*\]$"""):
                raise pa.ArrowInvalid("the cells are not lists of strings")
            rows = [cell and cell.replace('"', "'").split("'")[1::2] for cell in cells.to_pylist()]
            return pa.chunked_array([pa.array(rows, _STRING_LIST)])
        if data_type in _DATE_TYPES and (date_format := self._date_format) is not None:
            if data_type == pa.date32() and ":" in date_format:
                raise pa.ArrowInvalid("the cells have times of day")
            cells = pc.strptime(cells, date_format, "us")
        values = cells.cast(data_type)
        if data_type == pa.int64() and not values.cast(pa.string()).equals(cells):
            raise pa.ArrowInvalid("the integers are not in canonical form")
        return values

    def _parse_floats(self, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        if self._decimal_mark != ",":
            with suppress(pa.ArrowInvalid):  # the general conversion below is several times slower
                return cells.cast(pa.float64())
        cells = pc.replace_substring(pc.if_else(_is_null(cells), None, cells), "\N{MINUS SIGN}", "-")
        separator = "[ \xa0\u202f'" + {".": ",", ",": "."}.get(self._decimal_mark or "", "") + "]"
        is_grouped = pc.match_substring_regex(cells, rf"^-?[1-9]\d?\d?({separator}\d\d\d)+([.,]\d*)?$")
        cells = pc.if_else(is_grouped, pc.replace_substring_regex(cells, separator, ""), cells)
        return pc.replace_substring(cells, self._decimal_mark or ".", ".").cast(pa.float64())

    @cached_property
    def _date_format(self) -> str | None:
        """The only format that fits the first rows. None leaves ISO 8601, which Arrow parses itself."""
        sample = self._column[:_BLOCK_ROWS]
        sample = sample.filter(pc.invert(_is_null(sample)))
        formats = [day + time for day in _DAY_FORMATS for time in ("", *_TIME_FORMATS)] if len(sample) else []
        for cells in (sample[:1], sample):
            formats = [
                pattern for pattern in formats if not pc.strptime(cells, pattern, "us", True).null_count
            ]
        if len(formats) > 1:
            warnings.warn(
                f"{self._name}: {sample[0].as_py()!r} could be day/month or month/day, so the column is kept "
                "as text. Write dates as YYYY-MM-DD.",
                stacklevel=2,
            )
        return formats[0] if len(formats) == 1 else None


def _is_null(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.or_(pc.is_in(pc.ascii_lower(cells), _NULL_WORDS), cells.is_null())


def _all_match(cells: pa.ChunkedArray, pattern: str) -> bool:
    return pc.all(pc.match_substring_regex(cells, pattern), min_count=0).as_py()
