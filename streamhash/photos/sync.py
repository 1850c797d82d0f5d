"""Bring a photo index up to date with its library. With no changes, this costs one directory listing."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from streamhash.photos.catalog import PhotoSettings, create_user_metadata, open_catalog
from streamhash.photos.encoder import Encoder, EncoderChoice
from streamhash.photos.encoding.loading import check_encoder_name, load_recorded_encoder, validate_device
from streamhash.photos.encoding.sample_texts import generate_sample_texts
from streamhash.photos.plan import log_skipped, plan_sync
from streamhash.photos.walk import resolve_path
from streamhash.runtime.executor import Client, check_workers_can_read, use_client
from streamhash.store.manifest import read_index_state, resolve_index_path

if TYPE_CHECKING:
    from streamhash.api.index import Index

_SAMPLE_TEXT_COUNT = 512
_MIN_ROWS_FOR_SAMPLE_TEXTS = 2000  # the texts take as long to encode as about 100 photos


class _SyncCounts(NamedTuple):
    added: int
    updated: int
    removed: int
    unchanged: int
    skipped: dict[str, str]  # id -> reason. A corrupt file is tried and listed again only after it changes.


class SyncResult(_SyncCounts):
    """What a sync did, in photos. It unpacks to five values; `moved` is an attribute only."""

    moved: int = 0

    def _asdict(self) -> dict[str, object]:
        return super()._asdict() | {"moved": self.moved}

    def __repr__(self) -> str:
        return f"SyncResult({', '.join(f'{name}={value!r}' for name, value in self._asdict().items())})"


def sync(
    index: Index | str | os.PathLike[str],
    folder: str | os.PathLike[str] | None = None,
    *,
    encoder: EncoderChoice | None = None,
    text_encoder: EncoderChoice | None = None,
    allow_mass_removal: bool = False,
    device: str = "auto",
    client: Client | None = None,
) -> SyncResult:
    """Encode the new and changed photos of an index's library, follow moved ones and remove missing ones.

    Pass `folder` only if the library has moved. Removing over half of the rows, or over a tenth and over
    100, needs `allow_mass_removal`. Work is committed every 30 seconds. Photos are only ever read.
    """
    path = _get_index_path(index)
    device = validate_device(device)
    user_metadata, row_count = read_index_state(path)
    settings, catalog = open_catalog(path, user_metadata)
    load_text_encoder = None
    check_encoder_name(settings["encoder"], encoder, path)
    load_encoder = cache(partial(load_recorded_encoder, settings["encoder"], encoder, path, device))
    if text_record := settings["text_encoder"]:
        check_encoder_name(text_record, text_encoder, path)
        load_text_encoder = cache(partial(load_recorded_encoder, text_record, text_encoder, path, device))
    can_encode = encoder is not None or settings["encoder"]["digest"] is not None
    create_plan = partial(plan_sync, with_captions=bool(text_record), can_encode=can_encode)
    plan = create_plan(catalog, settings, resolve_path(folder or settings["folder"]))
    is_current = settings.get("has_columns") and not settings.get("pending_build")
    if is_current and plan.is_empty and plan.root == settings["folder"]:
        log_skipped(plan.errors)
        return SyncResult(0, 0, 0, row_count, plan.errors)

    # These load Numba and pyarrow, which would double the time of a sync without changes.
    from streamhash.api.index import resolve_index
    from streamhash.photos.rows import PhotoWriter
    from streamhash.photos.update import IndexUpdate

    index = resolve_index(index)
    with use_client(client):
        check_workers_can_read(plan.base_directory, "the photos")
        with index.writer() as writer:
            if index.refresh().user_metadata != user_metadata:  # another sync held the lock first
                settings, catalog = open_catalog(path, index.user_metadata)
                plan = create_plan(catalog, settings, resolve_path(folder or settings["folder"]))
            row_count = len(index)
            photo_writer = PhotoWriter(settings, catalog, load_text_encoder)
            photo_writer.open(index, writer)
            update = IndexUpdate(photo_writer, plan, load_encoder, with_captions=bool(text_record))
            update.run(allow_mass_removal)
        finish_update(index, load_encoder if plan.changed and can_encode else None)
    added, updated, removed, moved = (
        update.counts[name] for name in ("added", "updated", "removed", "moved")
    )
    result = SyncResult(added, updated, removed, row_count - updated - removed - moved, update.skipped)
    result.moved = moved
    return result


def finish_update(index: Index, load_encoder: Callable[[], Encoder] | None) -> None:
    """Store sample texts once the index is large enough, and fit the model of a pending build."""
    from streamhash.api.refit import refit
    from streamhash.photos.encoding.pipeline import encode_texts

    with index.writer() as writer:
        settings, catalog = open_catalog(index.path, index.refresh().user_metadata)
        if load_encoder is not None and _needs_sample_texts(index, settings):
            writer.set_sample_queries(encode_texts(generate_sample_texts(_SAMPLE_TEXT_COUNT), load_encoder()))
            settings["has_sample_texts"] = True
            writer.commit(
                settings=create_user_metadata(settings, catalog), maintain=not settings.get("pending_build")
            )
    if options := settings.get("pending_build"):
        refit(index, options["method"], options["bits"], options["seed"])
        with index.writer() as writer:
            settings, catalog = open_catalog(index.path, index.refresh().user_metadata)
            settings["pending_build"] = None
            writer.commit(settings=create_user_metadata(settings, catalog))


def skipped_photos(index: Index | str | os.PathLike[str]) -> dict[str, str]:
    """Return the reason for each photo that has no row in the index."""
    path = _get_index_path(index)
    return open_catalog(path, read_index_state(path)[0])[1].list_skipped()


def _needs_sample_texts(index: Index, settings: PhotoSettings) -> bool:
    is_joint = settings["encoder"].get("encodes_text", False) and not settings["text_encoder"]
    is_large = index.has_vectors and len(index) >= _MIN_ROWS_FOR_SAMPLE_TEXTS
    return is_joint and is_large and not settings.get("has_sample_texts")


def _get_index_path(index: Index | str | os.PathLike[str]) -> Path:
    return resolve_index_path(index) if isinstance(index, str | os.PathLike) else index.path
