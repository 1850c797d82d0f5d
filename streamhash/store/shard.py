"""Shard: one immutable file of rows in insertion order, with its live bitmap and column updates."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from streamhash.core import bitmap
from streamhash.core.source import convert_to_float32
from streamhash.io.sections import SectionFile
from streamhash.kernels import planes
from streamhash.runtime.threads import fork_lock
from streamhash.store import schema
from streamhash.store.ids import IdReader
from streamhash.store.vectors import get_numpy_dtype

if TYPE_CHECKING:
    import pyarrow as pa

    from streamhash.store.quantizer import Quantizer


@cache
def import_columns_module() -> ModuleType:
    """Import store.columns on first use, because a search without columns must not load pyarrow."""
    with fork_lock:
        from streamhash.store import columns
    return columns


def open_quantizer(file: SectionFile) -> Quantizer:
    """Import store.quantizer on first use, because its kernels import Numba."""
    with fork_lock:
        from streamhash.store.quantizer import Quantizer
    return Quantizer(file)


@dataclass(eq=False)
class Shard:
    """Immutable: a delete or an update gives a new Shard over the same file. It pickles as its paths."""

    file: SectionFile
    row_count: int
    live_row_count: int  # may be 0, until the shard is merged away
    bits: int
    live_source: SectionFile | np.ndarray | None = None  # the live bitmap is an array until it is committed
    update_files: tuple[SectionFile, ...] = ()
    features_file: SectionFile | None = None
    origin: np.ndarray | None = None  # of SCALED_INT16 vectors
    # Each Snapshot sets these to its own.
    column_types: Mapping[str, str] = field(default_factory=dict)
    quantizer_file: SectionFile | None = None

    def __reduce__(self) -> tuple[type[Shard], tuple[object, ...]]:
        return Shard, tuple(getattr(self, member.name) for member in fields(self))

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def files(self) -> list[SectionFile]:
        sources = (self.file, self.live_source, self.features_file, *self.update_files)
        return [source for source in sources if isinstance(source, SectionFile)]

    @property
    def column_files(self) -> tuple[SectionFile, ...]:
        return (self.file, *self.update_files)

    @property
    def live_bitmap(self) -> np.ndarray | None:
        """The rows that are not deleted, or None for all."""
        source = self.live_source
        return source.read_array(schema.LIVE_BITMAP) if isinstance(source, SectionFile) else source

    @property
    def has_id_keys(self) -> bool:
        return schema.ID_KEYS in self.file.section_names

    @cached_property
    def vector_dtype(self) -> str | None:
        """The encoding of the vectors section, or None if there is none."""
        file = self.file
        if schema.VECTORS not in file.section_names:
            return None
        format_1_dtype = schema.SCALED_INT16 if schema.VECTOR_SCALES in file.section_names else "uint8"
        return file.meta.get(schema.META_VECTOR_DTYPE, format_1_dtype)

    @cached_property
    def id_reader(self) -> IdReader:
        return IdReader([self.file], np.array([0, self.row_count]))

    def reset_verification(self) -> Shard:
        """Return this shard with every page to be verified again; see SectionFile.reset_verification."""
        live_source = self.live_source
        return replace(
            self,
            file=self.file.reset_verification(),
            live_source=live_source.reset_verification()
            if isinstance(live_source, SectionFile)
            else live_source,
            update_files=tuple(file.reset_verification() for file in self.update_files),
            features_file=self.features_file and self.features_file.reset_verification(),
        )

    def delete_rows(self, row_indices: np.ndarray) -> Shard:
        if not len(row_indices):
            return self
        live_bitmap = self.reset_verification().live_bitmap
        if live_bitmap is None:
            live_bitmap = bitmap.create_full_bitmap(self.row_count)
        live_bitmap = live_bitmap & ~bitmap.pack_rows(row_indices, self.row_count)
        return replace(self, live_source=live_bitmap, live_row_count=bitmap.count_rows(live_bitmap))

    def read_codes(self, row_indices: np.ndarray) -> np.ndarray:
        """Return uint8 (len(row_indices), ceil(bits / 8))."""
        if not self.bits:
            return np.empty((len(row_indices), 0), np.uint8)
        blocks = self.file.get_unverified_array(schema.PLANES)
        for block in np.flatnonzero(np.bincount(row_indices // planes.block_rows_of(blocks))).tolist():
            self.file.read_slice(schema.PLANES, block, block + 1)
        return planes.codes_at(blocks, self.bits, row_indices)

    def read_stored_vectors(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return some rows or a range in their stored encoding, except that SCALED_INT16 gives float32."""
        assert self.vector_dtype is not None
        vectors = self._read_rows(schema.VECTORS, rows)
        if self.vector_dtype != schema.SCALED_INT16:
            return vectors.view(get_numpy_dtype(self.vector_dtype))
        return vectors * self._read_rows(schema.VECTOR_SCALES, rows)[:, None] + self.origin

    def decode_vectors(self, stored_vectors: np.ndarray) -> np.ndarray:
        """Convert a result of `read_stored_vectors` to float32."""
        if self.quantizer_file is None:
            return convert_to_float32(stored_vectors)
        return open_quantizer(self.quantizer_file).decode_rows(stored_vectors)

    def read_vectors(self, row_indices: np.ndarray) -> np.ndarray:
        """Return float32 (len(row_indices), dimension)."""
        return self.decode_vectors(self.read_stored_vectors(row_indices))

    def read_vector_range(self, start: int, stop: int) -> np.ndarray:
        """Return rows [start, stop) as float32. The result may be read-only."""
        return self.decode_vectors(self.read_stored_vectors(slice(start, stop)))

    def read_features(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the input rows as float32."""
        if self.features_file is None:
            return self.read_vectors(row_indices)
        return self.features_file.take_rows(schema.FEATURES, row_indices)

    def read_column(self, name: str) -> pa.Array | pa.ChunkedArray:
        """Return a column for every row, deleted ones included. The object changes only with its values."""
        columns = import_columns_module()
        data_type = columns.decode_type(self.column_types[name])
        return columns.read_column(self.column_files, name, data_type, self.row_count)

    def find_label_rows(self, class_names: Collection[str]) -> np.ndarray:
        """Return the bitmap of the rows, deleted ones included, that have any of these classes."""
        flags = import_columns_module().match_labels(self.column_files, class_names, self.row_count)
        return bitmap.pack_flags(flags)

    def _read_rows(self, section: str, rows: np.ndarray | slice) -> np.ndarray:
        if isinstance(rows, slice):
            return self.file.read_slice(section, rows.start, rows.stop)
        return self.file.take_rows(section, rows)
