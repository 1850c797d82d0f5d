"""Convert photos and text to queries for an index."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from streamhash.errors import InputError
from streamhash.photos.access import is_photo_id
from streamhash.photos.containers import MEMBER_SEPARATOR, iter_members, split_member_id
from streamhash.photos.decode import load_pillow
from streamhash.photos.encoder import Encoder, EncoderChoice, EncoderRecord
from streamhash.photos.encoding.backend import Photo
from streamhash.photos.encoding.loading import load_encoder, load_recorded_encoder
from streamhash.photos.encoding.pipeline import encode_photos, encode_texts
from streamhash.photos.plan import log_skipped
from streamhash.photos.walk import PHOTO_SUFFIXES, Walk, detect_suffixes, resolve_path
from streamhash.runtime.threads import get_core_count
from streamhash.store.schema import PHOTOS_KEY

if TYPE_CHECKING:
    from PIL.Image import Image

    from streamhash.api.index import Index

type QueryPhoto = str | os.PathLike[str] | bytes | Image


def embed(
    index: Index,
    photos: QueryPhoto | Iterable[QueryPhoto] | None = None,
    text: str | Sequence[str] | None = None,
    *,
    encoder: EncoderChoice | None = None,
    text_encoder: EncoderChoice | None = None,
    skipped: dict[str, str] | None = None,
    device: str = "auto",
) -> np.ndarray | dict[str, np.ndarray]:
    """Return queries for `index.search` from photos (paths, ids, bytes or Pillow images) or texts.

    The encoders that the index records are used, and any other is refused. Pass one only to give its new
    location, to supply your own `Encoder`, or for an index of features that were computed elsewhere.
    A MESH index also accepts photos and text together, in pairs.

    A corrupt photo is an error. If `skipped` is a dict, the photo is logged, added to it with its reason,
    and has no row in the result.
    """
    if index.model is None and not index.has_vectors:
        raise InputError(f"{index.path} holds precomputed codes, so its queries must be codes too.")
    is_cross_modal = index.model is not None and len(index.model.view_dimensions) > 1
    if (photos is None) == (text is None) and not (is_cross_modal and text is not None):
        raise InputError("Pass either photos or text as the query. Only a MESH index accepts both.")
    views = {}
    if photos is not None:
        query_photos = _create_query_photos(photos)
        image_encoder = _select_encoder(index, "encoder", encoder, device)
        views["image"] = _embed_photos(query_photos, image_encoder, skipped if text is None else None)
    if text is not None:
        texts = list(text) if isinstance(text, Iterable) and not isinstance(text, str) else [text]
        if not texts or not all(isinstance(item, str) and item.strip() for item in texts):
            raise InputError(f"text must be one or more strings with some words, got {text!r:.80}.")
        role, choice = (
            ("text_encoder", text_encoder) if is_cross_modal else ("encoder", encoder or text_encoder)
        )
        views["text"] = encode_texts(texts, _select_encoder(index, role, choice, device))
    return views if is_cross_modal else next(iter(views.values()))


def can_embed_photos(index: Index) -> bool:
    """Whether `embed` can load an image encoder for `index` by itself."""
    record = _get_record(index, "encoder")
    return record is not None and record["digest"] is not None


def can_embed_text(index: Index) -> bool:
    """Whether `embed` can load a text encoder for `index` by itself."""
    if record := _get_record(index, "text_encoder"):
        return record["digest"] is not None
    if (record := _get_record(index, "encoder")) is None or record["digest"] is None:
        return False
    # Format 1 does not record the towers, but the names of joint models show them.
    return record.get("encodes_text", any(family in record["name"].lower() for family in ("clip", "siglip")))


def normalize_photo_id(path: str) -> str:
    """Convert a path that may be relative, or a member of such a path, to the id that an index stores."""
    if member := split_member_id(path):
        return resolve_path(member[0]) + MEMBER_SEPARATOR + member[1]
    return resolve_path(path)


def list_query_photos(paths: Sequence[str]) -> list[str] | None:
    """Expand directories and containers to the ids of their photos. None if any path is not of photos."""
    photo_ids = []
    for path in paths:
        if is_photo_id(path) and not os.path.isdir(path):
            photo_ids.append(path)
            continue
        if (suffixes := detect_suffixes(root := resolve_path(path))) is None:
            return None
        listings = Walk(root).list_files(suffixes)
        files = [os.path.join(directory, name) for directory, stats in listings for name in sorted(stats)]
        if suffixes == PHOTO_SUFFIXES:
            photo_ids += files
        else:
            photo_ids += [
                file + MEMBER_SEPARATOR + member.name for file in files for member in iter_members(file)
            ]
    return photo_ids or None


def _get_record(index: Index, role: str) -> EncoderRecord | None:
    return index.user_metadata.get(PHOTOS_KEY, {}).get(role)


def _select_encoder(index: Index, role: str, choice: EncoderChoice | None, device: str) -> Encoder:
    if record := _get_record(index, role):
        return load_recorded_encoder(record, choice, index.path, device)
    if choice is None:
        raise InputError(
            f"{index.path} was built from features, so it records no encoder. "
            f"Pass the {role} that computed them, or use features as queries."
        )
    return load_encoder(choice, device=device)


def _create_query_photos(photos: QueryPhoto | Iterable[QueryPhoto]) -> list[Photo]:
    is_single = isinstance(photos, str | bytes) or not isinstance(photos, Iterable)
    result = []
    for position, item in enumerate([photos] if is_single else photos):  # type: ignore[arg-type]
        if isinstance(item, str | os.PathLike):
            photo_id = os.fspath(os.path.expanduser(item))
            if not os.path.isfile(photo_id) and split_member_id(photo_id) is None:
                raise InputError(f"There is no photo at {photo_id}. Check the path.")
            result.append(Photo(photo_id))
        elif isinstance(item, bytes | load_pillow().Image):
            result.append(Photo(f"Image {position}", content=item))
        else:
            raise InputError(f"photos must be paths, bytes or Pillow images, got {type(item).__name__}.")
    if not result:
        raise InputError("photos is empty. Pass one or more.")
    return result


def _embed_photos(photos: list[Photo], encoder: Encoder, skipped: dict[str, str] | None) -> np.ndarray:
    results = list(encode_photos(photos, lambda: encoder, get_core_count()))
    errors = [photo.error for photo in results if photo.error]
    if errors and (skipped is None or len(errors) == len(results)):
        raise errors[0]
    if skipped is not None:
        log_skipped(reasons := {error.photo_id: error.reason for error in errors})
        skipped |= reasons
    return np.stack([photo.features for photo in results if photo.features is not None])
