"""The backends of a pretrained encoder: one batch per CPU core, or decoding and resizing on the device."""

from __future__ import annotations

import io
import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
import torch
import torchvision

from streamhash.duplicates.signature import THUMBNAIL_SIZE
from streamhash.photos.decode import load_pillow, reduce_by_integer_factor
from streamhash.photos.encoding.backend import (
    Backend,
    Photo,
    decode_images,
    select_pending,
    set_features,
    set_signatures,
)
from streamhash.photos.encoding.image_tower import ImageTower, is_out_of_memory
from streamhash.photos.encoding.jpeg import MAX_DEVICE_PIXELS, parse_baseline_header
from streamhash.photos.encoding.pretrained import PretrainedEncoder
from streamhash.photos.encoding.resampling import BILINEAR, Geometry, ImageBatch, Preprocessing
from streamhash.photos.metadata import create_image_columns

_THUMBNAIL_GEOMETRY = Geometry(THUMBNAIL_SIZE, False, THUMBNAIL_SIZE, BILINEAR)
_MAX_MMAP_THRESHOLD_BYTES = 31 << 20
_MAX_LEVEL_ERROR = 3.0  # decoders differ in rounding and in chroma upsampling
_STREAM_COUNT = 3  # one batch can be decoded, one resized and one in the model


def create_torch_backend(encoder: PretrainedEncoder) -> Backend:
    tower = encoder.load_image_tower()
    if tower.device.type == "cuda" and tower.preprocessing is not None and can_decode_on_device(tower):
        return DeviceBackend(encoder, tower.preprocessing)
    return HostBackend(encoder)


@lru_cache(maxsize=1)
def can_decode_on_device(tower: ImageTower) -> bool:
    """Whether a probe JPEG gives the same model input on the device as through Pillow and the processor.

    Some builds of torchvision have no device decoder.
    """
    assert tower.preprocessing is not None
    pillow = load_pillow()
    colors = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    pillow.fromarray(colors).resize((500, 375)).save(file := io.BytesIO(), "JPEG")
    expected = tower.preprocess(pillow.open(file))
    data = torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)
    try:
        batch = ImageBatch(torchvision.io.decode_jpeg([data], "RGB", tower.device), [1])
        actual = tower.preprocessing.normalize(batch.resample(tower.preprocessing.geometry))[0].cpu()
        level_error = float((actual - expected).abs().mean() / np.mean(tower.preprocessing.scale))
        cause = "" if level_error <= _MAX_LEVEL_ERROR else f"its pixels differ by {level_error:.1f} levels"
    except (RuntimeError, AttributeError) as error:
        cause = str(error)
    if cause:
        logging.getLogger("streamhash").warning(
            "Decoding JPEGs on the CPU instead of %s: %s", tower.device, cause
        )
    return not cause


class HostBackend(Backend):
    """Decodes with Pillow and preprocesses with the checkpoint's own image processor.

    On a CPU, each worker thread runs the model on its own batch, which needs no barrier between layers.
    """

    def __init__(self, encoder: PretrainedEncoder) -> None:
        super().__init__(encoder)
        self._tower = encoder.load_image_tower()
        self._torch_thread_count = torch.get_num_threads()
        is_cpu = self._tower.device.type == "cpu"
        self._model_slots = threading.Semaphore(self._torch_thread_count if is_cpu else 1)
        self.batch_size = Backend.batch_size if is_cpu else 32
        # Freeing a large block raises glibc's dynamic mmap and trim thresholds. Otherwise every layer's
        # activations go back to the kernel and are page-faulted in again, which costs 15% of the time.
        np.empty(_MAX_MMAP_THRESHOLD_BYTES, np.uint8)

    def process_batch(self, photos: list[Photo]) -> list[object]:
        if torch.get_num_threads() > 1:
            torch.set_num_threads(1)  # for this thread, and for new threads until `close`
        if self._tower.uses_format_1_preprocessing:
            prepared = super().process_batch(photos)
        else:
            images = decode_images(photos, self.encoder.side, reduce_by_integer_factor)
            prepared = self._prepare_images(photos, images, reduce_by_integer_factor)
        with self._model_slots:
            self.finish_batch(photos, prepared)
        return []

    def close(self) -> None:
        torch.set_num_threads(self._torch_thread_count)


class _DeviceInput(NamedTuple):
    photo: Photo
    size: tuple[int, int]  # (height, width) of `data` when decoded
    orientation: int
    data: torch.Tensor  # uint8: a JPEG file (byte_count,) or pixels (3, height, width)


class DeviceBackend(Backend):
    """Decodes baseline JPEGs on the model's device and all other files with Pillow, then resizes there."""

    batch_size = 256

    def __init__(self, encoder: PretrainedEncoder, preprocessing: Preprocessing) -> None:
        super().__init__(encoder)
        self._tower = encoder.load_image_tower()
        self._preprocessing = preprocessing
        self._streams = SimpleQueue[AbstractContextManager[object]]()
        device = self._tower.device
        for _ in range(_STREAM_COUNT):
            self._streams.put(
                torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else nullcontext()
            )

    def process_batch(self, photos: list[Photo]) -> list[object]:
        inputs = [self._load_jpeg(photo) or self._decode_on_host(photo) for photo in select_pending(photos)]
        with self._acquire_stream(), torch.inference_mode():
            for group in _group_by_size([item for item in inputs if item]):
                self._tower.run_with_backoff(self._encode_inputs, group)
        return []

    @contextmanager
    def _acquire_stream(self) -> Iterator[None]:
        stream = self._streams.get()
        try:
            with stream:
                yield
        finally:
            self._streams.put(stream)

    def _load_jpeg(self, photo: Photo) -> _DeviceInput | None:
        if not isinstance(photo.content, bytes) or not (header := parse_baseline_header(photo.content)):
            return None
        photo.columns |= create_image_columns((header.width, header.height), header.exif)
        data = torch.frombuffer(bytearray(photo.content), dtype=torch.uint8)
        return _DeviceInput(photo, (header.height, header.width), header.exif.orientation, data)

    def _decode_on_host(self, photo: Photo) -> _DeviceInput | None:
        for image in decode_images([photo], self.encoder.side, reduce_by_integer_factor):
            pixels = torch.from_numpy(np.asarray(image).transpose(2, 0, 1).copy())
            return _DeviceInput(photo, (image.height, image.width), 1, pixels)
        return None

    def _decode_on_device(self, inputs: Sequence[_DeviceInput]) -> list[_DeviceInput]:
        """Decode JPEG files. A failing batch is bisected, and a file that fails alone goes to Pillow."""
        if not inputs:
            return []
        if self._tower.device.type == "cuda":
            # The decoder writes on its own stream, to memory that kernels queued here may still use.
            torch.cuda.current_stream(self._tower.device).synchronize()
        try:
            images = torchvision.io.decode_jpeg([item.data for item in inputs], "RGB", self._tower.device)
        except RuntimeError as error:
            if len(inputs) == 1:
                return [item] if (item := self._decode_on_host(inputs[0].photo)) else []
            if is_out_of_memory(error):
                raise
            middle = len(inputs) // 2
            return self._decode_on_device(inputs[:middle]) + self._decode_on_device(inputs[middle:])
        return [
            _DeviceInput(item.photo, item.size, item.orientation, image)
            for item, image in zip(inputs, images, strict=True)
        ]

    def _encode_inputs(self, inputs: Sequence[_DeviceInput]) -> None:
        decoded = [item for item in inputs if item.data.ndim > 1]
        decoded += self._decode_on_device([item for item in inputs if item.data.ndim == 1])
        if not decoded:
            return
        images = [item.data.to(self._tower.device) for item in decoded]
        batch = ImageBatch(images, [item.orientation for item in decoded])
        thumbnails = batch.resample(_THUMBNAIL_GEOMETRY).to(torch.uint8).permute(0, 2, 3, 1)
        pixel_values = self._preprocessing.normalize(batch.resample(self._preprocessing.geometry))
        features = self._tower.encode_pixels(pixel_values)
        photos = [item.photo for item in decoded]
        set_signatures(photos, thumbnails.contiguous().cpu().numpy())
        set_features(photos, features, self.encoder)


def _group_by_size(inputs: list[_DeviceInput]) -> Iterator[list[_DeviceInput]]:
    """Split `inputs` into groups that have at most 2 x MAX_DEVICE_PIXELS pixels when padded."""
    group: list[_DeviceInput] = []
    height = width = 0
    for item in sorted(inputs, key=lambda item: item.size):
        height, width = item.size[0], max(width, item.size[1])
        if group and (len(group) + 1) * height * width > 2 * MAX_DEVICE_PIXELS:
            yield group
            group, width = [], item.size[1]
        group.append(item)
    if group:
        yield group
