"""An encoder backed by a transformers checkpoint. Each tower is loaded when it is first used."""

from __future__ import annotations

import json
import threading
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from streamhash.errors import InputError
from streamhash.photos.encoder import Encoder, EncoderRecord
from streamhash.photos.encoding.hub import (
    compute_weights_digest,
    download_snapshot,
    list_weight_files,
    read_preprocessing,
)

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image

    from streamhash.photos.encoding.image_tower import ImageTower
    from streamhash.photos.encoding.text_tower import TextTower


class EncoderSpec(NamedTuple):
    """Everything that a process, such as a Dask worker, needs to load the same encoder."""

    name: str  # a Hub name, or an absolute directory
    revision: str | None  # the Hub commit; None for a directory
    digest: str | None  # of a directory's weights; None for the Hub, where the commit identifies them
    device: str
    precision: str
    uses_format_1_preprocessing: bool = False


def get_pretrained_encoder(spec: EncoderSpec) -> PretrainedEncoder:
    """Return the encoder of `spec`, which stays loaded between calls."""
    directory = Path(spec.name) if spec.revision is None else download_snapshot(spec.name, spec.revision)
    list_weight_files(spec.name, directory)
    return _create_encoder(spec, directory, json.dumps(read_preprocessing(spec.name, directory)))


@lru_cache(maxsize=4)
def _create_encoder(spec: EncoderSpec, directory: Path, preprocessing_json: str) -> PretrainedEncoder:
    return PretrainedEncoder(spec, directory, json.loads(preprocessing_json))


class PretrainedEncoder(Encoder):
    def __init__(self, spec: EncoderSpec, directory: Path, preprocessing: dict[str, object]) -> None:
        from streamhash.photos.encoding.checkpoint import Checkpoint

        self.spec = spec
        self.name = spec.name
        self.revision = spec.revision
        self.preprocessing = preprocessing
        self._checkpoint = Checkpoint(spec.name, directory)
        self._load_lock = threading.Lock()
        self._image_tower: ImageTower | None = None
        self._text_tower: TextTower | None = None

    def __reduce__(self) -> tuple[object, tuple[EncoderSpec]]:
        return get_pretrained_encoder, (self.spec,)

    @cached_property
    def digest(self) -> str:  # type: ignore[override]
        weight_files = list_weight_files(self.name, self._checkpoint.directory)
        return self.spec.digest or compute_weights_digest(weight_files)

    @cached_property
    def side(self) -> int:  # type: ignore[override]
        return self.load_image_tower().shortest_edge

    def load_image_tower(self) -> ImageTower:
        from streamhash.photos.encoding.image_tower import ImageTower

        if not self._checkpoint.has_image_tower:
            raise InputError(f"The encoder {self.name} does not encode photos. Choose an image encoder.")
        with self._load_lock:
            if self._image_tower is None:
                spec = self.spec
                self._image_tower = ImageTower(
                    self._checkpoint, spec.device, spec.precision, spec.uses_format_1_preprocessing
                )
            return self._image_tower

    def prepare(self, image: Image) -> torch.Tensor:
        return self.load_image_tower().preprocess(image)

    def encode_images(self, prepared: Sequence[torch.Tensor]) -> np.ndarray:
        return self.load_image_tower().encode_prepared(prepared)

    def encode_texts(self, texts: Sequence[str]) -> np.ndarray:
        from streamhash.photos.encoding.text_tower import TextTower

        if not self._checkpoint.has_text_tower:
            return super().encode_texts(texts)
        with self._load_lock:
            if self._text_tower is None:
                spec = self.spec
                self._text_tower = TextTower(self._checkpoint, spec.device, spec.uses_format_1_preprocessing)
        return self._text_tower.encode(texts)

    def record(self) -> EncoderRecord:
        record = super().record()
        record["preprocessing"] = self.preprocessing
        record["encodes_text"] = self._checkpoint.has_text_tower
        return record
