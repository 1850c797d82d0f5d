"""The memory budget, and the block size of long operations."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from streamhash.errors import InputError

DEFAULT_BUDGET = 1 << 30
MIN_BUDGET = 64 << 20
# Block boundaries depend on the dimension alone, so results do not change with chunks, threads or budget.
_BLOCK_BYTES = 8 << 20
_budget: ContextVar[int | None] = ContextVar("budget", default=None)


def _parse_budget(size: int | str, name: str) -> int:
    from dask.utils import parse_bytes

    try:
        byte_count = parse_bytes(size)
    except (ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{name} must be a memory size such as 512MB or 4GB, got {size!r}.") from error
    if byte_count < MIN_BUDGET:
        raise InputError(f"{name} of {size!r} is too small. Allow at least 64MiB.")
    return byte_count


def get_memory_budget() -> int:
    """Return the bytes of working memory that a long operation may use, beside the interpreter."""
    if (budget := _budget.get()) is not None:
        return budget
    setting = os.environ.get("STREAMHASH_MEMORY")
    return _parse_budget(setting, "STREAMHASH_MEMORY") if setting else DEFAULT_BUDGET


@contextmanager
def memory_limit(size: int | str) -> Iterator[None]:
    """Set the memory budget, in bytes or as "4GB", for the calls inside a `with` block."""
    token = _budget.set(_parse_budget(size, "A memory budget"))
    try:
        yield
    finally:
        _budget.reset(token)


def get_block_row_count(dimension: int) -> int:
    """Return the rows per block, for work that holds `dimension` float32 values per row."""
    return max(16, min(1 << 16, _BLOCK_BYTES // (4 * dimension)))


def split_range(stop: int, step: int, start: int = 0) -> list[tuple[int, int]]:
    """Split [start, stop) into consecutive half-open ranges of at most `step`."""
    return [(first, min(stop, first + step)) for first in range(start, stop, step)]
