"""Row ids and columns as the HTTP API accepts and returns them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import pyarrow as pa
from starlette.exceptions import HTTPException

from streamhash.api.index import Index
from streamhash.core.ids import parse_ids
from streamhash.errors import InputError
from streamhash.io.serialization import JsonValue
from streamhash.photos.catalog import is_photo_index
from streamhash.photos.metadata import LOCATION_COLUMNS
from streamhash.server.messages import convert_for_client
from streamhash.server.schemas import ColumnDescription, RowId

_SAMPLE_ROW_COUNT = 2000
_MAX_SUGGESTED_VALUES = 50
_MAX_SUGGESTION_LENGTH = 200


class UnknownIdError(HTTPException):
    def __init__(self, requested_id: RowId) -> None:
        super().__init__(404, f"No row has the id {requested_id!r:.200}.")


def resolve_row_id(index: Index, requested_id: RowId) -> RowId:
    """Return `requested_id` in the id type of `index`. Raise 404 if no row has it."""
    try:
        (row_id,) = parse_ids([str(requested_id)], index.id_type, "id").tolist()
        if row_id in index:
            return row_id
    except InputError as error:  # not a valid id of this type
        raise UnknownIdError(requested_id) from error
    raise UnknownIdError(requested_id)


def list_default_columns(index: Index) -> list[str]:
    """Return the columns that "*" selects: not binary ones, nor the locations and hashes of photos."""
    excluded = (*LOCATION_COLUMNS, "content_hash") if is_photo_index(index) else ()
    return [field.name for field in index.schema if field.name not in excluded and _classify_type(field.type)]


def resolve_column_names(index: Index, columns: Sequence[str] | str | None) -> list[str] | None:
    if not columns:
        return None
    names = [columns] if isinstance(columns, str) else list(dict.fromkeys(columns))
    return list_default_columns(index) if names == ["*"] else names


def convert_columns(columns: Mapping[str, np.ndarray], row_index: int) -> dict[str, JsonValue]:
    """Return `values[row_index]` of each column as JSON values."""
    return {name: convert_for_client(values[row_index]) for name, values in columns.items()}


def describe_columns(index: Index) -> list[ColumnDescription]:
    """Describe the default columns, so that the page can create a filter control for each."""
    types = {name: _classify_type(index.schema.field(name).type) for name in list_default_columns(index)}
    sampled_names = [name for name, column_type in types.items() if column_type in ("text", "list")]
    sample = next(index.iter_rows(columns=sampled_names, batch_size=_SAMPLE_ROW_COUNT), None)
    sampled_columns = {} if sample is None else sample.columns
    return [
        ColumnDescription(name, column_type, _list_frequent_values(sampled_columns.get(name, ())))
        for name, column_type in types.items()
        if column_type is not None
    ]


def _classify_type(
    arrow_type: pa.DataType,
) -> Literal["boolean", "number", "date", "timestamp", "text", "list"] | None:
    if pa.types.is_boolean(arrow_type):
        return "boolean"
    if pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type):
        return "number"
    if pa.types.is_date(arrow_type):
        return "date"
    if pa.types.is_timestamp(arrow_type):
        return "timestamp"
    if pa.types.is_string(arrow_type):
        return "text"
    return "list" if pa.types.is_list(arrow_type) else None


def _list_frequent_values(values: Sequence[str | list[str] | None] | np.ndarray) -> list[str]:
    """Return the most frequent strings, or none if most of them are unique."""
    strings = (item for value in values for item in (value if isinstance(value, list) else [value]))
    counts = Counter(text for text in strings if text and len(text) <= _MAX_SUGGESTION_LENGTH)
    if 2 * len(counts) > counts.total():
        return []
    return sorted(text for text, _ in counts.most_common(_MAX_SUGGESTED_VALUES))
