"""Encode images with a transformers model, on a selected device and at a selected precision."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch

from streamhash.errors import InputError, StreamhashError
from streamhash.photos.encoding.checkpoint import Checkpoint, select_device
from streamhash.photos.encoding.resampling import Preprocessing, infer_preprocessing

if TYPE_CHECKING:
    from PIL.Image import Image

# The architectures whose int8 features were measured against float32.
_INT8_MODEL_TYPES = ("clip", "siglip", "dinov2", "vit")
# Model type -> path of its transformer layers, for models whose output depends only on the class token.
_CLASS_TOKEN_LAYERS = {"clip": "vision_model.encoder.layers", "dinov2": "encoder.layer"}
_CONVNEXT_MIN_UNCROPPED_EDGE = 384
# Decoding at this multiple of the model's resolution keeps reduced-size decoding out of the features.
_DECODING_MARGIN = 1.5


class ImageTower:
    def __init__(
        self, checkpoint: Checkpoint, device_name: str, precision: str, uses_format_1_preprocessing: bool
    ) -> None:
        self.device = select_device(device_name)
        self.uses_format_1_preprocessing = uses_format_1_preprocessing
        self._is_joint = checkpoint.is_joint
        self._processor = checkpoint.load_image_processor()
        with checkpoint.report_errors():
            size = dict(self._processor.size)
            self._resized_edge = size.get("shortest_edge") or max(size["height"], size["width"])
        # Format 1 downscaled to `size` before the processor, even where that enlarges the image again.
        self.shortest_edge = self._resized_edge
        crop_fraction = getattr(self._processor, "crop_pct", None)
        if crop_fraction and self._resized_edge < _CONVNEXT_MIN_UNCROPPED_EDGE:
            self._resized_edge = int(self._resized_edge / crop_fraction)
        if not uses_format_1_preprocessing:
            self.shortest_edge = int(_DECODING_MARGIN * self._resized_edge)

        model_type = checkpoint.config.model_type
        self.precision = _select_precision(precision, self.device, model_type)
        self.dtype = torch.float32 if self.precision == "int8" else getattr(torch, self.precision)
        model, self._has_pooler = checkpoint.load_model("vision")
        self._model = model.to(self.device, self.dtype)
        if model_type in _CLASS_TOKEN_LAYERS:
            _skip_patch_tokens(model.get_submodule(_CLASS_TOKEN_LAYERS[model_type])[-1])
        if self.precision == "int8":
            from streamhash.photos.encoding.int8_layers import convert_to_int8

            convert_to_int8(model.vision_model if self._is_joint else model)
        self.max_batch_size = 1 << 16

    @cached_property
    def preprocessing(self) -> Preprocessing | None:
        """The image processor's steps for running them on the device, or None if they are not known."""
        if self.uses_format_1_preprocessing:
            return None
        return infer_preprocessing(self._processor, self._resized_edge)

    def preprocess(self, image: Image) -> torch.Tensor:
        return self._processor(image, return_tensors="pt")["pixel_values"][0]

    def encode_prepared(self, prepared: Sequence[torch.Tensor]) -> np.ndarray:
        batches = self.run_with_backoff(lambda items: self.encode_pixels(torch.stack(list(items))), prepared)
        return np.concatenate(batches)

    @torch.inference_mode()
    def encode_pixels(self, pixel_values: torch.Tensor) -> np.ndarray:
        """Return float32 features of normalized images (batch, 3, height, width)."""
        forward = self._model.get_image_features if self._is_joint else self._model
        output = forward(pixel_values=pixel_values.to(self.device, self.dtype))
        pooled = output.get("pooler_output") if self._has_pooler else None
        features = output.last_hidden_state[:, 0] if pooled is None else pooled
        return features.flatten(1).float().cpu().numpy()

    def run_with_backoff[Item, Result](
        self, function: Callable[[Sequence[Item]], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Call `function` on slices of `items`. Running out of device memory halves the slices for good."""
        results = []
        start = 0
        while batch := items[start : start + self.max_batch_size]:
            try:
                results.append(function(batch))
                start += len(batch)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if len(batch) == 1:
                    raise StreamhashError(
                        f"{self.device} ran out of memory on one image. Free it, or use device='cpu'."
                    ) from error
                self.max_batch_size = min(self.max_batch_size, len(batch) // 2)
        return results


def is_out_of_memory(error: RuntimeError) -> bool:
    """MPS and CUDA libraries raise a plain RuntimeError instead of `torch.OutOfMemoryError`."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def _select_precision(requested: str, device: torch.device, model_type: str) -> str:
    if requested == "int8" and (device.type != "cpu" or model_type not in _INT8_MODEL_TYPES):
        raise InputError(
            f"precision='int8' needs a CPU and a model of type {', '.join(_INT8_MODEL_TYPES)}, "
            f"got {device} and {model_type}."
        )
    if requested != "auto":
        return requested
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    if device.type == "mps":
        return "float16"
    from streamhash.kernels.intrinsics import has_cpu_feature

    if has_cpu_feature("avx512bf16"):
        return "bfloat16"
    return "int8" if has_cpu_feature("avx2") and model_type in _INT8_MODEL_TYPES else "float32"


def _skip_patch_tokens(last_layer: torch.nn.Module) -> None:
    """Compute only the class token in the last MLP and int8 attention, which saves 6% of the model.

    The residual addition broadcasts the result, so the patch tokens of the last layer become invalid.
    """
    last_layer.mlp.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :1])
    for module in last_layer.modules():
        module.needs_only_class_token = True
