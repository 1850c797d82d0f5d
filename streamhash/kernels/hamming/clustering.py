"""k-majority clustering of binary codes, which are rows of int64 words.

A row finds its centroid by greedy descent on the kNN graph of the centroids, not by comparing all of them.
"""

import numpy as np

from streamhash.kernels.hamming.scan import compute_distance
from streamhash.kernels.heap import pack_integer_key, push_heap
from streamhash.kernels.jit import Ints1, Ints2, Longs2, OutInts1, OutInts2, OutLongs2, kernel


@kernel
def link_centroids(centroids: Longs2, heaps: OutLongs2) -> None:
    """Fill one top-k heap for each centroid with its nearest centroids, itself included."""
    for source in range(len(centroids)):
        heap = heaps[source]
        for target in range(len(centroids)):
            push_heap(heap, pack_integer_key(compute_distance(centroids, source, centroids, target), target))


@kernel
def descend_to_centroids(words: Longs2, centroids: Longs2, neighbors: Ints2, assignments: OutInts1) -> None:
    """Move each row's assignment to the nearest neighbor of its centroid, until none is nearer."""
    for row in range(len(words)):
        current = -1
        best = np.int64(assignments[row])
        best_distance = compute_distance(words, row, centroids, best)
        while best != current:
            current = best
            for slot in range(neighbors.shape[1]):
                distance = compute_distance(words, row, centroids, neighbors[current, slot])
                if distance < best_distance:
                    best, best_distance = neighbors[current, slot], distance
        assignments[row] = best


@kernel
def add_bit_votes(words: Longs2, assignments: Ints1, votes: OutInts2) -> None:
    """Add +1 for each set bit of a row, and -1 for each clear bit, to the votes of its centroid."""
    for row in range(len(words)):
        for word in range(words.shape[1]):
            word_votes = votes[assignments[row], 64 * word :]
            value = words[row, word]
            for bit in range(64):
                word_votes[bit] += 2 * ((value >> bit) & 1) - 1
