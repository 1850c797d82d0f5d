"""Load the parts of a transformers checkpoint, without running its code or unpickling anything."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from streamhash.errors import InputError, import_extra

if TYPE_CHECKING:
    import torch
    import transformers
else:
    torch = import_extra("torch", "images")
    transformers = import_extra("transformers", "images")

_SAFE_OPTIONS = {"local_files_only": True, "trust_remote_code": False}


class Checkpoint:
    """An image encoder, a sentence encoder, or a joint model with both towers."""

    def __init__(self, name: str, directory: Path) -> None:
        self.name = name
        self.directory = directory
        with self.report_errors():
            self.config = transformers.AutoConfig.from_pretrained(directory, **_SAFE_OPTIONS)
            model_class = transformers.MODEL_MAPPING[type(self.config)]
        methods = ("get_image_features", "get_text_features")
        self.is_joint = all(hasattr(model_class, method) for method in methods)
        takes_pixels = getattr(model_class, "main_input_name", None) == "pixel_values"
        self.has_image_tower = self.is_joint or takes_pixels
        self.has_text_tower = self.is_joint or not takes_pixels

    def load_model(self, tower: Literal["vision", "text"]) -> tuple[transformers.PreTrainedModel, bool]:
        """Return the float32 model with only `tower`, and whether its pooler has trained weights."""
        config = copy.deepcopy(self.config)
        unused_tower = "text" if tower == "vision" else "vision"
        unused_config = getattr(config, f"{unused_tower}_config", None)
        if unused_config is not None and self.is_joint and hasattr(unused_config, "num_hidden_layers"):
            unused_config.num_hidden_layers = 0
        if hasattr(config, "mask_ratio"):
            config.mask_ratio = 0.0  # ViT-MAE drops random patches even in evaluation mode
        with self.report_errors():
            model, loading_info = transformers.AutoModel.from_pretrained(
                self.directory,
                config=config,
                use_safetensors=True,
                dtype=torch.float32,
                output_loading_info=True,
                **_SAFE_OPTIONS,
            )
            # transformers initializes missing weights at random, so features would differ between runs.
            missing_keys = sorted(loading_info["missing_keys"])
            if required_keys := [key for key in missing_keys if not key.startswith("pooler.")]:
                raise ValueError(f"its weights lack {required_keys[0]}.")
        if self.is_joint:
            setattr(model, f"{unused_tower}_model", None)
        return model.eval().requires_grad_(False), not missing_keys

    def load_image_processor(self) -> transformers.BaseImageProcessor:
        with self.report_errors():
            return transformers.AutoImageProcessor.from_pretrained(self.directory, **_SAFE_OPTIONS)

    def load_tokenizer(self) -> transformers.PreTrainedTokenizerBase:
        with self.report_errors():
            return transformers.AutoTokenizer.from_pretrained(self.directory, **_SAFE_OPTIONS)

    @contextmanager
    def report_errors(self) -> Iterator[None]:
        """Convert failures to InputError, and silence transformers' progress bars and weight reports."""
        logging = transformers.utils.logging
        verbosity = logging.get_verbosity()
        had_progress_bars = logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # an invalid file can raise any exception type inside transformers
            raise InputError(
                f"The encoder {self.name} could not be loaded: {' '.join(str(error).split())} "
                "Choose a transformers model that needs no code of its own."
            ) from error
        finally:
            logging.set_verbosity(verbosity)
            if had_progress_bars:
                logging.enable_progress_bar()


def select_device(name: str) -> torch.device:
    """Resolve "auto" to CUDA, MPS or the CPU, in that order, and check that any other device exists."""
    gpu_count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "auto":
        name = "cuda" if gpu_count else "mps" if torch.backends.mps.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) < gpu_count:
        return device if device.index is not None else torch.device("cuda", _select_gpu_index(gpu_count))
    if device.type == "cpu" or (device.type == "mps" and torch.backends.mps.is_available()):
        return device
    raise InputError(f"device {name!r} is not available: torch sees {gpu_count} CUDA devices. Use 'auto'.")


def _select_gpu_index(gpu_count: int) -> int:
    """Give the numbered workers of a Dask `LocalCluster` one GPU each, in rotation."""
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):  # this thread belongs to no worker
            if isinstance(worker_name := distributed.get_worker().name, int):
                return worker_name % gpu_count
    return torch.cuda.current_device()
