"""Heap keys and the top-k heap against sorting."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from streamhash.kernels.heap import create_heaps, pack_float_key, push_heap, sort_heap, unpack_keys
from streamhash.kernels.jit import Floats1, OutLongs1, kernel


@kernel
def select_smallest(distances: Floats1, heap: OutLongs1) -> None:
    for row_address in range(len(distances) - 1, -1, -1):
        push_heap(heap, pack_float_key(distances[row_address], row_address))
    sort_heap(heap, len(heap))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.lists(st.floats(width=32, allow_nan=False) | st.sampled_from([-1.0, -0.0, 0.0]), min_size=1),
    st.integers(1, 9),
)
def test_heap_orders_signed_distances_with_ties_by_address(values, k):
    distances = np.array(values, np.float32)
    (heap,) = create_heaps(1, min(k, len(distances)))

    select_smallest(distances, heap)

    row_addresses, actual = unpack_keys(heap, np.float32)
    np.testing.assert_array_equal(row_addresses, np.argsort(distances, kind="stable")[:k])
    np.testing.assert_array_equal(actual, distances[row_addresses])
