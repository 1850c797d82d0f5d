"""Passes over the rows that an evaluation covers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import batched
from threading import Lock

import numpy as np

from streamhash.api.arguments import Filter
from streamhash.api.index import Index
from streamhash.api.row_batch import RowBatch
from streamhash.core.labels import Labels
from streamhash.errors import InputError
from streamhash.kernels.training.ranking import summarize_codes
from streamhash.runtime.blas import limit_blas_threads
from streamhash.runtime.memory import get_block_row_count, get_memory_budget
from streamhash.runtime.threads import get_core_count, run_threads

_MAX_BATCH_SIZE = 8192  # the products of a batch with the queries then stay in the cache
_BATCHES_PER_GROUP = 64
_BYTES_PER_THREAD = 48 << 20
_BYTES_PER_HASH = 32  # with its sorted copy, and headroom in the budget


def get_thread_count() -> int:
    return max(1, min(get_core_count(), get_memory_budget() // _BYTES_PER_THREAD))


def convert_to_words(codes: np.ndarray) -> np.ndarray:
    """Return packed codes as uint64 (row_count, word_count), padded with zeros."""
    if padding := -codes.shape[1] % 8:
        codes = np.pad(codes, ((0, 0), (0, padding)))
    return np.ascontiguousarray(codes).view(np.uint64)


@dataclass(frozen=True)
class RowSet:
    """The live rows of `index` that match `where`, in insertion order."""

    index: Index
    where: Filter | None
    row_count: int
    labels: Labels | None  # replaces the stored labels

    def iter_batches(self) -> Iterator[tuple[slice, RowBatch]]:
        """Yield each batch with its position in the set."""
        dimension = max(self.index.dimension or 0, self.index.bits or 0)
        batch_size = min(_MAX_BATCH_SIZE, get_block_row_count(dimension))
        stop = 0
        for batch in self.index.iter_rows(self.where, None, batch_size=batch_size):
            start, stop = stop, stop + len(batch)
            if stop > self.row_count:
                break
            yield slice(start, stop), batch
        if stop != self.row_count:
            raise InputError(f"{self.index.path} was refreshed during the evaluation. Run it again.")

    def visit_batches(self, visit: Callable[[slice, RowBatch], object]) -> None:
        """Call `visit` on every batch, from several threads."""

        def visit_pending(pending: list[tuple[slice, RowBatch]]) -> None:
            visit(*pending.pop())  # a batch caches what it reads, so no reference may remain

        with limit_blas_threads():
            for group in batched(([item] for item in self.iter_batches()), _BATCHES_PER_GROUP, strict=False):
                run_threads(visit_pending, group, get_thread_count())

    def read_labels(self, rows: slice, batch: RowBatch) -> Labels:
        return batch.label_set if self.labels is None else self.labels.slice_rows(rows.start, rows.stop)


def compute_code_statistics(row_set: RowSet) -> tuple[list[float], int]:
    """Return the fraction of rows that set each bit, and the number of distinct codes."""
    partition_count = -(-_BYTES_PER_HASH * row_set.row_count // get_memory_budget())
    distinct_count = 0
    for partition in range(partition_count):
        byte_counts, hashes = _summarize_partition(row_set, partition, partition_count)
        hashes.sort()
        distinct_count += int(np.count_nonzero(hashes[1:] != hashes[:-1])) + bool(len(hashes))
    set_counts = byte_counts @ np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
    return (set_counts.ravel()[: row_set.index.bits] / row_set.row_count).tolist(), distinct_count


def _summarize_partition(
    row_set: RowSet, partition: int, partition_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the histogram of each code byte over all rows, and the code hashes in one partition."""
    byte_counts = np.zeros((-(-row_set.index.bits // 8), 256), np.int64)
    hash_batches = []
    lock = Lock()

    def summarize_batch(_: slice, batch: RowBatch) -> None:
        codes = np.ascontiguousarray(batch.codes)
        batch_counts = np.zeros_like(byte_counts)
        hashes = np.empty(len(codes), np.uint64)
        summarize_codes(codes, convert_to_words(codes), batch_counts, hashes)
        if partition_count > 1:
            hashes = hashes[(hashes >> 32) % partition_count == partition]
        with lock:
            np.add(byte_counts, batch_counts, out=byte_counts)
            hash_batches.append(hashes)

    row_set.visit_batches(summarize_batch)
    return byte_counts, np.concatenate(hash_batches)
