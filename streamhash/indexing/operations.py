"""The row operations of a writer, on inputs that are already resolved."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from streamhash.core.metadata import RowMetadata
from streamhash.core.source import Source, collect_feature_names
from streamhash.errors import InputError
from streamhash.indexing import shard_writer
from streamhash.indexing.batch import (
    MAX_COLUMN_BATCH_ROWS,
    BatchReader,
    CodeReader,
    FeatureReader,
    get_copy_batch_size,
    read_column_table,
    read_stored_batch,
)
from streamhash.indexing.merge import find_merged_dtype
from streamhash.indexing.transaction import Transaction
from streamhash.io.sections import SectionWriter
from streamhash.runtime.executor import (
    check_workers_can_read,
    count_task_slots,
    get_client,
    map_blocks,
    map_blocks_locally,
)
from streamhash.runtime.memory import get_block_row_count, split_range
from streamhash.store import schema
from streamhash.store.ids import pack_ids
from streamhash.store.shard import Shard

if TYPE_CHECKING:
    import pyarrow as pa

_MAX_SAMPLE_QUERIES = 4096


def add_features(transaction: Transaction, views: Mapping[str, Source], metadata: RowMetadata) -> None:
    snapshot = transaction.snapshot
    source = next(iter(views.values()))
    if source.row_count:
        transaction.register_feature_names(collect_feature_names(views))
    quantize = None
    if snapshot.has_vectors and source.row_count:
        is_float32 = snapshot.vector_bits or (snapshot.model is not None and snapshot.model.derives_vectors)
        transaction.register_vector_dtype("float32" if is_float32 else source.stored_dtype.name)
        if snapshot.vector_bits and snapshot.metric:
            from streamhash.indexing.codebook import update_codebook

            quantize = partial(update_codebook(transaction, source).encode_vectors, metric=snapshot.metric)
    reader = FeatureReader(
        views,
        metadata,
        transaction.next_id,
        snapshot.model,
        snapshot.has_vectors,
        snapshot.has_features,
        quantize,
    )
    _add_rows(transaction, reader, source.row_count, metadata)


def add_codes(transaction: Transaction, codes: np.ndarray, metadata: RowMetadata) -> None:
    if transaction.snapshot.has_vectors and len(codes):
        if not transaction.is_index_empty:
            raise InputError(
                f"{transaction.snapshot.path} stores a vector for each code, and search needs them. "
                "Add the features, or create the index with codes_only=True."
            )
        transaction.drop_vectors()
    _add_rows(transaction, CodeReader(codes, metadata, transaction.next_id), len(codes), metadata)


def _add_rows(transaction: Transaction, reader: BatchReader, row_count: int, metadata: RowMetadata) -> None:
    snapshot = transaction.snapshot
    if metadata.ids is None and row_count and snapshot.id_type is str:
        raise InputError(f"{snapshot.path} has string ids, so it cannot number the rows. Pass ids.")
    if metadata.ids is None and transaction.next_id + row_count > 2**63:
        raise InputError(f"No int64 values remain above the ids of {snapshot.path}. Pass ids.")
    transaction.validate_row_count(row_count)
    transaction.register_labels(metadata.labels)
    with _protect_existing_rows(transaction, metadata.ids_are_guessed):
        if get_client() is None or row_count <= reader.batch_size:
            for batch in map_blocks_locally(
                reader.read_batch, split_range(row_count, reader.batch_size), label="Adding"
            ):
                transaction.add_batch(batch)
            return
        check_workers_can_read(snapshot.path, "the index")
        slot_count = count_task_slots()
        task_count = slot_count * -(-row_count // (slot_count * shard_writer.SHARD_ROWS))
        row_ranges = split_range(row_count, max(reader.batch_size, -(-row_count // task_count)))
        for shards in map_blocks(
            partial(_write_range, transaction.layout, reader), row_ranges, label="Adding"
        ):
            transaction.add_shards(shards)


@contextmanager
def _protect_existing_rows(transaction: Transaction, is_enabled: bool) -> Iterator[None]:
    """Make it an error for a row that the block adds to replace another."""
    if not is_enabled:
        yield
        return
    transaction.flush()
    transaction.allows_replacement = False
    yield
    transaction.flush()
    transaction.allows_replacement = True


def _write_range(
    layout: shard_writer.ShardLayout, reader: BatchReader, row_range: tuple[int, int]
) -> tuple[Shard, ...]:
    start, stop = row_range
    batches = map(reader.read_batch, split_range(stop, reader.batch_size, start))
    return shard_writer.write_shards(layout, batches, sync=True)


def update_rows(transaction: Transaction, row_addresses: np.ndarray, metadata: RowMetadata) -> None:
    """Set the labels and columns of `metadata` for rows of the flushed snapshot."""
    transaction.register_labels(metadata.labels)
    for start, stop in split_range(len(row_addresses), 4 * MAX_COLUMN_BATCH_ROWS):
        if (table := read_column_table(metadata.slice_rows(start, stop))) is not None:
            transaction.update_rows(row_addresses[start:stop], table)


def copy_rows(transaction: Transaction, row_addresses: np.ndarray, metadata: RowMetadata) -> None:
    """Add rows of the flushed snapshot again, with the ids of `metadata` and its labels and columns."""
    assert metadata.ids is not None
    transaction.validate_row_count(len(row_addresses))
    transaction.register_labels(metadata.labels)
    snapshot = transaction.snapshot.reset_verification()
    shard_indices = np.searchsorted(snapshot.shard_offsets, row_addresses, "right") - 1
    dtype_name = find_merged_dtype([snapshot.shards[index] for index in np.unique(shard_indices)])
    # Each run of rows from one shard is read together, which keeps the order of `row_addresses`.
    boundaries = np.flatnonzero(np.diff(shard_indices, prepend=-1, append=-1)).tolist()
    for run_start, run_stop in pairwise(boundaries):
        shard = snapshot.shards[shard_indices[run_start]]
        shard_offset = snapshot.shard_offsets[shard_indices[run_start]]
        for start, stop in split_range(run_stop, get_copy_batch_size(shard), run_start):
            batch = read_stored_batch(
                shard, row_addresses[start:stop] - shard_offset, snapshot.stored_fields, dtype_name
            )
            table = _override_columns(batch.columns, read_column_table(metadata.slice_rows(start, stop)))
            transaction.add_batch(replace(batch, ids=pack_ids(metadata.ids[start:stop]), columns=table))


def _override_columns(table: pa.Table | None, overrides: pa.Table | None) -> pa.Table | None:
    if table is None or overrides is None:
        return overrides if table is None else table
    for name in table.column_names:
        if name not in overrides.column_names:
            overrides = overrides.append_column(name, table[name])
    return overrides


def set_sample_queries(transaction: Transaction, views: Mapping[str, Source]) -> None:
    """Store a sample of the queries in `views` as vectors, on which maintenance then calibrates."""
    snapshot = transaction.snapshot
    source = next(iter(views.values()))
    if not snapshot.has_vectors:
        raise InputError(f"sample_queries needs stored vectors, but {snapshot.path} has codes only. Omit it.")
    if not source.row_count:
        raise InputError(f"sample_queries ({source.name}) has no rows. Pass some, or omit it.")
    count = min(_MAX_SAMPLE_QUERIES, get_block_row_count(sum(view.dimension for view in views.values())))
    samples = {name: view.sample_rows(count, seed=0) for name, view in views.items()}
    vectors = (
        next(iter(samples.values()))
        if snapshot.model is None
        else snapshot.model.compute_query_vectors(samples)
    )
    writer = SectionWriter(transaction.layout.create_path(schema.SAMPLE_QUERIES_FILE))
    writer.append(schema.SAMPLE_QUERIES, vectors)
    transaction.snapshot = replace(
        snapshot, sample_queries=writer.finish({}, sync=False), recall_ceiling=None
    )
