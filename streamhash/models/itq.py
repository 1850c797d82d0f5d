"""The ITQ encoder: each bit is the sign of one projection of the centered vector."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from streamhash.core.labels import Labels
from streamhash.core.metric import Metric
from streamhash.models import schema
from streamhash.models.base import Model, ViewBatch

_RELATIVE_TOLERANCE = np.float32(2.0**-20)  # well above the error of a float32 product of unit vectors
_MIN_NORM = np.float32(1e-17)  # the square of a smaller norm underflows in float32


@dataclass(eq=False, repr=False)
class ItqModel(Model):
    method = schema.ITQ

    view: str
    metric: Metric
    mean: np.ndarray
    rms_radius: float
    projection: np.ndarray  # float32 (dimension, bits); no column has a norm above 1

    def __post_init__(self) -> None:
        self.metric = Metric(self.metric)
        self.view_dimensions = {self.view: len(self.mean)}
        self.bits = self.projection.shape[1]

    def encode_batch(self, batch: ViewBatch, labels: Labels | None = None) -> np.ndarray:
        centered = self.metric.normalize(self.compute_query_vectors(batch)) - self.mean
        projected = centered @ self.projection
        norms = np.maximum(np.sqrt(np.einsum("ij,ij->i", centered, centered)), _MIN_NORM)
        tolerances = _RELATIVE_TOLERANCE * norms[:, None]
        codes = np.packbits(projected > tolerances, axis=1)
        # BLAS rounds differently for each batch shape. Recomputing the projections near zero in float64
        # makes a row's code independent of its batch.
        is_ambiguous = codes != np.packbits(projected > -tolerances, axis=1)
        if is_ambiguous.any():
            row_indices = np.unique(np.flatnonzero(is_ambiguous) // is_ambiguous.shape[1])
            precise = centered[row_indices].astype(np.float64) @ self.projection
            codes[row_indices] = np.packbits(precise > 0, axis=1)
        return codes

    def to_state(self) -> schema.State:
        return schema.encode_fields(self, schema.ITQ_FIELDS)

    @classmethod
    def from_state(cls, state: schema.State) -> Self:
        return cls(**schema.decode_fields(state, schema.ITQ_FIELDS))
