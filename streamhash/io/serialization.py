"""Column values as JSON values and as CSV rows in which text is never evaluated as a formula."""

import csv
import json
import math
import re
from collections.abc import Iterable, Sequence
from datetime import date
from typing import TextIO

type JsonValue = bool | int | float | str | list[JsonValue] | dict[str, JsonValue] | None

_FORMULA_PREFIXES = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
# U+DC80 to U+DCFF represent the undecodable bytes of a file name. Other surrogates have no encoding.
_UNENCODABLE_SURROGATE = re.compile("[\ud800-\udc7f\udd00-\udfff]")


def convert_to_json_value(value: object) -> JsonValue:
    """Convert a scalar, list or NumPy array: dates to ISO 8601, bytes to hexadecimal, NaN to None."""
    match value:
        case float():
            return value if math.isfinite(value) else None
        case None | bool() | int() | str():
            return value
        case date():
            return value.isoformat()
        case bytes():
            return value.hex()
        case list() | tuple():
            return [convert_to_json_value(item) for item in value]
    import numpy as np

    array = np.asarray(value)
    if array.dtype == np.float32:
        array = array.astype(str).astype(float)  # the shortest decimal: 19.99, not 19.989999771118164
    elif array.dtype.kind == "M" and np.datetime_data(array.dtype)[0] == "ns":
        array = array.astype("datetime64[us]")  # tolist() would return integers
    elif array.dtype == object and array.ndim == 0:
        return str(value)
    return convert_to_json_value(array.tolist())


def write_csv_rows(file: TextIO, rows: Iterable[Sequence[object]]) -> None:
    """Write `rows` with text quoted. `file` must use UTF-8 with `errors="surrogateescape"`."""
    writer = csv.writer(file, quoting=csv.QUOTE_STRINGS, lineterminator="\n")
    writer.writerows(map(_format_csv_field, row) for row in rows)


def _format_csv_field(value: object) -> object:
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=not all(str(item).isprintable() for item in value))
    if not isinstance(value, str):
        return value
    text = _UNENCODABLE_SURROGATE.sub(lambda match: ascii(match[0])[1:-1], value)
    is_formula = text.lstrip().startswith(_FORMULA_PREFIXES) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula else text
