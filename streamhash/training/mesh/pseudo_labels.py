"""Pseudo-labels for a partly labeled fit.

Label propagation is the only evidence when labels are few. With more of them, a kernel classifier on the
labeled rows can be far more accurate than the graph. The two are then combined log-linearly, with weights
that are validated on held-out labels if there are enough. If the graph does not help, no row gets a
pseudo-label.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
from scipy import sparse
from scipy.sparse import csr_array
from scipy.special import log_softmax, softmax

from streamhash.core.source import Source
from streamhash.graph.laplacian import Laplacian
from streamhash.models.mesh.views import PcaEmbedding, ViewModel
from streamhash.runtime.executor import map_blocks
from streamhash.runtime.memory import get_block_row_count
from streamhash.runtime.scratch import Scratch
from streamhash.training.mesh.blocks import split_rows
from streamhash.training.mesh.hashing import fit_view_model
from streamhash.training.mesh.kernel_selection import select_kernel
from streamhash.training.mesh.propagation import CLASSES_PER_ROW, propagate_labels
from streamhash.training.mesh.settings import MeshSettings
from streamhash.training.mesh.training_set import TrainingSet
from streamhash.training.sampling import select_rows

_MIN_CLASSIFIER_LABELS_PER_CLASS = 5
_MIN_VALIDATED_LABEL_COUNT = 500
_MIN_VALIDATED_LABELS_PER_CLASS = 15
_VALIDATION_FRACTION = 0.2
_MAX_VALIDATION_ROWS = 1000
_MIN_GRAPH_PROBABILITY = np.float32(0.02)  # added before the logarithm, so that the graph cannot veto a class
_DEFAULT_WEIGHTS = (0.9, 0.4)  # of the graph and the classifier
_MIN_LOG_LIKELIHOOD_GAIN = 0.02  # per row
_CANDIDATE_WEIGHTS = (0, 0.2, 0.4, 0.6, 0.8, 1, 1.3, 1.6)


@dataclass(frozen=True, eq=False)
class PseudoLabeler:
    views: Mapping[str, Source]  # all rows
    labeled_rows: np.ndarray
    label_weights: csr_array  # of `labeled_rows`
    pca_embeddings: Mapping[str, PcaEmbedding]
    anchor_count: int
    settings: MeshSettings
    scratch: Scratch

    def predict_classes(
        self, graph: Laplacian, row_indices: np.ndarray, rng: np.random.Generator
    ) -> csr_array:
        """Return the probabilities of the top classes of `row_indices`. A row without evidence is empty."""
        label_count = len(self.labeled_rows)
        labels_per_class = label_count / self.label_weights.shape[1]
        if labels_per_class < _MIN_CLASSIFIER_LABELS_PER_CLASS:
            return propagate_labels(graph, self.labeled_rows, self.label_weights, row_indices)
        validation_count = 0
        if label_count >= _MIN_VALIDATED_LABEL_COUNT and labels_per_class >= _MIN_VALIDATED_LABELS_PER_CLASS:
            validation_count = min(_MAX_VALIDATION_ROWS, int(_VALIDATION_FRACTION * label_count))
        validation, training = map(np.sort, np.split(rng.permutation(label_count), [validation_count]))
        training_rows = self.labeled_rows[training]
        validation_rows = self.labeled_rows[validation]
        training_set = TrainingSet(select_rows(self.views, training_rows), self.label_weights[training])
        classifiers = self._fit_classifiers(training_set, rng)
        predicted_rows = np.concatenate([validation_rows, row_indices])
        propagated = propagate_labels(graph, training_rows, training_set.class_weights, predicted_rows)
        weights: tuple[float, float] | None = _DEFAULT_WEIGHTS
        if validation_count:
            evidence = _compute_evidence(
                self.views, classifiers, validation_rows, propagated[:validation_count]
            )
            weights = _select_weights(*evidence, self.label_weights[validation].toarray())
        if weights is None:
            return csr_array((len(row_indices), self.label_weights.shape[1]), dtype=np.float32)
        dimensions = [
            max(*model.weights.shape, self.views[name].dimension) for name, model in classifiers.items()
        ]
        propagated = propagated[validation_count:]
        blocks = [
            (row_indices[rows], propagated[rows])
            for rows in split_rows(len(row_indices), get_block_row_count(2 * max(dimensions)))
        ]
        work = partial(_combine_evidence, self.views, classifiers, weights)
        return sparse.vstack(list(map_blocks(work, blocks, label="Classifying rows")), format="csr")

    def _fit_classifiers(self, training_set: TrainingSet, rng: np.random.Generator) -> dict[str, ViewModel]:
        anchors, anchor_weights = training_set.draw_sample(self.anchor_count, rng)
        no_latent_values = self.scratch.create_array((len(training_set), 0), np.float32)
        return {
            name: fit_view_model(
                name,
                {name: source},
                self.pca_embeddings,
                select_kernel(anchors[name], anchor_weights.toarray(), self.settings),
                training_set.class_weights,
                no_latent_values,
                None,
                self.settings.literal,
            )
            for name, source in training_set.views.items()
        }


def _compute_evidence(
    views: Mapping[str, Source],
    classifiers: Mapping[str, ViewModel],
    row_indices: np.ndarray,
    propagated: csr_array,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the logits of the graph and those of the classifiers."""
    classifier_logits = [
        model.inverse_temperature * model.predict_outputs(views[name].take_rows(row_indices))
        for name, model in classifiers.items()
    ]
    return np.log(propagated.toarray() + _MIN_GRAPH_PROBABILITY), np.sum(classifier_logits, axis=0)


def _select_weights(
    graph_logits: np.ndarray, classifier_logits: np.ndarray, class_weights: np.ndarray
) -> tuple[float, float] | None:
    """Return None if the graph adds too little, since a classifier gains nothing from its own predictions."""

    def compute_log_likelihood(weights: tuple[float, float]) -> float:
        logits = weights[0] * graph_logits + weights[1] * classifier_logits
        return float(np.vdot(class_weights, np.maximum(log_softmax(logits, axis=1), -20)))

    best_weights = max(product(_CANDIDATE_WEIGHTS, _CANDIDATE_WEIGHTS), key=compute_log_likelihood)
    without_graph = max(compute_log_likelihood((0, weight)) for weight in _CANDIDATE_WEIGHTS)
    gain = (compute_log_likelihood(best_weights) - without_graph) / len(class_weights)
    return best_weights if gain >= _MIN_LOG_LIKELIHOOD_GAIN else None


def _combine_evidence(
    views: Mapping[str, Source],
    classifiers: Mapping[str, ViewModel],
    weights: tuple[float, float],
    block: tuple[np.ndarray, csr_array],
) -> csr_array:
    graph_logits, classifier_logits = _compute_evidence(views, classifiers, *block)
    logits = weights[0] * graph_logits + weights[1] * classifier_logits
    top_count = min(CLASSES_PER_ROW, logits.shape[1])
    classes = np.argpartition(-logits, top_count - 1, axis=1)[:, :top_count]
    probabilities = softmax(np.take_along_axis(logits, classes, axis=1), axis=1)
    return csr_array(
        (probabilities.ravel(), classes.ravel(), top_count * np.arange(len(logits) + 1)), logits.shape
    )
