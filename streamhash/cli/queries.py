"""Reads queries from arguments (files, photos, text or ids) and from JSON lines."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import click

import streamhash
from streamhash.cli.arguments import parse_feature_arguments
from streamhash.cli.options import drop_unset, reject_options, warn_no_effect
from streamhash.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from streamhash.api.index import Index
    from streamhash.readers.features import Features

_MAX_BATCH_SIZE = 8192


class QueryBatch(NamedTuple):
    kind: Literal["features", "codes", "ids"]
    values: Any  # the first argument of the Index method for this kind
    names: Sequence[str] | None = None  # the photo, text or id of each query


def parse_id_arguments(index: Index, arguments: Sequence[str]) -> np.ndarray:
    """Convert `arguments` to the id type of `index`. A photo id may be a relative path."""
    from streamhash.core.ids import parse_ids
    from streamhash.photos.catalog import is_photo_index

    if index.id_type is str and is_photo_index(index):
        from streamhash.photos.queries import normalize_photo_id

        arguments = [normalize_photo_id(argument) for argument in arguments]
    return parse_ids(list(arguments), index.id_type, str(index.path))


def _list_photos(inputs: Sequence[str]) -> list[str] | None:
    """Return the photo ids that `inputs` name, or None unless all inputs are photos."""
    from streamhash.photos.walk import has_photo_suffix, is_photo_input

    if not inputs or not (has_photo_suffix(inputs[0]) or "#" in inputs[0] or is_photo_input(inputs[0])):
        return None  # without importing the encoders
    from streamhash.photos.queries import list_query_photos

    return list_query_photos(inputs)


@dataclass
class QueryReader:
    """Converts arguments to batches of queries for one index. The other fields are command options."""

    index: Index
    codes: bool = False
    bit_order: str = "big"
    encoder: str | None = None
    text_encoder: str | None = None
    device: str | None = None

    def open_batch(self, inputs: Sequence[str], texts: Sequence[str] = ()) -> QueryBatch:
        """Return all queries as one batch. Feature files are opened but not yet read."""
        photos = _list_photos(inputs)
        if not photos and not texts:
            reject_options("to features", encoder=self.encoder, text_encoder=self.text_encoder)
            warn_no_effect("on features, which need no encoder", device=self.device)
            return self._open_arrays(parse_feature_arguments(inputs))
        if inputs and not photos:
            raise click.UsageError("--text can be combined with photos, but not with features.")
        reject_options("to photos or text", codes=self.codes)
        skipped: dict[str, str] = {}
        # One corrupt file in a directory must not fail the other queries.
        has_directory = any(os.path.isdir(os.path.expanduser(path)) for path in inputs)
        features = self._embed(photos, list(texts) or None, skipped if has_directory else None)
        names = [photo for photo in photos if photo not in skipped] if photos else texts
        return QueryBatch("features", features, names)

    def iterate_batches(
        self, inputs: Sequence[str], texts: Sequence[str], max_size: int
    ) -> Iterator[QueryBatch]:
        """Yield batches of at most `max_size` queries, so that memory does not follow the file size."""
        from streamhash.runtime.memory import split_range
        from streamhash.runtime.progress import track_progress

        kind, values, names = batch = self.open_batch(inputs, texts)
        if names is not None:
            yield batch
            return
        views = values if isinstance(values, dict) else None
        query_count = (
            len(values) if kind == "codes" else next(iter((views or {"": values}).values())).row_count
        )
        ranges = split_range(query_count, min(max_size, _MAX_BATCH_SIZE))
        for start, stop in track_progress(ranges, "Searching" if len(ranges) > 1 else "", len(ranges)):
            if views is not None:
                yield QueryBatch(
                    kind, {view: source.slice_rows(start, stop) for view, source in views.items()}
                )
            else:
                yield QueryBatch(
                    kind, values[start:stop] if kind == "codes" else values.slice_rows(start, stop)
                )

    def parse_line(self, line: bytes) -> QueryBatch:
        """Parse one query: a list of numbers, or an object with "id", "photo", "text" or view names."""
        try:
            query = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"Invalid JSON: {error}.") from error
        fields = query if isinstance(query, dict) else {"": query}
        if list(fields) == ["id"] and type(fields["id"]) in (int, str):
            return QueryBatch("ids", parse_id_arguments(self.index, [str(fields["id"])]))
        if fields and all(name in ("photo", "text") and type(value) is str for name, value in fields.items()):
            return QueryBatch("features", self._embed(fields.get("photo"), fields.get("text")))
        if not fields or not all(map(_is_number_list, fields.values())):
            raise InputError(
                'A query must be a list of numbers, {"VIEW": [numbers]}, {"id": ID}, {"photo": "PATH"} '
                'or {"text": "WORDS"}.'
            )
        return self._open_arrays(query)

    def _open_arrays(self, features: Features) -> QueryBatch:
        from streamhash.readers.codes import open_codes
        from streamhash.readers.features import open_source

        index = self.index
        if self.codes:
            if not index.bits:
                raise InputError(f"{index.path} has no codes. Omit --codes, or run `streamhash refit`.")
            return QueryBatch("codes", open_codes(features, index.bits, self.bit_order))
        if index.dimension is None:
            raise InputError(f"{index.path} holds precomputed codes. Pass codes as queries, with --codes.")
        sources: Features
        if isinstance(features, dict):
            sources = {view: open_source(rows, view, queries=True) for view, rows in features.items()}
        else:
            sources = open_source(features, "the query", queries=True)
        return QueryBatch("features", sources if index.model is None else index.model.open_views(sources))

    def _embed(
        self,
        photos: list[str] | str | None,
        texts: list[str] | str | None,
        skipped: dict[str, str] | None = None,
    ) -> Features:
        options = drop_unset(encoder=self.encoder, text_encoder=self.text_encoder, device=self.device)
        return streamhash.embed(self.index, photos, texts, skipped=skipped, **options)


def _is_number_list(value: object) -> bool:
    return isinstance(value, list) and bool(value) and set(map(type, value)) <= {int, float, bool}
