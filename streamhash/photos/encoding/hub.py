"""The files of a pretrained encoder, in a local directory or the Hugging Face cache."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path

from xxhash import xxh3_64

from streamhash.errors import InputError, import_extra

# Other weight formats are pickles, and a repository's Python files are never run.
_DOWNLOAD_PATTERNS = [
    *("*.json", "*.txt", "*.model"),
    *("model.safetensors", "model-*-of-*.safetensors", "*_Dense/model.safetensors"),
]
_PREPROCESSING_PATTERNS = (
    *("preprocessor_config.json", "processor_config.json"),
    *("modules.json", "sentence_bert_config.json", "*_Pooling/config.json", "*_Dense/config.json"),
)


def find_local_directory(name: str | os.PathLike[str]) -> Path | None:
    """Return the directory that `name` refers to, or None if it is a Hub name."""
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return Path(os.path.abspath(path))
    if not isinstance(name, str) or path.startswith((os.sep, ".")):
        raise InputError(f"There is no encoder directory at {path}. Pass the directory of its config.json.")
    return None


def download_snapshot(name: str, revision: str | None) -> Path:
    """Return the cache directory of a Hub model. Its base name is the commit hash."""
    hub = import_extra("huggingface_hub", "images")
    try:
        # A commit is immutable, so a cached one needs no network.
        cached = Path(str(hub.try_to_load_from_cache(name, "config.json", revision=revision))).parent
        if cached.name == revision and any(cached.glob("model*.safetensors")):
            return cached
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=_DOWNLOAD_PATTERNS))
    except Exception as error:  # the Hub client's errors have no common base class
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"The encoder {name} is not a directory, and downloading it from the Hugging Face Hub failed "
            f"({cause}). Check the name and the network connection."
        ) from error


def list_weight_files(name: str, directory: Path) -> list[Path]:
    if paths := sorted(directory.glob("model*.safetensors")):
        return paths
    raise InputError(
        f"The encoder {name} has no model.safetensors. Pickled weights can run code, so they are never "
        "loaded. Choose an encoder, or a NAME@REVISION of it, that has safetensors."
    )


def compute_weights_digest(paths: list[Path]) -> str:
    digest = xxh3_64()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def read_preprocessing(name: str, directory: Path) -> dict[str, object]:
    """Return the settings, other than the main weights, that determine the features, by file name."""
    settings: dict[str, object] = {}
    for path in sorted(path for pattern in _PREPROCESSING_PATTERNS for path in directory.glob(pattern)):
        try:
            settings[path.relative_to(directory).as_posix()] = json.loads(path.read_bytes())
        except ValueError as error:
            raise InputError(f"The encoder {name} has invalid JSON in {path}: {error}.") from error
    for path in sorted(directory.glob("*_Dense/model.safetensors")):
        settings[path.relative_to(directory).as_posix()] = compute_weights_digest([path])
    return settings
