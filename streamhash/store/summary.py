"""The summary of an index that `info` returns, with the drift of its recent rows."""

from math import sqrt

import numpy as np

from streamhash.io.sections import JsonObject
from streamhash.store import schema
from streamhash.store.recall_ceiling import get_max_recall
from streamhash.store.snapshot import Snapshot

_MAX_SAMPLE_VALUES = 1 << 21
_MAX_SAMPLE_ROWS = 2048
_MIN_SAMPLE_ROWS = 32
_MIN_RECENT_ROWS = 500  # or a tenth of the index, if that is more
_SHIFT_THRESHOLD = 0.5  # in units of the RMS radius
_RADIUS_RATIO_THRESHOLD = 1.5


def summarize_snapshot(snapshot: Snapshot) -> JsonObject:
    model = snapshot.model
    model_summary = None
    if model is not None and snapshot.model_file is not None:
        model_summary = {
            "method": model.method,
            "metric": str(model.metric),
            "views": dict(model.view_dimensions),
            "id": snapshot.model_file.digest,
        }
    return {
        "path": str(snapshot.path),
        "format_version": snapshot.format_version,
        "commits": snapshot.generation,
        "rows": len(snapshot),
        "deleted_rows": int(snapshot.shard_offsets[-1]) - len(snapshot),
        "shards": len(snapshot.shards),
        "bytes": sum(file.size for file in snapshot.files.values()) + len(snapshot.manifest_bytes),
        "bits": snapshot.bits,
        "dimension": snapshot.dimension or None,
        "metric": snapshot.metric and snapshot.metric.value,
        "vector_dtype": snapshot.vector_dtype,
        "vector_bits": snapshot.vector_bits,
        "max_recall": None if snapshot.recall_ceiling is None else get_max_recall(snapshot, 10),
        "ids": schema.ID_TYPE_NAMES[snapshot.id_type],
        "labels": schema.LABEL_TYPE_NAMES[snapshot.label_type],
        "columns": dict(snapshot.column_types),
        "rescoring_rows": snapshot.has_vectors,
        "partitioned": bool(snapshot.segments),
        "model": model_summary,
        "checkpoint": snapshot.checkpoint,
        "drift": measure_drift(snapshot),
    }


def measure_drift(snapshot: Snapshot) -> JsonObject | None:
    """Compare the newest rows with a reference, or return None if there are too few.

    The reference is the model's training set. Without a model or without vectors, it is the older half of
    the index. `shift` is the distance between the two means, and `spread` the RMS distance of the newest
    rows from the reference mean, both in units of the reference's RMS radius.
    """
    row_count = len(snapshot)
    recent_count = min(row_count // 2, max(row_count // 10, _MIN_RECENT_ROWS))
    if recent_count < _MIN_SAMPLE_ROWS:
        return None
    recent_rows = _sample_rows(snapshot, row_count - recent_count, row_count)
    if snapshot.has_vectors and snapshot.model is not None:
        mean, rms_radius = snapshot.model.mean, snapshot.model.rms_radius
    else:
        old_rows = _sample_rows(snapshot, 0, row_count // 2)
        mean, rms_radius = old_rows.mean(axis=0), sqrt(old_rows.var(axis=0).sum())
    residuals = (recent_rows - mean) / (rms_radius or 1)
    shift = float(np.linalg.norm(residuals.mean(axis=0)))
    radius_ratio = sqrt(np.square(residuals).sum() / len(residuals))
    sampling_error = 2 / sqrt(len(residuals))
    has_drifted = (
        shift > _SHIFT_THRESHOLD + sampling_error
        or radius_ratio > _RADIUS_RATIO_THRESHOLD + sampling_error
        or (rms_radius > 0 and radius_ratio < 1 / _RADIUS_RATIO_THRESHOLD - sampling_error)
    )
    return {
        "drifted": bool(has_drifted),
        "recent_rows": recent_count,
        "shift": round(shift, 3),
        "spread": round(radius_ratio, 3),
    }


def _sample_rows(snapshot: Snapshot, start: int, stop: int) -> np.ndarray:
    """Return float64 vectors, or else unpacked codes, of some live rows with ranks in [start, stop)."""
    dimension = snapshot.dimension if snapshot.has_vectors else snapshot.bits
    count = min(stop - start, _MAX_SAMPLE_ROWS, max(_MIN_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // dimension))
    ranks = start + np.sort(np.random.default_rng(0).choice(stop - start, count, replace=False))
    row_addresses = snapshot.get_live_addresses(ranks)
    if snapshot.has_vectors and snapshot.metric is not None:
        return snapshot.metric.normalize(snapshot.read_vectors(row_addresses)).astype(np.float64)
    return np.unpackbits(snapshot.read_codes(row_addresses), axis=1, count=snapshot.bits).astype(np.float64)
