"""The encoder of a MESH model that was fitted with few labels.

Class probabilities are then unreliable, but rows that are close on the graph still tend to share a class.
So a code combines the probabilities with the row's coordinates in a Laplacian eigenmap.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streamhash.core.metric import normalize_vectors
from streamhash.models.mesh.quantization import MAX_REFINED_BITS, compute_signs, quantize_codes

_PROBABILITY_EXPONENT = np.float32(0.7)  # below 1, so that the less likely classes also change some bits
_NULL_SPACE_PENALTY = np.float32(0.1)


def join_features(probabilities: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """Return the vectors whose cosines the codes approximate."""
    return np.hstack([normalize_vectors(probabilities**_PROBABILITY_EXPONENT), coordinates])


@dataclass(frozen=True, eq=False)
class ManifoldEncoder:
    """All arrays are float32. A joined vector has class_count + manifold_dimension values."""

    weight: float  # the norm of a training row's coordinates, which decreases with the label count
    class_coordinates: np.ndarray  # (class_count, manifold_dimension): the mean of each class
    mean: np.ndarray  # (joined_dimension,)
    axes: np.ndarray  # (joined_dimension, component_count)
    rotation: np.ndarray  # (component_count, bits), with orthonormal rows

    @property
    def dimension(self) -> int:
        return self.class_coordinates.shape[1]

    def compute_components(self, probabilities: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        return (join_features(probabilities, coordinates) - self.mean) @ self.axes

    def compute_real_codes(self, probabilities: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        return self.compute_components(probabilities, coordinates) @ self.rotation

    def quantize_codes(self, codes: np.ndarray) -> np.ndarray:
        """Return signs that preserve the direction of `codes` in the row space of `rotation`."""
        bits = codes.shape[1]
        if bits > MAX_REFINED_BITS:
            return compute_signs(codes)
        return quantize_codes(codes, codes, self._bit_gram, bits // 4)

    @cached_property
    def _bit_gram(self) -> np.ndarray:
        identity = np.eye(self.rotation.shape[1], dtype=np.float32)
        return self.rotation.T @ self.rotation + _NULL_SPACE_PENALTY * identity
