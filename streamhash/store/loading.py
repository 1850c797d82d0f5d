"""Opens and verifies the commits of an index directory."""

import os
from dataclasses import replace
from pathlib import Path

from streamhash.core.metric import Metric
from streamhash.errors import DamageError
from streamhash.io.sections import SectionFile, create_damage_error
from streamhash.models.loading import read_model
from streamhash.runtime.progress import track_progress
from streamhash.store import schema
from streamhash.store.manifest import read_manifest, resolve_index_path
from streamhash.store.shard import Shard
from streamhash.store.snapshot import Snapshot
from streamhash.store.vectors import compute_format_1_origin


def open_snapshot(path: str | os.PathLike[str], previous: Snapshot | None = None) -> Snapshot:
    """Open the latest commit. It shares open files with `previous`, and is `previous` if nothing changed."""
    directory = previous.path if previous is not None and path is previous.path else resolve_index_path(path)
    return reopen_snapshot(directory, read_manifest(directory), previous)


def reopen_snapshot(directory: Path, manifest_bytes: bytes, previous: Snapshot | None = None) -> Snapshot:
    """Open the commit of `manifest_bytes`, or the latest one if a writer has since removed its files."""
    while previous is None or manifest_bytes != previous.manifest_bytes:
        try:
            return _open_commit(directory, manifest_bytes, previous)
        except DamageError:
            latest_bytes = read_manifest(directory)
            if latest_bytes == manifest_bytes:
                raise
            manifest_bytes = latest_bytes
    return previous


def _open_commit(directory: Path, manifest_bytes: bytes, previous: Snapshot | None) -> Snapshot:
    manifest = schema.decode_manifest(directory / schema.MANIFEST_NAME, manifest_bytes)
    state = manifest.state
    open_files = {} if previous is None else previous.files
    open_shards = {} if previous is None else {tuple(shard.files): shard for shard in previous.shards}

    def open_file(reference: schema.FileReference) -> SectionFile:
        name, digest, size = reference
        if "/" in name:
            raise create_damage_error(directory / schema.MANIFEST_NAME, f"{name} is outside its directory")
        return open_files.get(name) or SectionFile(f"{directory}/{name}", digest, size)

    model_file = manifest.model and open_file(manifest.model)
    model = origin = None
    if previous is not None and model_file is previous.model_file:
        model, origin = previous.model, previous.origin
    elif model_file is not None:
        model = read_model(model_file)
    if model is not None and origin is None:
        origin = compute_format_1_origin(model)
    if model is not None and state.format_version == 1:
        has_features = state.has_vectors and not model.derives_vectors
        state = replace(
            state, dimension=model.vector_dimension, metric=Metric(model.metric), has_features=has_features
        )

    def open_shard(entry: schema.ShardEntry) -> Shard:
        shard = Shard(
            open_file(entry.file),
            entry.row_count,
            entry.live_row_count,
            state.bits,
            live_source=entry.live_bitmap and open_file(entry.live_bitmap),
            update_files=tuple(map(open_file, entry.updates)),
            features_file=entry.features and open_file(entry.features),
            origin=origin,
            column_types=state.column_types,
        )
        return open_shards.get(tuple(shard.files), shard) if open_shards else shard

    snapshot = Snapshot(
        **vars(state),
        path=directory,
        model=model,
        model_file=model_file,
        origin=origin,
        shards=tuple(map(open_shard, manifest.shards)),
        id_indexes=tuple(map(open_file, manifest.id_indexes)),
        segments=tuple(map(open_file, manifest.segments)),
        sample_queries=manifest.sample_queries and open_file(manifest.sample_queries),
        quantizer_file=manifest.quantizer and open_file(manifest.quantizer),
        obsolete_files=tuple(map(open_file, manifest.obsolete_files)),
    )
    snapshot.manifest_bytes = manifest_bytes
    return snapshot


def verify_snapshot(snapshot: Snapshot) -> int:
    """Verify every byte of this commit and of the latest one. Returns the file count with the manifest."""
    latest = open_snapshot(snapshot.path)
    files = snapshot.files | latest.files
    for name, digest in latest.user_metadata.get(schema.ATTACHED_FILES_KEY, []):
        files[name] = SectionFile(snapshot.path / name, digest)
    for file in track_progress(files.values(), "Verifying", len(files)):
        file.verify_all_pages()
    return len(files) + 1
