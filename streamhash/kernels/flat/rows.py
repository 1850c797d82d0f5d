"""Exact distances from a query to stored rows, read in place from the shard files.

Kernels read pages before their checksums are verified. They therefore trust no stored value as an address,
and set PAGES_PENDING in the status, after which the caller must verify those pages before using a result.

A *row reference* is `shard_index << 32 | row_index`. A *key distance* is the reported distance, except that
under inner product it omits the constant 1. A *score* is the unit in which distances are estimated: the
squared Euclidean distance under L2, and twice the key distance otherwise.
"""

import mmap

import numpy as np

from streamhash.kernels.intrinsics import get_address, madvise, make_pointer, prefetch
from streamhash.kernels.jit import inline, outline
from streamhash.kernels.norms import compute_squared_norm
from streamhash.kernels.pages import mark_pages_pending
from streamhash.kernels.quantizer import decode_quantized_row
from streamhash.kernels.records import FloatPointer, get_record, record
from streamhash.kernels.simd import (
    F32x32,
    I8x32,
    I16x32,
    I32x32,
    U8x32,
    U16x32,
    Vector,
    convert,
    load,
    reduce_sum,
    reinterpret,
    splat,
    store,
    widen_float16,
)
from streamhash.limits import MAX_VECTOR_NORM

L2, COSINE, INNER_PRODUCT = range(3)
FLOAT32, FLOAT16, BFLOAT16, UINT8, INT8, UINT16, INT16, SCALED_INT16, QUANTIZED = range(9)
PAGES_PENDING, INVALID_QUERY, INCOMPLETE = 1, 2, 4  # status bits
ROW_INDEX_MASK = 0xFFFFFFFF

_SYSTEM_PAGE_BYTES = mmap.PAGESIZE
_WILL_NEED = mmap.MADV_WILLNEED
_MAX_PREFETCH_BYTES = 2048  # of one row; the hardware prefetcher continues from there
# Outside this range, a float32 sum of squares may have underflowed or overflowed.
_MIN_SAFE_SUM, _MAX_SAFE_SUM = 1e-30, 1e38
_MIN_PRECISE_COSINE_DISTANCE = 1e-4


@record
class MappedFile:
    address: int
    page_states: int


@record
class ShardRecord:
    file: MappedFile
    first_address: int  # the row address of row 0
    row_count: int
    mask: int  # the bitmap of selected rows, or 0 for all rows
    vectors: int
    row_size: int  # in bytes
    encoding: int
    scales: int  # one float32 per row, for SCALED_INT16


@record
class Scorer:
    """One thread's state for computing exact distances."""

    metric: int
    dimension: int
    shards: int  # ShardRecord array
    status: int
    origin: int  # the padded zero point of SCALED_INT16
    codebook: int  # of QUANTIZED
    # These are zero-padded to a multiple of 64, plus 32.
    query: FloatPointer  # normalized under cosine
    row: FloatPointer  # the last decoded row


@inline
def get_shard(scorer: Scorer, row_reference: int) -> ShardRecord:
    return get_record(ShardRecord, scorer.shards, row_reference >> 32)


@inline
def get_row_address(scorer: Scorer, row_reference: int) -> int:
    return get_shard(scorer, row_reference).first_address + (row_reference & ROW_INDEX_MASK)


@inline
def request_pages(scorer: Scorer, file: MappedFile, address: int, byte_count: int) -> None:
    """Mark a range for verification. If this process has not read it before, start reading it from disk.

    Requests overlap each other, whereas page faults would wait one by one and each trigger read-ahead.
    """
    if mark_pages_pending(file.address, file.page_states, address, byte_count):
        scorer.status |= PAGES_PENDING
        misalignment = address & (_SYSTEM_PAGE_BYTES - 1)
        madvise(address - misalignment, byte_count + misalignment, _WILL_NEED)


@outline
def request_rows(scorer: Scorer, shard: ShardRecord, row_index: int, row_count: int) -> None:
    request_pages(scorer, shard.file, shard.vectors + row_index * shard.row_size, row_count * shard.row_size)
    if shard.scales:
        request_pages(scorer, shard.file, shard.scales + 4 * row_index, 4 * row_count)


@inline
def prefetch_range(address: int, byte_count: int) -> None:
    for line in range(address & -64, address + byte_count, 64):
        prefetch(line)


@inline
def prefetch_row(scorer: Scorer, row_reference: int) -> None:
    shard = get_shard(scorer, row_reference)
    address = shard.vectors + (row_reference & ROW_INDEX_MASK) * shard.row_size
    prefetch_range(address, min(shard.row_size, _MAX_PREFETCH_BYTES))


@inline
def _load_values(encoding: int, row: int, column: int) -> Vector:
    """Load 32 values. The load may run past the end of the row; a section is never last in its file."""
    if encoding == FLOAT16:
        return widen_float16(load(U16x32, row + 2 * column))
    if encoding == FLOAT32:
        return load(F32x32, row + 4 * column)
    if encoding == UINT8:
        return convert(F32x32, load(U8x32, row + column))
    if encoding == BFLOAT16:
        return reinterpret(F32x32, convert(I32x32, load(U16x32, row + 2 * column)) << 16)
    if encoding == INT8:
        return convert(F32x32, load(I8x32, row + column))
    if encoding == UINT16:
        return convert(F32x32, load(U16x32, row + 2 * column))
    return convert(F32x32, load(I16x32, row + 2 * column))


@outline
def decode_row(scorer: Scorer, row_reference: int) -> None:
    """Write a stored row to `scorer.row` as float32."""
    shard = get_shard(scorer, row_reference)
    row_index = row_reference & ROW_INDEX_MASK
    row = shard.vectors + row_index * shard.row_size
    encoding = shard.encoding
    out = get_address(scorer.row)
    dimension = scorer.dimension
    if encoding == QUANTIZED:
        decode_quantized_row(scorer.codebook, row, out)
    else:
        for column in range(0, dimension, 32):
            store(out + 4 * column, _load_values(encoding, row, column))
    if encoding == SCALED_INT16:
        scale = make_pointer(shard.scales, np.float32)[row_index]
        for offset in range(0, 4 * dimension, 128):
            origin = load(F32x32, scorer.origin + offset)
            store(out + offset, load(F32x32, out + offset) * scale + origin)
    store(out + 4 * dimension, splat(F32x32, 0))


@outline
def normalize_in_place(scorer: Scorer, vector: np.ndarray) -> float:
    """Under cosine, scale a padded vector to unit norm. Return its squared norm after that."""
    address = get_address(vector)
    sums = splat(F32x32, 0)
    for offset in range(0, 4 * scorer.dimension, 128):
        sums += load(F32x32, address + offset) * load(F32x32, address + offset)
    squared_norm = np.float64(reduce_sum(sums))
    if not _MIN_SAFE_SUM < squared_norm < _MAX_SAFE_SUM:
        squared_norm = compute_squared_norm(vector, scorer.dimension)
    if scorer.metric != COSINE or not 0 < squared_norm < np.inf:
        return squared_norm
    factor = 1 / np.sqrt(squared_norm)
    for i in range(scorer.dimension):
        vector[i] *= factor
    return 1.0


@outline
def set_query(scorer: Scorer, query: np.ndarray) -> float:
    """Return the query's squared norm. Set INVALID_QUERY in the status if it is too large or not finite."""
    out = scorer.query
    for i in range(len(query)):
        out[i] = query[i]
    squared_norm = normalize_in_place(scorer, out)
    if not squared_norm <= MAX_VECTOR_NORM**2:
        scorer.status |= INVALID_QUERY
    return squared_norm


@outline
def _compute_distance_float64(scorer: Scorer) -> float:
    """The key distance under L2 or cosine."""
    query, row = scorer.query, scorer.row
    factor = 1.0
    if scorer.metric == COSINE:
        squared_row_norm = compute_squared_norm(row, scorer.dimension)
        squared_query_norm = compute_squared_norm(query, scorer.dimension)
        if squared_row_norm == 0 or squared_query_norm == 0:
            return 1.0
        factor = np.sqrt(squared_query_norm / squared_row_norm)
    squared_distance = 0.0
    for i in range(scorer.dimension):
        difference = query[i] - factor * row[i]
        squared_distance += difference * difference
    return squared_distance / 2 if scorer.metric == COSINE else np.sqrt(squared_distance)


@outline
def compute_distance(scorer: Scorer) -> float:
    """Return the float32 key distance from `scorer.query` to `scorer.row`."""
    query = get_address(scorer.query)
    row = get_address(scorer.row)
    squares = products = splat(F32x32, 0)
    if scorer.metric == L2:
        for offset in range(0, 4 * scorer.dimension, 128):
            difference = load(F32x32, query + offset) - load(F32x32, row + offset)
            squares += difference * difference
        squared_distance = reduce_sum(squares)
        if _MIN_SAFE_SUM < squared_distance < _MAX_SAFE_SUM:
            return np.sqrt(squared_distance)
        return np.float32(_compute_distance_float64(scorer))
    for offset in range(0, 4 * scorer.dimension, 128):
        values = load(F32x32, row + offset)
        products += values * load(F32x32, query + offset)
        squares += values * values
    if scorer.metric == INNER_PRODUCT:
        return -reduce_sum(products)
    squared_norm = reduce_sum(squares)
    distance = np.float32(1) - reduce_sum(products) / np.sqrt(squared_norm)
    if _MIN_SAFE_SUM < squared_norm < _MAX_SAFE_SUM and distance > _MIN_PRECISE_COSINE_DISTANCE:
        return min(distance, np.float32(2))
    return np.float32(_compute_distance_float64(scorer))


@inline
def convert_to_score(scorer: Scorer, key_distance: float) -> float:
    return key_distance * (key_distance if scorer.metric == L2 else np.float32(2))
