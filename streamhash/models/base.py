"""Model: the interface that ITQ, KSpH and MESH implement."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from streamhash.core.labels import Labels
from streamhash.core.metric import Metric
from streamhash.core.source import Source, convert_to_float32
from streamhash.io import disk
from streamhash.models.inputs import open_model_views, open_row_labels
from streamhash.models.schema import State, check_replaceable, write_model
from streamhash.runtime.executor import Client, map_blocks, use_client
from streamhash.runtime.memory import get_block_row_count, split_range

if TYPE_CHECKING:
    from streamhash.models.inputs import Features, LabelInput

type ViewBatch = Mapping[str, np.ndarray]  # view name -> (row_count, dimension), in any stored dtype


def read_view_batch(views: Mapping[str, Source], row_range: tuple[int, int]) -> ViewBatch:
    """Read the same rows of every view, as float32."""
    return {view: source.read(*row_range) for view, source in views.items()}


class Model(ABC):
    """A fitted hash function. It is immutable and safe to share between threads."""

    method: ClassVar[str]
    derives_vectors: ClassVar[bool] = False  # if False, an index stores and searches the input rows
    has_query_weights: ClassVar[bool] = False
    bits: int
    metric: Metric
    view_dimensions: dict[str, int]
    mean: np.ndarray  # float32 mean of the training vectors, after normalization under cosine
    rms_radius: float  # their root-mean-square distance from the mean

    @abstractmethod
    def encode_batch(self, batch: ViewBatch, labels: Labels | None = None) -> np.ndarray:
        """Return packed codes, uint8 (row_count, ceil(bits / 8))."""

    @abstractmethod
    def to_state(self) -> State:
        """Return the arrays and JSON values to save, under the names in `schema`."""

    @classmethod
    @abstractmethod
    def from_state(cls, state: State) -> Self: ...

    @property
    def vector_dimension(self) -> int:
        """The dimension of the vectors that an index stores."""
        return len(self.mean)

    @property
    def batch_size(self) -> int:
        """The row count at which a batch and its temporaries fit in one block of the memory budget."""
        return get_block_row_count(max(sum(self.view_dimensions.values()), self.bits))

    def encode_with_vectors(
        self, batch: ViewBatch, labels: Labels | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the codes and the vectors to store. Unless `derives_vectors`, those are the input array."""
        (vectors,) = batch.values()
        return self.encode_batch(batch, labels), vectors

    def compute_query_vectors(self, batch: ViewBatch) -> np.ndarray:
        """Return the float32 vectors to compare with the stored ones under `metric`."""
        (vectors,) = batch.values()
        return convert_to_float32(vectors)

    def compute_query_weights(self, batch: ViewBatch) -> np.ndarray | None:
        """Return float32 (row_count, bits) for ranking by code, or None to rank by Hamming distance.

        A stored 0/1 code x is at distance `1 - compute_code_scales()[popcount(x)] * (weights @ x)`.
        """
        return None

    def compute_code_scales(self) -> np.ndarray:
        """Return float32 (bits + 1,): the score factor for each popcount."""
        return np.ones(self.bits + 1, np.float32)

    def open_views(self, features: Features) -> dict[str, Source]:
        """Open `features` under this model's view names, and check their dimensions."""
        return open_model_views(features, self.view_dimensions)

    def encode(
        self, features: Features, labels: LabelInput | None = None, *, client: Client | None = None
    ) -> np.ndarray:
        """Return the codes of `features`: uint8 (row_count, ceil(bits / 8)), in `numpy.packbits` order."""
        with use_client(client):
            views = self.open_views(features)
            row_count = next(iter(views.values())).row_count
            row_labels = None if labels is None else open_row_labels(labels, row_count)
            row_ranges = split_range(row_count, self.batch_size)
            batches = map_blocks(partial(self._encode_range, views, row_labels), row_ranges, label="Encoding")
            codes = np.empty((row_count, (self.bits + 7) // 8), np.uint8)
            for (start, stop), batch_codes in zip(row_ranges, batches, strict=True):
                codes[start:stop] = batch_codes
            return codes

    def _encode_range(
        self, views: dict[str, Source], labels: Labels | None, row_range: tuple[int, int]
    ) -> np.ndarray:
        batch_labels = None if labels is None else labels.slice_rows(*row_range)
        return self.encode_batch(read_view_batch(views, row_range), batch_labels)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save as arrays and JSON in one file, atomically. Only a model file is replaced."""
        path = Path(path).expanduser()
        check_replaceable(path)
        with disk.write_atomically(path) as temporary_path:
            write_model(self, temporary_path)

    def __repr__(self) -> str:
        return f"<{self.method} model: {self.bits} bits, {self.metric}, views {self.view_dimensions}>"
