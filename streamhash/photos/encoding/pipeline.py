"""Read, hash, decode and encode a stream of photos, with the stages overlapped and memory bounded.

This module and its imports need neither Dask nor an index, and also run on the Python 3.12 of GPU images.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from itertools import batched, chain

import numpy as np
from xxhash import xxh3_128_hexdigest

from streamhash.photos.access import check_file_size, read_photo_bytes
from streamhash.photos.containers import read_extent
from streamhash.photos.decode import BadImageError, convert_error
from streamhash.photos.encoder import Encoder, normalize_features
from streamhash.photos.encoding.backend import Backend, Photo
from streamhash.photos.encoding.pretrained import PretrainedEncoder

_MAX_BATCH_BYTES = 32 << 20  # of encoded files
_MAX_BATCH_LENGTH = 512  # including the photos that need no encoding
_READ_BATCH_SIZE = 32
_READ_THREAD_COUNT = 4
_TEXT_BATCH_SIZE = 64


def read_photos(photos: Iterable[Photo]) -> Iterator[Photo]:
    """Yield `photos` in order, with the content and hash of each that needs encoding."""
    pool = ThreadPoolExecutor(_READ_THREAD_COUNT, thread_name_prefix="streamhash-read")
    try:
        batches = split_batches(photos, lambda: _READ_BATCH_SIZE)
        yield from chain.from_iterable(_map_buffered(pool, read_batch, batches, _READ_THREAD_COUNT))
    finally:
        pool.shutdown(cancel_futures=True)


def encode_photos(
    photos: Iterable[Photo], load_encoder: Callable[[], Encoder], thread_count: int
) -> Iterator[Photo]:
    """Yield `photos` in order, with the features and columns, or the error, of each that needs encoding.

    `load_encoder` is called when the first such photo arrives, and never if there is none.
    """
    backend: Backend | None = None

    def get_backend() -> Backend:
        nonlocal backend
        backend = backend or create_backend(load_encoder())
        return backend

    def process_batch(batch: list[Photo]) -> tuple[list[Photo], list[object]]:
        has_work = any(photo.needs_encoding for photo in batch)
        return batch, get_backend().process_batch(read_batch(batch)) if has_work else []

    pool = ThreadPoolExecutor(thread_count, thread_name_prefix="streamhash-encode")
    try:
        # `split_batches` creates the backend on this thread, before a worker thread can need it.
        batches = split_batches(photos, lambda: get_backend().batch_size)
        for batch, prepared in _map_buffered(pool, process_batch, batches, thread_count + 2):
            if prepared:
                get_backend().finish_batch(batch, prepared)
            yield from batch
    finally:
        pool.shutdown(cancel_futures=True)
        if backend is not None:
            backend.close()


def encode_texts(texts: Sequence[str], encoder: Encoder) -> np.ndarray:
    """Return float32 features (len(texts), dimension) of unit length."""
    batches = map(list, batched(texts, _TEXT_BATCH_SIZE))
    return np.concatenate(
        [normalize_features(encoder.encode_texts(batch), batch, encoder) for batch in batches]
    )


def create_backend(encoder: Encoder) -> Backend:
    if not isinstance(encoder, PretrainedEncoder):
        return Backend(encoder)
    from streamhash.photos.encoding.torch_backends import create_torch_backend

    return create_torch_backend(encoder)


def split_batches(photos: Iterable[Photo], get_batch_size: Callable[[], int]) -> Iterator[list[Photo]]:
    """Group consecutive photos. Only those that need encoding count toward the batch size."""
    batch: list[Photo] = []
    pending_count = byte_count = 0
    for photo in photos:
        batch.append(photo)
        if photo.needs_encoding:
            pending_count += 1
            byte_count += photo.size
        is_full = photo.needs_encoding and pending_count >= get_batch_size()
        if is_full or byte_count >= _MAX_BATCH_BYTES or len(batch) >= _MAX_BATCH_LENGTH:
            yield batch
            batch = []
            pending_count = byte_count = 0
    if batch:
        yield batch


def read_batch(photos: list[Photo]) -> list[Photo]:
    """Set the content and its hash, or the error, of each photo that needs encoding and lacks them."""
    for photo in photos:
        if not photo.needs_encoding:
            continue
        if photo.content is None:
            try:
                photo.content = _read_content(photo)
            except BadImageError as error:
                photo.set_error(error)
            photo.content_hash = None
        if photo.content_hash is None and isinstance(photo.content, bytes):
            photo.content_hash = xxh3_128_hexdigest(photo.content)
    return photos


def _read_content(photo: Photo) -> bytes:
    check_file_size(photo.id, photo.size)
    try:
        if photo.extent:
            return read_extent(*photo.extent, photo.size)
        if photo.size:
            # Each system call releases the GIL, and a known size takes 3 of them instead of 7.
            descriptor = os.open(photo.id, os.O_RDONLY | os.O_NONBLOCK)
            try:
                if len(content := os.read(descriptor, photo.size + 1)) == photo.size:
                    return content
            finally:
                os.close(descriptor)
    except (OSError, MemoryError) as error:
        raise convert_error(photo.id, error) from error
    return read_photo_bytes(photo.id)


def _map_buffered[Item, Result](
    executor: Executor, function: Callable[[Item], Result], items: Iterable[Item], buffer_size: int
) -> Iterator[Result]:
    """`Executor.map(buffersize=)`, which Python 3.12 lacks."""
    pending = deque[Future[Result]]()
    for item in items:
        pending.append(executor.submit(function, item))
        if len(pending) > buffer_size:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
