"""The highest recall that an index with `vector_bits` can promise."""

from math import floor

import numpy as np

from streamhash.errors import InputError
from streamhash.store.snapshot import Snapshot

_MAX_SEARCH_RECALL = 0.997  # on the stored vectors; asking for 1 would read every row


def get_max_recall(snapshot: Snapshot, k: int) -> float:
    """Return the highest recall against the original vectors that a search accepts."""
    ceiling = snapshot.recall_ceiling
    if ceiling is None or k >= len(snapshot):
        return 1.0
    exhaustive_recall = np.interp(np.log(k), np.log(ceiling.k_values), ceiling.recalls)
    return floor(1000 * _MAX_SEARCH_RECALL * exhaustive_recall) / 1000


def resolve_recall(snapshot: Snapshot, k: int, recall: float) -> float:
    """Return the recall on the stored vectors that gives `recall` on the original ones, or refuse it."""
    if snapshot.recall_ceiling is None or k >= len(snapshot):
        return recall
    max_recall = get_max_recall(snapshot, k)
    if recall > max_recall:
        raise InputError(
            f"recall={recall} is above {max_recall}, the most that {snapshot.path} reaches at k={k} with "
            f"vector_bits={snapshot.vector_bits}. Pass recall={max_recall} or less, or build the index with "
            "more vector_bits or without that option."
        )
    return _MAX_SEARCH_RECALL * recall / max_recall
