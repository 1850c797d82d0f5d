"""Quantization of real-valued codes that preserves their direction in a subspace."""

import numpy as np

from streamhash.runtime.threads import fork_lock

MAX_REFINED_BITS = 512  # for longer codes, plain signs are as accurate


def compute_signs(values: np.ndarray) -> np.ndarray:
    """Return float32 -1 or 1. Zero becomes -1."""
    return np.where(values > 0, np.float32(1), np.float32(-1))


def quantize_codes(codes: np.ndarray, targets: np.ndarray, gram: np.ndarray, max_flips: int) -> np.ndarray:
    """Return signs q that start from `codes` and greedily maximize q . target / sqrt(q' gram q)."""
    with fork_lock:
        from streamhash.kernels.training.rounding import refine_signs

    signs = compute_signs(codes)
    refine_signs(signs, targets, signs @ gram, gram, max_flips)
    return signs
