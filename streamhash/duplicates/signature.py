"""The signature of a photo: a small luma thumbnail and its mean color, stored as a column of the index."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from streamhash.store.snapshot import Snapshot

THUMBNAIL_SIZE = 48
LUMA_BYTES = THUMBNAIL_SIZE * THUMBNAIL_SIZE
SIGNATURE_BYTES = LUMA_BYTES + 3
PHOTO_COLUMNS = ("signature", "content_hash", "width", "height")  # those that verification needs
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601, as in JPEG


def compute_signatures(thumbnails: np.ndarray) -> np.ndarray:
    """Return uint8 (n, SIGNATURE_BYTES): the luma plane, then the mean red, green and blue.

    `thumbnails` is uint8 (n, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3): whole, upright RGB images, resized with
    antialiasing and without regard to their aspect ratio.
    """
    pixels = thumbnails.reshape(len(thumbnails), LUMA_BYTES, 3).astype(np.float32)
    mean_colors = np.full(LUMA_BYTES, 1 / LUMA_BYTES, np.float32) @ pixels
    return np.rint(np.hstack([pixels @ _LUMA_WEIGHTS, mean_colors])).astype(np.uint8)


def has_signatures(snapshot: Snapshot) -> bool:
    column_types = snapshot.column_types
    return all(name in column_types for name in PHOTO_COLUMNS) and column_types["signature"] == "binary"
