"""Hashes of float32 rows, to find those that are equal bit for bit."""

import numpy as np

from streamhash.kernels.jit import Ints1, Ints2, OutLongs1, kernel


@kernel
def _hash_words(words: Ints2, keys: Ints1, hashes: OutLongs1) -> None:
    half = words.shape[1] // 2
    for row in range(len(words)):
        upper_words, upper_keys = words[row, half:], keys[half:]
        total = np.int64(words[row, words.shape[1] - 1]) * (np.int64(keys[-1]) | 1)  # for an odd dimension
        for i in range(half):
            total += np.int64(np.int32(words[row, i] + keys[i])) * np.int32(upper_words[i] + upper_keys[i])
        hashes[row] = total


def hash_rows(vectors: np.ndarray) -> np.ndarray:
    """Return the int64 NH hash of each row. Two different rows collide with a probability below 2**-31."""
    keys = np.random.default_rng(0).integers(-(2**31), 2**31, vectors.shape[1] + 1, np.int32)
    hashes = np.empty(len(vectors), np.int64)
    _hash_words(np.ascontiguousarray(vectors, np.float32).view(np.int32), keys, hashes)
    return hashes
