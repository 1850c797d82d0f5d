"""Batches of rows on their way into a shard, read from features, from codes or from other shards."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

import numpy as np

from streamhash.core.metadata import RowMetadata
from streamhash.core.source import Source
from streamhash.models.base import Model
from streamhash.runtime.memory import get_block_row_count
from streamhash.store import schema
from streamhash.store.ids import PackedIds, pack_ids
from streamhash.store.shard import Shard, import_columns_module
from streamhash.store.vectors import get_numpy_dtype, narrow_vectors

if TYPE_CHECKING:
    import pyarrow as pa

MAX_COLUMN_BATCH_ROWS = 1 << 13  # the size of an input's text columns is unknown until they are read


@dataclass(frozen=True)
class Batch:
    codes: np.ndarray
    ids: PackedIds
    vectors: np.ndarray | None = None
    input_dtype: np.dtype | None = None  # the dtype of `vectors` before lossless narrowing
    features: np.ndarray | None = None  # float32 input rows, if the model derives the vectors from them
    columns: pa.Table | None = None  # includes `labels`

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def buffered_bytes(self) -> int:
        """The size of the parts that stay in memory until their shard is finished."""
        return self.codes.nbytes + self.ids.nbytes + (0 if self.columns is None else self.columns.nbytes)

    def slice_rows(self, start: int, stop: int) -> Batch:
        return replace(
            self,
            codes=self.codes[start:stop],
            ids=self.ids[start:stop],
            vectors=None if self.vectors is None else self.vectors[start:stop],
            features=None if self.features is None else self.features[start:stop],
            columns=None if self.columns is None else self.columns.slice(start, stop - start),
        )


class BatchReader(Protocol):
    """Picklable. It can read any range again, in any thread or process."""

    @property
    def batch_size(self) -> int: ...

    def read_batch(self, row_range: tuple[int, int]) -> Batch: ...


def read_column_table(metadata: RowMetadata) -> pa.Table | None:
    """Return the columns and the labels of `metadata` as one table, or None if it has neither."""
    if metadata.columns is None and metadata.labels is None:
        return None
    return import_columns_module().create_table(metadata.columns, metadata.labels)


def _read_ids(metadata: RowMetadata, first_id: int, start: int, stop: int) -> PackedIds:
    return first_id + np.arange(start, stop) if metadata.ids is None else pack_ids(metadata.ids[start:stop])


def _limit_batch_size(batch_size: int, metadata: RowMetadata) -> int:
    return batch_size if metadata.columns is None else min(batch_size, MAX_COLUMN_BATCH_ROWS)


@dataclass(frozen=True)
class FeatureReader:
    views: Mapping[str, Source]
    metadata: RowMetadata
    first_id: int  # used if `metadata` has no ids
    model: Model | None
    keeps_vectors: bool
    keeps_features: bool
    quantize: Callable[[np.ndarray], np.ndarray] | None  # from float32 vectors to stored rows

    @property
    def batch_size(self) -> int:
        dimension = sum(source.dimension for source in self.views.values())
        batch_size = get_block_row_count(dimension) if self.model is None else self.model.batch_size
        return _limit_batch_size(batch_size, self.metadata)

    def read_batch(self, row_range: tuple[int, int]) -> Batch:
        start, stop = row_range
        model = self.model
        metadata = replace(self.metadata, ids=None).slice_rows(start, stop)
        float_views = {}
        for view, source in self.views.items():
            vectors, float_views[view] = source.read_stored(start, stop)
        features = None
        if model is None:
            codes = np.empty((stop - start, 0), np.uint8)
        elif model.derives_vectors and self.keeps_vectors:
            codes, vectors = model.encode_with_vectors(float_views, metadata.labels)
            features = _concatenate_views(model, float_views, stop - start) if self.keeps_features else None
        else:
            codes = model.encode_batch(float_views, metadata.labels)
        if self.quantize is not None:
            vectors = self.quantize(next(iter(float_views.values())))
        return Batch(
            codes,
            _read_ids(self.metadata, self.first_id, start, stop),
            narrow_vectors(vectors) if self.keeps_vectors else None,
            vectors.dtype,
            features,
            read_column_table(metadata),
        )


def _concatenate_views(model: Model, views: Mapping[str, np.ndarray], row_count: int) -> np.ndarray:
    return np.hstack(
        [
            views[view] if view in views else np.zeros((row_count, dimension), np.float32)
            for view, dimension in model.view_dimensions.items()
        ]
    )


@dataclass(frozen=True)
class CodeReader:
    codes: np.ndarray
    metadata: RowMetadata
    first_id: int

    @property
    def batch_size(self) -> int:
        return _limit_batch_size(get_block_row_count(self.codes.shape[1] // 4 + 1), self.metadata)

    def read_batch(self, row_range: tuple[int, int]) -> Batch:
        start, stop = row_range
        return Batch(
            self.codes[start:stop],
            _read_ids(self.metadata, self.first_id, start, stop),
            columns=read_column_table(replace(self.metadata, ids=None).slice_rows(start, stop)),
        )


def get_copy_batch_size(shard: Shard) -> int:
    """Return how many rows of `shard` to hold in memory at a time."""
    row_size = sum(file.size for file in shard.files) // shard.row_count
    return get_block_row_count(row_size // 2 + 1)


def read_stored_batch(
    shard: Shard, row_indices: np.ndarray, fields: Sequence[pa.Field], dtype_name: str | None
) -> Batch:
    """Read some rows of a shard, with the columns `fields` and with vectors of dtype `dtype_name`."""
    vectors = features = columns = None
    if dtype_name is not None:
        is_range = bool((np.diff(row_indices) == 1).all())
        vectors = shard.read_stored_vectors(
            slice(row_indices[0], row_indices[-1] + 1) if is_range else row_indices
        )
        vectors = vectors.astype(get_numpy_dtype(dtype_name), copy=False)
    if shard.features_file is not None:
        features = shard.features_file.take_rows(schema.FEATURES, row_indices)
    if fields:
        columns = import_columns_module().gather_table([(shard.column_files, row_indices)], fields)
    ids = shard.id_reader.read_packed_ids(row_indices)
    return Batch(shard.read_codes(row_indices), ids, vectors, None, features, columns)
