"""ITQ, KSpH and MESH as scikit-learn transformers. Requires the `sklearn` extra."""

from abc import ABC, abstractmethod
from numbers import Integral
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from streamhash.errors import InputError, import_extra
from streamhash.limits import MAX_BITS
from streamhash.models.base import Model
from streamhash.training.itq import fit_itq
from streamhash.training.ksph.fit import fit_ksph
from streamhash.training.mesh.fit import fit_mesh
from streamhash.training.mesh.settings import MeshSettings

import_extra("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin  # noqa: E402
from sklearn.utils import Tags, check_random_state  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["ITQ", "MESH", "KSpH"]

type RandomState = int | np.random.RandomState | None

_UNLABELED = -1  # as in sklearn.semi_supervised


class _HashTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator, ABC):
    """After `fit`, `model_` is the streamhash model, which `streamhash.build` accepts."""

    random_state: RandomState

    @abstractmethod
    def _fit_model(self, vectors: np.ndarray, targets: np.ndarray | None, seed: int) -> Model: ...

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        if self.__sklearn_tags__().target_tags.required:
            vectors, targets = validate_data(self, X, y, multi_output=True, ensure_min_samples=2)
        else:
            vectors, targets = validate_data(self, X), None
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31)
        self.model_ = self._fit_model(vectors, targets, int(seed))
        self._n_features_out = self.model_.bits
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Return uint8 (n_samples, bits) of 0 and 1. `numpy.packbits(result, axis=1)` gives packed codes."""
        check_is_fitted(self)
        codes = self.model_.encode(validate_data(self, X, reset=False))
        return np.unpackbits(codes, axis=1, count=self.model_.bits)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = []
        return tags


class ITQ(_HashTransformer):
    """Iterative quantization. The parameters are those of `streamhash.fit_itq`."""

    def __init__(self, bits: int | None = None, *, metric: str = "l2", random_state: RandomState = 0) -> None:
        self.bits = bits
        self.metric = metric
        self.random_state = random_state

    def _fit_model(self, vectors: np.ndarray, targets: np.ndarray | None, seed: int) -> Model:
        return fit_itq(vectors, self.bits, self.metric, seed)


class KSpH(_HashTransformer):
    """Kernelized sparse hashing. The parameters are those of `streamhash.fit_ksph`."""

    def __init__(
        self,
        bits: int = 64,
        *,
        metric: str = "l2",
        active: float | None = None,
        kernel: str = "rbf",
        graph_weight: float = 2.0,
        random_state: RandomState = 0,
    ) -> None:
        self.bits = bits
        self.metric = metric
        self.active = active
        self.kernel = kernel
        self.graph_weight = graph_weight
        self.random_state = random_state

    def _fit_model(self, vectors: np.ndarray, targets: np.ndarray | None, seed: int) -> Model:
        # KSpH needs a row per bit. Repeating the rows of a small fold keeps the output shape fixed.
        if isinstance(self.bits, Integral) and len(vectors) < min(self.bits, MAX_BITS):
            vectors = vectors[np.arange(min(self.bits, MAX_BITS)) % len(vectors)]
        return fit_ksph(
            vectors,
            self.bits,
            seed,
            metric=self.metric,
            active=self.active,
            kernel=self.kernel,
            graph_weight=self.graph_weight,
        )


class MESH(_HashTransformer):
    """Manifold-embedded semantic hashing of one view. See `streamhash.fit_mesh` and `MeshSettings`.

    `y` has a class per row, or is a 0/1 matrix. Beside two or more other classes, -1 marks an unlabeled row.
    `transform` never sees `y`, so training and test rows are encoded alike.
    """

    def __init__(
        self,
        bits: int = 64,
        *,
        class_vectors: object = None,
        settings: MeshSettings | None = None,
        random_state: RandomState = 0,
    ) -> None:
        self.bits = bits
        self.class_vectors = class_vectors
        self.settings = settings
        self.random_state = random_state

    def _fit_model(self, vectors: np.ndarray, targets: np.ndarray | None, seed: int) -> Model:
        assert targets is not None
        labels = targets
        if targets.ndim == 1:
            classes = set(targets.tolist())
            if len(classes) < 2:
                raise InputError("y has one class, and MESH needs two.")
            if _UNLABELED in classes and len(classes) > 2:
                labels = np.where(targets == _UNLABELED, np.array(None), targets)
        return fit_mesh(vectors, labels, self.class_vectors, self.bits, seed, settings=self.settings)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags
