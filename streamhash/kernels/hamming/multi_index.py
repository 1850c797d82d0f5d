"""Hashing codes under a mask, to compare only those that agree there. Codes are rows of int64 words."""

import numpy as np

from streamhash.kernels.intrinsics import get_address, popcount, prefetch
from streamhash.kernels.jit import (
    Ints1,
    Ints2,
    Longs1,
    Longs2,
    OutInts1,
    OutLongs1,
    OutLongs2,
    inline,
    kernel,
)

_ODD_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - (1 << 64)
_LOW_HALF = 0xFFFFFFFF
_PREFETCH_PROBES = 64  # lookups whose cache misses overlap
_PREFETCH_ROWS = 16


@inline
def _hash_masked(words: np.ndarray, row: int, mask: np.ndarray) -> int:
    """Return 32 bits, of which the high ones select a partition and the low ones a bucket."""
    mixed = 0
    for word in range(len(mask)):
        mixed = (mixed ^ (words[row, word] & mask[word])) * _ODD_GOLDEN_RATIO
        mixed ^= (mixed >> 32) & _LOW_HALF
    return ((mixed * _ODD_GOLDEN_RATIO) >> 32) & _LOW_HALF


@inline
def _compute_bounded_distance(
    left: np.ndarray, first: int, right: np.ndarray, second: int, words: int, radius: int
) -> int:
    """Return the Hamming distance, or any value above `radius`."""
    distance = word = 0
    while word + 4 <= words and distance <= radius:  # a test after every word would often be mispredicted
        for step in range(4):
            distance += popcount(left[first, word + step] ^ right[second, word + step])
        word += 4
    for step in range(3):
        if word + step < words:
            distance += popcount(left[first, word + step] ^ right[second, word + step])
    return distance


@kernel
def partition_records(
    records: Longs2, mask: Longs1, cursors: OutLongs1, target: OutLongs2, only_count: bool
) -> None:
    """Move each record (a code, then its row address) to its partition's cursor, and advance that."""
    for row in range(len(records)):
        partition = (_hash_masked(records, row, mask) * len(cursors)) >> 32
        slot = cursors[partition]
        cursors[partition] = slot + 1
        if not only_count:
            for word in range(records.shape[1]):
                target[slot, word] = records[row, word]


@kernel
def list_shared_buckets(
    records: Longs2, mask: Longs1, heads: OutInts1, chain: OutInts1, members: OutInts1, ends: OutInts1
) -> int:
    """List in `members`, bucket by bucket, the records that share one. Returns how many there are.

    `ends` gets the end of each member's bucket. `heads` is zeros, a power of two long.
    """
    shared_count = 0  # shared buckets are queued at the end of `ends`, and read before they are overwritten
    chain[0] = -1
    for row in range(len(records)):
        bucket = _hash_masked(records, row, mask) & (len(heads) - 1)
        head = heads[bucket]  # a row, counted from 1
        chain[row + 1], heads[bucket] = head, row + 1
        ends[len(ends) - 1 - shared_count] = bucket
        shared_count += chain[head] == 0
    count = 0
    for queue_index in range(len(ends) - shared_count, len(ends)):
        first, head = count, heads[ends[queue_index]]
        while head:
            members[count] = head - 1
            count += 1
            head = chain[head]
        for slot in range(first, count):
            ends[slot] = count
    return count


@kernel
def link_members(
    records: Longs2,
    members: OutInts1,
    ends: Ints1,
    radius: int,
    links: OutLongs2,
    state: OutLongs1,
    max_comparisons: int,
) -> bool:
    """Grow trees breadth first in each bucket, so that n identical codes cost O(n) comparisons.

    `links` gets row address pairs, and `state` is (members expanded, members reached, links). Stops after
    about `max_comparisons` comparisons, and returns True if it must be called again.
    """
    words = records.shape[1] - 1
    expanded, reached, count = state[0], state[1], state[2]
    while expanded < len(members) and max_comparisons > 0:
        pivot = members[expanded]
        expanded += 1
        reached = max(reached, expanded)
        max_comparisons -= ends[expanded - 1] - reached
        for slot in range(reached, ends[expanded - 1]):
            row = members[slot]
            if _compute_bounded_distance(records, pivot, records, row, words, radius) <= radius:
                links[count, 0], links[count, 1] = records[pivot, words], records[row, words]
                members[slot], members[reached] = members[reached], row
                count += 1
                reached += 1
    state[0], state[1], state[2] = expanded, reached, count
    return expanded < len(members)


@kernel
def fill_table(words: Longs2, mask: Longs1, offsets: OutInts1, rows: OutInts1) -> None:
    """Sort row indices by bucket. `offsets` comes as zeros, one more than a power of two long."""
    last = len(offsets) - 2
    for row in range(len(words)):
        offsets[_hash_masked(words, row, mask) & last] += 1
    for bucket in range(last + 1):
        offsets[bucket + 1] += offsets[bucket]
    for row in range(len(words)):
        bucket = _hash_masked(words, row, mask) & last
        offsets[bucket] -= 1
        rows[offsets[bucket]] = row


@kernel
def count_candidates(masks: Longs2, offsets: Ints2, probes: Longs2, counts: OutLongs1) -> None:
    """Add to `counts` the rows that each probe would be compared with."""
    for table in range(len(masks)):
        for probe in range(len(probes)):
            bucket = _hash_masked(probes, probe, masks[table]) & (offsets.shape[1] - 2)
            counts[probe] += offsets[table, bucket + 1] - offsets[table, bucket]


@inline
def _find_first_matching_mask(
    words: np.ndarray, row: int, probes: np.ndarray, probe: int, masks: np.ndarray
) -> int:
    table = word = 0
    while word < masks.shape[1] and table < len(masks):
        differs = (words[row, word] ^ probes[probe, word]) & masks[table, word] != 0
        table, word = table + differs, 0 if differs else word + 1
    return table


@kernel
def probe_tables(
    words: Longs2,
    masks: Longs2,
    offsets: Ints2,
    rows: Ints2,
    probes: Longs2,
    radius: int,
    buckets: OutLongs1,
    hits: OutLongs2,
) -> int:
    """Write each (probe, row, distance) within `radius` once. Returns how many, even if they did not fit.

    `buckets` is scratch, one per probe.
    """
    count, word_count = 0, words.shape[1]
    for table in range(len(masks)):
        for first in range(0, len(probes), _PREFETCH_PROBES):
            last = min(len(probes), first + _PREFETCH_PROBES)
            for probe in range(first, last):
                buckets[probe] = _hash_masked(probes, probe, masks[table]) & (offsets.shape[1] - 2)
                prefetch(get_address(offsets[table]) + 4 * buckets[probe])
            for probe in range(first, last):
                prefetch(get_address(rows[table]) + 4 * offsets[table, buckets[probe]])
            for probe in range(first, last):
                start = offsets[table, buckets[probe]]
                for slot in range(start, min(start + _PREFETCH_ROWS, offsets[table, buckets[probe] + 1])):
                    prefetch(get_address(words) + 8 * word_count * rows[table, slot])
            for probe in range(first, last):
                end = np.int64(offsets[table, buckets[probe] + 1])
                for slot in range(offsets[table, buckets[probe]], end):
                    prefetch(
                        get_address(words) + 8 * word_count * rows[table, min(slot + _PREFETCH_ROWS, end - 1)]
                    )
                    row = rows[table, slot]
                    distance = _compute_bounded_distance(words, row, probes, probe, word_count, radius)
                    if (
                        distance <= radius
                        and _find_first_matching_mask(words, row, probes, probe, masks) == table
                    ):
                        if count < len(hits):
                            hits[count, 0], hits[count, 1], hits[count, 2] = probe, row, distance
                        count += 1
    return count
