"""Search with a broad filter by over-fetching, so that it is evaluated only on hits from the probed lists."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from streamhash.search.results import Neighbors

if TYPE_CHECKING:
    from streamhash.search.column_filter import BoundFilter

MIN_ROW_COUNT = 100_000  # below this, evaluating every row costs less than a search
MIN_SELECTIVITY = 0.4
_ROWS_PER_CANDIDATE = 1000  # a fetched candidate costs as much as evaluating this many rows
_STANDARD_DEVIATIONS = 3


def search_with_post_filter(
    find_unfiltered: Callable[[int], Neighbors],
    bound_filter: BoundFilter,
    *,
    k: int,
    query_count: int,
    row_count: int,
) -> Neighbors | None:
    """Return the k nearest matching rows, or None if the caller must search with a bitmap instead.

    `find_unfiltered(n)` returns the n nearest of all `row_count` rows. The first k of those that match are
    the k nearest matching rows, with at least the recall of that search. The choice does not depend on what
    is cached, so a repeated call returns the same hits.
    """
    max_fetch_count = row_count // (_ROWS_PER_CANDIDATE * max(1, query_count))
    if row_count < MIN_ROW_COUNT or k > max_fetch_count:
        return None
    selectivity = bound_filter.estimated_selectivity
    if selectivity < MIN_SELECTIVITY:
        return None
    fetch_count = math.ceil((k + 1 + _STANDARD_DEVIATIONS * math.sqrt(k * (1 - selectivity))) / selectivity)
    if fetch_count > max_fetch_count:
        return None
    row_addresses, distances, counters = find_unfiltered(fetch_count)
    is_match = bound_filter.match_rows(row_addresses)
    is_kept = is_match & (is_match.cumsum(axis=1) <= k)
    if np.count_nonzero(is_kept) < k * query_count:
        return None
    return Neighbors(row_addresses[is_kept].reshape(-1, k), distances[is_kept].reshape(-1, k), counters)
