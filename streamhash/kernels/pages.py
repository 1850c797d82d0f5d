"""Deferred checksum verification: a kernel flags the mapped pages that it reads."""

import numpy as np

from streamhash.io.sections import PAGE_PENDING, PAGE_SHIFT, PAGE_VERIFIED
from streamhash.kernels.intrinsics import make_pointer
from streamhash.kernels.jit import inline


@inline
def mark_pages_pending(file_address: int, page_states_address: int, address: int, byte_count: int) -> int:
    """Set each unverified page in [address, address + byte_count) to PAGE_PENDING.

    Returns 1 if there was one. The caller must then verify the pending pages before it uses the result.
    """
    page_states = make_pointer(page_states_address, np.uint8)
    first_page = (address - file_address) >> PAGE_SHIFT
    last_page = (address - file_address + byte_count - 1) >> PAGE_SHIFT
    any_pending = 0
    for page in range(first_page, last_page + 1):
        if page_states[page] != PAGE_VERIFIED:
            page_states[page] = PAGE_PENDING
            any_pending = 1
    return any_pending
