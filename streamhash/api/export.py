"""Exports rows to one Parquet file, or to NumPy files that FAISS's binary indexes read as they are."""

from __future__ import annotations

import logging
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np

from streamhash.api.arguments import ALL_COLUMNS, BitOrder, ColumnNames, Filter, PathArgument
from streamhash.api.index import Index, resolve_index
from streamhash.api.row_batch import RowBatch, create_empty_batch, iter_row_batches
from streamhash.api.view import SnapshotView
from streamhash.core.source import convert_to_float32, is_bfloat16
from streamhash.errors import InputError
from streamhash.io import disk
from streamhash.readers.codes import BIT_ORDERS
from streamhash.runtime.memory import get_block_row_count
from streamhash.runtime.progress import track_progress
from streamhash.search.results import convert_ids_to_arrow, prepend_arrays
from streamhash.store.row_filter import RowFilter

if TYPE_CHECKING:
    import pyarrow as pa

_MAX_BATCH_ROWS = 1 << 16
_COLUMN_BYTES_PER_ROW = 512  # an allowance for the id and the columns, whose size is not known

_logger = logging.getLogger("streamhash")


def export(
    index: Index | PathArgument,
    output: PathArgument,
    *,
    where: Filter | None = None,
    columns: ColumnNames | None = ALL_COLUMNS,
    vectors: bool | None = None,
    bit_order: BitOrder = "big",
) -> list[Path]:
    """Write the rows that match `where`, in insertion order, and return the new files.

    `output` selects the format. No file is overwritten, and a failed export leaves none behind.

    - `NAME.parquet`: `id`, `vector` (or `code` without vectors), `labels` if there are any, and `columns`.
    - `NAME.npz`: the arrays `codes`, `ids` and `vectors`.
    - `NAME.npy`: the codes, with `NAME.ids.npy` beside them.
    - A directory: `codes.npy` and `ids.npy`.

    `vectors=False` omits the vectors, and `vectors=True` adds a file of them to the last two forms.
    """
    if not isinstance(output, str | os.PathLike):
        raise InputError(f"output must be a string or a Path, got {type(output).__name__}.")
    if bit_order not in BIT_ORDERS:
        raise InputError(f"bit_order must be 'big' or 'little', got {bit_order!r}.")
    # Pages that this process verified earlier may have been corrupted on disk since.
    snapshot = resolve_index(index).snapshot.reset_verification()
    view = SnapshotView(snapshot)
    output = Path(output).expanduser()
    suffix = output.suffix.lower()
    column_names = view.resolve_columns(columns)
    has_explicit_columns = not (isinstance(columns, str) and columns == ALL_COLUMNS)
    if column_names and has_explicit_columns and suffix != ".parquet":
        raise InputError(f"columns needs Parquet output, got {output}. Export to NAME.parquet.")
    if vectors and not snapshot.has_vectors:
        raise InputError(f"vectors=True, but {snapshot.path} stores codes only.")
    if vectors is None:
        vectors = snapshot.has_vectors and (suffix in (".parquet", ".npz") or not snapshot.bits)
    array_names = ["codes", "ids", *(["vectors"] if vectors else [])]
    if not snapshot.bits:
        array_names = [*array_names[2:], "ids"]
    paths = _get_output_paths(output, array_names)
    for path in paths:
        if os.path.lexists(path):
            raise InputError(f"{path} already exists. Remove it, or export to another path.")

    if vectors and snapshot.vector_bits:
        _logger.warning(
            "%s was built with vector_bits=%d, so the exported vectors are approximate.",
            snapshot.path,
            snapshot.vector_bits,
        )
    exporter = _Exporter(view, view.select_rows(where), bit_order)
    with disk.translate_os_errors("write", output), ExitStack() as stack:
        paths[0].parent.mkdir(parents=True, exist_ok=True)
        temporary_paths = [
            stack.enter_context(disk.write_atomically(path, overwrite=False)) for path in paths
        ]
        if suffix == ".parquet":
            exporter.write_parquet(temporary_paths[0], column_names, vectors)
        elif suffix == ".npz":
            with zipfile.ZipFile(temporary_paths[0], "x") as archive:
                for name in array_names:
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        exporter.write_array(member, name)
        else:
            for temporary_path, name in zip(temporary_paths, array_names, strict=True):
                with temporary_path.open("xb") as file:
                    exporter.write_array(file, name)
        for temporary_path in temporary_paths:
            disk.sync_file(temporary_path)
    return paths


def _get_output_paths(output: Path, array_names: list[str]) -> list[Path]:
    match output.suffix.lower():
        case ".parquet" | ".npz":
            return [output]
        case ".npy":
            return [output, *(output.with_suffix(f".{name}.npy") for name in array_names[1:])]
        case ".csv" | ".tsv" | ".json" | ".jsonl" | ".arrow" | ".feather" | ".h5" | ".hdf5" | ".zarr" | ".pq":
            raise InputError(
                f"export cannot write {output.suffix} files. Use .parquet, .npz, .npy or a directory."
            )
        case _:
            return [output / f"{name}.npy" for name in array_names]


@dataclass(frozen=True)
class _Exporter:
    view: SnapshotView
    row_filter: RowFilter
    bit_order: BitOrder

    def write_array(self, file: IO[bytes], name: str) -> None:
        """Write the array `name` in the .npy format."""
        readers: dict[str, Callable[[RowBatch], np.ndarray]] = {
            "codes": self._read_codes,
            "ids": lambda batch: batch.ids,
            "vectors": _read_vectors,
        }
        empty = readers[name](create_empty_batch(self.view, ()))
        if empty.dtype == object:
            empty = empty.astype(self._get_string_dtype())
        shape = (self.row_filter.row_count, *empty.shape[1:])
        np.lib.format.write_array_header_1_0(
            file, {"descr": empty.dtype.str, "fortran_order": False, "shape": shape}
        )
        for batch in self._iter_batches(empty.itemsize * int(np.prod(shape[1:]))):
            file.write(np.ascontiguousarray(readers[name](batch), empty.dtype).view(np.uint8).data)

    def write_parquet(self, path: Path, column_names: tuple[str, ...], include_vectors: bool) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        schema = self._build_table(create_empty_batch(self.view, column_names), include_vectors).schema
        if self.view.snapshot.id_type is str and any(
            convert_ids_to_arrow(batch.ids).type == pa.binary() for batch in self._iter_batches(1, label="")
        ):
            schema = schema.set(0, pa.field("id", pa.binary()))
        snapshot = self.view.snapshot
        if include_vectors and snapshot.vector_bits:
            schema = schema.with_metadata({"vector_bits": str(snapshot.vector_bits)})
        row_byte_count = 4 * self.view.input_dimension if include_vectors else snapshot.bits
        # Dictionary encoding and compression only slow down the values of a vector.
        scalar_names = [field.name for field in schema if not pa.types.is_fixed_size_list(field.type)]
        compression = dict.fromkeys(scalar_names, "zstd")
        with pq.ParquetWriter(
            path, schema, use_dictionary=scalar_names, compression=compression, write_page_checksum=True
        ) as writer:
            for batch in self._iter_batches(row_byte_count + _COLUMN_BYTES_PER_ROW, column_names):
                writer.write_table(self._build_table(batch, include_vectors).cast(schema))

    def _build_table(self, batch: RowBatch, include_vectors: bool) -> pa.Table:
        import pyarrow as pa

        from streamhash.search.column_filter import convert_labels_to_arrow, get_label_arrow_type

        snapshot = self.view.snapshot
        arrays = {"id": convert_ids_to_arrow(batch.ids)}
        if include_vectors or snapshot.bits:
            name, matrix = (
                ("vector", _read_vectors(batch)) if include_vectors else ("code", self._read_codes(batch))
            )
            arrays[name] = pa.FixedSizeListArray.from_arrays(matrix.reshape(-1), matrix.shape[1])
        if snapshot.label_type is not None:
            arrays["labels"] = convert_labels_to_arrow(batch.label_set, get_label_arrow_type(snapshot))
        return prepend_arrays(arrays, batch.read_column_table())

    def _iter_batches(
        self, row_byte_count: int, column_names: tuple[str, ...] = (), label: str = "Exporting"
    ) -> Iterator[RowBatch]:
        batch_size = min(_MAX_BATCH_ROWS, get_block_row_count(row_byte_count // 4 + 1))
        batches = iter_row_batches(self.view, self.row_filter, column_names, batch_size)
        return track_progress(batches, label, None)

    def _read_codes(self, batch: RowBatch) -> np.ndarray:
        if self.bit_order == "big":
            return batch.codes
        return np.packbits(np.unpackbits(batch.codes, axis=1), axis=1, bitorder="little")

    def _get_string_dtype(self) -> np.dtype:
        """Return a fixed-width type that holds every id, because it loads without pickle."""
        max_length = 1
        for batch in self._iter_batches(1, label=""):
            ids = batch.ids.tolist()
            max_length = max(max_length, *map(len, ids))
            if truncated_ids := [text for text in ids if text.endswith("\0")]:
                raise InputError(
                    f"NumPy would drop the null character that ends the id {truncated_ids[0]!r}. "
                    "Export to Parquet."
                )
        return np.dtype(f"U{max_length}")


def _read_vectors(batch: RowBatch) -> np.ndarray:
    """Neither format has bfloat16, so it is widened to float32, which is exact."""
    vectors = batch.vectors
    assert vectors is not None
    return convert_to_float32(vectors) if is_bfloat16(vectors.dtype) else vectors
