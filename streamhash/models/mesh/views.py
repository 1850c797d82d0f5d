"""The per-view components of a MESH model: a feature map, a regression and a PCA embedding."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from streamhash.models import schema
from streamhash.models.anchors import AnchorKernel, apply_transform


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """An elementwise transform, a shift and a scale, then an anchor kernel unless the map is linear."""

    transform: str
    origin: np.ndarray  # float32 (dimension,)
    scales: np.ndarray  # float32 (dimension,)
    kernel: AnchorKernel | None = None

    def preprocess_vectors(self, vectors: np.ndarray) -> np.ndarray:
        centered = apply_transform(vectors, self.transform) - self.origin
        centered *= self.scales
        return centered

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        preprocessed = self.preprocess_vectors(vectors)
        return preprocessed if self.kernel is None else self.kernel(preprocessed)

    def __len__(self) -> int:
        return len(self.origin if self.kernel is None else self.kernel)


@dataclass(frozen=True, eq=False)
class PcaEmbedding:
    """The leading principal components of a view, mapped onto a small cap of the unit sphere.

    On the cap, the inner product of two rows is bounded and decreases with their squared distance.
    """

    mean: np.ndarray  # float32 (dimension,)
    axes: np.ndarray  # float32 (dimension, component_count), scaled so that rows map near the pole

    def compute_components(self, vectors: np.ndarray) -> np.ndarray:
        return (vectors - self.mean) @ self.axes

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        """Return unit vectors (row_count, component_count + 1), by inverse stereographic projection."""
        components = self.compute_components(vectors)
        factors = 2 / (1 + np.einsum("ij,ij->i", components, components))[:, None]
        return np.hstack([components * factors, factors - 1])

    def __len__(self) -> int:
        return self.axes.shape[1] + 1


@dataclass(frozen=True, eq=False)
class ViewModel:
    """One ridge regression (Eq. 20) with three consecutive groups of outputs.

    They are the class scores; the latent values, which are either the code's residual after the class
    codewords or the manifold coordinates; and the PCA embedding in each of the other views.
    """

    feature_map: FeatureMap
    pca_embedding: PcaEmbedding
    weights: np.ndarray  # float32 (feature_count, output_count)
    intercept: np.ndarray  # float32 (output_count,)
    ridge: float
    inverse_temperature: float  # converts class scores to logits

    def predict_outputs(self, vectors: np.ndarray, output_count: int | None = None) -> np.ndarray:
        """Return the first `output_count` outputs, or all of them."""
        outputs = self.feature_map(vectors) @ self.weights[:, :output_count]
        outputs += self.intercept[:output_count]
        return outputs

    def to_state(self, prefix: str = "") -> schema.State:
        return (
            schema.encode_fields(self, schema.MESH_VIEW_FIELDS, prefix)
            | schema.encode_fields(self.feature_map, schema.MESH_FEATURE_MAP_FIELDS, prefix)
            | schema.encode_fields(self.pca_embedding, schema.MESH_PCA_FIELDS, prefix)
            | schema.encode_fields(self.feature_map.kernel, schema.KERNEL_FIELDS, prefix)
        )

    @classmethod
    def from_state(cls, state: schema.State, prefix: str = "") -> Self:
        kernel_fields = schema.decode_fields(state, schema.KERNEL_FIELDS, prefix)
        feature_map = FeatureMap(
            **schema.decode_fields(state, schema.MESH_FEATURE_MAP_FIELDS, prefix),
            kernel=AnchorKernel(**kernel_fields) if kernel_fields else None,
        )
        pca_embedding = PcaEmbedding(**schema.decode_fields(state, schema.MESH_PCA_FIELDS, prefix))
        return cls(feature_map, pca_embedding, **schema.decode_fields(state, schema.MESH_VIEW_FIELDS, prefix))
