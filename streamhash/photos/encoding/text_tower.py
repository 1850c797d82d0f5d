"""Encode text with a joint model's text tower or a sentence-transformers checkpoint."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from streamhash.photos.encoding.checkpoint import Checkpoint, select_device

type Layer = Callable[[torch.Tensor], torch.Tensor]

_FORMAT_1_MAX_TOKENS = 256
# sentence-transformers' flags before version 5.4, in the order in which it concatenates the results.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = {name: getattr(torch.nn, name) for name in ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid")}


class TextTower:
    """Always runs in float32: queries are few, and their error affects every result."""

    def __init__(self, checkpoint: Checkpoint, device_name: str, uses_format_1_preprocessing: bool) -> None:
        self._device = select_device(device_name)
        self._model = checkpoint.load_model("text")[0].to(self._device)
        self._tokenizer = checkpoint.load_tokenizer()
        self._lock = threading.Lock()  # a tokenizer changes its own padding settings in each call
        self._is_joint = checkpoint.is_joint
        # SigLIP pools its last position, so it needs the padding that it was trained with. CLIP is causal.
        has_fixed_length = self._is_joint and checkpoint.config.model_type != "clip"
        self._padding = "max_length" if has_fixed_length else "longest"
        self._pooling_modes = ["mean"]
        self._layers: list[Layer] = []
        self._prompt = ""
        self._lowercase = False
        with checkpoint.report_errors():
            position_count = checkpoint.config.get_text_config().max_position_embeddings
            if uses_format_1_preprocessing:
                self._max_tokens = min(_FORMAT_1_MAX_TOKENS, position_count)
                if _read_json(checkpoint.directory / "1_Pooling/config.json").get("pooling_mode_cls_token"):
                    self._pooling_modes = ["cls"]
            else:
                self._max_tokens = min(self._tokenizer.model_max_length, position_count)
                if not self._is_joint:
                    self._load_sentence_modules(checkpoint.directory)

    @torch.inference_mode()
    def encode(self, texts: Sequence[str]) -> np.ndarray:
        # File names can contain lone surrogates, which tokenizers reject.
        texts = [self._prompt + text.encode(errors="replace").decode() for text in texts]
        with self._lock:
            tokens = self._tokenizer(
                [text.lower() for text in texts] if self._lowercase else texts,
                padding=self._padding,
                truncation=True,
                max_length=self._max_tokens,
                return_tensors="pt",
            ).to(self._device)
            if self._is_joint:
                return self._model.get_text_features(**tokens).pooler_output.cpu().numpy()
            states = self._model(**tokens).last_hidden_state
            mask = tokens["attention_mask"]
            features = torch.cat([_pool_tokens(states, mask, mode) for mode in self._pooling_modes], dim=1)
            for layer in self._layers:
                features = layer(features)
            return features.cpu().numpy()

    def _load_sentence_modules(self, directory: Path) -> None:
        """Apply sentence-transformers' configuration files, where the checkpoint has them."""
        settings = _read_json(directory / "sentence_bert_config.json")
        self._max_tokens = settings.get("max_seq_length") or self._max_tokens
        self._lowercase = settings.get("do_lower_case", False)
        prompts = _read_json(directory / "config_sentence_transformers.json")
        self._prompt = prompts.get("prompts", {}).get(prompts.get("default_prompt_name"), "")
        modules = _read_json(directory / "modules.json") or [{"type": "Pooling", "path": "1_Pooling"}]
        for module in modules:
            module_type = module["type"].rpartition(".")[2]
            if module_type == "Pooling":
                config = _read_json(directory / module["path"] / "config.json")
                if self._prompt and not config.get("include_prompt", True):
                    raise ValueError("pooling that excludes the default prompt is not supported.")
                self._pooling_modes = _parse_pooling_modes(config)
            elif module_type == "Dense":
                self._layers.append(_load_dense_layer(directory / module["path"], self._device))
            elif module_type == "Normalize":
                self._layers.append(torch.nn.functional.normalize)
            elif module_type not in ("Transformer", "Dropout"):
                raise ValueError(f"its sentence-transformers module {module_type} is not supported.")


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _parse_pooling_modes(config: dict[str, Any]) -> list[str]:
    modes = config.get("pooling_mode") or [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if unknown_modes := set(modes) - set(_POOLING_FLAGS.values()):
        raise ValueError(f"its pooling mode {unknown_modes.pop()!r} is not supported.")
    return modes


def _load_dense_layer(directory: Path, device: torch.device) -> Layer:
    config = _read_json(directory / "config.json")
    activation_name = config.get("activation_function", "Tanh").rpartition(".")[2]
    if activation_name not in _ACTIVATIONS or config.get("use_residual"):
        raise ValueError(f"{directory.name} has a residual or an activation that is not supported.")
    activation = _ACTIVATIONS[activation_name]()
    tensors = {
        name: value.float().to(device) for name, value in load_file(directory / "model.safetensors").items()
    }
    weight, bias = tensors["linear.weight"], tensors.get("linear.bias")
    return lambda features: activation(torch.nn.functional.linear(features, weight, bias))


def _pool_tokens(states: torch.Tensor, mask: torch.Tensor, mode: str) -> torch.Tensor:
    """Reduce states (batch, tokens, dimension) over the tokens where `mask` (batch, tokens) is 1."""
    ranks = mask.cumsum(dim=1) * mask  # 1 for the first token, whichever side is padded; 0 for padding
    token_counts = mask.sum(dim=1, keepdim=True)
    match mode:
        case "max":
            return states.masked_fill(mask[:, :, None] == 0, -torch.inf).amax(dim=1)
        case "cls":
            weights = ranks == 1
        case "lasttoken":
            weights = ranks == token_counts
        case "weightedmean":
            weights = ranks / ranks.sum(dim=1, keepdim=True)
        case "mean_sqrt_len_tokens":
            weights = mask / token_counts.sqrt()
        case _:
            weights = mask / token_counts
    return (states * weights[:, :, None]).sum(dim=1)
