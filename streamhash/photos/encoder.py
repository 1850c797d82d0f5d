"""The interface of an encoder, which converts photos and sentences to features."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

import numpy as np

from streamhash.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

DEFAULT_ENCODER = "laion/CLIP-ViT-B-32-laion2B-s34B-b79K"
DEFAULT_TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"  # MESH's sentence encoder


class EncoderRecord(TypedDict):
    """What an index stores to load its encoder again and to refuse any other."""

    name: str
    revision: str | None
    digest: str | None
    # Format 1 and user-defined encoders have neither of these.
    preprocessing: NotRequired[dict[str, object]]  # configuration file -> contents
    encodes_text: NotRequired[bool]


class Encoder:
    """Subclass this to use your own model, and override the methods that it supports."""

    name = "custom"  # an index records it, and refuses an encoder with another name
    revision: str | None = None  # the Hub commit
    digest: str | None = None  # of the weights
    side = 256  # `prepare` receives images whose shortest edge is at most this many pixels

    def prepare(self, image: Image) -> Any:
        """Convert an RGB Pillow image to an item for `encode_images`. Runs on the decoding threads."""
        return image

    def encode_images(self, prepared: Sequence[Any]) -> np.ndarray:
        """Return features with shape (len(prepared), dimension)."""
        raise InputError(f"The encoder {self.name} does not encode photos. Use {DEFAULT_ENCODER}.")

    def encode_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return features with shape (len(texts), dimension)."""
        raise InputError(
            f"The encoder {self.name} does not encode text. To search photos by text, build the index "
            "with the default encoder, another image-text encoder, or method='mesh'."
        )

    def record(self) -> EncoderRecord:
        """Return what an index stores to identify this encoder."""
        return {"name": self.name, "revision": self.revision, "digest": self.digest}


type EncoderChoice = Encoder | str | os.PathLike[str]


def normalize_features(features: np.ndarray, items: Sequence[str], encoder: Encoder) -> np.ndarray:
    """Validate an encoder's output for `items`, and return it as float32 rows of unit length."""
    rows = np.asarray(features, np.float32)
    if rows.ndim != 2 or len(rows) != len(items) or not np.isfinite(rows).all():
        raise InputError(
            f"The encoder {encoder.name} must return one row of finite numbers per item. For the "
            f"{len(items)} items that start with {items[0]!r}, it returned shape {rows.shape} with "
            f"{np.count_nonzero(~np.isfinite(rows))} non-finite values."
        )
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(norms > 0, norms, 1)
