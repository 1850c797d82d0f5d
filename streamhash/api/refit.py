"""Fits a new model on an index's own vectors, and encodes every row again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from streamhash.api.arguments import PathArgument
from streamhash.api.index import Index, resolve_index
from streamhash.api.queries import open_feature_views
from streamhash.core.source import DEFAULT_VIEW, Source
from streamhash.errors import InputError
from streamhash.indexing.batch import Batch
from streamhash.indexing.commit import attach_model
from streamhash.indexing.merge import iter_merged_batches
from streamhash.indexing.operations import set_sample_queries
from streamhash.indexing.policy import MaintenancePolicy
from streamhash.indexing.session import WriteSession
from streamhash.indexing.shard_writer import ShardLayout, write_shards
from streamhash.models.base import Model
from streamhash.readers.features import Features
from streamhash.runtime.executor import Client, get_client, map_blocks, use_client
from streamhash.store import schema
from streamhash.store.id_index import update_id_indexes
from streamhash.store.shard import Shard
from streamhash.store.snapshot import Snapshot
from streamhash.training.fit import fit_model

if TYPE_CHECKING:
    import pyarrow as pa

_LOCK_TIMEOUT_SECONDS = 5.0


class _LiveVectorSource(Source):
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.name = str(snapshot.path)
        self.row_count = len(snapshot)
        self.dimension = snapshot.dimension

    def read_raw(self, start: int, stop: int) -> np.ndarray:
        return self.take_rows(np.arange(start, stop))

    def take_rows(self, row_indices: np.ndarray) -> np.ndarray:
        return self._snapshot.read_vectors(self._snapshot.get_live_addresses(row_indices))

    def get_change_token(self) -> object:
        return self._snapshot.manifest_bytes


def refit(
    index: Index | PathArgument,
    method: str | None = None,
    bits: int | None = None,
    seed: int = 0,
    *,
    model: Model | None = None,
    sample_queries: Features | None = None,
    client: Client | None = None,
) -> Index:
    """Fit a new model on an index's vectors, or take `model`, and encode every row again.

    `method` and `bits` default to the current model's. Vectors, ids, labels, columns, order and checkpoint
    are unchanged. It is one commit, so until it ends the disk holds the index twice.
    """
    index = resolve_index(index)
    with use_client(client):
        session = WriteSession(index.path, _LOCK_TIMEOUT_SECONDS, index.snapshot)
        try:
            with session.begin_call() as transaction:
                _validate_refit(session.snapshot, method, model)
                if sample_queries is not None:
                    set_sample_queries(transaction, open_feature_views(session.snapshot, sample_queries, ""))
                snapshot = transaction.snapshot
                model = model or _fit_stored_vectors(snapshot, method, bits, seed)
                snapshot = attach_model(snapshot, model, transaction.layout.create_path(schema.MODEL_FILE))
                layout = replace(transaction.layout, bits=model.bits)
                session.commit_rewrite(_encode_snapshot(snapshot, layout), MaintenancePolicy.FULL)
        finally:
            session.close()
    return index.refresh()


def _validate_refit(snapshot: Snapshot, method: str | None, model: Model | None) -> None:
    if model is not None and not isinstance(model, Model):
        raise InputError(f"model must be a streamhash.Model, got {type(model).__name__}.")
    methods = (snapshot.model and snapshot.model.method, method if model is None else model.method)
    if not snapshot.has_vectors or "mesh" in methods:
        raise InputError(
            f"{snapshot.path} cannot be refitted: that needs stored vectors, and ITQ or KSpH. "
            "Build a new index from the features."
        )
    if model is not None and (model.vector_dimension, model.metric) != (snapshot.dimension, snapshot.metric):
        raise InputError(
            f"model has dimension {model.vector_dimension} and metric {model.metric}, but {snapshot.path} "
            f"has dimension {snapshot.dimension} and metric {snapshot.metric}."
        )


def _fit_stored_vectors(snapshot: Snapshot, method: str | None, bits: int | None, seed: int) -> Model:
    view, default_method = DEFAULT_VIEW, "itq"
    if snapshot.model is not None:
        (view,) = snapshot.model.view_dimensions
        default_method = snapshot.model.method
        bits = snapshot.bits if bits is None else bits
    features = {view: _LiveVectorSource(snapshot.reset_verification())}
    return fit_model(
        features, method=method or default_method, bits=bits, metric=str(snapshot.metric), seed=seed
    )


def _encode_snapshot(snapshot: Snapshot, layout: ShardLayout) -> Snapshot:
    assert snapshot.model is not None
    work = partial(_encode_shard, layout, snapshot.model, snapshot.stored_fields, get_client() is not None)
    results = map_blocks(work, [shard for shard in snapshot.shards if shard.live_row_count], label="Encoding")
    shards = tuple(shard for new_shards in results for shard in new_shards)
    id_indexes = update_id_indexes(shards, (), layout.create_path)
    return replace(snapshot, shards=shards, id_indexes=id_indexes, segments=(), calibration={}, origin=None)


def _encode_shard(
    layout: ShardLayout, model: Model, fields: Sequence[pa.Field], sync: bool, shard: Shard
) -> tuple[Shard, ...]:
    (view,) = model.view_dimensions

    def encode_batch(batch: Batch) -> Batch:
        assert batch.vectors is not None
        return replace(batch, codes=model.encode({view: shard.decode_vectors(batch.vectors)}))

    return write_shards(layout, map(encode_batch, iter_merged_batches([shard], fields)), sync=sync)
