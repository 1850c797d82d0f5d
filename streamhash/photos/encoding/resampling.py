"""Resize, crop and orient a batch of differently sized images with two batched matrix products.

Per-image resizing costs several kernel launches an image, which limits a GPU to a few thousand images a
second. Here each axis of each image gets a matrix of filter weights that also crops and mirrors it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

if TYPE_CHECKING:
    import transformers

BILINEAR, BICUBIC = 2, 3  # Pillow's constants, which image processors use
# Indexed by EXIF orientation, and applied to the stored image: mirror first, then transpose.
_MIRRORS_ROWS = np.isin(np.arange(9), (3, 4, 6, 7))
_MIRRORS_COLUMNS = np.isin(np.arange(9), (2, 3, 7, 8))
_TRANSPOSES = np.arange(9) >= 5
_MAX_PROBE_ERROR = 1.0  # mean absolute difference, in 8-bit levels


class Geometry(NamedTuple):
    """Resize to `resized_edge`, then crop the central square of `output_edge` pixels."""

    resized_edge: int
    keeps_aspect_ratio: bool  # if true, `resized_edge` is the shortest edge; otherwise both edges
    output_edge: int
    resample: int


class Preprocessing(NamedTuple):
    geometry: Geometry
    scale: list[float]  # per channel, from 8-bit levels to the model's input
    offset: list[float]

    def normalize(self, images: torch.Tensor) -> torch.Tensor:
        scale, offset = torch.tensor([self.scale, self.offset], device=images.device).view(2, 1, 3, 1, 1)
        return torch.addcmul(offset, images, scale)


class ImageBatch:
    """uint8 images (3, height, width) on one device, padded to a common size."""

    def __init__(self, images: Sequence[torch.Tensor], orientations: Sequence[int]) -> None:
        self._device = images[0].device
        self._orientations = np.array(orientations)
        self._sizes = np.array([image.shape[1:] for image in images])
        # Tensor cores need multiples of 8.
        padded_height, padded_width = (-(-self._sizes.max(axis=0) // 8) * 8).tolist()
        # Rows are gathered from one flat buffer. The padding holds other pixels, whose weights are 0.
        padding = torch.zeros(padded_width, dtype=torch.uint8, device=self._device)
        flat = torch.cat([*(image.reshape(-1) for image in images), padding])
        heights, widths = torch.from_numpy(self._sizes).to(self._device).T[:, :, None, None]
        byte_counts = 3 * heights * widths
        rows = torch.arange(padded_height, device=self._device).minimum(heights - 1)
        channels = torch.arange(3, device=self._device)[:, None]
        row_starts = byte_counts.cumsum(dim=0) - byte_counts + (channels * heights + rows) * widths
        dtype = torch.float32 if self._device.type == "cpu" else torch.float16
        self._pixels = flat.unfold(0, padded_width, 1)[row_starts].to(dtype)

    def resample(self, geometry: Geometry) -> torch.Tensor:
        """Return upright images (batch, 3, output_edge, output_edge), in levels from 0 to 255."""
        resized_sizes = np.full_like(self._sizes, geometry.resized_edge)
        if geometry.keeps_aspect_ratio:
            resized_sizes = geometry.resized_edge * self._sizes // self._sizes.min(axis=1, keepdims=True)
        batch_size, _, padded_height, padded_width = self._pixels.shape
        row_weights, column_weights = (
            self._compute_weights(
                self._sizes[:, axis], resized_sizes[:, axis], mirrors[self._orientations], length, geometry
            )
            for axis, mirrors, length in (
                (0, _MIRRORS_ROWS, padded_height),
                (1, _MIRRORS_COLUMNS, padded_width),
            )
        )
        # Rounding after each pass, as Pillow does, keeps the features of smooth images closer to the CPU's.
        narrowed = (
            (self._pixels.view(batch_size, -1, padded_width) @ column_weights.mT).round_().clamp_(0, 255)
        )
        resized = (
            (row_weights[:, None] @ narrowed.view(batch_size, 3, padded_height, -1)).round_().clamp_(0, 255)
        )
        transposes = _TRANSPOSES[self._orientations]
        if not transposes.any():
            return resized
        return torch.where(
            torch.from_numpy(transposes).to(self._device).view(-1, 1, 1, 1), resized.mT, resized
        )

    def _compute_weights(
        self,
        lengths: np.ndarray,
        resized_lengths: np.ndarray,
        is_mirrored: np.ndarray,
        padded_length: int,
        geometry: Geometry,
    ) -> torch.Tensor:
        """Return Pillow's antialiasing weights for one axis, as (batch, output_edge, padded_length)."""
        steps = lengths / resized_lengths  # input pixels per output pixel
        starts = (resized_lengths - geometry.output_edge) // 2 * steps
        parameters = np.stack(
            [np.where(is_mirrored, lengths - starts, starts), np.where(is_mirrored, -steps, steps), lengths]
        )
        start, step, length = torch.from_numpy(parameters.astype(np.float32)).to(self._device)[
            :, :, None, None
        ]
        centers = start + step * (torch.arange(geometry.output_edge, device=self._device)[:, None] + 0.5)
        positions = torch.arange(padded_length, device=self._device) + 0.5
        distances = (positions - centers).abs_().div_(step.abs().clamp(min=1))
        if geometry.resample == BILINEAR:
            weights = (1 - distances).clamp_(min=0)
        else:  # Keys' cubic kernel with a = -0.5
            outer = -0.5 * (distances - 1) * (2 - distances).clamp_(min=0).square_()
            weights = torch.where(distances < 1, (1.5 * distances - 2.5) * distances.square() + 1, outer)
        weights *= positions < length
        return weights.div_(weights.sum(dim=2, keepdim=True)).to(self._pixels.dtype)


def infer_preprocessing(
    processor: transformers.BaseImageProcessor, resized_edge: int
) -> Preprocessing | None:
    """Return the steps that reproduce `processor` on a probe image, or None if it does anything else."""
    resample = getattr(processor, "resample", None)
    if resample not in (BILINEAR, BICUBIC):
        return None
    probe_shape = (3, resized_edge + 45, 2 * resized_edge + 31)
    probe = torch.from_numpy(np.random.default_rng(0).integers(64, 192, probe_shape, np.uint8))
    expected = processor(probe, return_tensors="pt")["pixel_values"]
    if expected.ndim != 4 or expected.shape[2] != expected.shape[3] or expected.shape[2] > resized_edge:
        return None
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    scale = np.broadcast_to((processor.rescale_factor if processor.do_rescale else 1) / np.array(std), 3)
    offset = np.broadcast_to(-np.array(mean) / np.array(std), 3)
    batch = ImageBatch([probe], [1])
    for keeps_aspect_ratio in (True, False):
        geometry = Geometry(resized_edge, keeps_aspect_ratio, expected.shape[2], int(resample))
        preprocessing = Preprocessing(geometry, scale.tolist(), offset.tolist())
        error = (preprocessing.normalize(batch.resample(geometry)) - expected).abs().mean()
        if error <= _MAX_PROBE_ERROR * scale.mean():
            return preprocessing
    return None
