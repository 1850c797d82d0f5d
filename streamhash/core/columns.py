"""Metadata columns of new rows, read as Arrow tables."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from xxhash import xxh3_64

from streamhash.runtime.memory import split_range

if TYPE_CHECKING:
    import pyarrow as pa

RESERVED_COLUMN_NAMES = ("id", "labels")
_BATCH_ROWS = 1 << 14


class Columns(ABC):
    """Picklable and thread-safe. Column names are unique and not in RESERVED_COLUMN_NAMES.

    Types are bool, integers, float32, float64, string, date32, timestamp[us], list<string> and null.
    """

    schema: pa.Schema

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, start: int, stop: int) -> pa.Table:
        """Return rows [start, stop), with exactly `schema`."""

    def slice_rows(self, start: int, stop: int) -> Columns:
        """Return rows [start, stop) without reading them."""
        return _ColumnSlice(self, start, stop)

    @property
    def fingerprint(self) -> str:
        """A digest of the values. Computing it reads, and therefore validates, every row."""
        import pyarrow as pa

        digest = xxh3_64(str(self.schema).encode())
        for start, stop in split_range(len(self), _BATCH_ROWS):
            for batch in self.read(start, stop).to_batches():
                digest.update(memoryview(pa.concat_batches([batch]).serialize()))
        return digest.hexdigest()


class TableColumns(Columns):
    """An in-memory table whose names and types are already valid."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table
        self.schema = table.schema

    def __len__(self) -> int:
        return self._table.num_rows

    def read(self, start: int, stop: int) -> pa.Table:
        return self._table.slice(start, stop - start)


class _ColumnSlice(Columns):
    def __init__(self, parent: Columns, start: int, stop: int) -> None:
        self._parent = parent
        self._row_range = range(start, stop)
        self.schema = parent.schema

    def __len__(self) -> int:
        return len(self._row_range)

    def read(self, start: int, stop: int) -> pa.Table:
        selected = self._row_range[start:stop]
        return self._parent.read(selected.start, selected.stop)
