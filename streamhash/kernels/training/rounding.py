"""Greedy bit flips that align a binary code with a real-valued target."""

import numpy as np

from streamhash.kernels.jit import Floats2, OutFloats2, kernel

_MIN_RELATIVE_GAIN = np.float32(1e-4)  # resolves ties in favor of the first bit, whatever the rounding errors


@kernel
def refine_signs(
    signs: OutFloats2, targets: Floats2, gram_products: OutFloats2, gram: Floats2, max_flips: int
) -> None:
    """Flip up to `max_flips` signs of each row q, greedily, to increase q . target / sqrt(q' gram q).

    With gram = W'W and target = gram @ f, that is the cosine of W q and W f, up to a constant.
    `gram_products` must be signs @ gram, and is overwritten.
    """
    bits = signs.shape[1]
    diagonal = np.empty(bits, np.float32)
    scores = np.empty(bits, np.float32)
    for bit in range(bits):
        diagonal[bit] = gram[bit, bit]
    one, two, four = np.float32(1), np.float32(2), np.float32(4)
    for row in range(len(signs)):
        code, target, products = signs[row], targets[row], gram_products[row]
        for _ in range(max_flips):
            dot_product = np.float32(0)
            squared_norm = np.float32(0)
            for bit in range(bits):
                dot_product += code[bit] * target[bit]
                squared_norm += code[bit] * products[bit]
            for bit in range(bits):
                norm = np.sqrt(max(squared_norm + four * (diagonal[bit] - code[bit] * products[bit]), one))
                scores[bit] = (dot_product - two * code[bit] * target[bit]) / norm
            best_bit = -1
            threshold = dot_product / np.sqrt(max(squared_norm, one))
            threshold += _MIN_RELATIVE_GAIN * abs(threshold)
            for bit in range(bits):
                if scores[bit] > threshold:
                    best_bit = bit
                    threshold = scores[bit] + _MIN_RELATIVE_GAIN * abs(scores[bit])
            if best_bit < 0:
                break
            change = two * code[best_bit]
            code[best_bit] = -code[best_bit]
            for bit in range(bits):
                products[bit] -= change * gram[best_bit, bit]
