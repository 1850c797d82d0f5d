"""Builds an index from a whole input, and adds a whole input to one. Both resume after an interruption."""

import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from streamhash.api.arguments import BitOrder, ColumnsArgument, Ids, JsonValue, LabelsArgument, PathArgument
from streamhash.api.bulk_load import BulkLoad
from streamhash.api.index import Index
from streamhash.api.lifecycle import create
from streamhash.api.queries import open_feature_views
from streamhash.core.source import Source, collect_feature_names
from streamhash.errors import InputError
from streamhash.indexing.commit import MAX_VECTOR_BITS
from streamhash.io.lock import LOCK_NAME
from streamhash.limits import validate_integer
from streamhash.models.base import Model
from streamhash.models.loading import load_model
from streamhash.readers.codes import open_code_source, open_codes
from streamhash.readers.features import Features, open_views
from streamhash.readers.metadata import resolve_row_metadata
from streamhash.runtime.executor import Client, use_client
from streamhash.store import manifest
from streamhash.store.schema import FEATURE_NAMES_KEY, LAST_ADD_KEY, MANIFEST_NAME, PENDING_JOBS_KEY
from streamhash.store.snapshot import Snapshot
from streamhash.training.fit import fit_model

_COMPACT_CODE_BITS = 64  # beside quantized vectors, longer codes would be a large part of the index

_logger = logging.getLogger("streamhash")


def build_index(
    path: PathArgument,
    features: Features,
    ids: Ids | None = None,
    labels: LabelsArgument | None = None,
    method: str = "itq",
    bits: int | None = None,
    metric: str | None = None,
    seed: int = 0,
    *,
    columns: ColumnsArgument | None = None,
    model: Model | PathArgument | None = None,
    class_vectors: object = None,
    codes_only: bool = False,
    vector_bits: int | None = None,
    sample_queries: Features | None = None,
    settings: Mapping[str, JsonValue] | None = None,
    client: Client | None = None,
) -> Index:
    """`streamhash.build` for features."""
    model = load_model(model) if isinstance(model, str | os.PathLike) else model
    if model is not None and not isinstance(model, Model):
        raise InputError(f"model must be a streamhash.Model or its path, got {type(model).__name__}.")
    if model is not None and metric not in (None, model.metric):
        raise InputError(f"metric={metric!r} does not match model.metric={model.metric!r}. Omit metric.")
    if vector_bits is not None:
        vector_bits = validate_integer("vector_bits", vector_bits, 1, MAX_VECTOR_BITS)
        if method == "mesh" and model is None:  # `create` would refuse it only after the fit
            raise InputError("method='mesh' stores unquantized vectors. Omit vector_bits.")
    if codes_only and (vector_bits is not None or sample_queries is not None):
        raise InputError(
            "vector_bits and sample_queries apply to stored vectors, and codes_only=True stores none."
        )
    with use_client(client):
        views = open_views(features) if model is None else model.open_views(features)
        load = _create_feature_load(views, ids, labels, columns, None)
        if vector_bits is not None and (method, bits, model) == ("itq", None, None):
            bits = _COMPACT_CODE_BITS

        def create_index(pending_jobs: Mapping[str, JsonValue]) -> Index:
            fitted_model = model or fit_model(
                views, load.metadata.labels, method, bits, metric, seed, class_vectors=class_vectors
            )
            user_metadata = {**(settings or {}), **pending_jobs}
            if feature_names := collect_feature_names(views):  # `sample_queries` are read before any row
                user_metadata[FEATURE_NAMES_KEY] = feature_names
            return create(
                path,
                fitted_model,
                bits=bits,
                codes_only=codes_only,
                vector_bits=vector_bits,
                settings=user_metadata,
            )

        options = f"({method!r}, {bits!r}, {metric!r}, {seed!r}, {_describe_model(model)}, {codes_only!r})"
        if vector_bits is not None:
            options += f" vector_bits {vector_bits!r}"
        return _run_build(path, load, options, create_index, sample_queries)


def build_codes(
    path: PathArgument,
    codes: Features,
    ids: Ids | None = None,
    labels: LabelsArgument | None = None,
    bits: int | None = None,
    bit_order: BitOrder = "big",
    *,
    columns: ColumnsArgument | None = None,
    client: Client | None = None,
) -> Index:
    """Build an index of precomputed codes. Without `bits`, every bit of their bytes counts."""
    with use_client(client):
        load = _create_code_load(codes, bits, bit_order, ids, labels, columns, None)
        bit_count = bits or 8 * load.content.shape[1]  # type: ignore[union-attr]
        return _run_build(
            path, load, repr(bit_count), lambda jobs: create(path, bits=bit_count, settings=jobs)
        )


def add_features(
    path: PathArgument,
    features: Features,
    ids: Ids | None = None,
    labels: LabelsArgument | None = None,
    *,
    columns: ColumnsArgument | None = None,
    client: Client | None = None,
) -> Index:
    """Add a whole input to an index. Repeating the call, finished or not, adds no row twice."""
    index = Index(path)
    with use_client(client):
        views = open_feature_views(index.snapshot, features, "Add codes, with --codes.")
        return _run_add(index, _create_feature_load(views, ids, labels, columns, index.id_type))


def add_codes(
    path: PathArgument,
    codes: Features,
    ids: Ids | None = None,
    labels: LabelsArgument | None = None,
    bit_order: BitOrder = "big",
    *,
    columns: ColumnsArgument | None = None,
    client: Client | None = None,
) -> Index:
    """`add_features` for precomputed codes."""
    index = Index(path)
    bit_count = index.view.require_codes("Adding codes")
    with use_client(client):
        return _run_add(
            index, _create_code_load(codes, bit_count, bit_order, ids, labels, columns, index.id_type)
        )


def _create_feature_load(
    views: dict[str, Source],
    ids: Ids | None,
    labels: LabelsArgument | None,
    columns: ColumnsArgument | None,
    id_type: type | None,
) -> BulkLoad:
    source = next(iter(views.values()))
    return BulkLoad(views, resolve_row_metadata(source, source.row_count, ids, labels, columns, id_type))


def _create_code_load(
    codes: Features,
    bit_count: int | None,
    bit_order: BitOrder,
    ids: Ids | None,
    labels: LabelsArgument | None,
    columns: ColumnsArgument | None,
    id_type: type | None,
) -> BulkLoad:
    source = open_code_source(codes, bit_count)
    packed = open_codes(source, bit_count, bit_order)
    return BulkLoad(packed, resolve_row_metadata(source, len(packed), ids, labels, columns, id_type))


def _describe_model(model: Model | None) -> str:
    """The text is part of a stored job key, so it must not follow changes to `Model.__repr__`."""
    if model is None:
        return "None"
    return f"<{model.method} model: {model.bits} bits, {model.metric}, widths {model.view_dimensions}>"


def _resolve_job(snapshot: Snapshot | None, load: BulkLoad, format_1_key: str) -> tuple[BulkLoad, str]:
    """Return the load to run and its job key, which is the format 1 key followed by a column digest."""
    if snapshot is None or format_1_key not in snapshot.user_metadata.get(PENDING_JOBS_KEY, {}):
        return load, f"{format_1_key} columns {load.column_fingerprint}"
    if load.metadata.columns is not None:
        _logger.warning(
            "The interrupted load of %s began without columns, so it finishes without them. "
            "Add them with update.",
            snapshot.path,
        )
    return load.drop_columns(), format_1_key


def _run_build(
    path: PathArgument,
    load: BulkLoad,
    options: str,
    create_index: Callable[[Mapping[str, JsonValue]], Index],
    sample_queries: Features | None = None,
) -> Index:
    directory = manifest.resolve_index_path(path)
    index = Index(directory) if (directory / MANIFEST_NAME).exists() else None
    keep_directory = index is None and directory.exists()
    pending_jobs = {} if index is None else index.user_metadata.get(PENDING_JOBS_KEY, {})
    if not pending_jobs:
        manifest.validate_new_index_path(directory)
    load, job_key = _resolve_job(
        None if index is None else index.snapshot, load, f"build {load.fingerprint} {options}"
    )
    if index is None:
        index = create_index({PENDING_JOBS_KEY: {job_key: 0}})
    elif job_key not in pending_jobs:
        raise InputError(
            f"There is already an unfinished index at {directory}, from other input or options. Run that "
            "build again, remove the directory, or choose another path."
        )
    with index.writer() as writer:
        if job_key not in writer.snapshot.user_metadata.get(PENDING_JOBS_KEY, {}):
            return index.refresh()  # another process finished it
        try:
            if sample_queries is not None:
                writer.set_sample_queries(sample_queries)
            load.write_rows(writer, job_key, {})
        except InputError:
            # Corrected input has another job key, and this index would block it. Other writers' rows stay.
            if writer.snapshot.rows_added == writer.snapshot.user_metadata[PENDING_JOBS_KEY][job_key]:
                _remove_index(directory, keep_directory)
            raise
    if len(index) < load.row_count:
        _logger.warning(
            "%s rows were replaced by later rows with the same id. To keep all, give each its own id.",
            f"{load.row_count - len(index):,}",
        )
    return index


def _remove_index(directory: Path, keep_directory: bool) -> None:
    try:
        for file in (
            directory / MANIFEST_NAME,
            *manifest.list_orphan_files(directory, ()),
            directory / LOCK_NAME,
        ):
            file.unlink()
        if not keep_directory:
            directory.rmdir()
    except OSError as error:  # the caller is raising the input error, which matters more
        _logger.warning("Could not remove the incomplete index at %s: %s", directory, error)


def _run_add(index: Index, load: BulkLoad) -> Index:
    format_1_key = f"add {load.fingerprint}"
    with index.writer() as writer:
        index.refresh()
        snapshot = writer.snapshot
        load, job_key = _resolve_job(snapshot, load, format_1_key)
        committed_count = snapshot.user_metadata.get(PENDING_JOBS_KEY, {}).get(job_key, 0)
        has_explicit_ids = load.metadata.ids is not None and not load.metadata.ids_are_guessed
        # To the caller, a kill just after the final commit looks like any other interruption.
        was_last_add = snapshot.user_metadata.get(LAST_ADD_KEY) in (
            [job_key, len(snapshot)],
            [format_1_key, len(snapshot)],
        )
        if was_last_add and not has_explicit_ids:
            _logger.warning(
                "These rows were the last to be added to %s, so they are not added again. "
                "To have them twice, give them ids.",
                index.path,
            )
            return index
        if not committed_count and len(load.split_steps()) > 1:
            load.validate_features()
            load.validate_guessed_ids(index)
        final_row_count = len(snapshot) + load.row_count - committed_count
        load.write_rows(writer, job_key, {LAST_ADD_KEY: [job_key, final_row_count]})
    return index
