"""Estimates the recall that quantized vectors can reach, without the original ones.

The stored vectors stand in for the originals. The neighbors of sample queries get random errors as large
as those of their own quantization, and the estimate is the fraction that stay among the k nearest.
"""

import numpy as np

from streamhash.core.metric import Metric
from streamhash.runtime.memory import get_block_row_count, split_range
from streamhash.runtime.threads import get_core_count
from streamhash.search.vector_searcher import VectorSearcher
from streamhash.store import schema
from streamhash.store.row_filter import select_live_rows
from streamhash.store.snapshot import Snapshot

_K_VALUES = [1, 10, 100]
_QUERY_COUNT = 400
_CANDIDATE_COUNT = 200
_CANDIDATE_RECALL = 0.99
_TRIAL_COUNT = 4
_QUERY_BATCH_SIZE = 16
_MISS_RATE_MARGIN = 0.0
_MAX_CHURN = 0.3


def is_ceiling_due(snapshot: Snapshot) -> bool:
    if snapshot.vector_bits is None or len(snapshot) < 2:
        return False
    if (ceiling := snapshot.recall_ceiling) is None:
        return True
    added_count = snapshot.rows_added - ceiling.rows_added
    deleted_count = added_count + ceiling.row_count - len(snapshot)
    return max(added_count, deleted_count) >= _MAX_CHURN * min(len(snapshot), ceiling.row_count)


def measure_recall_ceiling(snapshot: Snapshot) -> schema.RecallCeiling:
    assert snapshot.quantizer is not None and snapshot.metric is not None
    random = np.random.default_rng(0)
    queries, query_addresses = _sample_queries(snapshot, random)
    live_rows = select_live_rows(snapshot.shards)
    row_addresses, distances, _ = VectorSearcher(snapshot).search(
        queries, _CANDIDATE_COUNT, live_rows, _CANDIDATE_RECALL, get_core_count()
    )
    # Score: the squared L2 distance between normalized vectors, or -2 * the inner product.
    scores = distances.astype(np.float64)
    scores = scores**2 if snapshot.metric is Metric.L2 else 2 * scores
    deviations = _read_deviations(snapshot, row_addresses)
    if snapshot.metric is Metric.INNER_PRODUCT:
        biases = np.zeros_like(scores)
        standard_errors = 2 * deviations * np.linalg.norm(queries, axis=1, keepdims=True)
    else:
        biases = snapshot.dimension * deviations**2
        standard_errors = 2 * deviations * np.sqrt(scores)
    scores[row_addresses == query_addresses[:, None]] = np.inf  # a new query would not find itself
    true_scores = np.tile(scores, (_TRIAL_COUNT, 1))
    noise = standard_errors * random.standard_normal((_TRIAL_COUNT, *scores.shape))
    order = np.argsort((scores + biases + noise).reshape(true_scores.shape), axis=1)
    ranked_scores = np.take_along_axis(true_scores, order, axis=1)
    true_scores.sort(axis=1)
    recalls = []
    for k in np.minimum(_K_VALUES, scores.shape[1] - 1):
        miss_rates = (
            (ranked_scores[:, :k] > true_scores[:, k - 1 : k]).reshape(_TRIAL_COUNT, -1, k).mean(axis=(0, 2))
        )
        miss_rate = miss_rates.mean() + miss_rates.std() / np.sqrt(len(miss_rates))
        recalls.append(
            round(max(0.001, 1 - float(miss_rate) * (1 + _MISS_RATE_MARGIN * float(miss_rate))), 4)
        )
    return schema.RecallCeiling(_K_VALUES, recalls, len(snapshot), snapshot.rows_added)


def _sample_queries(snapshot: Snapshot, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return queries, and the address of the row that each one is, or -1."""
    count = min(_QUERY_COUNT, get_block_row_count(snapshot.dimension))
    if snapshot.sample_queries is not None:
        queries = snapshot.sample_queries.read_array(schema.SAMPLE_QUERIES)
        queries = queries[:: -(-len(queries) // count)].copy()
        return queries, np.full(len(queries), -1)
    ranks = np.sort(random.choice(len(snapshot), min(count, len(snapshot)), replace=False))
    row_addresses = snapshot.get_live_addresses(ranks)
    return snapshot.read_vectors(row_addresses), row_addresses


def _read_deviations(snapshot: Snapshot, row_addresses: np.ndarray) -> np.ndarray:
    """Return the standard deviation of each row's quantization error in one coordinate."""
    assert snapshot.quantizer is not None
    deviations = np.empty(row_addresses.shape)
    for start, stop in split_range(len(row_addresses), _QUERY_BATCH_SIZE):
        for shard_index, indices, row_indices in snapshot.group_by_shard(row_addresses[start:stop]):
            rows = snapshot.shards[shard_index].read_stored_vectors(row_indices)
            deviations[start:stop].flat[indices] = snapshot.quantizer.estimate_deviations(rows)
    return deviations
