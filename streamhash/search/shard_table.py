"""ShardTable: the stored vectors of some shards, as the addresses that kernels read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from streamhash.core.metric import Metric
from streamhash.errors import InputError
from streamhash.io.sections import SectionFile
from streamhash.kernels.flat import rows as row_kernels
from streamhash.kernels.flat.rows import INVALID_QUERY, PAGES_PENDING, Scorer, ShardRecord
from streamhash.kernels.flat.scan import decode_rows, list_selected_rows
from streamhash.kernels.ivf.codes import pad_dimension
from streamhash.kernels.records import allocate_buffers, create_records
from streamhash.limits import MAX_VECTOR_NORM
from streamhash.store import schema
from streamhash.store.shard import Shard
from streamhash.store.snapshot import Snapshot

_METRIC_CODES = {
    Metric.L2: row_kernels.L2,
    Metric.COSINE: row_kernels.COSINE,
    Metric.INNER_PRODUCT: row_kernels.INNER_PRODUCT,
}
_ENCODINGS = {
    "float32": row_kernels.FLOAT32,
    "float16": row_kernels.FLOAT16,
    "bfloat16": row_kernels.BFLOAT16,
    "uint8": row_kernels.UINT8,
    "int8": row_kernels.INT8,
    "uint16": row_kernels.UINT16,
    "int16": row_kernels.INT16,
    schema.SCALED_INT16: row_kernels.SCALED_INT16,
    schema.QUANTIZED: row_kernels.QUANTIZED,
}


def get_section_address(file: SectionFile, name: str) -> int:
    return file.address + file.get_offset(name)


def describe_file(file: SectionFile) -> tuple[int, int]:
    """Return the fields of a MappedFile record."""
    return file.address, file.page_states.ctypes.data


class ScorerBuffers:
    """A Scorer record with its buffers. One thread uses it at a time."""

    def __init__(self, table: ShardTable, record: np.ndarray | None = None) -> None:
        """`record` is a view of a Scorer inside another record, or None to allocate one."""
        self._record = create_records(Scorer, 1) if record is None else record
        self._record["metric"] = table.metric_code
        self._record["dimension"] = table.dimension
        self._record["origin"] = table.origin.ctypes.data
        self._record["codebook"] = 0 if table.codebook is None else table.codebook.ctypes.data
        self._memory = allocate_buffers(self._record, dict.fromkeys(("query", "row"), table.origin.nbytes))
        self._shards_field = self._record["shards"]
        self._shard_records: np.ndarray | None = None
        self.address: int = self._record.ctypes.data

    def select_shards(self, shard_records: np.ndarray) -> None:
        """Make kernels read `shard_records`. The caller keeps their masks alive."""
        if shard_records is not self._shard_records:
            self._shards_field[0] = shard_records.ctypes.data
            self._shard_records = shard_records


class ShardTable:
    """Safe to share between threads. It pickles as its shards."""

    def __init__(
        self,
        shards: Sequence[Shard],
        metric: Metric,
        dimension: int,
        origin: np.ndarray | None,
        codebook: np.ndarray | None,
    ) -> None:
        """`origin` is the zero point of format 1 rows, and `codebook` decodes those with `vector_bits`."""
        self.codebook = codebook
        self.shards = shards
        self.metric = metric
        self.metric_code = _METRIC_CODES[metric]
        self.dimension = dimension
        self.origin = np.zeros(pad_dimension(dimension) + 32, np.float32)
        if origin is not None:
            self.origin[:dimension] = origin
        self._idle_scorers: list[ScorerBuffers] = []
        # The extra record is an empty shard, which stands for every shard that has left the snapshot.
        self._records = create_records(ShardRecord, len(shards) + 1)
        first_address = 0
        for index, shard in enumerate(shards):
            assert shard.vector_dtype is not None
            file, encoding = shard.file, _ENCODINGS[shard.vector_dtype]
            vectors = file.get_unverified_array(schema.VECTORS)
            scales = (
                get_section_address(file, schema.VECTOR_SCALES) if encoding == row_kernels.SCALED_INT16 else 0
            )
            self._records[index] = (
                describe_file(file),
                *(first_address, shard.row_count, 0),
                *(vectors.ctypes.data, vectors[0].nbytes, encoding, scales),
            )
            first_address += shard.row_count
        self._live_masks = [shard.live_bitmap for shard in shards]
        self.live_records = self.apply_masks(self._live_masks)

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot, shards: Sequence[Shard] | None = None) -> ShardTable:
        assert snapshot.metric is not None
        shards = snapshot.shards if shards is None else shards
        codebook = None if snapshot.quantizer is None else snapshot.quantizer.codebook
        return cls(shards, snapshot.metric, snapshot.dimension, snapshot.origin, codebook)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return ShardTable, (
            self.shards,
            self.metric,
            self.dimension,
            self.origin[: self.dimension],
            self.codebook,
        )

    def apply_masks(self, masks: Sequence[np.ndarray | None]) -> np.ndarray:
        """Return ShardRecords that select the rows of `masks`, which the caller must keep alive."""
        records = self._records.copy()
        records["mask"][:-1] = [0 if mask is None else mask.ctypes.data for mask in masks]
        return records

    @contextmanager
    def borrow_scorer(self, shard_records: np.ndarray) -> Iterator[int]:
        """Provide the address of a Scorer that no other thread is using."""
        scorer = self.acquire_scorer(shard_records)
        yield scorer.address
        self.release_scorer(scorer)

    def acquire_scorer(self, shard_records: np.ndarray) -> ScorerBuffers:
        try:
            scorer = self._idle_scorers.pop()
        except IndexError:
            scorer = ScorerBuffers(self)
        scorer.select_shards(shard_records)
        return scorer

    def release_scorer(self, scorer: ScorerBuffers) -> None:
        self._idle_scorers.append(scorer)

    def check_status(self, status: int, other_files: Sequence[SectionFile] = ()) -> None:
        """Verify the pages that a kernel has read, and raise if it met an invalid query."""
        if status & PAGES_PENDING:
            for file in (*other_files, *(shard.file for shard in self.shards)):
                file.verify_pending_pages()
        if status & INVALID_QUERY:
            raise InputError(f"queries must be finite, with a norm of at most {MAX_VECTOR_NORM:g}.")

    def list_rows(self, shard_records: np.ndarray, shard_index: int, start: int, stop: int) -> np.ndarray:
        """Return the row references of a shard's selected rows in [start, stop)."""
        row_references = np.empty(stop - start, np.int64)
        with self.borrow_scorer(shard_records) as scorer:
            return row_references[: list_selected_rows(scorer, shard_index, start, stop, row_references)]

    def read_rows(self, row_references: np.ndarray) -> np.ndarray:
        """Return verified float32 rows, normalized under cosine and zero-padded to a multiple of 64."""
        vectors = np.empty((len(row_references), pad_dimension(self.dimension)), np.float32)
        with self.borrow_scorer(self.live_records) as scorer:
            self.check_status(decode_rows(scorer, row_references, vectors))
        return vectors
