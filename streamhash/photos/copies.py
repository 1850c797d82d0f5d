"""Check new photos against an index, with the verification that `Index.duplicates` applies."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from streamhash.api.deduplication.copies import CopyHits, QueryBatch, find_batch_copies
from streamhash.core.source import DEFAULT_VIEW
from streamhash.duplicates.by_photo import PhotoRecords, convert_photo_table
from streamhash.duplicates.signature import PHOTO_COLUMNS, has_signatures
from streamhash.errors import InputError
from streamhash.photos.encoding.backend import MetadataOnlyEncoder, Photo
from streamhash.photos.encoding.pipeline import encode_photos
from streamhash.photos.metadata import COLUMN_TYPES
from streamhash.photos.queries import embed, list_query_photos
from streamhash.runtime.memory import split_range
from streamhash.runtime.threads import get_core_count

if TYPE_CHECKING:
    from streamhash.api.arguments import Filter, PathArgument
    from streamhash.api.index import Index
    from streamhash.photos.encoder import EncoderChoice

_BATCH_SIZE = 1024


def find_photo_copies(
    index: Index,
    photos: PathArgument | Iterable[PathArgument],
    *,
    max_distance: float | None = None,
    radius: int | None = None,
    where: Filter | None = None,
    threads: int | None = None,
    encoder: EncoderChoice | None = None,
    device: str = "auto",
) -> CopyHits:
    """Return the stored copies of each of `photos`: files, directories, tar shards or Parquet files.

    `hits.query_ids` has the id of each photo. A corrupt photo in a directory is logged and left out. The
    other arguments are those of `Index.copies_of` and `embed`.
    """
    paths = [os.fspath(path) for path in ([photos] if isinstance(photos, str | os.PathLike) else photos)]
    if (photo_ids := list_query_photos(paths)) is None:
        raise InputError(f"photos must be photos or directories that contain some, got {paths!r:.200}.")
    skipped: dict[str, str] = {}
    has_directory = any(os.path.isdir(os.path.expanduser(path)) for path in paths)
    features = embed(
        index, photo_ids, encoder=encoder, device=device, skipped=skipped if has_directory else None
    )
    views = features if isinstance(features, dict) else {DEFAULT_VIEW: features}
    query_ids = np.array([photo_id for photo_id in photo_ids if photo_id not in skipped], object)
    view = index.view

    def iter_batches() -> Iterator[QueryBatch]:
        for start, stop in split_range(len(query_ids), _BATCH_SIZE):
            records = _read_records(query_ids[start:stop]) if has_signatures(view.snapshot) else None
            batch_views = {name: vectors[start:stop] for name, vectors in views.items()}
            yield QueryBatch(batch_views, None, records, query_ids[start:stop])

    return find_batch_copies(view, iter_batches(), radius, max_distance, where, threads)


def _read_records(photo_ids: Iterable[str]) -> PhotoRecords:
    import pyarrow as pa

    photos = (Photo(os.path.expanduser(photo_id)) for photo_id in photo_ids)
    decoded = encode_photos(photos, MetadataOnlyEncoder, get_core_count())
    rows = [photo.columns | {"content_hash": photo.content_hash} for photo in decoded]
    schema = pa.schema({name: pa.type_for_alias(COLUMN_TYPES[name]) for name in (*PHOTO_COLUMNS, "taken_at")})
    return convert_photo_table(pa.Table.from_pylist(rows, schema))
