"""Groups of duplicates, in which every member matches the row that is kept."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# Row addresses (n,) -> their indices, from the row that is most worth keeping to the least.
type KeepOrder = Callable[[np.ndarray], np.ndarray]
# Indices of kept rows and of other rows, each (n,) -> whether each pair matches, and its distance.
type PairComparison = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class Groups(NamedTuple):
    """Group i is at [offsets[i], offsets[i + 1]) of the other arrays, and starts with its kept row."""

    offsets: np.ndarray  # int64 (group_count + 1,)
    row_addresses: np.ndarray  # int64
    distances: np.ndarray  # float32: to the kept row
    max_distance: float  # no member is farther from its kept row

    def get_group_ids(self) -> np.ndarray:
        return np.arange(len(self.offsets) - 1).repeat(np.diff(self.offsets))

    def get_kept_addresses(self) -> np.ndarray:
        """Return, for each member, the address of the kept row of its group."""
        return self.row_addresses[self.offsets[:-1]].repeat(np.diff(self.offsets))

    def select_members(self, is_selected: np.ndarray) -> Groups:
        """Drop the other members, and any group that is left with one."""
        kept_addresses = self.get_kept_addresses()[is_selected]
        return create_groups(
            kept_addresses, self.row_addresses[is_selected], self.distances[is_selected], self.max_distance
        )


def create_groups(
    kept_addresses: np.ndarray, row_addresses: np.ndarray, distances: np.ndarray, max_distance: float
) -> Groups:
    """Collect the rows that share a kept row, and drop groups of one. Groups are ordered by kept row."""
    order = np.lexsort((row_addresses, row_addresses != kept_addresses, kept_addresses))
    sizes = np.unique(kept_addresses, return_counts=True)[1]
    order = order[(sizes > 1).repeat(sizes)]
    offsets = np.concatenate([[0], sizes[sizes > 1].cumsum()])
    return Groups(offsets, row_addresses[order], distances[order].astype(np.float32), float(max_distance))


def split_clusters(
    cluster_ids: np.ndarray, keep_order: np.ndarray, compare_pairs: PairComparison
) -> tuple[np.ndarray, np.ndarray]:
    """Split clusters so that they do not chain. Returns each row's kept row, as an index, and its distance.

    In each cluster, the first row in `keep_order` is kept, with the rows that match it. That repeats on the
    remaining rows.
    """
    kept_indices = np.arange(len(cluster_ids))
    distances = np.zeros(len(cluster_ids))
    remaining = keep_order[np.argsort(cluster_ids[keep_order], kind="stable")]
    while len(remaining):
        is_kept = np.diff(cluster_ids[remaining], prepend=-1) != 0
        kept = remaining[is_kept][is_kept.cumsum() - 1][~is_kept]
        remaining = remaining[~is_kept]
        is_match, pair_distances = compare_pairs(kept, remaining)
        kept_indices[remaining[is_match]] = kept[is_match]
        distances[remaining[is_match]] = pair_distances[is_match]
        remaining = remaining[~is_match]
    return kept_indices, distances
