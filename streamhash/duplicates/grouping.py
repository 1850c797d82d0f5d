"""Choose how the duplicates within an index are found: by code, by verified photo or by vector."""

import logging

import numpy as np

from streamhash.duplicates.by_code import choose_default_radius, find_code_components
from streamhash.duplicates.features import compute_hamming_distances, require_features
from streamhash.duplicates.groups import Groups, KeepOrder, create_groups, split_clusters
from streamhash.duplicates.signature import has_signatures
from streamhash.runtime.scratch import open_scratch
from streamhash.search.executor import Searcher
from streamhash.store.row_filter import RowFilter

_logger = logging.getLogger("streamhash")


def find_groups(
    searcher: Searcher,
    row_filter: RowFilter,
    radius: int | None,
    max_distance: float | None,
    keep_order: KeepOrder | None,
    threads: int,
) -> Groups:
    """At most one of `radius` and `max_distance` is given.

    With a `radius` and no `keep_order`, the groups are connected components, with no distances.
    """
    snapshot = searcher.snapshot
    is_verified = radius is None and max_distance is None and has_signatures(snapshot)
    is_by_code = radius is not None or (max_distance is None and not is_verified and not snapshot.has_vectors)
    if not (is_by_code or is_verified):
        require_features(snapshot, "A search for duplicates without a radius")
    if row_filter.row_count < 2:
        no_rows = np.empty(0, np.int64)
        return create_groups(no_rows, no_rows, no_rows, radius or max_distance or 0)
    if is_by_code:
        return _group_by_code(searcher, row_filter, radius, keep_order, threads)

    # Imported here, so that a search by radius loads none of their kernels.
    from streamhash.duplicates.by_photo import group_by_photo
    from streamhash.duplicates.by_vector import group_by_vector

    with open_scratch("duplicates") as scratch:
        if is_verified:
            groups = group_by_photo(snapshot, row_filter, keep_order, threads, scratch)
            _logger.info("Copies were verified by alignment, at distances up to %.4g.", groups.max_distance)
            return groups
        groups = group_by_vector(
            searcher, row_filter, max_distance, keep_order or np.argsort, threads, scratch
        )
    if max_distance is None:
        _logger.info(
            "Each threshold was chosen from the row's neighbors, up to a distance of %.4g (%s).",
            groups.max_distance,
            snapshot.metric,
        )
    return groups


def _group_by_code(
    searcher: Searcher, row_filter: RowFilter, radius: int | None, keep_order: KeepOrder | None, threads: int
) -> Groups:
    snapshot = searcher.snapshot
    may_chain = radius is not None and keep_order is None
    if radius is None:
        radius = choose_default_radius(snapshot)
        _logger.info("The threshold is a Hamming distance of %d.", radius)
    roots, members = find_code_components(snapshot, row_filter, radius, threads)
    if may_chain:
        offsets = np.append(np.flatnonzero(roots == members), len(members))
        return Groups(offsets, members, np.full(len(members), np.nan, np.float32), radius)

    def compare_pairs(kept: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        distances = compute_hamming_distances(snapshot, members[kept], members[others])
        return distances <= radius, distances

    kept_indices, distances = split_clusters(roots, (keep_order or np.argsort)(members), compare_pairs)
    return create_groups(members[kept_indices], members, distances, radius)
