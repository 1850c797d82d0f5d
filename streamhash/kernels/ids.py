"""Hashing ids, matching their hashes, and gathering ids from mapped shards.

A key is one int64: 39 bits of an id's hash above a 24-bit payload, which is a row index or a shard index.
Mapped data is read before its checksum is verified, so a kernel marks the pages that it reads, and stays
within its arrays whatever the data says.
"""

import numpy as np

from streamhash.kernels.intrinsics import make_pointer
from streamhash.kernels.jit import Bytes1, Longs1, Longs2, OutLongs1, inline, kernel
from streamhash.kernels.pages import mark_pages_pending

PAYLOAD_BITS = 24
PAYLOAD_MASK = (1 << PAYLOAD_BITS) - 1
# A descriptor holds the addresses of a file, of its page states and of two arrays, and len(values).
FILE, PAGE_STATES, OFFSETS, VALUES, VALUE_COUNT = range(5)


@kernel
def hash_ids(data: Bytes1, offsets: Longs1, keys: OutLongs1) -> None:
    """Compute keys from FNV-1a over each id's bytes, mixed to be uniform. The payload is the row index."""
    for row in range(len(keys)):
        state = np.uint64(0xCBF29CE484222325)
        for index in range(offsets[row], offsets[row + 1]):
            state = (state ^ np.uint64(data[np.uint64(index)])) * np.uint64(0x100000001B3)
        state = (state ^ (state >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
        keys[row] = (np.int64(state >> np.uint64(PAYLOAD_BITS + 1)) << PAYLOAD_BITS) | row


@inline
def _mark_elements(descriptor: np.ndarray, array: int, item_size: int, start: int, stop: int) -> int:
    address = descriptor[array] + item_size * start
    return mark_pages_pending(descriptor[FILE], descriptor[PAGE_STATES], address, item_size * (stop - start))


@inline
def _find_last_at_most(values: np.ndarray, value: int, low: int, high: int) -> int:
    while low < high:
        middle = (low + high + 1) >> 1
        low, high = (middle, high) if values[middle] <= value else (low, middle - 1)
    return low


@inline
def _find_lower_bound(keys: np.ndarray, key: int, estimate: int) -> tuple[int, int, int]:
    """Search exponentially from `estimate`. Returns the index, and the range of keys that was read."""
    low = estimate
    high = estimate + 1
    step = 1
    while low >= 0 and keys[low] >= key:
        high = low
        low = max(low - step, -1)
        step *= 2
    while high < len(keys) and keys[high] < key:
        low = high
        high = min(high + step, len(keys))
        step *= 2
    return _find_last_at_most(keys, key - 1, low, high - 1) + 1, max(low, 0), min(high + 1, len(keys))


@kernel
def match_keys(
    query_keys: Longs1, keys: Longs1, descriptor: Longs1, query_indices: OutLongs1, payloads: OutLongs1
) -> tuple[int, int]:
    """Join two sorted arrays on their hashes, giving indices in `query_keys` and payloads of `keys`.

    Returns the number of pairs, which may exceed the output's capacity, and 1 if pages are pending.
    """
    pair_count = index = previous_key = any_pending = 0
    density = len(keys) / 2.0**63
    for query_index in range(len(query_keys)):
        key = query_keys[query_index] & ~PAYLOAD_MASK
        estimate = min(index + int((key - previous_key) * density), len(keys) - 1)
        index, read_start, read_stop = _find_lower_bound(keys, key, max(estimate, 0))
        previous_key = key
        end = index
        while end < len(keys) and keys[end] & ~PAYLOAD_MASK == key:
            if pair_count < len(payloads):
                query_indices[pair_count] = query_index
                payloads[pair_count] = keys[end] & PAYLOAD_MASK
            pair_count += 1
            end += 1
        read_stop = max(read_stop, min(end + 1, len(keys)))
        any_pending |= _mark_elements(descriptor, VALUES, 8, read_start, read_stop)
    return pair_count, any_pending


@kernel
def gather_integer_ids(
    row_addresses: Longs1, shard_offsets: Longs1, descriptors: Longs2, ids: OutLongs1
) -> int:
    """Decode run-length encoded ids. Returns 1 if pages are pending, and -1 for an invalid address."""
    any_pending = 0
    for hit, row_address in enumerate(row_addresses):
        if not 0 <= row_address < shard_offsets[-1]:
            return -1
        shard = _find_last_at_most(shard_offsets, row_address, 0, len(descriptors) - 1)
        descriptor = descriptors[shard]
        row = row_address - shard_offsets[shard]
        run = max(0, row - (shard_offsets[shard + 1] - shard_offsets[shard] - descriptor[VALUE_COUNT]))
        first_row = row
        if descriptor[OFFSETS]:
            last_run = min(row, descriptor[VALUE_COUNT] - 1)
            run_offsets = make_pointer(descriptor[OFFSETS], np.uint32)
            any_pending |= _mark_elements(descriptor, OFFSETS, 4, run, last_run + 1)
            run = _find_last_at_most(run_offsets, row, run, last_run)
            first_row = np.int64(run_offsets[run])
        any_pending |= _mark_elements(descriptor, VALUES, 8, run, run + 1)
        ids[hit] = make_pointer(descriptor[VALUES], np.int64)[run] + row - first_row
    return any_pending


@kernel
def locate_strings(
    row_addresses: Longs1, shard_offsets: Longs1, descriptors: Longs2, locations: OutLongs1
) -> int:
    """Fill `locations` with each string id's address, followed by its offset in their concatenation.

    Returns the same status as `gather_integer_ids`.
    """
    any_pending = 0
    hit_count = len(row_addresses)
    locations[hit_count] = 0
    for hit, row_address in enumerate(row_addresses):
        if not 0 <= row_address < shard_offsets[-1]:
            return -1
        shard = _find_last_at_most(shard_offsets, row_address, 0, len(descriptors) - 1)
        descriptor = descriptors[shard]
        row = row_address - shard_offsets[shard]
        offsets = make_pointer(descriptor[OFFSETS], np.uint32)
        stop = min(np.int64(offsets[row + 1]), descriptor[VALUE_COUNT])
        start = min(np.int64(offsets[row]), stop)
        any_pending |= _mark_elements(descriptor, OFFSETS, 4, row, row + 2)
        any_pending |= _mark_elements(descriptor, VALUES, 1, start, stop)
        locations[hit] = descriptor[VALUES] + start
        locations[hit_count + hit + 1] = locations[hit_count + hit] + stop - start
    return any_pending


@kernel
def concatenate_strings(locations: Longs1) -> np.ndarray:
    """Copy the strings that `locate_strings` found into one uint8 array."""
    hit_count = len(locations) // 2
    data = np.empty(locations[-1], np.uint8)
    for hit in range(hit_count):
        source = make_pointer(locations[hit], np.uint8)
        start = locations[hit_count + hit]
        for index in range(locations[hit_count + hit + 1] - start):
            data[np.uint64(start + index)] = source[index]
    return data
