"""Row ids: int64 values or strings, one type per index."""

import os
import re
from dataclasses import dataclass
from numbers import Integral
from typing import Protocol

import numpy as np

from streamhash.errors import InputError
from streamhash.limits import MAX_ID_BYTES

type IdType = type[int] | type[str]

_CANONICAL_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")
_INT64_RANGE = range(-(2**63), 2**63)


class IdColumn(Protocol):
    """Picklable. A slice is an int64 array, or an object array of str that may contain surrogate escapes."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


@dataclass(frozen=True)
class _IdSlice:
    parent: IdColumn
    row_range: range

    def __len__(self) -> int:
        return len(self.row_range)

    def __getitem__(self, rows: slice) -> np.ndarray:
        selected = self.row_range[rows]
        return self.parent[selected.start : selected.stop]


def slice_ids(ids: IdColumn, start: int, stop: int) -> IdColumn:
    """Return ids [start, stop) without reading them."""
    return ids[start:stop] if isinstance(ids, np.ndarray) else _IdSlice(ids, range(start, stop))


def validate_ids(values: np.ndarray | list, name: str, first_row: int = 0) -> np.ndarray:
    """Return `values` as int64 or as an object array of str. `name` and `first_row` locate errors."""
    if isinstance(values, list):
        return _validate_objects(values, name, first_row)
    kind = values.dtype.kind
    if kind not in "iuf":
        return _validate_objects(values.tolist(), name, first_row)
    if kind == "i":
        return values.astype(np.int64, copy=False)
    if kind == "u":
        is_exact = values < 2**63
    else:
        max_exact_integer = 2 ** min(53, np.finfo(values.dtype).nmant + 1)
        is_exact = (np.abs(values) <= max_exact_integer) & (values == np.rint(values))
    for row in np.flatnonzero(~is_exact)[:1]:
        raise _create_id_error(name, first_row + row, values[row].item())
    return values.astype(np.int64)


def parse_ids(words: list[str], id_type: type | None, name: str) -> np.ndarray:
    """Convert ids typed as text. With `id_type` None they are integers if all round-trip, unlike 007."""
    if id_type is not str:
        invalid = next((word for word in words if not _is_canonical_integer(word)), None)
        if invalid is None:
            return np.array(words, np.int64)
        if id_type is int:
            raise InputError(f"{name}: {invalid!r} is not an integer, but the index has integer ids.")
    return validate_ids(words, name) if words else np.empty(0, object)


def _is_canonical_integer(word: str) -> bool:
    return _CANONICAL_INTEGER.fullmatch(word) is not None and int(word) in _INT64_RANGE


def _validate_objects(values: list, name: str, first_row: int) -> np.ndarray:
    types = set(map(type, values))
    if types - {str, int}:
        values = [_convert_id(value, name, row) for row, value in enumerate(values, first_row)]
        types = set(map(type, values))
    if len(types) == 2:
        row = next(row for row, value in enumerate(values) if type(value) is not type(values[0]))
        raise InputError(
            f"{name}, row {first_row + row}: {values[row]!r} follows {values[0]!r}. "
            "Ids must be all integers or all strings."
        )
    if types == {str}:
        if max(map(len, values)) > MAX_ID_BYTES // 4:  # UTF-8 needs at most 4 bytes per character
            for row, value in enumerate(values, first_row):
                if len(value.encode(errors="surrogatepass")) > MAX_ID_BYTES:
                    raise InputError(f"{name}, row {row}: the id exceeds {MAX_ID_BYTES} bytes. Shorten it.")
        return np.array(values, object)
    try:
        return np.array(values, np.int64)
    except OverflowError:
        row = next(row for row, value in enumerate(values) if value not in _INT64_RANGE)
        raise _create_id_error(name, first_row + row, values[row]) from None


def _convert_id(value: object, name: str, row: int) -> int | str:
    if getattr(value, "ndim", None) == 0:  # a NumPy scalar or a 0-d tensor
        value = value.item()  # type: ignore[attr-defined]
    if isinstance(value, str) or type(value).__name__ == "UUID":
        return str(value)
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    raise _create_id_error(name, row, value)


def _create_id_error(name: str, row: int, value: object) -> InputError:
    return InputError(f"{name}, row {row}: {value!r:.80} is not a valid id. Use strings or int64 integers.")
