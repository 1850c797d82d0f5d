"""Stored rows in insertion order, in batches whose fields are read on first use."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from streamhash.api.view import SnapshotView
from streamhash.core.labels import Labels
from streamhash.limits import MAX_ROWS, validate_integer
from streamhash.runtime.memory import get_block_row_count
from streamhash.search.results import (
    Label,
    Rows,
    convert_ids_to_arrow,
    convert_table_to_numpy,
    prepend_arrays,
)
from streamhash.store.row_filter import RowFilter, iter_row_addresses

if TYPE_CHECKING:
    import pyarrow as pa

_MAX_DEFAULT_BATCH_SIZE = 1 << 14


class RowBatch:
    """Some rows of one commit. A field that is never used is never read."""

    def __init__(self, view: SnapshotView, row_addresses: np.ndarray, column_names: tuple[str, ...]) -> None:
        self._view = view
        self._row_addresses = row_addresses
        self._column_names = column_names

    def __len__(self) -> int:
        return len(self._row_addresses)

    @property
    def is_approximate(self) -> bool:
        """Whether `vectors` are decoded from `vector_bits` bits per dimension."""
        return bool(self._view.snapshot.vector_bits)

    @cached_property
    def ids(self) -> np.ndarray:
        return self._view.snapshot.read_ids(self._row_addresses)

    @cached_property
    def codes(self) -> np.ndarray:
        return self._view.snapshot.read_codes(self._row_addresses)

    @cached_property
    def vectors(self) -> np.ndarray | None:
        """The vectors in their stored type, or None in an index of codes only."""
        snapshot = self._view.snapshot
        return snapshot.read_exact_vectors(self._row_addresses) if snapshot.has_vectors else None

    @cached_property
    def label_set(self) -> Labels:
        """The labels in compressed sparse row form."""
        return self._view.snapshot.read_labels(self._row_addresses)

    @cached_property
    def labels(self) -> list[list[Label]]:
        return self.label_set.to_lists()

    @cached_property
    def columns(self) -> dict[str, np.ndarray]:
        return convert_table_to_numpy(self.read_column_table())

    def read_column_table(self) -> pa.Table | None:
        """Return the requested columns, or None if there are none."""
        return self._view.read_columns(self._row_addresses, self._column_names)

    def to_arrow(self) -> pa.Table:
        """Return the id and the requested columns of each row."""
        return prepend_arrays({"id": convert_ids_to_arrow(self.ids)}, self.read_column_table())

    def to_rows(self) -> Rows:
        return Rows(
            self.ids, self.codes, self.vectors, self.labels, self.read_column_table, self.is_approximate
        )


def iter_row_batches(
    view: SnapshotView,
    row_filter: RowFilter,
    column_names: tuple[str, ...] = (),
    batch_size: int | None = None,
    offset: int = 0,
    limit: int | None = None,
) -> Iterator[RowBatch]:
    """The default `batch_size` keeps a batch's vectors within the memory budget."""
    snapshot = view.snapshot
    if batch_size is None:
        batch_size = min(_MAX_DEFAULT_BATCH_SIZE, get_block_row_count(view.input_dimension))
    address_batches = iter_row_addresses(
        snapshot.shards,
        row_filter,
        validate_integer("batch_size", batch_size, 1, MAX_ROWS),
        validate_integer("offset", offset, 0, MAX_ROWS),
        None if limit is None else validate_integer("limit", limit, 0, MAX_ROWS),
    )
    return (RowBatch(view, row_addresses, column_names) for row_addresses in address_batches)


def create_empty_batch(view: SnapshotView, column_names: tuple[str, ...]) -> RowBatch:
    """Return a batch without rows, whose fields have the right types."""
    return RowBatch(view, np.empty(0, np.int64), column_names)
