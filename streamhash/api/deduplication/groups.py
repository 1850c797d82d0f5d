"""Index.duplicates: groups of ids."""

from __future__ import annotations

import logging
from itertools import pairwise
from numbers import Real

import numpy as np

from streamhash.api.arguments import Filter, Id, validate_radius
from streamhash.api.view import SnapshotView
from streamhash.duplicates.grouping import find_groups
from streamhash.duplicates.groups import Groups, KeepOrder, create_groups
from streamhash.duplicates.signature import has_signatures
from streamhash.errors import InputError
from streamhash.runtime.executor import limit_threads
from streamhash.runtime.threads import resolve_thread_count
from streamhash.store.schema import PHOTOS_KEY


class DuplicateGroups(list[list[Id]]):
    """Groups of ids. `max_distance` is the largest threshold that was used, or the Hamming radius."""

    max_distance: float


def validate_thresholds(
    view: SnapshotView, radius: int | None, max_distance: float | None
) -> tuple[int | None, float | None]:
    if radius is not None and max_distance is not None:
        raise InputError("Pass either radius (in bits) or max_distance (in the index's metric), not both.")
    if radius is not None:
        return validate_radius(radius, view.require_codes("radius")), None
    if max_distance is None:
        return None, None
    if isinstance(max_distance, bool) or not isinstance(max_distance, Real) or not 0 <= max_distance < np.inf:
        raise InputError(f"max_distance must be a finite number of at least 0, got {max_distance!r}.")
    if not view.snapshot.has_vectors:
        raise InputError(
            f"max_distance needs vectors, but {view.snapshot.path} stores only codes. Pass radius."
        )
    return None, float(max_distance)


def find_duplicates(
    view: SnapshotView,
    radius: int | None,
    max_distance: float | None,
    where: Filter | None,
    threads: int | None,
) -> DuplicateGroups:
    groups = find_view_groups(view, radius, max_distance, where, None, threads)
    # A group of photos starts with its center, which need not be its first row.
    first_addresses = np.minimum.reduceat(groups.row_addresses, groups.offsets[:-1]).repeat(
        np.diff(groups.offsets)
    )
    if (first_addresses != groups.get_kept_addresses()).any():
        groups = create_groups(first_addresses, groups.row_addresses, groups.distances, groups.max_distance)
    ids = view.snapshot.read_ids(groups.row_addresses).tolist()
    result = DuplicateGroups(ids[start:stop] for start, stop in pairwise(groups.offsets.tolist()))
    result.max_distance = groups.max_distance
    return result


def find_view_groups(
    view: SnapshotView,
    radius: int | None,
    max_distance: float | None,
    where: Filter | None,
    keep_order: KeepOrder | None,
    threads: int | None,
) -> Groups:
    radius, max_distance = validate_thresholds(view, radius, max_distance)
    snapshot = view.snapshot
    if (
        radius is None
        and PHOTOS_KEY in snapshot.user_metadata
        and not has_signatures(snapshot)
        and len(snapshot)
    ):
        logging.getLogger("streamhash").warning(
            "%s has no photo signatures, so copies are not verified. Run sync to add them.", snapshot.path
        )
    view.searcher.check_file_lengths()
    thread_count = resolve_thread_count(threads)
    with limit_threads(thread_count):
        return find_groups(
            view.searcher, view.select_rows(where), radius, max_distance, keep_order, thread_count
        )
