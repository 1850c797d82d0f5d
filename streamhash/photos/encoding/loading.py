"""Load an encoder by name, or the one that an index records."""

from __future__ import annotations

import os
import re
from pathlib import Path

from streamhash.errors import InputError, import_extra
from streamhash.photos.encoder import DEFAULT_ENCODER, Encoder, EncoderChoice, EncoderRecord
from streamhash.photos.encoding.hub import (
    compute_weights_digest,
    download_snapshot,
    find_local_directory,
    list_weight_files,
)
from streamhash.photos.encoding.pretrained import EncoderSpec, PretrainedEncoder, get_pretrained_encoder

_PRECISIONS = ("auto", "float32", "bfloat16", "float16", "int8")
_DEVICE_PATTERN = re.compile(r"auto|cpu|mps|cuda(:\d+)?")


def load_encoder(
    encoder: EncoderChoice = DEFAULT_ENCODER, *, device: str = "auto", precision: str = "auto"
) -> Encoder:
    """Load an encoder from a directory, or from the Hugging Face Hub by `NAME` or `NAME@REVISION`.

    `device` is "auto", "cpu", "cuda", "cuda:N" or "mps". `precision` applies to images and is "auto",
    "float32", "bfloat16", "float16" or "int8". "auto" selects the fastest that is available.
    """
    device = validate_device(device)
    if precision not in _PRECISIONS:
        raise InputError(f"precision must be one of {', '.join(_PRECISIONS)}, got {precision!r}.")
    if isinstance(encoder, PretrainedEncoder):
        spec = encoder.spec._replace(
            device=encoder.spec.device if device == "auto" else device,
            precision=encoder.spec.precision if precision == "auto" else precision,
        )
        return encoder if spec == encoder.spec else get_pretrained_encoder(spec)
    if isinstance(encoder, Encoder):
        return encoder
    if not isinstance(encoder, str | os.PathLike):
        raise InputError(f"encoder must be a name, a directory or an Encoder, got {type(encoder).__name__}.")
    import_extra("torch", "images")  # fail before a download that could not be used
    if directory := find_local_directory(encoder):
        digest = compute_weights_digest(list_weight_files(str(directory), directory))
        return get_pretrained_encoder(EncoderSpec(str(directory), None, digest, device, precision))
    name, _, revision = os.fspath(encoder).partition("@")
    commit = download_snapshot(name, revision or None).name
    return get_pretrained_encoder(EncoderSpec(name, commit, None, device, precision))


def validate_device(device: object) -> str:
    """Return the name of `device`, which may be a `torch.device`."""
    if not _DEVICE_PATTERN.fullmatch(name := str(device).lower()):
        raise InputError(f"device must be auto, cpu, cuda, cuda:N or mps, got {device!r}.")
    return name


def load_recorded_encoder(
    record: EncoderRecord, choice: EncoderChoice | None, index_path: Path, device: str = "auto"
) -> Encoder:
    """Load the encoder that an index was built with. `choice` may relocate it, but not replace it."""
    check_encoder_name(record, choice, index_path)
    if choice is None and record["digest"] is None:
        raise InputError(
            f"{index_path} was built with your own encoder {record['name']}. Pass it as `encoder`."
        )
    if record["revision"] and choice in (None, record["name"]):
        choice = f"{record['name']}@{record['revision']}"
    encoder = load_encoder(record["name"] if choice is None else choice, device=device)
    # Equal commits imply equal weights, which saves a text query from reading the image tower.
    is_same_commit = encoder.revision is not None and encoder.revision == record["revision"]
    if not is_same_commit and encoder.digest != record["digest"]:
        raise _create_mismatch_error(record, f"{encoder.name}, whose weights differ", index_path)
    if not isinstance(encoder, PretrainedEncoder):
        return encoder
    if "preprocessing" not in record:
        return get_pretrained_encoder(encoder.spec._replace(uses_format_1_preprocessing=True))
    for file_name, settings in (record["preprocessing"] | encoder.preprocessing).items():
        if file_name not in encoder.preprocessing or settings != record["preprocessing"].get(file_name):
            raise _create_mismatch_error(record, f"{encoder.name}, whose {file_name} differs", index_path)
    return encoder


def check_encoder_name(record: EncoderRecord, choice: EncoderChoice | None, index_path: Path) -> None:
    """Refuse a different encoder without loading it. A directory may be a copy, so its weights decide."""
    if choice is None:
        return
    directory = None if isinstance(choice, Encoder) else find_local_directory(choice)
    if isinstance(choice, Encoder):
        name = choice.name
    else:
        name = str(directory) if directory else os.fspath(choice).partition("@")[0]
    if name == record["name"]:
        return
    digest = choice.digest if isinstance(choice, Encoder) else None
    if directory:
        digest = compute_weights_digest(list_weight_files(name, directory))
    if digest is None or digest != record["digest"]:
        raise _create_mismatch_error(record, name, index_path)


def _create_mismatch_error(record: EncoderRecord, other_name: str, index_path: Path) -> InputError:
    return InputError(
        f"{index_path} was built with the encoder {record['name']}, not with {other_name}. "
        "Their features are not comparable: use the recorded encoder, or build a new index."
    )
