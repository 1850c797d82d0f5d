"""The results of searches and lookups. pyarrow is imported only when columns are used."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

if TYPE_CHECKING:
    import pyarrow as pa

type Label = int | str

_HIT_FIELD_NAMES = ("query", "rank", "id", "distance")


class SearchStatistics(NamedTuple):
    """The work of one search call, summed over its queries."""

    lists_probed: int
    rows_scanned: int
    rows_rescored: int


class Neighbors(NamedTuple):
    """A search result by row address, before ids and columns are read."""

    row_addresses: np.ndarray  # int64 (query_count, k)
    distances: np.ndarray  # (query_count, k)
    counters: np.ndarray | None = None  # int64 (3,), in the order of SearchStatistics


class _HitsTuple(NamedTuple):
    ids: np.ndarray
    distances: np.ndarray


class Hits(_HitsTuple):
    """The pair (ids, distances), nearest first and without padding, with `columns` and `statistics`.

    A search returns arrays of shape (query_count, min(k, matching rows)). Integer ids are int64, and
    string ids are `str` objects.
    """

    _counters: np.ndarray | None = None
    _column_table: pa.Table | None = None  # one row per hit, in row-major order

    def __new__(
        cls,
        ids: np.ndarray,
        distances: np.ndarray,
        counters: np.ndarray | None = None,
        column_table: pa.Table | None = None,
    ) -> Self:
        hits = tuple.__new__(cls, (ids, distances))
        hits._counters = counters
        if column_table is not None:
            hits._column_table = column_table
        return hits

    @property
    def statistics(self) -> SearchStatistics | None:
        """Lists probed, rows scanned and rows rescored. None if the search was by code."""
        return None if self._counters is None else SearchStatistics(*self._counters.tolist())

    @cached_property
    def columns(self) -> dict[str, np.ndarray]:
        """The requested columns by name, each shaped like `ids`."""
        columns = convert_table_to_numpy(self._column_table)
        return {name: values.reshape(self.ids.shape) for name, values in columns.items()}

    def to_arrow(self) -> pa.Table:
        """One row per hit: query (from 0), rank (from 1), id, distance, then the requested columns."""
        query_count, k = np.atleast_2d(self.ids).shape
        offsets = np.arange(query_count + 1) * k
        return _build_hit_table(offsets, self.ids.ravel(), self.distances.ravel(), self._column_table)


class RadiusHits:
    """A variable number of hits per query. `ids[q]`, `distances[q]` and `hits[q]` belong to query q."""

    def __init__(
        self,
        offsets: np.ndarray,
        ids: np.ndarray,
        distances: np.ndarray,
        column_table: pa.Table | None = None,
    ) -> None:
        """The hits of query q are at [offsets[q], offsets[q + 1]) of the other arguments."""
        self._offsets = offsets
        self._flat_ids = ids
        self._flat_distances = distances
        self._column_table = column_table

    @cached_property
    def ids(self) -> list[np.ndarray]:
        return self._split_by_query(self._flat_ids)

    @cached_property
    def distances(self) -> list[np.ndarray]:
        return self._split_by_query(self._flat_distances)

    @cached_property
    def columns(self) -> dict[str, list[np.ndarray]]:
        """The requested columns by name, each with one array per query."""
        columns = convert_table_to_numpy(self._column_table)
        return {name: self._split_by_query(values) for name, values in columns.items()}

    def to_arrow(self) -> pa.Table:
        """One row per hit: query (from 0), rank (from 1), id, distance, then the requested columns."""
        return _build_hit_table(self._offsets, self._flat_ids, self._flat_distances, self._column_table)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, query_index: int) -> Hits:
        query_index = range(len(self))[query_index]
        hit_slice = slice(*self._offsets[query_index : query_index + 2].tolist())
        column_table = None if self._column_table is None else self._column_table[hit_slice]
        return Hits(self._flat_ids[hit_slice], self._flat_distances[hit_slice], None, column_table)

    def __iter__(self) -> Iterator[Hits]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<{len(self._flat_ids):,} hits for {len(self):,} queries>"

    def _split_by_query(self, values: np.ndarray) -> list[np.ndarray]:
        return [values[start:stop] for start, stop in pairwise(self._offsets.tolist())]


class _RowsTuple(NamedTuple):
    ids: np.ndarray
    codes: np.ndarray
    vectors: np.ndarray | None  # None in an index of codes only
    labels: list[list[Label]]


class Rows(_RowsTuple):
    """The tuple (ids, codes, vectors, labels) of stored rows, with their `columns`."""

    is_approximate = False  # whether `vectors` were decoded from `vector_bits` bits per dimension
    _read_columns: Callable[[], pa.Table | None] | None = None
    _column_table: pa.Table | None = None

    def __new__(
        cls,
        ids: np.ndarray,
        codes: np.ndarray,
        vectors: np.ndarray | None,
        labels: list[list[Label]],
        read_columns: Callable[[], pa.Table | None] | None = None,
        is_approximate: bool = False,
    ) -> Self:
        """`read_columns` is called on first use, so that unused columns cost nothing."""
        rows = tuple.__new__(cls, (ids, codes, vectors, labels))
        rows._read_columns = read_columns
        rows.is_approximate = is_approximate
        return rows

    def __getstate__(self) -> dict[str, object]:
        return {"_column_table": self._load_column_table(), "is_approximate": self.is_approximate}

    @cached_property
    def columns(self) -> dict[str, np.ndarray]:
        """The requested columns by name, each shaped like `ids`."""
        return convert_table_to_numpy(self._load_column_table())

    def to_arrow(self) -> pa.Table:
        """Return the id and the requested columns of each row."""
        return prepend_arrays({"id": convert_ids_to_arrow(self.ids)}, self._load_column_table())

    def _load_column_table(self) -> pa.Table | None:
        if (read_columns := self._read_columns) is not None:
            self._column_table = read_columns()
            self._read_columns = None
        return self._column_table


def concatenate_neighbors(parts: Sequence[Neighbors]) -> Neighbors:
    """Join the results of consecutive query batches."""
    if len(parts) == 1:
        return parts[0]
    counters = [part.counters for part in parts if part.counters is not None]
    return Neighbors(
        np.concatenate([part.row_addresses for part in parts]),
        np.concatenate([part.distances for part in parts]),
        np.sum(counters, axis=0) if counters else None,
    )


def concatenate_radius_hits(parts: Sequence[RadiusHits]) -> RadiusHits:
    """Join the results of one or more consecutive query batches."""
    if len(parts) == 1:
        return parts[0]
    column_table = parts[0]._column_table
    if column_table is not None:
        import pyarrow as pa

        column_table = pa.concat_tables(part._column_table for part in parts)
    return RadiusHits(
        np.concatenate([[0], *(np.diff(part._offsets) for part in parts)]).cumsum(),
        np.concatenate([part._flat_ids for part in parts]),
        np.concatenate([part._flat_distances for part in parts]),
        column_table,
    )


def convert_table_to_numpy(table: pa.Table | None) -> dict[str, np.ndarray]:
    """Lists become Python lists. A column with nulls becomes objects with None, or datetime64 with NaT."""
    if table is None:
        return {}
    import pyarrow as pa

    arrays = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        has_null_marker = pa.types.is_temporal(column.type) or pa.types.is_string(column.type)
        if pa.types.is_nested(column.type) or (column.null_count and not has_null_marker):
            arrays[name] = np.fromiter(column.to_pylist(), object, len(column))
        else:
            arrays[name] = column.to_numpy()
    return arrays


def prepend_arrays(arrays: dict[str, pa.Array | np.ndarray], column_table: pa.Table | None) -> pa.Table:
    """Return `arrays` followed by the columns. A column whose name is taken gets the suffix `_column`."""
    import pyarrow as pa

    if column_table is None:
        return pa.table(arrays)
    arrays = dict(arrays)
    column_names = column_table.column_names
    for name, column in zip(column_names, column_table.columns, strict=True):
        output_name = name
        while output_name in arrays or (output_name != name and output_name in column_names):
            output_name += "_column"
        arrays[output_name] = column
    return pa.table(arrays)


def _build_hit_table(
    offsets: np.ndarray, ids: np.ndarray, distances: np.ndarray, column_table: pa.Table | None
) -> pa.Table:
    query_indices = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    ranks = np.arange(len(ids)) - offsets[query_indices] + 1
    arrays = (query_indices, ranks, convert_ids_to_arrow(ids), distances)
    return prepend_arrays(dict(zip(_HIT_FIELD_NAMES, arrays, strict=True)), column_table)


def convert_ids_to_arrow(ids: np.ndarray) -> pa.Array:
    """Arrow strings are UTF-8, so ids are binary if one of them is a file name with an undecodable byte."""
    import pyarrow as pa

    if ids.dtype != object:
        return pa.array(ids)
    try:
        return pa.array(ids, pa.string())
    except UnicodeEncodeError:
        return pa.array([text.encode(errors="surrogateescape") for text in ids], pa.binary())
