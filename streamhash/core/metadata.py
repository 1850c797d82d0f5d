"""The ids, labels and columns that accompany a batch of vectors or codes."""

from dataclasses import dataclass

from streamhash.core.columns import Columns
from streamhash.core.ids import IdColumn, slice_ids
from streamhash.core.labels import Labels


@dataclass(frozen=True)
class RowMetadata:
    ids: IdColumn | None = None
    labels: Labels | None = None
    columns: Columns | None = None
    ids_are_guessed: bool = False  # guessed ids must never replace existing rows

    def slice_rows(self, start: int, stop: int) -> RowMetadata:
        """Return the metadata of rows [start, stop) without reading ids or columns."""
        return RowMetadata(
            None if self.ids is None else slice_ids(self.ids, start, stop),
            None if self.labels is None else self.labels.slice_rows(start, stop),
            None if self.columns is None else self.columns.slice_rows(start, stop),
            self.ids_are_guessed,
        )
