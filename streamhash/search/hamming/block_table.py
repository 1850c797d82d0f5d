"""The plane blocks that a row filter covers, as one table of addresses, so that a scan ignores shards."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streamhash.core.bitmap import unpack_rows
from streamhash.kernels.hamming.tiles import COLUMNS, FIRST_ADDRESS, MASK, PLANES, ROWS, STRIDE
from streamhash.kernels.planes import block_rows_of, plane_blocks
from streamhash.store.row_filter import RowFilter
from streamhash.store.snapshot import Snapshot

_GATHER_COST = 600  # copying one row's code takes about as long as scanning this many rows
_CALL_COST = 4  # loading the planes from memory, in queries
_MIN_GATHERED_ROWS = 4096  # the fixed cost of a copy, in rows
_MAX_GATHERED_BYTES = 16 << 20


@dataclass
class BlockTable:
    blocks: np.ndarray  # int64 (blocks, COLUMNS), as `kernels.hamming.tiles` describes
    arrays: list[np.ndarray]  # keeps alive the memory that `blocks` points into
    row_addresses: np.ndarray | None = None  # of each row, if the blocks are a gathered copy
    scanned_row_count: int = 0

    @cached_property
    def row_count(self) -> int:
        return int(self.blocks[:, ROWS].sum())

    def to_row_addresses(self, table_rows: np.ndarray) -> np.ndarray:
        return table_rows if self.row_addresses is None else self.row_addresses[table_rows]


def update_block_table(
    table: BlockTable | None, snapshot: Snapshot, row_filter: RowFilter, query_count: int
) -> BlockTable:
    """Return the table for the next scan, given that of the previous one. Its planes are verified.

    The rows of a selective filter are copied into dense blocks, once scanning in place has cost as much.
    """
    table = table or _map_in_place(snapshot, row_filter)
    if table.row_addresses is None and 2 * max(row_filter.row_count, _MIN_GATHERED_ROWS) <= table.row_count:
        table.scanned_row_count += table.row_count * (query_count + _CALL_COST)
        fits = row_filter.row_count * (snapshot.bits // 8 + 8) <= _MAX_GATHERED_BYTES
        if fits and table.scanned_row_count > _GATHER_COST * (row_filter.row_count + _MIN_GATHERED_ROWS):
            return _gather_rows(snapshot, row_filter)
    return table


def _describe_blocks(
    planes: np.ndarray, mask: np.ndarray | None, first_address: int, row_count: int
) -> np.ndarray:
    first_rows = np.arange(0, row_count, block_rows_of(planes))
    blocks = np.empty((len(first_rows), COLUMNS), np.int64)
    blocks[:, PLANES] = planes.ctypes.data + np.arange(len(first_rows)) * planes[:1].nbytes
    blocks[:, STRIDE] = planes[0, 0].nbytes
    blocks[:, MASK] = 0 if mask is None else mask.ctypes.data + first_rows // 8
    blocks[:, FIRST_ADDRESS] = first_address + first_rows
    blocks[:, ROWS] = np.diff(first_rows, append=row_count)
    return blocks if mask is None else blocks[np.bitwise_or.reduceat(mask, first_rows // 64) != 0]


def _map_in_place(snapshot: Snapshot, row_filter: RowFilter) -> BlockTable:
    blocks = [np.empty((0, COLUMNS), np.int64)]
    arrays = []
    for shard, mask, start in zip(
        snapshot.shards, row_filter.masks, snapshot.shard_offsets.tolist(), strict=False
    ):
        if mask is None or mask.any():
            planes = shard.file.read_array("planes")
            blocks.append(_describe_blocks(planes, mask, start, shard.row_count))
            arrays += [planes] if mask is None else [planes, mask]
    return BlockTable(np.concatenate(blocks), arrays)


def _gather_rows(snapshot: Snapshot, row_filter: RowFilter) -> BlockTable:
    codes = []
    row_addresses = []
    for shard, mask, start in zip(
        snapshot.shards, row_filter.masks, snapshot.shard_offsets.tolist(), strict=False
    ):
        if len(row_indices := unpack_rows(mask, shard.row_count)):
            codes.append(shard.read_codes(row_indices))
            row_addresses.append(start + row_indices)
    planes = np.concatenate(list(plane_blocks(np.concatenate(codes), snapshot.bits)))
    blocks = _describe_blocks(planes, None, 0, row_filter.row_count)
    return BlockTable(blocks, [planes], np.concatenate(row_addresses))
