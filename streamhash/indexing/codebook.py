"""Trains the centroids of an index with `vector_bits`, and adds more as it grows or drifts."""

from dataclasses import replace

import numpy as np

from streamhash.core.kmeans import assign_centroids, train_kmeans
from streamhash.core.source import Source
from streamhash.indexing.transaction import Transaction
from streamhash.runtime.memory import get_block_row_count
from streamhash.store import schema
from streamhash.store.quantizer import Quantizer, write_quantizer

_MAX_ACTIVE_CENTROIDS = 256
_MAX_CENTROIDS = 1 << 16
_ROWS_PER_CENTROID = 256  # keeps the codebook a small part of the index
_MAX_TRAINING_ROWS = 1 << 13
_MIN_RETRAINING_ROWS = 1024  # added since the last training
_DRIFT_SAMPLE_ROWS = 128
_MAX_ERROR_GROWTH = 1.5
_MAX_ROW_COUNT_GROWTH = 4


def update_codebook(transaction: Transaction, source: Source) -> Quantizer:
    """Return the quantizer for the rows of `source`, which are about to be added."""
    total_count = transaction.base.rows_added + transaction.added_count + source.row_count
    snapshot = transaction.snapshot
    assert snapshot.metric is not None and snapshot.vector_bits is not None
    normalize = snapshot.metric.normalize
    bits = snapshot.vector_bits
    previous = snapshot.quantizer
    if previous is not None:
        trained_count = previous.file.meta[schema.META_TRAINED_ROW_COUNT]
        if total_count - trained_count < min(_MIN_RETRAINING_ROWS, _MAX_ROW_COUNT_GROWTH * trained_count):
            return previous
        is_undertrained = (
            trained_count < _MAX_ACTIVE_CENTROIDS * _ROWS_PER_CENTROID
            and total_count >= _MAX_ROW_COUNT_GROWTH * trained_count
        )
        if len(previous.centroids) >= _MAX_CENTROIDS or not (
            is_undertrained or _has_drifted(previous, normalize(source.sample_rows(_DRIFT_SAMPLE_ROWS, 0)))
        ):
            return previous
    # A small batch is supplemented with the newest stored rows.
    sample_size = min(_MAX_TRAINING_ROWS, get_block_row_count(source.dimension))
    new_rows = normalize(source.sample_rows(sample_size, 0))
    snapshot = transaction.flush()
    stored_count = min(len(snapshot), sample_size - len(new_rows))
    stored_addresses = snapshot.get_live_addresses(np.arange(len(snapshot) - stored_count, len(snapshot)))
    sample = np.concatenate([normalize(snapshot.read_vectors(stored_addresses)), new_rows])
    centroid_count = max(1, min(_MAX_ACTIVE_CENTROIDS, total_count // _ROWS_PER_CENTROID, len(sample) // 8))
    centroids = train_kmeans(sample, centroid_count, 0)
    training_meta = {
        schema.META_TRAINED_ROW_COUNT: total_count,
        schema.META_TRAINING_ERROR: _compute_error(
            new_rows, centroids[assign_centroids(new_rows, centroids)]
        ),
    }
    path = transaction.layout.create_path(schema.QUANTIZER_FILE)
    quantizer = write_quantizer(path, previous, bits, centroids, training_meta)
    transaction.snapshot = replace(snapshot, quantizer_file=quantizer.file)
    return quantizer


def _compute_error(vectors: np.ndarray, centroids: np.ndarray) -> float:
    return float(np.square(vectors - centroids, dtype=np.float64).sum() / len(vectors))


def _has_drifted(quantizer: Quantizer, vectors: np.ndarray) -> bool:
    error = _compute_error(vectors, quantizer.centroids[quantizer.assign_centroids(vectors)])
    return error > _MAX_ERROR_GROWTH * quantizer.file.meta[schema.META_TRAINING_ERROR]
