"""Exhaustive search over a list of row references, and the conversion of heaps to results."""

import numpy as np

from streamhash.kernels.flat.rows import (
    INNER_PRODUCT,
    ROW_INDEX_MASK,
    Scorer,
    ShardRecord,
    compute_distance,
    decode_row,
    get_row_address,
    get_shard,
    normalize_in_place,
    prefetch_row,
    request_rows,
    set_query,
)
from streamhash.kernels.heap import ADDRESS_MASK, pack_float_key, push_heap, sort_heap, unpack_float_distance
from streamhash.kernels.intrinsics import count_trailing_zeros, get_address, make_pointer
from streamhash.kernels.jit import Floats2, Longs1, OutFloats2, OutLongs1, OutLongs2, inline, kernel, outline
from streamhash.kernels.records import get_record
from streamhash.kernels.simd import F32x32, load, store

_PREFETCH_DISTANCE = 8  # rows
_MAX_REQUEST_BYTES = 1 << 17  # Linux truncates a longer read-ahead request to the device's limit
_MAX_GAP_BYTES = 4096  # rows that are closer than this are requested together


@kernel
def list_selected_rows(scorer_address: int, shard_index: int, start: int, stop: int, out: OutLongs1) -> int:
    """Write the references of a shard's selected rows in [start, stop) to `out`, and return their count."""
    shard = get_record(ShardRecord, get_record(Scorer, scorer_address, 0).shards, shard_index)
    count = 0
    for word_index in range(start >> 6, (stop + 63) >> 6):
        word = make_pointer(shard.mask, np.int64)[word_index] if shard.mask else -1
        while word and count < len(out):
            row_index = 64 * word_index + count_trailing_zeros(word)
            word &= word - 1
            out[count] = shard_index << 32 | row_index
            count += start <= row_index < stop
    return count


@outline
def request_row_runs(scorer: Scorer, row_references: np.ndarray) -> None:
    """Request the pages of many rows, with one request for each run of nearby rows."""
    first = 0
    while first < len(row_references):
        shard = get_shard(scorer, row_references[first])
        max_step = 1 + _MAX_GAP_BYTES // shard.row_size
        limit = row_references[first] + _MAX_REQUEST_BYTES // shard.row_size
        last = first
        while last + 1 < len(row_references):
            if (
                not row_references[last]
                < row_references[last + 1]
                <= min(row_references[last] + max_step, limit)
            ):
                break
            last += 1
        row_count = row_references[last] - row_references[first] + 1
        request_rows(scorer, shard, row_references[first] & ROW_INDEX_MASK, row_count)
        first = last + 1


@outline
def decode_next_row(scorer: Scorer, row_references: np.ndarray, index: int) -> None:
    """Decode `row_references[index]`, and prefetch a later row."""
    prefetch_row(scorer, row_references[min(index + _PREFETCH_DISTANCE, len(row_references) - 1)])
    decode_row(scorer, row_references[index])


@inline
def push_decoded_row(scorer: Scorer, row_reference: int, heap: np.ndarray) -> None:
    push_heap(heap, pack_float_key(compute_distance(scorer), get_row_address(scorer, row_reference)))


@kernel
def scan_rows(scorer_address: int, row_references: Longs1, queries: Floats2, heaps: OutLongs2) -> int:
    """Push every row to every query's heap. Return the status."""
    scorer = get_record(Scorer, scorer_address, 0)
    scorer.status = 0
    request_row_runs(scorer, row_references)
    for query_index in range(len(queries)):
        set_query(scorer, queries[query_index])
        for index in range(len(row_references)):
            decode_next_row(scorer, row_references, index)
            push_decoded_row(scorer, row_references[index], heaps[query_index])
    return scorer.status


@kernel
def decode_rows(scorer_address: int, row_references: Longs1, out: OutFloats2) -> int:
    """Write rows, normalized under cosine, to `out`, which has the padded dimension. Return the status."""
    scorer = get_record(Scorer, scorer_address, 0)
    scorer.status = 0
    request_row_runs(scorer, row_references)
    for index in range(len(row_references)):
        decode_next_row(scorer, row_references, index)
        normalize_in_place(scorer, scorer.row)
        for offset in range(0, 4 * out.shape[1], 128):
            store(get_address(out[index]) + offset, load(F32x32, get_address(scorer.row) + offset))
    return scorer.status


@kernel
def unpack_heaps(heaps: OutLongs2, metric: int, row_addresses: OutLongs2, distances: OutFloats2) -> None:
    """Sort each heap, and write its row addresses and reported distances. `row_addresses` may be `heaps`."""
    offset = np.float32(metric == INNER_PRODUCT)
    for query_index in range(len(heaps)):
        sort_heap(heaps[query_index], heaps.shape[1])
        for rank in range(heaps.shape[1]):
            key = heaps[query_index, rank]
            row_addresses[query_index, rank] = key & ADDRESS_MASK
            distances[query_index, rank] = unpack_float_distance(key) + offset
