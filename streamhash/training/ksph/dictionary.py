"""The dictionary steps of KSpH: initialization, the atom update and the calibration of the penalty."""

from functools import partial

import numpy as np
from scipy.sparse import csr_array

from streamhash.core.kmeans import train_kmeans
from streamhash.core.metric import normalize_vectors
from streamhash.kernels.training.lasso import SparseCodes, solve_lasso
from streamhash.models.ksph import get_code_capacity
from streamhash.runtime.executor import sum_blocks_locally
from streamhash.runtime.memory import get_block_row_count, split_range

_INITIAL_ITERATION_COUNT = 6
_ATOM_SWEEP_COUNT = 2
_ATOM_BLOCK_SIZE = 32
_BISECTION_STEP_COUNT = 12
_PENALTY_SAMPLE_SIZE = 1024
_MIN_TASK_ROWS = 2048


def get_task_row_count(atoms: np.ndarray) -> int:
    return max(get_block_row_count(2 * max(atoms.shape)), _MIN_TASK_ROWS)


def calibrate_penalty(gram: np.ndarray, affinities: np.ndarray, ridge: float, active: float) -> float:
    """Return the penalty at which codes have `active` atoms on average, or 0 if they always have fewer."""
    low = 0.0
    high = 2 * max(float(affinities.max()), 0.0)
    for _ in range(_BISECTION_STEP_COUNT):
        middle = (low + high) / 2
        codes = solve_lasso(gram, affinities - np.float32(middle / 2), ridge, get_code_capacity(active))
        if np.count_nonzero(codes.values, axis=1).clip(1).mean() > active:
            low = middle
        else:
            high = middle
    return low


def initialize_atoms(sample: np.ndarray, bits: int, active: float, seed: int) -> tuple[np.ndarray, float]:
    """Return atoms and a penalty from a sample of Z: k-means, then dictionary learning without the graph."""
    rng = np.random.default_rng(seed)
    atoms = normalize_vectors(train_kmeans(sample, bits, seed))
    penalty_sample = sample[rng.permutation(len(sample))[:_PENALTY_SAMPLE_SIZE]]
    row_ranges = split_range(len(sample), get_task_row_count(atoms))
    penalty = 0.0
    for iteration in range(_INITIAL_ITERATION_COUNT):
        gram = atoms @ atoms.T
        if iteration % 2 == 0:
            # A mean of one atom per row requires most codes to be empty, and those do not train the atoms.
            penalty = calibrate_penalty(gram, penalty_sample @ atoms.T, 0.0, max(active, 2))
        work = partial(_encode_sample_range, sample, atoms, gram, penalty, get_code_capacity(active))
        code_gram, cross_product = sum_blocks_locally(work, row_ranges)
        atoms = update_atoms(atoms, code_gram, cross_product, sample, rng)
    return atoms, penalty


def compute_code_products(codes: SparseCodes, vectors: np.ndarray, bits: int) -> tuple[csr_array, np.ndarray]:
    """Return Y'Y as a sparse matrix, and Y'Z."""
    is_used = codes.values > 0
    offsets = np.cumulative_sum(is_used.sum(axis=1), include_initial=True)
    values = codes.values[is_used].astype(np.float64)
    matrix = csr_array((values, codes.atoms[is_used], offsets), shape=(len(vectors), bits))
    return matrix.T @ matrix, (matrix.astype(np.float32).T @ vectors).astype(np.float64)


def update_atoms(
    atoms: np.ndarray,
    code_gram: csr_array,
    cross_product: np.ndarray,
    sample: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Run projected block coordinate descent. An unused atom restarts at a poorly represented row."""
    atoms = atoms.astype(np.float64)
    code_gram = code_gram.tocsr()
    usage = code_gram.diagonal()
    for start, stop in split_range(len(atoms), _ATOM_BLOCK_SIZE) * _ATOM_SWEEP_COUNT:
        gram_rows = code_gram[start:stop].toarray()
        previous = atoms[start:stop].copy()
        gradients = cross_product[start:stop] - gram_rows @ atoms
        for offset in np.flatnonzero(usage[start:stop]):
            updated = slice(start, start + offset)
            gradient = gradients[offset] - gram_rows[offset, updated] @ (atoms[updated] - previous[:offset])
            atom = previous[offset] + gradient / usage[start + offset]
            atoms[start + offset] = atom / max(1.0, np.sqrt(atom @ atom))
    if len(unused := np.flatnonzero(usage == 0)):
        candidates = sample[rng.permutation(len(sample))[: 4 * len(unused) + 64]]
        order = np.argsort((candidates @ atoms.T).max(axis=1), kind="stable")
        atoms[unused] = candidates[np.resize(order, len(unused))]
    return atoms.astype(np.float32)


def _encode_sample_range(
    sample: np.ndarray,
    atoms: np.ndarray,
    gram: np.ndarray,
    penalty: float,
    capacity: int,
    row_range: tuple[int, int],
) -> tuple[csr_array, np.ndarray]:
    vectors = sample[slice(*row_range)]
    codes = solve_lasso(gram, vectors @ atoms.T - np.float32(penalty / 2), 0.0, capacity)
    return compute_code_products(codes, vectors, len(atoms))
