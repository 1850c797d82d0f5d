"""The original features of an index's rows, and the distances between them.

In this package, a *length* is a Euclidean distance between normalized features, and a *distance* is in the
units of the index's metric.
"""

import numpy as np

from streamhash.core.metric import Metric, normalize_vectors
from streamhash.core.source import Source
from streamhash.errors import InputError
from streamhash.runtime.executor import map_blocks_locally
from streamhash.runtime.memory import get_block_row_count, split_range
from streamhash.runtime.scratch import Scratch
from streamhash.runtime.scratch_array import ScratchArray
from streamhash.store.row_filter import RowFilter, iter_row_addresses
from streamhash.store.snapshot import Snapshot

_ADDRESS_BATCH_SIZE = 1 << 20


class FeatureSource(Source):
    """Row i is the row of `snapshot` at `row_addresses[i]`. The addresses are ascending."""

    def __init__(self, snapshot: Snapshot, row_addresses: ScratchArray) -> None:
        self.snapshot = snapshot
        self.row_addresses = row_addresses
        self.name = str(snapshot.path)
        self.row_count = len(row_addresses)
        self.dimension = sum(get_view_dimensions(snapshot))

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    def read_raw(self, start: int, stop: int) -> np.ndarray:
        snapshot = self.snapshot
        row_addresses = self.row_addresses[start:stop]
        if len(row_addresses) and not (snapshot.model and snapshot.model.derives_vectors):
            shard_index = np.searchsorted(snapshot.shard_offsets, row_addresses[0], "right") - 1
            first_row, last_row = (row_addresses[[0, -1]] - snapshot.shard_offsets[shard_index]).tolist()
            shard = snapshot.shards[shard_index]
            if last_row - first_row == len(row_addresses) - 1 and last_row < shard.row_count:
                return shard.read_vector_range(first_row, last_row + 1)  # contiguous, so no gather
        return read_features(snapshot, row_addresses)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.read_raw(start, stop)  # validated when they were added

    def take_rows(self, row_indices: np.ndarray) -> np.ndarray:
        return read_features(self.snapshot, self.row_addresses[row_indices])


def collect_row_addresses(snapshot: Snapshot, row_filter: RowFilter, scratch: Scratch) -> ScratchArray:
    """Return the ascending addresses of the rows in `row_filter`."""
    row_addresses = scratch.create_array((row_filter.row_count,), np.int64)
    start = 0
    for batch in iter_row_addresses(snapshot.shards, row_filter, _ADDRESS_BATCH_SIZE):
        row_addresses[start : start + len(batch)] = batch
        start += len(batch)
    return row_addresses


def require_features(snapshot: Snapshot, operation: str) -> None:
    if not snapshot.has_features:
        reason = "is a format 1 MESH index" if snapshot.has_vectors else "stores only codes"
        raise InputError(
            f"{operation} needs the original features, but {snapshot.path} {reason}. Rebuild it."
        )


def get_view_dimensions(snapshot: Snapshot) -> list[int]:
    return [snapshot.dimension] if snapshot.model is None else list(snapshot.model.view_dimensions.values())


def get_feature_metric(snapshot: Snapshot) -> Metric:
    """Inner product does not place a row nearest to itself, so such an index is compared by L2."""
    return Metric.COSINE if snapshot.metric is Metric.COSINE else Metric.L2


def read_features(snapshot: Snapshot, row_addresses: np.ndarray) -> np.ndarray:
    return balance_views(snapshot, snapshot.read_features(row_addresses))


def balance_views(snapshot: Snapshot, features: np.ndarray) -> np.ndarray:
    """Normalize each of several concatenated views, so that their cosine distance is the mean over views."""
    view_dimensions = get_view_dimensions(snapshot)
    if len(view_dimensions) == 1:
        return features
    views = np.split(features, np.cumsum(view_dimensions[:-1]), axis=1)
    return np.hstack([normalize_vectors(view) for view in views])


def compute_lengths(snapshot: Snapshot, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the float64 Euclidean distance between the normalized features at each pair of addresses."""
    metric = get_feature_metric(snapshot)

    def compute_range(pair_range: tuple[int, int]) -> np.ndarray:
        left, right = (
            read_features(snapshot, addresses[slice(*pair_range)]) for addresses in (first, second)
        )
        return compute_norms(metric.normalize(left) - metric.normalize(right))

    pair_ranges = split_range(len(first), get_block_row_count(4 * sum(get_view_dimensions(snapshot))))
    return np.concatenate([np.empty(0), *map_blocks_locally(compute_range, pair_ranges)])


def compute_norms(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))


def convert_to_distances[Lengths: (float, np.ndarray)](metric: Metric | None, lengths: Lengths) -> Lengths:
    """Convert Euclidean distances to the units of `metric`. For unit vectors, d^2 / 2 is 1 - dot product."""
    return lengths if metric is Metric.L2 else lengths**2 / 2


def convert_to_lengths[Distances: (float, np.ndarray)](
    metric: Metric | None, distances: Distances
) -> Distances:
    """Invert `convert_to_distances`."""
    return distances if metric is Metric.L2 else np.sqrt(2 * np.maximum(distances, 0))


def compute_hamming_distances(snapshot: Snapshot, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.bitwise_count(snapshot.read_codes(first) ^ snapshot.read_codes(second)).sum(axis=1)


def share_array(array: np.ndarray, scratch: Scratch) -> ScratchArray:
    """Return a copy that tasks on a cluster can read."""
    shared = scratch.create_array(array.shape, array.dtype)
    shared[:] = array
    return shared
