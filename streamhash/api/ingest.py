"""Copies features into a zarr store whose chunks match the blocks that a fit reads."""

from __future__ import annotations

import os
import secrets
import shutil
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import zarr

from streamhash.core.metadata import RowMetadata
from streamhash.core.source import Source, is_bfloat16
from streamhash.errors import InputError
from streamhash.io import disk
from streamhash.readers.columns import ColumnInput
from streamhash.readers.features import Features, open_source
from streamhash.readers.ids import Ids
from streamhash.readers.labels import LabelInput
from streamhash.readers.metadata import resolve_row_metadata
from streamhash.readers.names import GUESSED_ID_NAME
from streamhash.readers.open import INGEST_ATTRIBUTE, INGEST_TABLE_NAME
from streamhash.runtime.executor import Client, check_workers_can_read, map_blocks, use_client
from streamhash.runtime.memory import get_block_row_count, split_range

_ROW_GROUP_SIZE = 1 << 15


def ingest(
    store: str | os.PathLike[str],
    features: Features,
    ids: Ids | None = None,
    labels: LabelInput | None = None,
    *,
    columns: ColumnInput | None = None,
    client: Client | None = None,
) -> Source:
    """Copy features, with their ids, labels and columns, to a new zarr store, and return it as a Source.

    float16 and integers of up to 16 bits keep their dtype; other values become float32. Each chunk has a
    checksum. The store appears only once it is complete.
    """
    path, source = Path(store).expanduser().absolute(), open_source(features)
    if os.path.lexists(path):
        raise InputError(f"{path} already exists. Choose another name, or remove it first.")
    if not source.row_count:
        raise InputError(f"{source.name} has no rows to copy.")
    metadata = resolve_row_metadata(source, source.row_count, ids, labels, columns)
    has_table = any(value is not None for value in (metadata.ids, metadata.labels, metadata.columns))
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(8)}.tmp")
    try:
        with use_client(client), disk.translate_os_errors("write", path):
            temporary_path.mkdir()
            check_workers_can_read(temporary_path, "the new store")
            array = zarr.create_array(
                temporary_path,
                shape=(source.row_count, source.dimension),
                chunks=(min(source.row_count, get_block_row_count(source.dimension)), source.dimension),
                dtype="float32" if is_bfloat16(source.stored_dtype) else source.stored_dtype,
                compressors=[
                    zarr.codecs.BloscCodec(cname="lz4", shuffle="shuffle"),
                    zarr.codecs.Crc32cCodec(),
                ],
                attributes={INGEST_ATTRIBUTE: INGEST_TABLE_NAME} if has_table else {},
                config={"write_empty_chunks": True},
            )
            for _ in map_blocks(partial(_copy_block, source, array), source.split_blocks(), label="Copying"):
                pass
            if has_table:
                _write_table(temporary_path / INGEST_TABLE_NAME, source.row_count, metadata)
        disk.rename_file(temporary_path, path)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)  # it no longer exists after the rename
    return open_source(path)


def _copy_block(source: Source, array: zarr.Array, row_range: tuple[int, int]) -> None:
    array[slice(*row_range)] = source.read_stored(*row_range)[0].astype(array.dtype, copy=False)


def _write_table(path: Path, row_count: int, metadata: RowMetadata) -> None:
    def build_table(start: int, stop: int) -> pa.Table:
        columns = {}
        if metadata.ids is not None:
            ids = metadata.ids[start:stop]  # strings as bytes, because a file name need not be valid UTF-8
            id_name = GUESSED_ID_NAME if metadata.ids_are_guessed else "id"
            columns[id_name] = pa.array(list(map(os.fsencode, ids)) if ids.dtype == object else ids)
        if metadata.labels is not None:
            labels = metadata.labels.slice_rows(start, stop)
            classes = pa.array([os.fsencode(c) if isinstance(c, str) else c for c in labels.classes] or [0])
            columns["labels"] = pa.LargeListArray.from_arrays(
                labels.offsets, classes.take(labels.class_indices)
            )
        if metadata.columns is not None:
            table = metadata.columns.read(start, stop)
            columns |= dict(zip(table.column_names, table.columns, strict=True))
        return pa.table(columns)

    with pq.ParquetWriter(path, build_table(0, 1).schema, write_page_checksum=True) as writer:
        for start, stop in split_range(row_count, _ROW_GROUP_SIZE):
            writer.write_table(build_table(start, stop))
