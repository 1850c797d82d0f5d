import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamhash.kernels.training.ranking import find_relevant_ties, score_ties, write_keys


def compute_average_precision(is_relevant):
    ranks = np.flatnonzero(is_relevant) + 1
    return np.mean(np.arange(1, len(ranks) + 1) / ranks) if len(ranks) else 0.0


def score_all_tie_orders(distances, is_relevant, depth):
    """Return the mean hit count and AP within `depth`, by enumerating every order of the ties."""
    ties = [is_relevant[distances == value].tolist() for value in np.unique(distances)]
    orders = [
        np.concatenate(order)[:depth] for order in itertools.product(*map(itertools.permutations, ties))
    ]
    return np.mean([(order.sum(), compute_average_precision(order)) for order in orders], axis=0)


def score_table(ties, depths):
    scores = np.empty((2, len(depths)))
    score_ties(ties, np.asarray(depths), np.asarray(depths), *scores)
    return scores.T


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.tuples(st.sampled_from([-2.5, -0.0, 0.0, 1e-30, 3.0]), st.booleans()), min_size=1, max_size=6)
)
def test_scores_are_the_mean_over_every_order_of_ties(rows):
    distances, is_relevant = map(np.array, zip(*rows, strict=True))
    zeros = np.zeros(len(rows), np.float32)
    keys = np.empty((1, len(rows)), np.uint32)
    write_keys(zeros[None], zeros, distances.astype(np.float32), is_relevant[None].astype(np.uint64), keys, 0)
    ties = np.empty((len(rows) + 1, 3), np.int64)
    depths = range(1, len(rows) + 1)

    actual = score_table(ties[: find_relevant_ties(np.sort(keys[0]), ties)], depths)

    np.testing.assert_allclose(
        actual, [score_all_tie_orders(distances, is_relevant, depth) for depth in depths]
    )


@pytest.mark.parametrize("start", [0, 250, 10**6])
def test_average_precision_of_a_large_tie_matches_the_harmonic_sum(start):
    expected = np.mean(1 / np.arange(start + 1, start + 5001))
    assert score_table(np.array([[start, 5000, 1]]), [start + 5000])[0, 1] == pytest.approx(
        expected, rel=1e-9
    )
