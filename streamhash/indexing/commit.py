"""Publishes snapshots: the first of a new index, and each later one."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from streamhash.core.metric import Metric, parse_metric
from streamhash.errors import InputError
from streamhash.indexing.shard_writer import ShardLayout
from streamhash.io import disk
from streamhash.io.lock import DirectoryLock
from streamhash.io.sections import SectionFile, SectionWriter
from streamhash.limits import MAX_BITS, MAX_DIMENSION, validate_integer
from streamhash.models.base import Model
from streamhash.models.schema import write_model
from streamhash.store import manifest, schema
from streamhash.store.shard import Shard
from streamhash.store.snapshot import Snapshot

MAX_VECTOR_BITS = 8


def prepare_commit(pending: Snapshot, base: Snapshot, layout: ShardLayout) -> Snapshot:
    """Write the live bitmaps of `pending`, and return it as the commit after `base`, or `base` if equal.

    This also migrates an older format: its shards stay valid, so only the manifest changes.
    """
    snapshot = replace(
        pending,
        shards=tuple(_write_live_bitmap(shard, layout) for shard in pending.shards),
        format_version=schema.FORMAT_VERSION,
        obsolete_files=(),
    )
    if snapshot.files.keys() == base.files.keys() and snapshot.manifest_bytes == base.manifest_bytes:
        return base
    return replace(snapshot, generation=base.generation + 1)


def _write_live_bitmap(shard: Shard, layout: ShardLayout) -> Shard:
    if not isinstance(shard.live_source, np.ndarray):
        return shard
    writer = SectionWriter(layout.create_path(schema.LIVE_BITMAP_FILE))
    writer.append(schema.LIVE_BITMAP, shard.live_source)
    return replace(shard, live_source=writer.finish({}, sync=False))


def publish_commit(snapshot: Snapshot, base: Snapshot) -> None:
    """Make `snapshot` durable and visible."""
    new_paths = [file.path for name, file in snapshot.files.items() if name not in base.files]
    manifest.write_manifest(snapshot.path, snapshot.manifest_bytes, new_paths)


def remove_orphan_files(snapshot: Snapshot) -> None:
    """Remove the files that the latest commit does not reference. Open readers keep their mappings."""
    if paths := manifest.list_orphan_files(snapshot.path, snapshot.files):
        # Its writer may have died before this sync, so a power cut could still restore the commit before.
        disk.sync_file(snapshot.path)
        for path in paths:
            disk.remove_file(path)


def attach_model(snapshot: Snapshot, model: Model, path: Path) -> Snapshot:
    """Save `model` at `path`, and return a pending snapshot that uses it."""
    return replace(
        snapshot, bits=model.bits, model=model, model_file=SectionFile(path, write_model(model, path))
    )


def create_index(
    path: str | os.PathLike[str],
    model: Model | None = None,
    *,
    bits: int | None = None,
    dimension: int | None = None,
    metric: str | None = None,
    vector_bits: int | None = None,
    codes_only: bool = False,
    user_metadata: Mapping[str, object] | None = None,
) -> Snapshot:
    """Create an empty index for a `model`, for vectors of a `dimension`, or for codes of `bits`."""
    if model is not None:
        _validate_model_options(model, bits, dimension, metric)
        bits, dimension, metric = model.bits, model.vector_dimension, model.metric
    elif dimension is not None:
        if bits is not None or codes_only:
            raise InputError("bits and codes_only need a model, and dimension creates an index without one.")
        bits = 0
        dimension = validate_integer("dimension", dimension, 1, MAX_DIMENSION)
        metric = Metric.L2 if metric is None else metric
    elif bits is None:
        raise InputError(
            "Pass a model, dimension= for vectors without a model, or bits= for precomputed codes."
        )
    elif metric is not None:
        raise InputError(
            f"metric={metric!r} needs a model or dimension=. Codes are ranked by Hamming distance."
        )
    else:
        bits = validate_integer("bits", bits, 1, MAX_BITS)
    has_vectors = dimension is not None and not codes_only
    if vector_bits is not None:
        vector_bits = validate_integer("vector_bits", vector_bits, 1, MAX_VECTOR_BITS)
        if not has_vectors or (model is not None and model.derives_vectors):
            raise InputError("vector_bits cannot be combined with codes_only, precomputed codes or MESH.")
    snapshot = Snapshot(
        bits=bits,
        dimension=dimension or 0,
        metric=None if metric is None else parse_metric(metric),
        has_vectors=has_vectors,
        has_features=has_vectors,
        vector_bits=vector_bits,
        user_metadata=manifest.to_json_value("settings", dict(user_metadata or {})),
        path=manifest.validate_new_index_path(path),
    )
    directory = snapshot.path
    with disk.translate_os_errors("create", directory):
        directory.mkdir(parents=True, exist_ok=True)
    lock = DirectoryLock(directory, 0)
    try:
        manifest.validate_new_index_path(directory)
        if model is not None:
            snapshot = attach_model(snapshot, model, manifest.create_file_path(directory, schema.MODEL_FILE))
        disk.sync_file(directory.parent)
        manifest.write_manifest(directory, snapshot.manifest_bytes)
    finally:
        lock.release()
    return snapshot


def _validate_model_options(
    model: object, bits: int | None, dimension: int | None, metric: str | None
) -> None:
    if not isinstance(model, Model):
        raise InputError(
            f"model must be a streamhash.Model, got {type(model).__name__}. Use fit_itq() or load_model()."
        )
    options = {
        "bits": (bits, model.bits),
        "dimension": (dimension, model.vector_dimension),
        "metric": (metric, model.metric),
    }
    for name, (value, expected) in options.items():
        if value not in (None, expected):
            raise InputError(
                f"{name}={value!r} does not match the model's, which is {expected}. Omit {name}."
            )
