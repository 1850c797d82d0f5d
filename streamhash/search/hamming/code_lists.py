"""Inverted lists over the distinct codes of one shard. They are built in memory and never stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from streamhash.io.sections import SectionFile
from streamhash.kernels.hamming.clustering import add_bit_votes, descend_to_centroids, link_centroids
from streamhash.kernels.hamming.list_search import BLOCK_SIZE
from streamhash.kernels.heap import create_heaps, unpack_keys
from streamhash.runtime.memory import get_memory_budget
from streamhash.runtime.scratch_array import create_mapped_array
from streamhash.runtime.threads import run_threads
from streamhash.search.hamming.code_ranges import split_code_ranges
from streamhash.store.shard import Shard

_CODES_PER_LIST = 256
_TRAINING_CODES_PER_LIST = 64
_ITERATION_COUNT = 4
_GRAPH_DEGREE = 96
_LEVEL_SIZES = (32, 400)


@dataclass(frozen=True)
class CodeLists:
    """The layout that `kernels.hamming.list_search` reads."""

    centroids: np.ndarray  # int64 (lists, words)
    block_offsets: np.ndarray  # int64 (lists + 1,)
    blocks: np.ndarray  # int64 (blocks, words, BLOCK_SIZE)
    entries: np.ndarray  # int32 (blocks * BLOCK_SIZE,)
    duplicates: np.ndarray  # int32; starts with a record of no rows, for the entries that pad a list


# An entry lives as long as an index holds its shard file open, so it survives a refresh.
_lists_by_file: WeakKeyDictionary[SectionFile, CodeLists] = WeakKeyDictionary()


def load_code_lists(shards: Sequence[Shard], threads: int) -> list[CodeLists]:
    """Return the lists of each shard, building those that are missing. Deleted rows are included."""

    def build_shard_lists(shard: Shard) -> None:
        words = np.concatenate(
            [part.read_codes()[0] for part in split_code_ranges([shard], [None], shard.bits)]
        )
        _lists_by_file[shard.file] = build_code_lists(words)

    missing = [shard for shard in shards if shard.file not in _lists_by_file]
    bytes_per_build = max((shard.row_count * (shard.bits // 2 + 64) for shard in missing), default=1)
    run_threads(build_shard_lists, missing, min(threads, max(1, get_memory_budget() // 2 // bytes_per_build)))
    return [_lists_by_file[shard.file] for shard in shards]


def build_code_lists(words: np.ndarray) -> CodeLists:
    """Cluster the codes `words`, int64 (rows, words)."""
    first_rows, entries, duplicates = _group_equal_codes(words)
    words = words.take(first_rows, axis=0)
    centroids, assignments = _cluster_codes(words)
    sizes = np.bincount(assignments, minlength=len(centroids))
    block_offsets = np.cumulative_sum(-(-sizes // BLOCK_SIZE), include_initial=True)
    slots = np.empty(len(words), np.int64)
    padding_before = BLOCK_SIZE * block_offsets[:-1] - (np.cumsum(sizes) - sizes)
    slots[np.argsort(assignments, kind="stable")] = np.arange(len(words)) + np.repeat(padding_before, sizes)

    blocks = create_mapped_array((int(block_offsets[-1]), words.shape[1], BLOCK_SIZE), np.int64)
    blocks[slots // BLOCK_SIZE, :, slots % BLOCK_SIZE] = words
    slot_entries = create_mapped_array((len(blocks) * BLOCK_SIZE + len(duplicates),), np.int32)
    slot_entries[:] = ~0
    slot_entries[slots] = entries
    slot_entries[-len(duplicates) :] = duplicates
    is_used = sizes > 0
    used_offsets = np.append(block_offsets[:-1][is_used], block_offsets[-1])
    return CodeLists(centroids[is_used], used_offsets, blocks, *np.split(slot_entries, [-len(duplicates)]))


def _group_equal_codes(words: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the first row and the entry of each distinct code, in hash order, and the duplicates array.

    A hash collision can only split the rows of one code into several entries.
    """
    row_count = len(words)
    row_bits = row_count.bit_length()
    multipliers = np.random.default_rng(0).integers(0, 2**63, words.shape[1]) | 1
    hashes = (words ^ (words >> 29)) @ multipliers
    rows = np.sort((hashes >> row_bits << row_bits) | np.arange(row_count)) & ((1 << row_bits) - 1)
    sorted_words = words.take(rows, axis=0)
    starts = np.flatnonzero(np.append(True, (sorted_words[1:] != sorted_words[:-1]).any(axis=1)))
    sizes = np.diff(starts, append=row_count)

    is_shared = sizes > 1
    shared_sizes = sizes[is_shared]
    shared_starts = np.cumsum(shared_sizes) - shared_sizes
    records = np.insert(rows[np.repeat(is_shared, sizes)], shared_starts, shared_sizes)
    entries = rows[starts]
    entries[is_shared] = ~(1 + shared_starts + np.arange(len(shared_starts)))
    return rows[starts], entries, np.append(0, records)


def _cluster_codes(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return centroids and each code's assignment. `words` is in random order, so a prefix is a sample."""
    list_count = -(-len(words) // _CODES_PER_LIST)
    centroids = words[:list_count].copy()
    sample = words[: list_count * _TRAINING_CODES_PER_LIST]
    assignments = _assign_codes(sample, centroids)
    for _ in range(_ITERATION_COUNT):
        descend_to_centroids(sample, centroids, _build_centroid_graph(centroids), assignments)
        # One vote for the old centroid breaks ties, and keeps the centroid of an empty list.
        votes = np.zeros((list_count, 64 * words.shape[1]), np.int32)
        add_bit_votes(sample, assignments, votes)
        votes *= 2
        add_bit_votes(centroids, np.arange(list_count, dtype=np.int32), votes)
        centroids = np.packbits(votes > 0, axis=1, bitorder="little").view(np.int64)
    return centroids, _assign_codes(words, centroids)


def _assign_codes(words: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Descend through graphs over ever larger samples of the centroids, as in HNSW."""
    assignments = np.zeros(len(words), np.int32)
    for sample_size in sorted({min(len(centroids), size) for size in (*_LEVEL_SIZES, len(centroids))}):
        descend_to_centroids(words, centroids, _build_centroid_graph(centroids[:sample_size]), assignments)
    return assignments


def _build_centroid_graph(centroids: np.ndarray) -> np.ndarray:
    heaps = create_heaps(len(centroids), min(len(centroids), _GRAPH_DEGREE))
    link_centroids(centroids, heaps)
    return unpack_keys(heaps, np.int32)[0].astype(np.int32)
