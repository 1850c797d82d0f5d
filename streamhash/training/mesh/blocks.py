"""Parallel loops over row blocks, for solver steps that are too short for a Dask graph."""

from collections.abc import Callable
from typing import Any

from streamhash.runtime.memory import split_range
from streamhash.runtime.threads import get_core_count, run_threads

BLOCK_ROW_COUNT = 1 << 14


def split_rows(row_count: int, block_size: int | None = None) -> list[slice]:
    return [slice(*bounds) for bounds in split_range(row_count, block_size or BLOCK_ROW_COUNT)]


def sum_row_blocks(work: Callable[[slice], Any], row_count: int) -> Any:
    """Run `work` on each block on local threads, and add the results in block order. None counts as 0."""
    blocks = split_rows(row_count)
    results = [None] * len(blocks)

    def run_block(index: int) -> None:
        results[index] = work(blocks[index])

    run_threads(run_block, range(len(blocks)), get_core_count())
    return sum(result for result in results if result is not None)
