"""Ids in a table, read on demand, and joins of other tables on them."""

import copy
import re
import unicodedata
import uuid
import warnings
from collections.abc import Iterable
from functools import cached_property

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_digest

from streamhash.core.ids import IdColumn, parse_ids, validate_ids
from streamhash.errors import InputError
from streamhash.readers.formats.table import Table, is_list, is_number
from streamhash.readers.location import Location
from streamhash.readers.tables.parts import PartitionedTable
from streamhash.readers.tables.roles import choose_id_column
from streamhash.runtime.memory import split_range

_BLOCK_ROWS = 1 << 16
_INTEGER_AS_FLOAT = re.compile(r"-?\d+\.0+|-?\d\.\d{6,}e\+\d\d")  # as pandas and numpy.savetxt write them


class TableIds:
    """The IdColumn of the column `names[i]` of each part i."""

    def __init__(self, table: PartitionedTable, names: list[str]) -> None:
        self._table, self._names = table, names
        types = set()
        for location, schema, name in zip(table.locations, table.schemas, names, strict=True):
            if name not in schema.names:
                raise InputError(
                    f"{location.path} has no column {name!r} of ids, but other files do. Add it."
                )
            if is_list(schema.field(name).type):
                raise InputError(
                    f"{table.name}: column {name!r} has several values per row; expected one id."
                )
            types.add(schema.field(name).type)
        if table.is_text and types == {pa.float64()}:
            words = table.get_part(0).read_values(names[0], 0, _BLOCK_ROWS)
            self._is_integer = all(
                _INTEGER_AS_FLOAT.fullmatch(word) and float(word).is_integer() for word in words
            )
        elif table.is_text:
            self._is_integer = types <= {pa.int64(), pa.null()}
        else:
            self._is_integer = all(map(is_number, types))
            if not self._is_integer and any(map(is_number, types)):
                raise InputError(
                    f"{table.name}: some files have integer ids and others strings. Use one type."
                )
        self._id_type: type | None = None

    def convert_type(self, id_type: type | None) -> TableIds:
        """Return ids of `id_type` if they are text, which cannot distinguish 5 from "5"."""
        converted = copy.copy(self)
        converted._id_type = id_type or self._id_type
        return converted

    def __len__(self) -> int:
        return self._table.row_count

    def __getitem__(self, rows: slice) -> np.ndarray:
        parts = self._table.iter_parts(*rows.indices(len(self))[:2])
        blocks = [
            self._read_part(part, self._names[index], start, stop) for index, part, start, stop in parts
        ]
        is_integer = self._id_type is int if self._id_type and self._table.is_text else self._is_integer
        return np.concatenate(blocks or [np.empty(0, np.int64 if is_integer else object)])

    def _read_part(self, part: Table, name: str, start: int, stop: int) -> np.ndarray:
        field = part.schema.field(name)
        if part.is_text and self._is_integer and self._id_type is not str:
            column = part.read(pa.schema([field]), start, stop)[0]
            values = column.to_numpy()
            missing_rows = np.flatnonzero(column.is_null())
        else:
            values = part.read_values(name, start, stop)
            missing_rows = np.flatnonzero(values == "") if part.is_text else np.empty(0, int)
        if part.is_text:
            for row in missing_rows[:1]:
                raise InputError(
                    f"{part.describe_row(start + row)}: the id is missing. Fill it in, or remove the row."
                )
            if values.dtype == object:
                return parse_ids(values.tolist(), self._id_type or str, part.name)
        if field.type == pa.binary(16):  # a UUID without its logical type
            return validate_ids([value and uuid.UUID(bytes=value) for value in values], part.name, start)
        return validate_ids(values, part.name, start)


def open_id_files(
    locations: list[Location] | Table, row_count: int | None = None
) -> tuple[TableIds, PartitionedTable]:
    table = PartitionedTable(
        locations, "ids", lambda part, selector: [choose_id_column(part, selector)], row_count=row_count
    )
    return TableIds(table, [names[0] for names in table.selected_names]), table


def compute_keys(ids: Iterable[object]) -> np.ndarray:
    """Return 128-bit digests of `ids`, which are equal for 5 and "5" and for all Unicode normal forms."""
    encoded = (unicodedata.normalize("NFC", str(value)).encode(errors="surrogatepass") for value in ids)
    return np.frombuffer(b"".join(map(xxh3_128_digest, encoded)), "S16")


def compute_column_keys(ids: IdColumn) -> np.ndarray:
    keys = np.empty(len(ids), "S16")
    for start, stop in split_range(len(ids), _BLOCK_ROWS):
        keys[start:stop] = compute_keys(ids[start:stop].tolist())
    return keys


class JoinTarget:
    """The rows to which a table of labels or columns is joined. Rows without ids are numbered from 0."""

    def __init__(self, ids: IdColumn | None, row_count: int) -> None:
        self.has_ids = ids is not None
        self.row_count = row_count
        self._ids = ids

    @cached_property
    def keys(self) -> np.ndarray:
        return compute_column_keys(np.arange(self.row_count) if self._ids is None else self._ids)

    @cached_property
    def _sorted_keys(self) -> np.ndarray:
        return np.sort(self.keys)

    def compute_overlap(self, values: list[str]) -> float:
        """Return the fraction of `values` that are ids of the rows."""
        keys = compute_keys(values)
        is_known = np.searchsorted(self._sorted_keys, keys, "right") > np.searchsorted(
            self._sorted_keys, keys
        )
        return float(is_known.mean()) if values else 0.0

    def match_keys(self, keys: np.ndarray, name: str, content: str) -> tuple[np.ndarray, np.ndarray] | None:
        """Return (target rows, table rows) with equal ids, or None if the rows correspond by position."""
        if np.array_equal(keys, self.keys):
            return None
        order = np.argsort(keys, kind="stable")
        first, end = (np.searchsorted(keys[order], self.keys, side) for side in ("left", "right"))
        counts = end - first
        if not self.has_ids and counts.sum() < len(keys):
            if len(keys) != self.row_count:
                raise InputError(
                    f"{name} has {content} for {len(keys):,} ids, but the {self.row_count:,} rows have no "
                    "ids to join on. Pass ids."
                )
            warnings.warn(
                f"{name} has an id column but the rows have no ids, so {content} are taken in the table's "
                "order. Pass ids to join on them.",
                stacklevel=2,
            )
            return None
        if not counts.all():
            row = int(np.argmin(counts))
            example = row if self._ids is None else self._ids[row : row + 1].tolist()[0]
            if not counts.any():
                raise InputError(
                    f"{name} has none of the rows' ids, such as {example!r}. Spell the ids alike in both, "
                    "or remove the id column to match by position."
                )
            message = f"{name} lacks {np.sum(counts == 0):,} of the rows' ids, such as {example!r}."
            warnings.warn(f"{message} Those rows have no {content}.", stacklevel=2)
        matches = np.repeat(first - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        return np.repeat(np.arange(self.row_count), counts), order[matches]
