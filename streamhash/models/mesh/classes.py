"""The class components of a MESH model: codewords, and the position of each class in the search space."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streamhash.core.labels import ClassName, Labels
from streamhash.core.metric import normalize_vectors
from streamhash.core.source import Source
from streamhash.errors import InputError
from streamhash.models.mesh.quantization import MAX_REFINED_BITS, compute_signs, quantize_codes

_MIXTURE_RIDGE = 0.01
_DUAL_RIDGE = 0.1


@dataclass(frozen=True, eq=False)
class ClassModel:
    """All arrays are float32. Without class vectors, the last three have no columns."""

    names: Sequence[ClassName]
    split_count: int  # the last 2 * split_count bits locate a row within its class, two bits per split
    codewords: np.ndarray  # (class_count, bits): C M of Eq. 7, the mean code of each class
    priors: np.ndarray  # (class_count,): the mean weight of each class
    basis: np.ndarray  # (class_count, any): unit rows, orthogonal unless there are very many classes
    embeddings: np.ndarray  # (class_count, m): the unit class vectors, centered and projected
    vector_mean: np.ndarray  # (class_vector_dimension,)
    vector_axes: np.ndarray  # (class_vector_dimension, m)

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", tuple(self.names))  # JSON decodes to a list

    def compute_label_weights(self, labels: Labels) -> np.ndarray:
        """Return (row_count, class_count), in which a row's known classes have equal weights (Eq. 4)."""
        mapping = np.array([self._indices_by_name.get(str(name), -1) for name in labels.classes], np.int64)
        if len(mapping) and mapping.max() < 0 and type(labels.classes[0]) is not type(self.names[0]):
            raise InputError(
                f"labels has classes such as {labels.classes[0]!r}, but the model was fitted on classes "
                f"such as {self.names[0]!r}. Pass labels of the same type."
            )
        class_indices = mapping[labels.class_indices]
        is_known = class_indices >= 0
        weights = np.zeros((len(labels), len(self.names)), np.float32)
        weights[labels.get_row_indices()[is_known], class_indices[is_known]] = 1
        return weights / np.maximum(weights.sum(axis=1, keepdims=True), 1)

    def embed_class_vectors(self, vectors: np.ndarray) -> np.ndarray:
        """Map class vectors, known or not, to the coordinates of `embeddings`."""
        return (normalize_vectors(vectors) - self.vector_mean) @ self.vector_axes

    def compute_mixture_weights(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the affine combinations of the known classes that approximate `embeddings`."""
        return embeddings @ self._embedding_inverse + np.float32(1 / len(self.names))

    def quantize_codes(self, codes: np.ndarray) -> np.ndarray:
        """Return signs whose distances to the codewords are ordered like those of the real-valued `codes`.

        Plain signs preserve the nearest class, but not the order of the others.
        """
        bits = codes.shape[1]
        if len(self.names) >= 2 * bits or bits > MAX_REFINED_BITS:
            return compute_signs(codes)
        return quantize_codes(codes, codes @ self._bit_gram, self._bit_gram, bits // 4)

    @cached_property
    def class_bit_mask(self) -> np.ndarray:
        """Bool (bits,): False for the split bits."""
        bits = self.codewords.shape[1]
        return np.arange(bits) < bits - 2 * self.split_count

    @cached_property
    def dual_codewords(self) -> np.ndarray:
        """The regularized dual basis of `codewords`: each is equidistant from the other classes."""
        left, values, right = np.linalg.svd(self._centered_codewords, full_matrices=False)
        mean_square = np.square(values).sum() / min(len(self.names) - 1, len(values)) + 1e-9
        return (left * (mean_square * values / (np.square(values) + _DUAL_RIDGE * mean_square))) @ right

    @cached_property
    def _indices_by_name(self) -> dict[str, int]:
        return {str(name): index for index, name in enumerate(self.names)}

    @cached_property
    def _centered_codewords(self) -> np.ndarray:
        return (self.codewords - self.codewords.mean(axis=0)) * self.class_bit_mask

    @cached_property
    def _bit_gram(self) -> np.ndarray:
        return self._centered_codewords.T @ self._centered_codewords

    @cached_property
    def _embedding_inverse(self) -> np.ndarray:
        squared_norms = np.einsum("ij,ij->j", self.embeddings, self.embeddings)  # the columns are orthogonal
        return (self.embeddings / (squared_norms + _MIXTURE_RIDGE * squared_norms.mean() + 1e-30)).T


@dataclass(frozen=True, eq=False)
class ZeroShotModel:
    """Decides how a class vector query is matched with rows."""

    vectors: np.ndarray  # float32 (class_count, class_vector_dimension): the unit class vectors
    novelty_radius: float  # a query this far from every class vector is an entirely new class
    aligned_view: str | None  # a view that shares the embedding space of the class vectors

    def find_nearest_classes(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each query's nearest class index, and its novelty from 0 to 1 as a column."""
        cosines = normalize_vectors(vectors) @ self.vectors.T
        squared_distances = 2 - 2 * cosines.max(axis=1, keepdims=True)
        return cosines.argmax(axis=1), np.clip(squared_distances / self.novelty_radius**2, 0, 1)


class LabelSource(Source):
    """Presents labels as a view whose rows are class weights."""

    def __init__(self, classes: ClassModel, labels: Labels) -> None:
        self._classes = classes
        self._labels = labels
        self.name = "labels"
        self.row_count = len(labels)
        self.dimension = len(classes.names)

    def read_raw(self, start: int, stop: int) -> np.ndarray:
        return self._classes.compute_label_weights(self._labels.slice_rows(start, stop))
