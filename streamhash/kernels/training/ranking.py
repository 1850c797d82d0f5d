"""Retrieval scores of a ranking, averaged over every order of its ties (He et al., CVPR 2018).

Each row of a ranking is one uint32 key: 31 bits that order like its distance, then 1 if it is relevant.
Relevance is packed by row: bit q % 64 of `relevance[q // 64, row]` is set if the row is relevant to query q.
"""

from math import exp, lgamma, log1p
from typing import Annotated

import numpy as np

from streamhash.kernels.intrinsics import bitcast_to_int, popcount
from streamhash.kernels.jit import (
    Bytes2,
    Floats1,
    Floats2,
    Ints1,
    Longs1,
    Longs2,
    OutFloats1,
    OutFloats2,
    OutLongs2,
    OutWords1,
    Words2,
    inline,
    kernel,
    reads,
    writes,
)

OutDoubles1 = Annotated[np.ndarray, writes("float64", 1)]
OutWords2 = Annotated[np.ndarray, writes("uint64", 2)]
Keys1 = Annotated[np.ndarray, reads("uint32", 1)]
OutKeys2 = Annotated[np.ndarray, writes("uint32", 2)]

TIE_START, TIE_SIZE, TIE_HITS = range(3)  # the columns of a table of ties
_MIN_ASYMPTOTIC_RANK = 256  # from here on, three terms give a harmonic number to float64 precision
_CHUNK_SIZE = 1024
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@kernel
def pack_relevance(offsets: Longs1, class_indices: Ints1, class_masks: Words2, relevance: OutWords2) -> None:
    """OR the query masks (word_count, class_count) of each row's classes into `relevance`."""
    for word in range(len(class_masks)):
        for row in range(len(offsets) - 1):
            mask = np.uint64(0)
            for entry in range(offsets[row], offsets[row + 1]):
                mask |= class_masks[word, class_indices[entry]]
            relevance[word, row] = mask


@kernel
def center_vectors(
    vectors: Floats2, origin: Floats1, scale: float, output: OutFloats2, squared_norms: OutFloats1
) -> None:
    factor = np.float32(scale)
    for row in range(len(vectors)):
        squared_norm = np.float32(0)
        for column in range(len(origin)):
            output[row, column] = (vectors[row, column] - origin[column]) * factor
        for column in range(len(origin)):
            squared_norm += output[row, column] * output[row, column]
        squared_norms[row] = squared_norm


@kernel
def write_keys(
    products: Floats2, scales: Floats1, biases: Floats1, relevance: Words2, keys: OutKeys2, first_row: int
) -> None:
    """Fill keys[:, first_row:] for the distances `biases - scales * products`, (query_count, row_count)."""
    for query in range(len(products)):
        output = keys[query, first_row:]
        query_products = products[query]
        masks = relevance[query >> 6]
        shift = np.uint64(query & 63)
        for row in range(len(scales)):
            bits = np.int32(bitcast_to_int(biases[row] - scales[row] * query_products[row]))
            magnitude = np.int32(bits & 0x7FFFFFFE)
            ordered = np.int32(-magnitude if bits < 0 else magnitude)
            output[row] = (np.uint32(ordered) ^ np.uint32(0x80000000)) | np.uint32((masks[row] >> shift) & 1)


@kernel
def count_hamming_distances(queries: Words2, words: Words2, relevance: Words2, counts: OutLongs2) -> None:
    """Increment counts[query, 2 * distance + is_relevant] for codes given as (word_count, row_count)."""
    bins = np.empty(_CHUNK_SIZE, np.uint64)
    for start in range(0, words.shape[1], _CHUNK_SIZE):
        size = min(_CHUNK_SIZE, words.shape[1] - start)
        for query in range(len(queries)):
            masks = relevance[query >> 6, start:]
            shift = np.uint64(query & 63)
            for row in range(size):
                bins[row] = (masks[row] >> shift) & np.uint64(1)
            for word in range(len(words)):
                query_word = queries[query, word]
                row_words = words[word, start:]
                for row in range(size):
                    bins[row] += np.uint64(2 * popcount(row_words[row] ^ query_word))
            histogram = counts[query]
            for row in range(size):
                histogram[bins[row]] += 1


@kernel
def summarize_codes(codes: Bytes2, words: Words2, byte_counts: OutLongs2, hashes: OutWords1) -> None:
    """Add to a histogram per code byte, and hash each code. Codes of one word never collide."""
    for row in range(len(codes)):
        for byte in range(len(byte_counts)):
            byte_counts[byte, codes[row, byte]] += 1
        value = np.uint64(0)
        for word in range(words.shape[1]):
            value ^= words[row, word]
            for _ in range(2):
                value *= _HASH_MULTIPLIER
                value ^= value >> np.uint64(29)
        hashes[row] = value


@kernel
def count_relevant_keys(keys: Keys1) -> int:
    count = 0
    for rank in range(len(keys)):
        count += keys[rank] & 1
    return count


@kernel
def find_relevant_ties(keys: Keys1, ties: OutLongs2) -> int:
    """Write a row of `ties` for each tie of sorted `keys` that has a relevant row, and return their count.

    `ties` needs one more row than there are relevant keys. Those sort last within their tie.
    """
    hit_count = 0
    for rank in range(len(keys)):
        ties[np.uint64(hit_count), TIE_START] = rank
        hit_count += keys[rank] & 1
    tie_count = 0
    hit = 0
    while hit < hit_count:
        first_hit = ties[hit, TIE_START]
        key = keys[first_hit]
        start = first_hit
        while start > 0 and keys[start - 1] == key - 1:
            start -= 1
        stop = first_hit + 1
        while stop < len(keys) and keys[stop] == key:
            stop += 1
        ties[tie_count, TIE_START] = start
        ties[tie_count, TIE_SIZE] = stop - start
        ties[tie_count, TIE_HITS] = stop - first_hit
        tie_count += 1
        hit += stop - first_hit
    return tie_count


@inline
def _sum_reciprocal_ranks(start: int, size: int) -> float:
    """Return H(start + size) - H(start), where H is the harmonic number."""
    stop = start + size
    exact_stop = stop if size < 8 else max(start, min(stop, _MIN_ASYMPTOTIC_RANK))
    total = 0.0
    for rank in range(start + 1, exact_stop + 1):
        total += 1.0 / rank
    if exact_stop < stop:
        low, high = 1.0 / exact_stop, 1.0 / stop
        total += log1p((stop - exact_stop) * low) + (high - low) / 2 - (high * high - low * low) / 12
    return total


@inline
def _sum_precisions(start: int, earlier_hits: int, size: int, hits: int) -> float:
    """Return the expected sum of the precisions at the `hits` relevant rows of a tie."""
    if size == 1:
        return hits * (earlier_hits + 1) / (start + 1)
    density = (hits - 1) / (size - 1)
    harmonic = _sum_reciprocal_ranks(start, size)
    return hits / size * (density * size + (earlier_hits + 1 - density * (start + 1)) * harmonic)


@inline
def _compute_log_binomial(count: int, selected: int) -> float:
    return lgamma(count + 1.0) - lgamma(selected + 1.0) - lgamma(count - selected + 1.0)


@inline
def _compute_truncated_average(
    precision_sum: float, start: int, earlier_hits: int, size: int, hits: int, included: int
) -> float:
    """Return the AP of a list that ends `included` rows into a tie, whose hit count is hypergeometric."""
    average = 0.0
    for included_hits in range(max(0, included - (size - hits)), min(hits, included) + 1):
        log_probability = _compute_log_binomial(hits, included_hits) - _compute_log_binomial(size, included)
        log_probability += _compute_log_binomial(size - hits, included - included_hits)
        total = precision_sum + _sum_precisions(start, earlier_hits, included, included_hits)
        average += exp(log_probability) * total / max(1, earlier_hits + included_hits)
    return average


@kernel
def score_ties(
    ties: Longs2, depths: Longs1, cutoffs: Longs1, hit_counts: OutDoubles1, average_precisions: OutDoubles1
) -> None:
    """Compute the expected hits within each of `depths`, and the AP at each of `cutoffs`. Both ascend."""
    earlier_hits = 0
    precision_sum = 0.0
    depth_index = 0
    cutoff_index = 0
    for tie in range(len(ties)):
        start, size, hits = ties[tie, TIE_START], ties[tie, TIE_SIZE], ties[tie, TIE_HITS]
        while depth_index < len(depths) and depths[depth_index] < start + size:
            hit_counts[depth_index] = earlier_hits + max(0, depths[depth_index] - start) * hits / size
            depth_index += 1
        while cutoff_index < len(cutoffs) and cutoffs[cutoff_index] < start + size:
            average = precision_sum / max(1, earlier_hits)
            included = cutoffs[cutoff_index] - start
            if included > 0:
                average = _compute_truncated_average(precision_sum, start, earlier_hits, size, hits, included)
            average_precisions[cutoff_index] = average
            cutoff_index += 1
        precision_sum += _sum_precisions(start, earlier_hits, size, hits)
        earlier_hits += hits
    for index in range(depth_index, len(depths)):
        hit_counts[index] = earlier_hits
    for index in range(cutoff_index, len(cutoffs)):
        average_precisions[index] = precision_sum / max(1, earlier_hits)
