"""Sets of a shard's rows: uint64 words, row r at bit r % 64 of word r // 64, padded to a cache line.

Where a function accepts None, it means every row.
"""

import numpy as np

from streamhash.kernels.planes import LINE_ROWS


def create_empty_bitmap(row_count: int) -> np.ndarray:
    return np.zeros(-(-row_count // LINE_ROWS) * LINE_ROWS // 64, np.uint64)


def create_full_bitmap(row_count: int) -> np.ndarray:
    bitmap = create_empty_bitmap(row_count)
    word_count, remainder = divmod(row_count, 64)
    bitmap[:word_count] = 2**64 - 1
    bitmap[word_count : word_count + 1] = 2**remainder - 1
    return bitmap


def pack_flags(flags: np.ndarray) -> np.ndarray:
    """Convert one bool per row."""
    bitmap = create_empty_bitmap(len(flags))
    packed = np.packbits(flags, bitorder="little")
    bitmap.view(np.uint8)[: len(packed)] = packed
    return bitmap


def pack_rows(row_indices: np.ndarray, row_count: int) -> np.ndarray:
    flags = np.zeros(row_count, bool)
    flags[row_indices] = True
    return pack_flags(flags)


def unpack_rows(bitmap: np.ndarray | None, row_count: int) -> np.ndarray:
    """Return the ascending indices of the set rows."""
    if bitmap is None:
        return np.arange(row_count)
    return np.flatnonzero(np.unpackbits(bitmap.view(np.uint8), count=row_count, bitorder="little").view(bool))


def select_rows(bitmap: np.ndarray | None, ranks: np.ndarray) -> np.ndarray:
    """Return `unpack_rows(bitmap)[ranks]` for ascending `ranks`, unpacking only the words that they span."""
    if bitmap is None:
        return ranks
    cumulative_counts = np.cumsum(np.bitwise_count(bitmap), dtype=np.int64)
    first_word, last_word = np.searchsorted(cumulative_counts, ranks[[0, -1]], "right")
    row_indices = unpack_rows(bitmap[first_word : last_word + 1], 64 * (last_word + 1 - first_word))
    return 64 * first_word + row_indices[ranks - (cumulative_counts[last_word] - len(row_indices))]


def contains_rows(bitmap: np.ndarray | None, row_indices: np.ndarray) -> np.ndarray:
    if bitmap is None:
        return np.ones(len(row_indices), bool)
    return (bitmap.view(np.uint8)[row_indices >> 3] >> (row_indices & 7)) & 1 != 0


def count_rows(bitmap: np.ndarray) -> int:
    return int(np.bitwise_count(bitmap).sum(dtype=np.int64))
