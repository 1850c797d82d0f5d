"""Bit masks such that any two codes within a radius are equal under at least one of them.

Split the bits into parts whose dimensions d add up to radius + 1: some part then holds fewer than d of the
differences. Label each of its bits with a non-zero vector of d binary digits. Some non-zero vector is
orthogonal to the labels of those differences, and its mask, the bits whose label is not orthogonal to it,
avoids them all (Pagh, "CoveringLSH", 2016). With d = 1 this is multi-index hashing. A larger d takes more
masks, 2^d - 1 a part, but longer ones, under which fewer codes collide.
"""

from math import isqrt
from typing import NamedTuple

import numpy as np

from streamhash.kernels.planes import pad_to_words

_MAX_DIMENSION = 8
_MAX_SAMPLE = 1024
_MAX_MODELED_MASK_BITS = 256  # a longer mask is assumed to have this one's collision probability


class Covering(NamedTuple):
    masks: np.ndarray  # int64 (masks, words)
    cost: float  # nanoseconds, estimated from the sample


def choose_sample_rows(rows: int) -> np.ndarray:
    """Return sorted row indices, few enough that choosing a covering is cheap beside using it."""
    count = min(rows, _MAX_SAMPLE, isqrt(4 * rows))
    return np.sort(np.random.default_rng(0).choice(rows, count, replace=False))


def choose_covering(
    sample: np.ndarray, bits: int, radius: int, mask_cost: float, pairs_cost: float
) -> Covering:
    """Return the fastest covering for codes distributed like `sample`, int64 (rows, words).

    Each mask costs `mask_cost`, and `pairs_cost` times the fraction of pairs that collide under it.
    """
    collision_probabilities = _estimate_collision_probabilities(sample, bits)
    best_dimensions, best_cost = [], mask_cost + pairs_cost  # no parts stands for one empty mask
    min_part_count = -(-(radius + 1) // _MAX_DIMENSION)
    for parts in range(min_part_count, radius + 2, -(-min_part_count // 8)) if radius < bits else ():
        dimensions = (radius + 1 + np.arange(parts)) // parts
        counts = 2**dimensions - 1
        lengths = bits * dimensions * (counts + 1) // (2 * counts * (radius + 1))
        cost = counts @ (
            mask_cost
            + pairs_cost * collision_probabilities[np.minimum(lengths, len(collision_probabilities) - 1)]
        )
        if cost < best_cost:
            best_dimensions, best_cost = dimensions.tolist(), cost
    return Covering(build_covering_masks(bits, best_dimensions), float(best_cost))


def build_covering_masks(bits: int, dimensions: list[int]) -> np.ndarray:
    """Return int64 (masks, words), for a radius of sum(dimensions) - 1. No dimensions give one empty mask."""
    masks = [] if dimensions else [np.zeros((1, bits), bool)]
    ends = np.cumsum(dimensions, dtype=int) * bits // max(1, sum(dimensions))
    # Adjacent bits are often correlated, so each part is a random subset.
    parts = np.split(np.random.default_rng(0).permutation(bits), ends[:-1])
    for part, dimension in zip(parts, dimensions, strict=False):
        vectors = np.arange(1, 2**dimension)
        masks.append(np.zeros((len(vectors), bits), bool))
        masks[-1][:, part] = np.bitwise_count(vectors[:, None] & np.resize(vectors, len(part))) & 1
    return pad_to_words(np.packbits(np.concatenate(masks), axis=1))


def _estimate_collision_probabilities(sample: np.ndarray, bits: int) -> np.ndarray:
    """Return, for each mask length from 0, the probability that two rows collide under a random mask."""
    distances = np.zeros((len(sample) // 2, len(sample) - len(sample) // 2), np.uint16)
    for column in sample.T:
        distances += np.bitwise_count((column[1::2, None] ^ column[::2]).view(np.uint64))
    histogram = np.bincount(distances.ravel(), minlength=bits + 1) / max(1, distances.size)
    remaining_bits = bits - np.arange(min(bits, _MAX_MODELED_MASK_BITS))
    probabilities = np.cumprod(np.maximum(0, 1 - np.flatnonzero(histogram)[:, None] / remaining_bits), axis=1)
    return np.concatenate([[1.0], histogram[histogram > 0] @ probabilities])
