"""An in-memory scalar index: the rows of one column grouped by value, with range-encoded bitmaps.

A condition is evaluated on one representative value per group of rows, so the index never changes its
semantics. The matching groups are then turned into a bitmap without a scan of the column.
"""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamhash.core import bitmap
from streamhash.filters.predicate import Condition, decode_column, get_value_type
from streamhash.kernels.bitmap import set_group_rows
from streamhash.runtime.memory import get_memory_budget, split_range

MIN_INDEXED_ROWS = 1 << 15
SCANS_BEFORE_INDEXING = 2
_BUDGET_FRACTION = 1 / 4
PREFIX_BITMAP_COUNT = 32
MAX_INDEX_BYTES_PER_ROW = 24  # distinct value 8, group offset 8, row index 4, prefix bitmaps 4
_MAX_VALUE_BYTES_PER_ROW = 8
_MAX_ENCODED_VALUES = 1 << 16
_ENCODING_BATCH_ROWS = 1 << 15
_MAX_ENUMERATED_VALUES = 1024  # up to here, evaluating every distinct value beats binary search
_MIN_ROWS_PER_VALUE = 8  # below this, evaluating every distinct value is no better than a scan


@dataclass(frozen=True, eq=False)
class ScalarIndex:
    values: pa.Array  # distinct; for numbers and dates ascending, then NaN, then null
    sort_keys: np.ndarray | None  # the stored numbers of `values` without NaN and null, if sorted
    offsets: np.ndarray  # int64 (len(values) + 1,): each value's range in `row_indices`
    row_indices: np.ndarray  # int32 (row_count,)
    prefix_bitmaps: np.ndarray  # bitmap i has row_indices[: i * prefix_step]
    prefix_step: int

    @property
    def byte_count(self) -> int:
        arrays = (self.values, self.offsets, self.row_indices, self.prefix_bitmaps)
        return sum(array.nbytes for array in arrays)

    def find_rows(self, condition: Condition) -> np.ndarray | None:
        """Return the bitmap of the rows where `condition` is TRUE, or None if a scan is cheaper."""
        values, offsets = self.values, self.offsets
        if len(values) > _MAX_ENUMERATED_VALUES:
            if self.sort_keys is not None and condition.breakpoints is not None:
                keys = self.sort_keys
                breakpoints = np.array(condition.breakpoints, keys.dtype)
                # NaN and null are the last two values, if present, and each is a group of its own.
                fixed = [0, len(values) - 2, len(values) - 1, len(values)]
                cuts = np.concatenate(
                    [fixed, keys.searchsorted(breakpoints), keys.searchsorted(breakpoints, "right")]
                )
                cuts.sort()
                cuts = cuts[: cuts.searchsorted(len(values)) + 1]
                # Several times as fast as values.take(cuts[:-1]), which converts its argument in Python.
                indices = pa.Array.from_buffers(pa.int64(), len(cuts) - 1, [None, pa.py_buffer(cuts)])
                values = pc.call_function("take", [values, indices])
                offsets = offsets[cuts]
            elif len(values) * _MIN_ROWS_PER_VALUE > len(self.row_indices):
                return None
        result = np.zeros(self.prefix_bitmaps.shape[1], np.uint64)
        flags = condition.compute_flags(values).view(np.uint8)
        set_group_rows(result, flags, offsets, self.row_indices, self.prefix_bitmaps, self.prefix_step)
        return result


class ScalarIndexCache:
    """Indexes a column once it has been scanned repeatedly, while the indexes fit in the memory budget.

    An entry lives as long as its Arrow array, which the store shares between commits that do not change it.
    """

    def __init__(self) -> None:
        self._entries: dict[int, _CacheEntry] = {}

    def get_index(self, column: pa.Array | pa.ChunkedArray) -> ScalarIndex | None:
        """Return the index of `column`, or None if the caller should scan it."""
        if len(column) < MIN_INDEXED_ROWS:
            return None
        key = id(column)
        entry = self._entries.get(key)
        if entry is None or entry.column() is not column:
            entries = self._entries
            entry = entries[key] = _CacheEntry(weakref.ref(column, lambda _: entries.pop(key, None)))
        if next(entry.request_counter) == SCANS_BEFORE_INDEXING:
            used_bytes = sum(other.index.byte_count for other in list(self._entries.values()) if other.index)
            if used_bytes + len(column) * MAX_INDEX_BYTES_PER_ROW <= get_memory_budget() * _BUDGET_FRACTION:
                entry.index = build_scalar_index(column)
        return entry.index


@dataclass
class _CacheEntry:
    column: weakref.ref[pa.Array | pa.ChunkedArray]
    request_counter: Iterator[int] = field(default_factory=count)
    index: ScalarIndex | None = None


def build_scalar_index(column: pa.Array | pa.ChunkedArray) -> ScalarIndex | None:
    """Return None for a column that an index does not help: lists, and strings with many distinct values."""
    column_type = get_value_type(column.type)
    if pa.types.is_nested(column_type) or pa.types.is_null(column_type):
        return None
    if pa.types.is_primitive(column_type) and not pa.types.is_boolean(column_type):
        values, sort_keys, offsets, row_indices = _group_by_sorting(decode_column(column))
    else:
        if (encoded := _encode_values(column)) is None:
            return None
        values, codes = encoded
        sort_keys = None
        offsets = np.concatenate([[0], np.bincount(codes).cumsum()])
        row_indices = np.argsort(codes, kind="stable")
    prefix_step = -(-len(column) // PREFIX_BITMAP_COUNT)
    flags = np.zeros(len(column), bool)
    prefix_bitmaps = [bitmap.pack_flags(flags)]
    for start in range(0, len(column), prefix_step):
        flags[row_indices[start : start + prefix_step]] = True
        prefix_bitmaps.append(bitmap.pack_flags(flags))
    return ScalarIndex(
        values, sort_keys, offsets, row_indices.astype(np.int32), np.stack(prefix_bitmaps), prefix_step
    )


def _encode_values(column: pa.Array | pa.ChunkedArray) -> tuple[pa.Array, np.ndarray] | None:
    """Return the distinct values and each row's index among them, or None as soon as they are too many."""
    row_ranges = split_range(len(column), _ENCODING_BATCH_ROWS)
    values = decode_column(column[:0])
    for start, stop in row_ranges:
        values = pc.unique(pa.concat_arrays([values, pc.unique(decode_column(column[start:stop]))]))
        is_too_large = values.nbytes > _MAX_VALUE_BYTES_PER_ROW * len(column)
        if is_too_large or len(values) > min(_MAX_ENCODED_VALUES, len(column) // _MIN_ROWS_PER_VALUE):
            return None
    codes = np.empty(len(column), np.uint16)
    for start, stop in row_ranges:
        codes[start:stop] = pc.index_in(decode_column(column[start:stop]), values).to_numpy()
    return values, codes


def _group_by_sorting(column: pa.Array) -> tuple[pa.Array, np.ndarray, np.ndarray, np.ndarray]:
    """Return (values, sort_keys, offsets, row_indices). NumPy sorts four times as fast as pyarrow."""
    is_null = column.is_null().to_numpy(zero_copy_only=False)
    keys = _view_as_numbers(column.drop_null())
    order = np.argsort(keys)
    keys = keys[order]
    number_count = len(keys) - int(np.isnan(keys).sum())
    is_first = np.zeros(len(column), bool)
    is_first[1:number_count] = keys[1:number_count] != keys[: max(number_count - 1, 0)]
    is_first[[start for start in (0, number_count, len(keys)) if start < len(column)]] = True
    row_indices = np.concatenate([np.flatnonzero(~is_null)[order], np.flatnonzero(is_null)])
    offsets = np.append(np.flatnonzero(is_first), len(column))
    values = column.take(row_indices[offsets[:-1]])
    sort_keys = _view_as_numbers(values[: int(offsets.searchsorted(number_count))])
    return values, sort_keys, offsets, row_indices


def _view_as_numbers(column: pa.Array) -> np.ndarray:
    if pa.types.is_temporal(column.type):
        column = column.view(pa.int32() if column.type.bit_width == 32 else pa.int64())
    return column.to_numpy()
