"""`explain_bits`: the rows that activate each bit of a KSpH index most."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from streamhash.api.index import Index
from streamhash.core.bitmap import contains_rows
from streamhash.errors import InputError
from streamhash.limits import MAX_K, validate_integer
from streamhash.models.ksph import KsphModel
from streamhash.runtime.executor import Client, map_blocks, use_client
from streamhash.runtime.memory import split_range
from streamhash.store.snapshot import Snapshot


@dataclass(frozen=True, eq=False)
class BitItems:
    """The live rows that have one bit set, by decreasing activation."""

    bit: int
    count: int  # of all such rows, listed or not
    ids: np.ndarray  # at most k
    activations: np.ndarray  # float32, one per id


def explain_bits(
    index: Index, bits: int | Sequence[int] | None = None, k: int = 10, *, client: Client | None = None
) -> list[BitItems]:
    """Return the top `k` rows for each of `bits` of a KSpH index. None selects every bit.

    An activation is the row's coefficient for the bit's atom, recomputed from the stored vector. In an
    index of codes only, it is the cosine between the atom and the sum of the code's atoms.
    """
    snapshot = index.view.snapshot
    model = snapshot.model
    if not isinstance(model, KsphModel):
        raise InputError(f"Only KSpH has interpretable bits. Build {snapshot.path} with method='ksph'.")
    k = validate_integer("k", k, 1, MAX_K)
    requested = range(model.bits) if bits is None else np.ravel(np.asarray(bits, object))
    bit_indices = np.array([validate_integer("bits", bit, 0, model.bits - 1) for bit in requested], np.int64)
    blocks = [
        (shard_index, *row_range)
        for shard_index, shard in enumerate(snapshot.shards)
        for row_range in split_range(shard.row_count, model.batch_size)
    ]
    work = partial(_rank_block, snapshot, bit_indices, k)
    counts = np.zeros(len(bit_indices), np.int64)
    addresses = np.empty((len(bit_indices), 0), np.int64)
    activations = np.empty((len(bit_indices), 0), np.float32)
    with use_client(client):
        for block_counts, block_addresses, block_activations in map_blocks(
            work, blocks, label="Ranking rows"
        ):
            counts += block_counts
            addresses, activations = _select_top(
                np.hstack([addresses, block_addresses]), np.hstack([activations, block_activations]), k
            )
    return [
        BitItems(int(bit), int(count), snapshot.read_ids(bit_addresses[:count]), values[:count])
        for bit, count, bit_addresses, values in zip(bit_indices, counts, addresses, activations, strict=True)
    ]


def _select_top(addresses: np.ndarray, activations: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(-activations, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(addresses, order, 1), np.take_along_axis(activations, order, 1)


def _rank_block(
    snapshot: Snapshot, bit_indices: np.ndarray, k: int, block: tuple[int, int, int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each bit, return the count of live rows that set it, and the top `k` addresses and activations."""
    shard_index, start, stop = block
    shard = snapshot.shards[shard_index]
    model = snapshot.model
    assert isinstance(model, KsphModel)
    row_indices = np.arange(start, stop)
    row_indices = row_indices[contains_rows(shard.live_bitmap, row_indices)]
    is_set = np.unpackbits(shard.read_codes(row_indices), axis=1, count=model.bits).view(bool)
    has_requested_bit = is_set[:, bit_indices].any(axis=1)
    is_set = is_set[has_requested_bit]
    addresses = snapshot.shard_offsets[shard_index] + row_indices[has_requested_bit]
    if snapshot.has_vectors:
        activations = model.compute_vector_activations(snapshot.read_vectors(addresses))
    else:
        activations = model.compute_code_activations(is_set)
    activations = np.where(is_set, activations, -np.inf)[:, bit_indices].T
    top = _select_top(np.broadcast_to(addresses, activations.shape), activations, k)
    return is_set[:, bit_indices].sum(axis=0), *top
