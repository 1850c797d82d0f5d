"""The top-k heap that every search shares.

A hit is one int64 key, with its distance in the high half and its row address in the low half. Smaller
keys are nearer, and ties resolve in insertion order whatever the order of the pushes. A heap is a max-heap
of k keys that starts full of EMPTY_KEY, so `heap[0]` is always the key to beat.
"""

import numpy as np

from streamhash.kernels.intrinsics import bitcast_to_float, bitcast_to_int
from streamhash.kernels.jit import inline

ADDRESS_MASK = 0xFFFFFFFF
EMPTY_KEY = (0x7F800000 << 32) | ADDRESS_MASK  # an infinite distance, at an address that no row has
_MAGNITUDE_MASK = 0x7FFFFFFF


@inline
def pack_integer_key(distance: int, row_address: int) -> int:
    return (distance << 32) | row_address


@inline
def pack_float_key(distance: float, row_address: int) -> int:
    """Convert the float's sign and magnitude to two's complement, which orders negative values too."""
    bits = bitcast_to_int(np.float32(distance))
    return pack_integer_key(-(bits & _MAGNITUDE_MASK) if bits < 0 else bits, row_address)


@inline
def unpack_float_distance(key: int) -> float:
    return bitcast_to_float(abs(key >> 32) | (key >> 32 & ~_MAGNITUDE_MASK))


@inline
def replace_heap_top(heap: np.ndarray, size: int, key: int) -> None:
    """Replace the largest of the first `size` keys with `key`. `heap` may be a pointer."""
    parent = 0
    while 2 * parent + 1 < size:
        left = 2 * parent + 1
        child = left + np.int64(heap[min(left + 1, size - 1)] > heap[left])
        if heap[child] <= key:
            break
        heap[parent] = heap[child]
        parent = child
    heap[parent] = key


@inline
def push_heap(heap: np.ndarray, key: int) -> None:
    """Keep `key` if it is among the smallest pushed."""
    if key < heap[0]:
        replace_heap_top(heap, len(heap), key)


@inline
def sort_heap(heap: np.ndarray, size: int) -> None:
    """Sort the first `size` keys in ascending order. `heap` may be a pointer."""
    for last in range(size - 1, 0, -1):
        key = heap[last]
        heap[last] = heap[0]
        replace_heap_top(heap, last, key)


def create_heaps(query_count: int, k: int) -> np.ndarray:
    """Return one empty heap per query: int64 (query_count, k)."""
    return np.full((query_count, k), EMPTY_KEY, np.int64)


def unpack_keys(keys: np.ndarray, dtype: type) -> tuple[np.ndarray, np.ndarray]:
    """Return the row addresses (int64) and distances (`dtype`: np.int32 or np.float32) of `keys`."""
    high_halves = (keys >> 32).astype(np.int32)
    if dtype is np.int32:
        return keys & ADDRESS_MASK, high_halves
    return keys & ADDRESS_MASK, np.copysign(
        np.abs(high_halves).view(np.float32), high_halves, dtype=np.float32
    )
