from itertools import combinations

import numpy as np
import pytest

from streamhash.kernels.hamming.covering import build_covering_masks, choose_covering
from streamhash.kernels.planes import pad_to_words


@pytest.mark.parametrize("dimensions", [[], [1], [4], [1, 1, 1, 1], [2, 2], [2, 3], [5]])
@pytest.mark.parametrize("bits", [6, 17])
def test_covering_has_a_mask_that_avoids_any_differences_within_the_radius(bits, dimensions):
    masks = np.unpackbits(build_covering_masks(bits, dimensions).view(np.uint8), axis=1)
    assert not masks[:, bits:].any()
    for differences in combinations(range(bits), max(0, sum(dimensions) - 1)):
        assert not masks[:, differences].any(axis=1).all()


def test_choose_covering_uses_more_masks_for_more_rows():
    sample = pad_to_words(np.random.default_rng(0).integers(0, 256, (1000, 8), dtype=np.uint8))
    few, many = (choose_covering(sample, 64, 3, 20 * rows, rows**2) for rows in (1e5, 1e8))
    assert len(few.masks) == 4 < len(many.masks)
    assert many.cost < 5000 * few.cost
