"""Bit planes: how codes are stored, so that one machine word holds one bit of 64 rows.

A shard's codes are cut into equal blocks: uint64 (blocks, planes, words), row r of a block at bit r % 64
of word r // 64.

    plane j, for j < bits     bit j of each code
    then the binary digits    of each code's number of zeros, lowest first
    last                      a plane of zeros, which pads the scan's plane lists

A plane is up to 4 kB long, so that the hardware prefetcher does not read a plane that a query skips.
Its cache line count is odd, so that the same line of many planes does not map to one cache set.
"""

from collections.abc import Iterator

import numpy as np

LINE_WORDS = 8
LINE_ROWS = 64 * LINE_WORDS
MAX_BLOCK_ROWS = 65 * LINE_ROWS
_BLOCK_BITS = 512 * MAX_BLOCK_ROWS
_CACHED_WORDS = 1 << 15  # words transposed at a time
_DENSE_ROWS = 8  # with this many rows requested from a cache line, transposing all of it is faster
_PLANE_OF_BIT = np.arange(64) ^ 7  # packbits puts a byte's first bit in its most significant position
_SWAPS = [(1 << step, np.uint64((2**64 - 1) // (2 ** (1 << step) + 1))) for step in range(6)]


def count_planes(bits: int) -> int:
    return bits + bits.bit_length() + 1


def pad_to_words(codes: np.ndarray) -> np.ndarray:
    """Zero-pad codes to whole words: int64 (rows, ceil(bits / 64))."""
    rows, code_size = codes.shape
    words = np.zeros((rows, (code_size + 7) // 8), np.int64)
    words.view(np.uint8)[:, :code_size] = codes
    return words


def plane_blocks(codes: np.ndarray, bits: int) -> Iterator[np.ndarray]:
    """Yield the blocks of packed codes, each uint64 (1, planes, words). The last is zero-padded."""
    count = max(1, -(-len(codes) // min(MAX_BLOCK_ROWS, _BLOCK_BITS // bits)))
    words, step = (-(-len(codes) // (count * LINE_ROWS)) | 1) * LINE_WORDS, _get_batch_word_count(bits)
    for start in range(0, max(1, len(codes)), 64 * words):
        block = np.zeros((1, count_planes(bits), words), np.uint64)
        block_codes = codes[start : start + 64 * words]
        for first in range(0, words, step):
            _fill_planes(
                block[0, :, first : first + step], block_codes[64 * first : 64 * (first + step)], bits
            )
        yield block


def block_rows_of(planes: np.ndarray) -> int:
    return 64 * planes.shape[2]


def codes_at(planes: np.ndarray, bits: int, rows: np.ndarray) -> np.ndarray:
    """Return the packed codes of `rows`: uint8 (len(rows), ceil(bits / 8))."""
    rows = np.asarray(rows, np.int64)
    lines = rows // LINE_ROWS
    first_line = int(lines.min()) if len(lines) else 0
    touched = np.bincount(lines - first_line) > 0
    if len(rows) <= _DENSE_ROWS * touched.sum():
        blocks, offsets = np.divmod(rows, block_rows_of(planes))
        columns = planes.view(np.uint8)[blocks, :bits, offsets >> 3]
        return np.packbits(columns & (1 << (offsets & 7)).astype(np.uint8)[:, None], axis=1)
    codes = _decode_cache_lines(planes, bits, first_line + np.flatnonzero(touched))
    return codes.take((np.cumsum(touched) - 1)[lines - first_line] * LINE_ROWS + rows % LINE_ROWS, 0)


def _decode_cache_lines(planes: np.ndarray, bits: int, lines: np.ndarray) -> np.ndarray:
    codes = np.empty((len(lines) * LINE_ROWS, (bits + 7) // 8), np.uint8)
    by_line = planes.reshape(*planes.shape[:2], -1, LINE_WORDS).swapaxes(0, 1)[:bits]
    step, words = _get_batch_word_count(bits) // LINE_WORDS, (bits + 63) // 64
    for first in range(0, len(lines), step):
        blocks, offsets = np.divmod(lines[first : first + step], by_line.shape[2])
        matrices = np.zeros((64, words, len(blocks) * LINE_WORDS), np.uint64)
        matrices[_locate_bits(bits)] = by_line[:, blocks, offsets].reshape(bits, -1)
        _transpose_bit_matrices(matrices)
        rows = np.ascontiguousarray(matrices.transpose(2, 0, 1)).reshape(-1, words).view(np.uint8)
        codes[first * LINE_ROWS : (first + step) * LINE_ROWS] = rows[:, : codes.shape[1]]
    return codes


def _get_batch_word_count(bits: int) -> int:
    return _CACHED_WORDS // (64 * ((bits + 63) // 64))


def _locate_bits(bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the bit index and the word index of each bit of a code."""
    bit_indices = np.arange(bits)
    return _PLANE_OF_BIT[bit_indices % 64], bit_indices // 64


def _fill_planes(planes: np.ndarray, codes: np.ndarray, bits: int) -> None:
    words = np.zeros((64 * planes.shape[1], (bits + 63) // 64), np.uint64)
    words.view(np.uint8)[: len(codes), : codes.shape[1]] = codes
    matrices = words.reshape(planes.shape[1], 64, -1).transpose(1, 2, 0).copy()
    zeros = (bits - np.bitwise_count(matrices).sum(axis=1, dtype=np.uint16)).T.copy()
    for digit in range(bits.bit_length()):
        planes[bits + digit] = np.packbits((zeros & (1 << digit)) != 0, bitorder="little").view(np.uint64)
    _transpose_bit_matrices(matrices)
    planes[:bits] = matrices[_locate_bits(bits)]


def _transpose_bit_matrices(matrices: np.ndarray) -> None:
    """Transpose in place the 64 x 64 bit matrices that lie along the first axis, by swapping quarters."""
    for shift, mask in _SWAPS:
        halves = matrices.reshape(32 // shift, 2, -1)
        low, high = halves[:, 0], halves[:, 1]
        swapped = low >> shift
        swapped ^= high
        swapped &= mask
        high ^= swapped
        swapped <<= shift
        low ^= swapped
