"""Buffer the rows and catalog entries of a photo index, and commit them together."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from streamhash.core.columns import TableColumns
from streamhash.photos.catalog import CatalogEntry, FileCatalog, PhotoSettings, create_user_metadata
from streamhash.photos.encoder import Encoder
from streamhash.photos.encoding.backend import Photo
from streamhash.photos.encoding.pipeline import encode_texts
from streamhash.photos.metadata import COLUMN_TYPES, DECODED_COLUMNS, ColumnValues
from streamhash.photos.plan import EntryKey

if TYPE_CHECKING:
    from streamhash.api.index import Index
    from streamhash.api.writer import Writer

CAPTION_COLUMN = "caption"
_MAX_BUFFERED_ROWS = 4096
_INFERRED_TYPES = (
    pa.null(),
    pa.bool_(),
    pa.int64(),
    pa.float64(),
    pa.string(),
    pa.date32(),
    pa.list_(pa.string()),
)


class PhotoWriter:
    """Holds the writer lock from `open` until `close`.

    A build passes `create_index` and does not call `open`: the dimension is known only at the first row.
    """

    def __init__(
        self,
        settings: PhotoSettings,
        catalog: FileCatalog,
        load_text_encoder: Callable[[], Encoder] | None = None,
        create_index: Callable[[int], Index] | None = None,
    ) -> None:
        self.settings = settings
        self.catalog = catalog
        self.index: Index | None = None
        self.errors: dict[str, str] = {}  # path -> why it cannot be read at present
        self.entries: dict[EntryKey, CatalogEntry | None] = {}  # the uncommitted changes to the catalog
        self._load_text_encoder = load_text_encoder
        self._create_index = create_index
        self._writer: Writer | None = None
        self._buffer: list[Photo] = []
        self._column_types: dict[str, pa.DataType] = {}

    @property
    def writer(self) -> Writer:
        assert self._writer is not None
        return self._writer

    def open(self, index: Index, writer: Writer) -> None:
        self.index = index
        self._writer = writer
        self._column_types = dict(zip(index.schema.names, index.schema.types, strict=True))

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def contains(self, photo_ids: Sequence[str]) -> list[bool]:
        """Return whether each id has a committed row."""
        if self.index is None or not photo_ids:
            return [False] * len(photo_ids)
        return self.index.contains(list(photo_ids)).tolist()

    def add_photo(self, photo: Photo) -> None:
        self._buffer.append(photo)
        if len(self._buffer) >= _MAX_BUFFERED_ROWS:
            self._flush()

    def copy_rows(self, photos: Sequence[Photo], source_ids: Sequence[str]) -> None:
        """Add `photos` with the vectors and decoded columns of the rows `source_ids`."""
        if not photos:
            return
        self._flush()
        # A member must not inherit the caption or JSON fields of another member with the same image.
        names = self._column_types if self.settings.get("container_suffix") else ()
        required_names = [name for name in names if name not in DECODED_COLUMNS]
        columns = self._create_table([photo.columns for photo in photos], required_names)
        ids = [photo.id for photo in photos]
        self.writer.copy(list(source_ids), ids, labels=self._get_labels(photos), columns=columns)

    def relocate_rows(self, source_ids: Sequence[str], ids: Sequence[str], parents: Sequence[str]) -> None:
        """Give committed rows new ids and a new `directory`."""
        if ids:
            columns = self._create_table([{"directory": parent} for parent in parents])
            self.writer.copy(list(source_ids), list(ids), columns=columns)
            self.writer.delete(list(source_ids))

    def update_columns(self, photos: Sequence[Photo]) -> None:
        columns = self._create_table([photo.columns for photo in photos])
        self.writer.update([photo.id for photo in photos], columns=columns)

    def commit(self) -> None:
        """Commit the rows with their catalog entries. Does nothing until a build has its first row."""
        self._flush()
        if self.index is None:
            return
        catalog = self.catalog.write(self.index.path, self.entries, self.errors)
        # A build fits its model at the end, which rebuilds the search structures.
        is_building = bool(self.settings.get("pending_build"))
        self.writer.commit(settings=create_user_metadata(self.settings, catalog), maintain=not is_building)
        catalog.remove_other_versions()
        self.catalog = catalog
        self.entries = {}

    def _flush(self) -> None:
        if not (photos := self._buffer):
            return
        self._buffer = []
        image_features = np.stack([photo.features for photo in photos if photo.features is not None])
        if self.index is None:
            assert self._create_index is not None
            index = self._create_index(image_features.shape[1])
            self.open(index, index.writer())
        features: np.ndarray | dict[str, np.ndarray] = image_features
        if self._load_text_encoder is not None:
            captions = [str(photo.columns[CAPTION_COLUMN]) for photo in photos]
            features = {"image": image_features, "text": encode_texts(captions, self._load_text_encoder())}
        # A replaced row keeps the columns that are left out, which is right only for the user's own.
        required_names = self._column_types if self.settings.get("container_suffix") else ()
        columns = self._create_table([photo.columns for photo in photos], required_names)
        self.writer.add(features, [photo.id for photo in photos], self._get_labels(photos), columns=columns)

    def _get_labels(self, photos: Sequence[Photo]) -> list[list[str]]:
        assert self.index is not None
        classes = getattr(self.index.model, "classes", None)
        return add_class_labels([photo.labels for photo in photos], classes.names if classes else ())

    def _create_table(self, rows: Sequence[ColumnValues], required_names: Iterable[str] = ()) -> TableColumns:
        """Convert rows to a table whose types agree with the columns of the index."""
        arrays = {}
        for name in dict.fromkeys([*required_names, *(name for row in rows for name in row)]):
            if name in arrays:
                continue
            values = [row.get(name) for row in rows]
            own_type = pa.type_for_alias(COLUMN_TYPES[name]) if name in COLUMN_TYPES else None
            array = _create_array(values, own_type)
            if pa.types.is_null(array.type) and name not in self._column_types:
                continue
            stored_type = self._column_types.setdefault(name, array.type)
            if {stored_type, array.type} == {pa.int64(), pa.float64()}:
                self._column_types[name] = pa.float64()  # the writer widens the stored column
                arrays[name] = array.cast(pa.float64(), safe=False)
            elif array.type == stored_type:
                arrays[name] = array
            else:
                arrays.setdefault(name, pa.nulls(len(rows), stored_type))
                # A JSON field changed its type, and no value may be dropped.
                if array.null_count < len(array):
                    other_name = f"{name}_{str(array.type).partition('<')[0]}"
                    arrays[other_name] = array
                    self._column_types[other_name] = array.type
        return TableColumns(pa.table(arrays))


def add_class_labels(labels: list[list[str]], class_names: Iterable[object]) -> list[list[str]]:
    """Add each photo's MESH class where it has a trailing slash. See `build.select_mesh_classes`."""
    known_names = set(class_names)
    return [names + [f"{name}/" for name in names[-1:] if f"{name}/" in known_names] for names in labels]


def _create_array(values: list[object], data_type: pa.DataType | None) -> pa.Array:
    """Convert `values` to a type that an index can store. Nested and mixed values become JSON text."""
    with suppress(pa.ArrowException, OverflowError, UnicodeError):  # these values take the text form below
        array = pa.array(values, data_type)
        if data_type is not None or array.type in _INFERRED_TYPES or pa.types.is_timestamp(array.type):
            return array
    return pa.array([None if value is None else _convert_to_text(value) for value in values], pa.string())


def _convert_to_text(value: object) -> str:
    """Binary values, such as a second image, are replaced by their length."""
    if not isinstance(value, str):
        value = json.dumps(
            value, default=lambda item: f"{len(item)} bytes" if isinstance(item, bytes) else str(item)
        )
    return value.encode(errors="replace").decode()  # file names can contain lone surrogates
