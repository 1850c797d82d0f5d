"""The MESH encoder: one code and one search vector per row, from any of its views and its labels.

The code is sgn(class_weights @ codewords + residual). The class weights come from the labels, or else
from the views, which also predict the residual. A model fitted with few labels uses `manifold` instead.

The search vector has unit norm and these segments:

    class probabilities | class embedding | manifold coordinates | PCA embedding of each view | padding

A stored row fills every segment, with predictions for its missing views. A query fills only its own
views. Their inner product is the probability of a shared class, plus smaller terms for related classes
and for similarity in the query's views.
"""

from __future__ import annotations

from collections.abc import Mapping, Sized
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import numpy as np

from streamhash.core.labels import Labels
from streamhash.core.metric import Metric, normalize_vectors
from streamhash.core.source import Source, convert_to_float32
from streamhash.errors import InputError
from streamhash.models import schema
from streamhash.models.base import Model, ViewBatch
from streamhash.models.inputs import open_named_sources, open_row_labels
from streamhash.models.mesh.classes import ClassModel, LabelSource, ZeroShotModel
from streamhash.models.mesh.manifold import ManifoldEncoder
from streamhash.models.mesh.views import ViewModel
from streamhash.runtime.executor import Client
from streamhash.runtime.memory import get_block_row_count

if TYPE_CHECKING:
    from streamhash.models.inputs import Features, LabelInput

LABELS_VIEW, CLASS_VECTOR_VIEW = "labels", "class_vector"
RESERVED_VIEWS = frozenset({LABELS_VIEW, CLASS_VECTOR_VIEW})

# Weights of the segments in an inner product, relative to 1 for a shared class. Rows and queries are
# scaled alike, which keeps queries in the distribution on which an index calibrates its search.
_CLASS_EMBEDDING_WEIGHT = 0.02
_PCA_WEIGHT = 0.05
_MANIFOLD_WEIGHT = 0.5
# Norms of the segments in the query for a new class, relative to 1 for the padding.
_ZERO_SHOT_EMBEDDING_NORM = 3.0
_ZERO_SHOT_PCA_NORM = 10.0

_TIE_BREAK_WEIGHT = np.float32(0.01)
_MAX_SPLIT_UNCERTAINTY = 0.35  # that of a row whose most likely class has a probability of about 0.8
_MIN_LOGIT = -30


@dataclass
class _Prediction:
    """The estimates for one batch. Each array has one row per input row."""

    class_weights: np.ndarray  # linear estimates, which may be negative
    probabilities: np.ndarray
    latent: np.ndarray  # code residuals, or manifold coordinates
    is_labeled: np.ndarray
    missing_views: dict[str, np.ndarray]  # predicted PCA embeddings, if requested


@dataclass(eq=False, repr=False)
class MeshModel(Model):
    method = schema.MESH
    metric = Metric.COSINE
    derives_vectors = True
    has_query_weights = True

    views: dict[str, ViewModel]
    classes: ClassModel
    literal: bool  # encode by Eq. 21 as published
    objective: list[float]  # Eq. 8 after each iteration
    manifold: ManifoldEncoder | None = None
    zero_shot: ZeroShotModel | None = None
    mean: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    rms_radius: float = 1.0

    def __post_init__(self) -> None:
        self.bits = self.classes.codewords.shape[1]
        self.view_dimensions = {name: len(view.feature_map.origin) for name, view in self.views.items()}

    @property
    def batch_size(self) -> int:
        max_dimension = max(max(view.weights.shape) for view in self.views.values())
        return min(super().batch_size, get_block_row_count(max_dimension))

    def encode(
        self, features: Features, labels: LabelInput | None = None, *, client: Client | None = None
    ) -> np.ndarray:
        """Return codes from any views and labels. For the training rows, these are the learned codes."""
        if labels is not None and (features is None or (isinstance(features, Mapping) and not features)):
            return super().encode({LABELS_VIEW: labels}, client=client)
        return super().encode(features, labels, client=client)

    def encode_batch(self, batch: ViewBatch, labels: Labels | None = None) -> np.ndarray:
        return self._quantize_prediction(self._predict_batch(_convert_batch(batch), labels))

    def encode_with_vectors(
        self, batch: ViewBatch, labels: Labels | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        batch = _convert_batch(batch)
        prediction = self._predict_batch(batch, labels, predict_missing_views=True)
        vectors = np.hstack(list(self._compute_segments(batch, prediction).values()))
        max_squared_norm = 1 + _CLASS_EMBEDDING_WEIGHT + _PCA_WEIGHT * len(self.views)
        if self.manifold is not None:
            max_squared_norm += _MANIFOLD_WEIGHT * self.manifold.weight**2
        vectors /= np.float32(max_squared_norm**0.5)
        vectors[:, -1] = np.sqrt(np.maximum(1 - np.einsum("ij,ij->i", vectors, vectors), 0))
        return self._quantize_prediction(prediction), vectors

    def compute_query_vectors(self, batch: ViewBatch) -> np.ndarray:
        batch = _convert_batch(batch)
        segments = self._compute_segments(batch, self._predict_batch(batch))
        if CLASS_VECTOR_VIEW in batch:
            self._set_class_vector_segments(batch, segments)
        return normalize_vectors(np.hstack(list(segments.values())))

    def compute_query_weights(self, batch: ViewBatch) -> np.ndarray:
        codes = self._compute_real_codes(self._predict_batch(_convert_batch(batch)))
        return codes / np.maximum(np.abs(codes).sum(axis=1, keepdims=True), 1e-30)

    def _predict_batch(
        self, batch: ViewBatch, labels: Labels | None = None, *, predict_missing_views: bool = False
    ) -> _Prediction:
        """Labels override a class vector, which overrides the views."""
        prediction = self._predict_from_views(batch, predict_missing_views)
        if CLASS_VECTOR_VIEW in batch:
            embeddings = self.classes.embed_class_vectors(batch[CLASS_VECTOR_VIEW])
            prediction.class_weights = self.classes.compute_mixture_weights(embeddings)
            prediction.probabilities = np.maximum(prediction.class_weights, 0)
        prediction.probabilities /= prediction.probabilities.sum(axis=1, keepdims=True)
        label_weights = (
            batch.get(LABELS_VIEW) if labels is None else self.classes.compute_label_weights(labels)
        )
        if label_weights is not None:
            prediction.is_labeled = is_labeled = label_weights.any(axis=1)
            prediction.class_weights[is_labeled] = label_weights[is_labeled]
            prediction.probabilities[is_labeled] = normalize_vectors(label_weights[is_labeled])
        if not batch.keys() & self.views.keys():
            if CLASS_VECTOR_VIEW not in batch and not prediction.is_labeled.all():
                raise InputError(
                    "A row has no features and none of the model's classes, so it cannot be encoded. Pass a "
                    f"view, or a class from model.classes.names, such as {self.classes.names[0]!r}."
                )
            if self.manifold is not None:
                prediction.latent = prediction.class_weights @ self.manifold.class_coordinates
        return prediction

    def _predict_from_views(self, batch: ViewBatch, predict_missing_views: bool) -> _Prediction:
        """Combine the views as a product of experts. The probabilities are not normalized."""
        row_count = len(next(iter(batch.values())))
        class_count = len(self.classes.names)
        latent_stop = class_count + (self.bits if self.manifold is None else self.manifold.dimension)
        present_views = {name: view for name, view in self.views.items() if name in batch}
        total_inverse_temperature = sum(view.inverse_temperature for view in present_views.values()) or 1
        logits = np.zeros((row_count, class_count), np.float32)
        latent = np.zeros((row_count, latent_stop - class_count), np.float32)
        missing_views = {
            name: np.zeros((row_count, len(view.pca_embedding)), np.float32)
            for name, view in self.views.items()
            if predict_missing_views and name not in batch
        }
        for name, view in present_views.items():
            outputs = view.predict_outputs(batch[name], None if missing_views else latent_stop)
            logits += view.inverse_temperature * outputs[:, :class_count]
            # Residuals only decide signs, so they are summed. Coordinates are averaged.
            view_weight = 1 if self.manifold is None else view.inverse_temperature / total_inverse_temperature
            latent += view_weight * outputs[:, class_count:latent_stop]
            start = latent_stop
            for other_name, other_view in self.views.items():
                stop = start if other_name == name else start + len(other_view.pca_embedding)
                if other_name in missing_views:
                    missing_views[other_name] += outputs[:, start:stop] / len(present_views)
                start = stop
        return _Prediction(
            class_weights=logits / total_inverse_temperature,
            probabilities=np.exp(np.maximum(logits - logits.max(axis=1, keepdims=True), _MIN_LOGIT)),
            latent=latent,
            is_labeled=np.zeros(row_count, bool),
            missing_views={name: _clip_norms(values, 1) for name, values in missing_views.items()},
        )

    def _compute_real_codes(self, prediction: _Prediction) -> np.ndarray:
        if self.manifold is not None:
            return self.manifold.compute_real_codes(prediction.probabilities, prediction.latent)
        classes = self.classes
        weights = prediction.class_weights
        is_unlabeled = ~prediction.is_labeled[:, None]
        if self.literal:
            return (weights - is_unlabeled * classes.priors) @ classes.codewords + prediction.latent
        # An uncertain row should rank classes by probability, however similar their codewords are.
        uncertainty = is_unlabeled * (1 - np.square(prediction.probabilities.max(axis=1, keepdims=True)))
        codes = ((1 - uncertainty) * weights) @ classes.codewords
        codes += (uncertainty * weights) @ classes.dual_codewords
        # In a labeled row, the views only decide the class bits on which its classes disagree.
        codes += np.where(~is_unlabeled & classes.class_bit_mask, _TIE_BREAK_WEIGHT, 1) * prediction.latent
        if split_count := classes.split_count:
            # A confident row has 01 or 10 in each pair of split bits. An uncertain row has 00 or 11, which
            # is equidistant from both, so that the splits add no noise to its ranking of the classes.
            first_bits = codes[:, -2 * split_count : -split_count]
            codes[:, -split_count:] = np.where(uncertainty > _MAX_SPLIT_UNCERTAINTY, first_bits, -first_bits)
        return codes

    def _quantize_prediction(self, prediction: _Prediction) -> np.ndarray:
        codes = self._compute_real_codes(prediction)
        if self.manifold is not None:
            codes = self.manifold.quantize_codes(codes)
        elif not self.literal:
            is_mixture = ~prediction.is_labeled | (prediction.class_weights.max(axis=1) < 1)
            if is_mixture.any():
                codes[is_mixture] = self.classes.quantize_codes(codes[is_mixture])
        return np.packbits(codes > 0, axis=1)

    def _compute_segments(self, batch: ViewBatch, prediction: _Prediction) -> dict[str, np.ndarray]:
        """Return the segments of the search vector, in order. The key of a view is "view:NAME"."""
        row_count = len(prediction.latent)
        if CLASS_VECTOR_VIEW in batch:
            embeddings = self.classes.embed_class_vectors(batch[CLASS_VECTOR_VIEW])
        else:
            embeddings = prediction.class_weights @ self.classes.embeddings
        segments = {
            "classes": prediction.probabilities @ self.classes.basis,
            "embedding": _CLASS_EMBEDDING_WEIGHT**0.5 * normalize_vectors(embeddings),
        }
        if self.manifold is not None:
            segments["manifold"] = _MANIFOLD_WEIGHT**0.5 * _clip_norms(
                prediction.latent, self.manifold.weight
            )
        for name, view in self.views.items():
            values = view.pca_embedding(batch[name]) if name in batch else prediction.missing_views.get(name)
            if values is None:
                values = np.zeros((row_count, len(view.pca_embedding)), np.float32)
            segments[f"view:{name}"] = _PCA_WEIGHT**0.5 * values
        segments["padding"] = np.zeros((row_count, 1), np.float32)
        return segments

    def _set_class_vector_segments(self, batch: ViewBatch, segments: dict[str, np.ndarray]) -> None:
        """Interpolate by novelty between a query for the nearest known class and one for a new class.

        Rows of a new class fit none of the known ones, so their probabilities are flat and their padding
        is large. The query for a new class rewards that, as well as similarity to the class vector.
        """
        segments["classes"][:] = 0
        if "manifold" in segments:
            segments["manifold"][:] = 0
        if self.zero_shot is None:  # a format 1 model
            return
        vectors = batch[CLASS_VECTOR_VIEW]
        nearest_classes, novelty = self.zero_shot.find_nearest_classes(vectors)
        segments["classes"] = (1 - novelty) * self.classes.basis[nearest_classes]
        segments["embedding"] += (
            novelty * _ZERO_SHOT_EMBEDDING_NORM * normalize_vectors(segments["embedding"])
        )
        segments["padding"] = novelty
        if (name := self.zero_shot.aligned_view) is not None:
            centered = normalize_vectors(vectors) - self.classes.vector_mean
            direction = normalize_vectors(centered @ self.views[name].pca_embedding.axes)
            segments[f"view:{name}"][:, :-1] += novelty * _ZERO_SHOT_PCA_NORM * direction

    def open_views(self, features: Features) -> dict[str, Source]:
        """Open `features`, in which "labels" or "class_vector" may replace a view."""
        if not isinstance(features, Mapping) or not features.keys() & RESERVED_VIEWS:
            return super().open_views(features)
        feature_views = {name: value for name, value in features.items() if name not in RESERVED_VIEWS}
        views = super().open_views(feature_views) if feature_views else {}
        if CLASS_VECTOR_VIEW in features:
            views |= open_named_sources({CLASS_VECTOR_VIEW: features[CLASS_VECTOR_VIEW]})
            source = views[CLASS_VECTOR_VIEW]
            if source.dimension != (dimension := len(self.classes.vector_mean)):
                fitted = f"on class vectors of {dimension} columns" if dimension else "without class vectors"
                raise InputError(
                    f"{source.name} has {source.dimension} columns, but the model was fitted {fitted}. "
                    "Fit with class_vectors from the same embedding."
                )
        if LABELS_VIEW in features:
            labels = features[LABELS_VIEW]
            labels = [labels] if isinstance(labels, str) or not isinstance(labels, Sized) else labels
            views[LABELS_VIEW] = LabelSource(self.classes, open_row_labels(labels, len(labels)))
        return open_named_sources(views)

    def to_state(self) -> schema.State:
        state = schema.encode_fields(self, schema.MESH_FIELDS)
        for index, view in enumerate(self.views.values()):
            state |= view.to_state(schema.MESH_VIEW_PREFIX.format(index=index))
        return (
            state
            | schema.encode_fields(self.classes, schema.MESH_CLASS_FIELDS)
            | schema.encode_fields(self.manifold, schema.MESH_MANIFOLD_FIELDS)
            | schema.encode_fields(self.zero_shot, schema.MESH_ZERO_SHOT_FIELDS)
            | {schema.MESH_VIEW_NAMES: list(self.views)}
        )

    @classmethod
    def from_state(cls, state: schema.State) -> Self:
        manifold_fields = schema.decode_fields(state, schema.MESH_MANIFOLD_FIELDS)
        zero_shot_fields = schema.decode_fields(state, schema.MESH_ZERO_SHOT_FIELDS)
        return cls(
            views={
                name: ViewModel.from_state(state, schema.MESH_VIEW_PREFIX.format(index=index))
                for index, name in enumerate(state[schema.MESH_VIEW_NAMES])
            },
            classes=ClassModel(**schema.decode_fields(state, schema.MESH_CLASS_FIELDS)),
            manifold=ManifoldEncoder(**manifold_fields) if manifold_fields else None,
            zero_shot=ZeroShotModel(**zero_shot_fields) if zero_shot_fields else None,
            **schema.decode_fields(state, schema.MESH_FIELDS),
        )


def _convert_batch(batch: ViewBatch) -> ViewBatch:
    return {name: convert_to_float32(vectors) for name, vectors in batch.items()}


def _clip_norms(vectors: np.ndarray, max_norm: float) -> np.ndarray:
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    return vectors / np.maximum(norms / max_norm, 1)[:, None]
