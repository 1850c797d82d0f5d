"""Thumbnails of indexed photos, and the encoding of text and uploaded images as queries."""

import asyncio
import io
import logging
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
from starlette.exceptions import HTTPException

from streamhash.api.index import Index
from streamhash.errors import StreamhashError
from streamhash.photos.access import get_photo_version, is_photo_id, open_photo
from streamhash.photos.catalog import is_photo_index
from streamhash.photos.decode import BadImageError, decode_image
from streamhash.photos.encoder import EncoderChoice
from streamhash.photos.queries import can_embed_photos, can_embed_text, embed
from streamhash.server.columns import resolve_row_id
from streamhash.server.schemas import MAX_IMAGE_PIXELS, MAX_PENDING_ENCODINGS, Vector, ViewVectors

# Size name -> (shortest edge, longest edge, cached images). The caches hold about 40 MB and 20 MB.
_IMAGE_SIZES = {"thumbnail": (280, 640, 2048), "large": (1440, 2560, 32)}
_JPEG_QUALITY = 82

_logger = logging.getLogger("streamhash")


@dataclass(frozen=True)
class PhotoOptions:
    """The encoder arguments of `embed`. `ids_are_photos` applies to an index built from features."""

    encoder: EncoderChoice | None = None
    text_encoder: EncoderChoice | None = None
    device: str = "auto"
    ids_are_photos: bool = False


class ThumbnailService:
    """Renders photos as JPEG without metadata. The cache is in memory and keyed by file version."""

    def __init__(self, index: Index, options: PhotoOptions) -> None:
        self._index = index
        self._options = options
        self._renderers = {
            size: lru_cache(cache_size)(partial(_render_jpeg, shortest_edge, longest_edge))
            for size, (shortest_edge, longest_edge, cache_size) in _IMAGE_SIZES.items()
        }

    @property
    def has_photos(self) -> bool:
        return self._options.ids_are_photos or is_photo_index(self._index)

    def load_image(self, requested_id: str, size: str, cached_etag: str | None) -> tuple[str, bytes | None]:
        """Return the ETag and the JPEG, which is None if the ETag equals `cached_etag`.

        The file system is accessed only for an id that is stored in the index.
        """
        photo_id = resolve_row_id(self._index.refresh(), requested_id)
        if not (self.has_photos and isinstance(photo_id, str) and is_photo_id(photo_id)):
            raise HTTPException(404, "This row has no photo.")
        try:
            version = get_photo_version(photo_id)
            etag = '"{:x}-{:x}"'.format(*version)
            return etag, None if etag == cached_etag else self._renderers[size](photo_id, version)
        except BadImageError as error:
            raise HTTPException(404, f"The photo is {error.reason}.") from error


def _render_jpeg(shortest_edge: int, longest_edge: int, photo_id: str, _version: tuple[int, int]) -> bytes:
    image = open_photo(photo_id, shortest_edge)
    image.thumbnail((longest_edge, longest_edge))
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=_JPEG_QUALITY)
    return jpeg.getvalue()


class EncoderService:
    """Encodes one query at a time on `executor`. The encoders stay loaded."""

    def __init__(self, index: Index, options: PhotoOptions, executor: Executor) -> None:
        self._index = index
        self._options = options
        self._executor = executor
        self._pending_count = 0

    @property
    def supports_text(self) -> bool:
        return bool(self._options.encoder or self._options.text_encoder) or can_embed_text(self._index)

    @property
    def supports_images(self) -> bool:
        return bool(self._options.encoder) or can_embed_photos(self._index)

    def preload_text_encoder(self) -> None:
        """Start loading the text encoder in the background, so that the first query does not wait for it."""

        def encode_sample_text() -> None:
            try:
                self._embed(text="a photo")
            except StreamhashError as error:
                _logger.warning("Text search is unavailable: %s", error)

        if self.supports_text:
            self._executor.submit(encode_sample_text)

    async def encode_text(self, text: str) -> Vector | ViewVectors:
        with self._reserve_queue_slot():
            return await asyncio.wrap_future(self._executor.submit(self._embed, text=text))

    async def encode_upload(self, read_upload: Callable[[], Awaitable[bytes]]) -> Vector | ViewVectors:
        """Read the image only once it has a slot in the queue, which bounds the memory of uploads."""
        with self._reserve_queue_slot():
            return await asyncio.wrap_future(self._executor.submit(self._embed_upload, await read_upload()))

    @contextmanager
    def _reserve_queue_slot(self) -> Iterator[None]:
        if self._pending_count >= MAX_PENDING_ENCODINGS:
            message = f"{MAX_PENDING_ENCODINGS} text or image queries are already pending. Retry shortly."
            raise HTTPException(503, message, {"Retry-After": "1"})
        self._pending_count += 1
        try:
            yield
        finally:
            self._pending_count -= 1

    def _embed_upload(self, upload: bytes) -> Vector | ViewVectors:
        try:
            decode_image(io.BytesIO(upload), 8, MAX_IMAGE_PIXELS)  # applies the server's lower pixel limit
            return self._embed(photo=upload)
        except BadImageError as error:
            status_code = 413 if error.reason.startswith("too large") else 400
            raise HTTPException(status_code, f"The uploaded image is {error.reason}.") from error

    def _embed(self, photo: bytes | None = None, text: str | None = None) -> Vector | ViewVectors:
        options = self._options
        features = embed(
            self._index.refresh(),
            photo,
            text,
            encoder=options.encoder,
            text_encoder=options.text_encoder,
            device=options.device,
        )
        if isinstance(features, np.ndarray):
            return features[0].tolist()
        return {view: vectors[0].tolist() for view, vectors in features.items()}
