"""The selected codes of an index in row-major form, as ranges that threads can read in any order."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamhash.core.bitmap import unpack_rows
from streamhash.kernels.planes import LINE_ROWS, pad_to_words
from streamhash.runtime.memory import split_range
from streamhash.store.shard import Shard

_RANGE_BITS = 1 << 23


class CodeRange(NamedTuple):
    shard: Shard
    mask: np.ndarray | None  # this range's part of the shard's bitmap
    first_row: int  # in the shard
    row_count: int
    first_address: int
    output_slice: slice  # of its selected rows among all selected rows

    def read_codes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the selected rows' codes as int64 words, and their row addresses."""
        row_indices = unpack_rows(self.mask, self.row_count)
        return pad_to_words(
            self.shard.read_codes(self.first_row + row_indices)
        ), self.first_address + row_indices


def split_code_ranges(
    shards: Sequence[Shard], masks: Sequence[np.ndarray | None], bits: int
) -> list[CodeRange]:
    code_ranges = []
    shard_address = output_start = 0
    for shard, mask in zip(shards, masks, strict=True):
        for start, stop in split_range(
            shard.row_count, _RANGE_BITS // (LINE_ROWS * max(bits, 64)) * LINE_ROWS
        ):
            range_mask = None if mask is None else mask[start // 64 : -(-stop // 64)]
            selected_count = stop - start if range_mask is None else int(np.bitwise_count(range_mask).sum())
            if selected_count:
                output_slice = slice(output_start, output_start + selected_count)
                code_ranges.append(
                    CodeRange(shard, range_mask, start, stop - start, shard_address + start, output_slice)
                )
            output_start += selected_count
        shard_address += shard.row_count
    return code_ranges
