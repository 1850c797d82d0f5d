"""Replace the layers of a float32 vision transformer by the CPU kernels of `kernels.encoder`."""

from __future__ import annotations

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from streamhash.kernels.encoder.attention import (
    LANE_COUNT,
    apply_gelu,
    compute_attention,
    is_supported_head_size,
)
from streamhash.kernels.encoder.int8_matmul import QuantizedWeights, is_supported_shape

_ATTENTION_NAME = "streamhash"
# Activation class -> (linear, cubic) of `apply_gelu`. The tanh form is within 0.0005 of the exact GELU.
_TANH_COEFFICIENTS = (1.5957691, 0.0713548)
_GELU_COEFFICIENTS = {
    "GELUActivation": _TANH_COEFFICIENTS,
    "GELUTanh": _TANH_COEFFICIENTS,
    "QuickGELUActivation": (1.702, 0.0),
}


def convert_to_int8(model: transformers.PreTrainedModel) -> None:
    for name, module in list(model.named_modules()):
        # Subclasses are left alone: `MultiheadAttention` reads the weights of its projection directly.
        if type(module) is torch.nn.Linear and is_supported_shape(*module.weight.shape):
            model.set_submodule(name, _Int8Linear(module))
        elif _is_patch_embedding(module):
            model.set_submodule(name, _PatchEmbedding(module))
        elif coefficients := _GELU_COEFFICIENTS.get(type(module).__name__):
            model.set_submodule(name, _InPlaceGelu(module, coefficients))
    if model.config._attn_implementation == "sdpa":
        transformers.AttentionInterface.register(_ATTENTION_NAME, _run_attention)
        model.config._attn_implementation = _ATTENTION_NAME


class _Int8Linear(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        bias = torch.zeros(linear.out_features) if linear.bias is None else linear.bias.clone()
        self._weights = QuantizedWeights(linear.weight.contiguous().numpy(), bias.numpy())

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs = self._weights.multiply(inputs.reshape(-1, inputs.shape[-1]).contiguous().numpy())
        return torch.from_numpy(outputs).view(*inputs.shape[:-1], -1)


class _PatchEmbedding(torch.nn.Module):
    """A convolution over disjoint patches as one float32 matrix product, which is twice as fast."""

    def __init__(self, convolution: torch.nn.Conv2d) -> None:
        super().__init__()
        self.weight = convolution.weight
        self.bias = convolution.bias

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        _, _, height, width = self.weight.shape
        patches = images.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5)
        outputs = torch.nn.functional.linear(patches.flatten(3), self.weight.flatten(1), self.bias)
        return outputs.permute(0, 3, 1, 2)


def _is_patch_embedding(module: torch.nn.Module) -> bool:
    if type(module) is not torch.nn.Conv2d or module.padding not in ("valid", (0, 0)):
        return False
    return module.stride == module.kernel_size and module.groups == 1 and module.dilation == (1, 1)


class _InPlaceGelu(torch.nn.Module):
    """Overwrites its input, which in a transformer's MLP has no other reader."""

    def __init__(self, fallback: torch.nn.Module, coefficients: tuple[float, float]) -> None:
        super().__init__()
        self._fallback = fallback
        self._coefficients = coefficients

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if inputs.numel() % LANE_COUNT or not inputs.is_contiguous():
            return self._fallback(inputs)
        apply_gelu(inputs.view(-1).numpy(), *self._coefficients)
        return inputs


def _run_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    **options: object,
) -> tuple[torch.Tensor, None]:
    """A transformers attention function. Inputs are (batch, heads, tokens, head size)."""
    _, _, token_count, head_size = query.shape
    if attention_mask is not None or not is_supported_head_size(head_size) or key.shape != query.shape:
        return sdpa_attention_forward(module, query, key, value, attention_mask, scaling=scaling, **options)
    queries, keys, values = (tensor.transpose(1, 2).contiguous().numpy() for tensor in (query, key, value))
    query_count = 1 if getattr(module, "needs_only_class_token", False) else token_count
    outputs = compute_attention(queries, keys, values, scaling or head_size**-0.5, query_count)
    return torch.from_numpy(outputs), None
