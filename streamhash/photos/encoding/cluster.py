"""Run the stages of the photo pipeline on the Dask cluster in use, or else in this process."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain

from streamhash.photos.encoder import Encoder
from streamhash.photos.encoding.backend import Photo
from streamhash.photos.encoding.pipeline import encode_photos, read_batch, read_photos, split_batches
from streamhash.photos.encoding.pretrained import PretrainedEncoder
from streamhash.runtime.executor import count_task_slots, get_client, map_stream_on_cluster
from streamhash.runtime.threads import get_core_count

_MIN_TASK_SIZE, _MAX_TASK_SIZE = 8, 256
_TASKS_PER_SLOT = 4
_user_encoder_lock = threading.Lock()  # a worker's threads share one encoder, which may not be thread-safe


def distribute_reading(photos: Iterable[Photo]) -> Iterator[Photo]:
    """Yield `photos` with their content hashes. Workers keep the files' bytes off the network."""
    if get_client() is None:
        return read_photos(photos)
    return chain.from_iterable(
        map_stream_on_cluster(_hash_batch, split_batches(photos, lambda: _MAX_TASK_SIZE))
    )


def distribute_encoding(
    photos: Iterable[Photo], load_encoder: Callable[[], Encoder], photo_count: int | None
) -> Iterator[Photo]:
    """Like `encode_photos`. If a worker dies, Dask runs its tasks again on another."""
    if get_client() is None:
        yield from encode_photos(photos, load_encoder, get_core_count())
        return
    task_size = (photo_count or 0) // (_TASKS_PER_SLOT * count_task_slots())
    task_size = min(max(task_size, _MIN_TASK_SIZE), _MAX_TASK_SIZE)
    remaining = iter(photos)
    for photo in remaining:
        if not photo.needs_encoding:
            yield photo
            continue
        batches = split_batches(chain([photo], remaining), lambda: task_size)
        yield from chain.from_iterable(map_stream_on_cluster(partial(_encode_batch, load_encoder()), batches))


def _hash_batch(photos: list[Photo]) -> list[Photo]:
    for photo in photos:
        inline_content = photo.content  # a Parquet row cannot be read again cheaply
        read_batch([photo])
        photo.content = inline_content
    return photos


def _encode_batch(encoder: Encoder, photos: list[Photo]) -> list[Photo]:
    """Dask's threads provide the parallelism, so each task uses one."""
    with nullcontext() if isinstance(encoder, PretrainedEncoder) else _user_encoder_lock:
        return list(encode_photos(photos, lambda: encoder, 1))
