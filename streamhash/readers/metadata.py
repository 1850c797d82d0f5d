"""Resolves the `ids`, `labels` and `columns` arguments against those that an input contains."""

from collections.abc import Iterable, Iterator
from numbers import Number

from streamhash.core.columns import Columns
from streamhash.core.metadata import RowMetadata
from streamhash.core.source import Source
from streamhash.errors import InputError
from streamhash.readers.arrays import ArrayLike, get_library_name
from streamhash.readers.columns import ColumnInput, open_columns_and_ids
from streamhash.readers.ids import Ids, open_ids
from streamhash.readers.labels import LabelInput, open_labels

_MAX_TRACKED_IDS = 1 << 16
_BATCH_FORMS = "Yield (features, ids), or (features, None, labels) if the second element holds labels."


def resolve_row_metadata(
    source: Source | None,
    row_count: int,
    ids: Ids | None = None,
    labels: LabelInput | None = None,
    columns: ColumnInput | None = None,
    id_type: type | None = None,
) -> RowMetadata:
    """Return the metadata of `row_count` new rows. An argument that is None defaults to the source's own.

    `columns` is added to the source's own columns. A list of names keeps only those, and False keeps none.
    """
    is_table = hasattr(source, "select_columns")
    has_own_ids = ids is None and source is not None and source.ids is not None
    id_column = source.ids if source is not None and has_own_ids else ids
    id_column = None if id_column is None else open_ids(id_column, row_count, id_type)
    ids_are_guessed = source is not None and has_own_ids and source.ids_are_guessed
    is_selection = isinstance(columns, list | tuple) and all(isinstance(name, str) for name in columns)
    if columns is False or (is_selection and not columns):
        kept = None
    elif is_selection:
        if not is_table:
            raise InputError(
                f"columns={columns!r} names columns, but the features are not a table. Pass a mapping."
            )
        kept = source.select_columns(list(columns))  # type: ignore[union-attr, arg-type]
    else:
        kept = None if source is None else source.columns
        if columns is not None:
            added, table_ids = open_columns_and_ids(columns, row_count, id_column)
            if id_column is None and table_ids is not None:
                id_column = open_ids(table_ids, row_count, id_type)
            kept = _merge_columns(kept, added)
    row_labels = source.labels if labels is None and source is not None else None
    if labels is not None:
        row_labels = open_labels(labels, row_count, id_column)
    if is_table:
        source.report_choices(id_column if ids is not None else None, labels is None, kept)  # type: ignore[union-attr]
    return RowMetadata(id_column, row_labels, kept, ids_are_guessed)


def _merge_columns(own: Columns | None, added: Columns | None) -> Columns | None:
    if own is None or added is None or own is added:
        return added if own is None else own
    from streamhash.readers.tables.columns import MergedColumns

    return MergedColumns([own, added])


def split_batches(
    batches: Iterable[ArrayLike],
) -> Iterator[tuple[ArrayLike, ArrayLike, ArrayLike, ArrayLike]]:
    """Yield (features, ids, labels, columns) for each item of `Writer.extend`.

    A DataLoader yields (features, labels). Read as ids, its labels would make rows replace each other.
    """
    seen_ids: set[int] = set()
    for batch in batches:
        if isinstance(batch, list) and 1 <= len(batch) <= 4 and getattr(batch[0], "ndim", 0) == 2:
            if len(batch) > 1:
                raise InputError(
                    f"extend got a list of {len(batch)} arrays, as from a DataLoader. {_BATCH_FORMS}"
                )
            batch = batch[0]
        if not isinstance(batch, tuple) or not 1 <= len(batch) <= 4 or isinstance(batch[0], Number):
            batch = (batch,)
        if len(batch) == 2 and getattr(batch[1], "ndim", 0) == 1:
            _reject_labels_as_ids(batch[1], seen_ids)
        padded = [*batch, None, None, None]
        yield padded[0], padded[1], padded[2], padded[3]


def _reject_labels_as_ids(ids: ArrayLike, seen_ids: set[int]) -> None:
    """Any repeat is rejected in a tensor. Other ids may repeat, to replace a row, unless most of them do."""
    values = ids[:_MAX_TRACKED_IDS].tolist() if hasattr(ids, "tolist") else []
    is_tensor = get_library_name(ids) == "torch"
    if not is_tensor and 2 * len(set(values)) >= len(values):
        return
    seen_ids = seen_ids if is_tensor and len(seen_ids) < _MAX_TRACKED_IDS else set()
    for value in values:
        if value in seen_ids:
            raise InputError(
                f"extend: the id {value!r} repeats, so rows would replace each other. {_BATCH_FORMS}"
            )
        seen_ids.add(value)
