"""The unit of work of the photo pipeline, and the backend that runs any `Encoder`."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from streamhash.duplicates.signature import THUMBNAIL_SIZE, compute_signatures
from streamhash.photos.decode import (
    BadImageError,
    Resizer,
    create_thumbnail,
    decode_photo,
    normalize_image,
    resize_shortest_edge,
)
from streamhash.photos.encoder import Encoder, normalize_features
from streamhash.photos.metadata import ColumnValues, create_image_columns

if TYPE_CHECKING:
    from PIL.Image import Image

# The least resolution that is decoded, so that signatures do not depend on the encoder's `side`.
_MIN_DECODED_EDGE = 2 * THUMBNAIL_SIZE


@dataclass(slots=True)
class Photo:
    """One photo in the pipeline. It leaves with `features`, `error` or `source_id`."""

    id: str
    size: int = 0  # in bytes, as listed
    key: tuple[str, str] = ("", "")  # (directory or container, name) in the catalog
    extent: tuple[str, int] | None = None  # (path, offset) of a tar member
    content: bytes | Image | None = None  # released after decoding
    content_hash: str | None = None
    needs_encoding: bool = True
    source_id: str | None = None  # a photo with the same content, whose row is copied
    columns: ColumnValues = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)
    features: np.ndarray | None = None
    error: BadImageError | None = None

    def set_error(self, error: BadImageError) -> None:
        # A copy has no traceback, whose frames would keep the file's bytes and pixels alive.
        self.error = BadImageError(self.id, error.reason, error.is_permanent)
        self.content = None
        self.needs_encoding = False


class MetadataOnlyEncoder(Encoder):
    """Lets the pipeline compute columns without a model."""

    def encode_images(self, prepared: Sequence[Image]) -> np.ndarray:
        return np.zeros((len(prepared), 1), np.float32)


class Backend:
    """Decodes a batch on a worker thread, and calls the encoder on the consumer's thread.

    So a user-defined encoder need not be thread-safe.
    """

    batch_size = 8  # larger batches overflow the CPU's caches and are no faster

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder

    def process_batch(self, photos: list[Photo]) -> list[object]:
        """Run the concurrent part. Returns the items that `finish_batch` must encode."""
        edge = self.encoder.side
        images = decode_images(photos, max(edge, _MIN_DECODED_EDGE), resize_shortest_edge)
        return self._prepare_images(photos, images, resize_shortest_edge)

    def finish_batch(self, photos: list[Photo], prepared: list[object]) -> None:
        if prepared:
            set_features(select_pending(photos), self.encoder.encode_images(prepared), self.encoder)

    def close(self) -> None:
        """Undo changes to process-wide settings. Called on the consumer's thread."""

    def _prepare_images(self, photos: list[Photo], images: list[Image], resize: Resizer) -> list[object]:
        if images:
            thumbnails = np.stack([create_thumbnail(image, THUMBNAIL_SIZE) for image in images])
            set_signatures(select_pending(photos), thumbnails)
        return [self.encoder.prepare(resize(image, self.encoder.side)) for image in images]


def select_pending(photos: list[Photo]) -> list[Photo]:
    return [photo for photo in photos if photo.needs_encoding]


def decode_images(photos: list[Photo], shortest_edge: int, resize: Resizer) -> list[Image]:
    """Decode the pending photos and set their columns. Returns an image for each that is still pending."""
    images = []
    for photo in select_pending(photos):
        assert photo.content is not None
        if not isinstance(photo.content, bytes):
            images.append(normalize_image(photo.content, shortest_edge, resize))
            continue
        try:
            decoded = decode_photo(io.BytesIO(photo.content), photo.id, shortest_edge, resize)
        except BadImageError as error:
            photo.set_error(error)
        else:
            photo.content = None
            photo.columns |= create_image_columns(decoded.stored_size, decoded.exif)
            images.append(decoded.image)
    return images


def set_signatures(photos: list[Photo], thumbnails: np.ndarray) -> None:
    for photo, signature in zip(photos, compute_signatures(thumbnails), strict=True):
        photo.columns["signature"] = signature.tobytes()


def set_features(photos: list[Photo], features: np.ndarray, encoder: Encoder) -> None:
    rows = normalize_features(features, [photo.id for photo in photos], encoder)
    for photo, row in zip(photos, rows, strict=True):
        photo.features = row
        photo.content = None
