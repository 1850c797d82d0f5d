"""Converts precomputed codes, in any of their usual forms, to packed bytes."""

import os
import re

import numpy as np

from streamhash.core.source import Source
from streamhash.errors import InputError
from streamhash.limits import MAX_BITS, validate_integer
from streamhash.readers.arrays import ArrayLike, convert_to_numpy, is_table
from streamhash.readers.features import Features, open_source
from streamhash.readers.formats.row_groups import IN_MEMORY_FRACTION
from streamhash.runtime.memory import get_memory_budget
from streamhash.runtime.scratch_array import create_file_backed_array

BIT_ORDERS = ("big", "little")
_UINT8 = np.dtype(np.uint8)
_REVERSED_BITS = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8)), bitorder="little")
_HEXADECIMAL_HASH = re.compile(r"(0[xX])?[0-9a-fA-F]{16,}")
_SAMPLE_ROWS = 16


def open_code_source(codes: Features, bits: int | None = None) -> Source:
    """Open `codes` as a Source, which also provides the ids, labels and columns of a file or table."""
    if (hashes := _extract_hashes(codes, bits)) is None:
        return open_source(codes, "codes", role="codes", bits=bits)
    from streamhash.readers.formats.array_table import ArrayTable
    from streamhash.readers.tables.source import TableSource

    return TableSource(ArrayTable({"hash": hashes}, "codes", len(hashes)), "codes", bits=bits)


def _extract_hashes(codes: ArrayLike, bits: int | None) -> np.ndarray | None:
    """Return `codes` as a 1-D array if each element is a whole code, rather than a byte or a bit of one."""
    if isinstance(codes, str | os.PathLike | Source) or is_table(codes) or getattr(codes, "ndim", 1) > 1:
        return None
    values = [codes] if isinstance(codes, int | bytes | np.integer) else codes
    if isinstance(values, list | tuple):  # NumPy would convert large integers to floats
        if not all(
            isinstance(value, int | bytes | np.integer) or _HEXADECIMAL_HASH.fullmatch(str(value))
            for value in values
        ):
            return None
        array = np.array(
            [
                int(v) if isinstance(v, int | np.integer) else v if isinstance(v, bytes) else str(v)
                for v in values
            ],
            object,
        )
    else:
        array = convert_to_numpy(values, "codes")
    if array.ndim != 1 or not len(array) or array.dtype.kind in "fbV" or np.ndim(array[0]):
        return None
    if isinstance(array[0], str | bytes) or array.dtype == np.uint64 or (len(array) == 1 and (bits or 0) > 8):
        return array
    return array if array.itemsize > 1 and not (-1 <= array.min() <= array.max() <= 255) else None


def open_codes(codes: ArrayLike, bits: int | None = None, bit_order: str = "big") -> np.ndarray:
    """Return codes as C-contiguous uint8 (rows, ceil(bits / 8)), as `numpy.packbits` would.

    The first bit of a packed byte is its highest ("big") or lowest ("little"); int8 is a byte minus 128.
    Booleans and signs have one column per bit, as does 0/1 with `bits` columns.
    A large result is memory-mapped.
    """
    if bit_order not in BIT_ORDERS:
        raise InputError(f"bit_order must be 'big' or 'little', got {bit_order!r}.")
    if bits is not None:
        bits = validate_integer("bits", bits, 1, MAX_BITS)
        is_packed = type(codes) is np.ndarray and codes.dtype is _UINT8 and codes.flags.c_contiguous
        if is_packed and codes.ndim == 2 and codes.shape[1] * 8 == bits and bit_order == "big":
            return codes
    source = open_code_source(codes, bits)
    sample = source.read_raw(0, min(source.row_count, _SAMPLE_ROWS))
    column_bits = _infer_column_bits(sample, bits, source.name)
    bits = bits or column_bits * source.dimension
    code_size = (bits + 7) // 8
    if bits > MAX_BITS:
        raise InputError(f"{source.name} has codes of {bits:,} bits; the limit is {MAX_BITS:,}.")
    if column_bits == 8 and source.dimension != code_size:
        raise InputError(
            f"{source.name} has {source.dimension} bytes per row, but codes of {bits} bits have {code_size}. "
            "Pass codes of that size, packed as by numpy.packbits(bits, axis=1)."
        )
    blocks = source.split_blocks()
    if len(blocks) <= 1:
        return _pack_block(source, 0, source.row_count, column_bits, bits, bit_order)
    needs_conversion = sample.dtype != _UINT8 or bits != 8 * source.dimension or bit_order != "big"
    if not needs_conversion and _is_contiguous(source):
        return np.broadcast_to(
            source.read_raw(0, source.row_count), (source.row_count, code_size)
        )  # read-only
    is_large = source.row_count * code_size > get_memory_budget() * IN_MEMORY_FRACTION
    packed = (create_file_backed_array if is_large else np.empty)((source.row_count, code_size), np.uint8)
    for start, stop in blocks:
        packed[start:stop] = _pack_block(source, start, stop, column_bits, bits, bit_order)
    packed.flags.writeable = False
    return packed


def _is_contiguous(source: Source) -> bool:
    """Whether reads are views of one array or memory map, so that reading all rows copies nothing."""
    first, last = (source.read_raw(row, row + 1) for row in (0, source.row_count - 1))
    distance = last.ctypes.data - first.ctypes.data
    return first.flags.c_contiguous and distance == (source.row_count - 1) * source.dimension


def _infer_column_bits(sample: np.ndarray, bits: int | None, name: str) -> int:
    """Return the number of code bits in each column: 1, 8, or 16 to 64 for machine words."""
    dimension, kind = sample.shape[1], sample.dtype.kind
    is_flags = sample.size > 0 and bool(np.isin(sample, (-1, 0, 1)).all())
    is_signs = is_flags and kind != "u" and (sample.all() or (kind == "f" and (sample < 0).any()))
    if bits in (None, dimension) and (kind == "b" or is_signs or (is_flags and (bits or 0) > 1)):
        return 1
    if bits is None and is_flags and kind == "f":
        raise InputError(
            f"{name} contains only 0 and 1, which could be bits or bytes. Pass bits={dimension} for bits."
        )
    word_bits = 8 * sample.itemsize
    if kind in "iu" and (
        bits == word_bits * dimension or (bits is None and kind == "u" and sample.max(initial=0) > 255)
    ):
        return word_bits
    return 8


def _pack_block(
    source: Source, start: int, stop: int, column_bits: int, bits: int, bit_order: str
) -> np.ndarray:
    block = source.read_raw(start, stop)
    if column_bits > 8:
        block = np.ascontiguousarray(block, block.dtype.newbyteorder(">")).view(np.uint8)
    elif column_bits == 1 or block.itemsize > 1 or block.dtype == bool:
        is_valid = (
            np.isin(block, (-1, 0, 1))
            if column_bits == 1
            else (block >= 0) & (block <= 255) & (block % 1 == 0) & (block.dtype != bool)
        )
        for row, column in np.argwhere(~is_valid)[:1]:
            raise InputError(
                f"{source.describe_row(start + row)}: {block.dtype} {block[row, column]} is not part of a "
                "code. Pass bytes, as from numpy.packbits(bits, axis=1), Booleans, or signs of -1 and 1."
            )
    if column_bits == 1:
        return np.ascontiguousarray(np.packbits(block > 0, axis=1))
    block = np.ascontiguousarray(block.view(np.uint8) ^ 128 if block.dtype == np.int8 else block, _UINT8)
    block = _REVERSED_BITS[block] if bit_order == "little" else block
    if bits % 8:
        block = block.copy()
        block[:, -1] &= 0xFF << (-bits % 8) & 0xFF
    return block
