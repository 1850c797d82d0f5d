"""Building a segment: assigning rows to inverted lists, and clustering each list into leaves.

A *leaf* is one block of up to 32 neighboring rows, whose payload words are their entry ids. A list is
stored as its *leaf headers*, each describing 32 leaves, followed by the leaves. A header holds:

- the planes of a 3-bit code u, with odd values from -7 to 7, of each leaf's centroid minus the list's;
- four float32 arrays: the scale of u; |scale * u|^2; the bias of the leaf's score; the leaf's RMS radius.

The centroid that a row's residual is taken from is the decoded one, so its quantization adds no error.
"""

import numpy as np
from numba.extending import register_jitable

from streamhash.kernels.intrinsics import count_trailing_zeros, get_address, make_pointer
from streamhash.kernels.ivf.codes import (
    ERROR_FACTOR,
    LANE_BYTES,
    LANE_COUNT,
    build_tables,
    clear_block,
    compute_dot_product,
    compute_signs,
    compute_squared_l2,
    encode_residual,
    get_block_size,
    load_factors,
    multiply_matrices,
    rotate_vector,
    sum_plane,
    write_signs,
)
from streamhash.kernels.jit import (
    Bytes2,
    Floats1,
    Floats2,
    Ints1,
    OutBytes1,
    OutBytes2,
    OutFloats1,
    OutFloats2,
    OutInts1,
    allocating,
    kernel,
    outline,
)
from streamhash.kernels.simd import (
    F32x32,
    load,
    mask_less_equal,
    minimum,
    reduce_min,
    reduce_sum,
    splat,
    store,
)

MEAN_LEAF_ROWS = 30
HEADER_PLANES = 3
_FIRST_THRESHOLD = 1.17  # of the best uniform 3-bit quantizer of a Gaussian, in standard deviations
SCALES, SQUARED_NORMS, BIASES, RADII = (LANE_BYTES * index for index in range(4))  # offsets after the planes
# The weight of a cluster's squared radius in its score. 0 ranks clusters by their centroids, and 1 by the
# mean distance of their rows; values between suit both plain and averaged queries.
RADIUS_WEIGHT = 0.4
_CLUSTERING_ROUNDS = 4
_FEEDBACK_GAINS = (1.0, 0.8, 0.5)
_ASSIGNMENT_ERROR_BOUND = 1.5  # standard errors; beyond it, a row only joins a list that is nearly as close


@register_jitable
def get_header_size(padded_dimension: int) -> int:
    return HEADER_PLANES * 4 * padded_dimension + 4 * LANE_BYTES


@outline
def _add_scaled(target: int, source: int, weight: float, padded_dimension: int) -> None:
    for offset in range(0, 4 * padded_dimension, LANE_BYTES):
        store(target + offset, load(F32x32, target + offset) + load(F32x32, source + offset) * weight)


@outline
def _find_minimum(values: int, biases: int, block_count: int, stride: int) -> tuple[int, float]:
    """Return the index and value of the smallest `values + biases`. Blocks of values are `stride` apart."""
    best_index, best_value = 0, np.float32(np.inf)
    for block in range(block_count):
        sums = load(F32x32, values + stride * block) + load(F32x32, biases + LANE_BYTES * block)
        value = reduce_min(minimum(sums, splat(F32x32, np.inf)))
        if value < best_value:
            best_index = LANE_COUNT * block + count_trailing_zeros(mask_less_equal(sums, value) | 1 << 31)
            best_value = value
    return best_index, best_value


@kernel
def rotate_vectors(vectors: OutFloats2, origin: Floats1, rotation: Floats1) -> None:
    """Center and rotate padded `vectors` in place."""
    scratch = np.empty(len(origin), np.float32)
    for row in range(len(vectors)):
        vector = get_address(vectors[row])
        rotate_vector(
            vector, get_address(origin), get_address(rotation), len(origin), vector, get_address(scratch)
        )


@kernel
def encode_centroids(centroids: Floats2, radii: Floats1, blocks: OutBytes2) -> None:
    """Encode rotated centroids in zeroed blocks, with their radii as the payload."""
    padded_dimension = centroids.shape[1]
    zeros = np.zeros(padded_dimension, np.float32)
    for index in range(len(centroids)):
        block, lane = get_address(blocks[index >> 5]), index & 31
        if lane == 0:
            clear_block(block, padded_dimension)
        centroid = get_address(centroids[index])
        encode_residual(centroid, centroid, get_address(zeros), padded_dimension, block, lane)
        make_pointer(block + 4 * padded_dimension + LANE_BYTES, np.float32)[lane] = radii[index]


@kernel
def assign_lists(
    vectors: Floats2, centroids: Floats2, blocks: Bytes2, assignments: OutInts1, squared_distances: OutFloats1
) -> None:
    """Find the nearest centroid of each rotated vector. `blocks` are the encoded centroids."""
    padded_dimension = centroids.shape[1]
    memory = np.zeros((3, max(LANE_COUNT * len(blocks), 2 * padded_dimension)), np.float32)
    for row in range(len(vectors)):
        # Numba frees an array after its last use, so its address must be taken inside the loop.
        zeros, tables, bounds = get_address(memory[0]), get_address(memory[1]), get_address(memory[2])
        vector = get_address(vectors[row])
        squared_norm = compute_dot_product(vector, vector, padded_dimension)
        slope, intercept = build_tables(vector, zeros, squared_norm, padded_dimension, tables)
        intercept += np.float32(_ASSIGNMENT_ERROR_BOUND * ERROR_FACTOR) * np.sqrt(squared_norm)
        for index in range(len(blocks)):
            block = get_address(blocks[index])
            products = sum_plane(block, block, padded_dimension, tables) * slope + intercept
            additive_terms, factors = load_factors(block, padded_dimension)
            store(bounds + LANE_BYTES * index, additive_terms + squared_norm - factors * products)
        best_list = _find_minimum(bounds, zeros, len(blocks), LANE_BYTES)[0]
        best_distance = compute_squared_l2(vector, get_address(centroids[best_list]), padded_dimension)
        for index in range(len(blocks)):
            lanes = mask_less_equal(load(F32x32, bounds + LANE_BYTES * index), best_distance)
            while lanes:
                list_index = LANE_COUNT * index + count_trailing_zeros(lanes)
                lanes &= lanes - 1
                distance = compute_squared_l2(vector, get_address(centroids[list_index]), padded_dimension)
                if distance < best_distance:
                    best_list, best_distance = list_index, distance
        assignments[row] = best_list
        squared_distances[row] = best_distance


@outline
def _compute_means(
    vectors: np.ndarray, weights: np.ndarray, clusters: np.ndarray, means: np.ndarray, totals: np.ndarray
) -> None:
    """Set `means` to the weighted mean of each cluster. An empty cluster keeps its mean."""
    padded_dimension = vectors.shape[1]
    for cluster in range(len(means)):
        totals[cluster] = 0
    for row in range(len(vectors)):
        cluster = clusters[row]
        totals[cluster] += weights[row]
        fraction = weights[row] / totals[cluster]
        mean, vector = get_address(means[cluster]), get_address(vectors[row])
        for offset in range(0, 4 * padded_dimension, LANE_BYTES):
            previous = load(F32x32, mean + offset) * (np.float32(1) - fraction)
            store(mean + offset, previous + load(F32x32, vector + offset) * fraction)


@allocating
def _cluster_leaves(vectors: np.ndarray, weights: np.ndarray, leaves: np.ndarray, means: np.ndarray) -> None:
    """Run k-means with at most 32 rows per cluster, filling `leaves` (per row) and `means` (per leaf)."""
    row_count, padded_dimension = vectors.shape
    leaf_count = len(means)
    block_count = (leaf_count + 31) >> 5
    transposed = np.zeros((block_count, padded_dimension * LANE_COUNT), np.float32)
    products = np.zeros((block_count, row_count * LANE_COUNT), np.float32)
    scalars = np.zeros((4, max(LANE_COUNT * block_count, row_count)), np.float32)
    biases, sizes, margins, totals = scalars[0], scalars[1], scalars[2], scalars[3]
    stride = row_count * LANE_BYTES
    for leaf in range(leaf_count):
        _add_scaled(
            get_address(means[leaf]),
            get_address(vectors[leaf * row_count // leaf_count]),
            np.float32(1),
            padded_dimension,
        )
    for _ in range(_CLUSTERING_ROUNDS):
        for leaf in range(LANE_COUNT * block_count):
            biases[leaf] = np.inf
            sizes[leaf] = 0
        for leaf in range(leaf_count):
            biases[leaf] = compute_dot_product(
                get_address(means[leaf]), get_address(means[leaf]), padded_dimension
            )
            for column in range(padded_dimension):
                transposed[leaf >> 5, LANE_COUNT * column + (leaf & 31)] = -2 * means[leaf, column]
        for block in range(block_count):
            multiply_matrices(
                get_address(vectors),
                row_count,
                padded_dimension,
                get_address(transposed[block]),
                get_address(products[block]),
            )
        # The rows that would lose most by missing their nearest leaf choose first.
        mean_margin = 0.0
        for row in range(row_count):
            values = get_address(products) + LANE_BYTES * row
            leaf, distance = _find_minimum(values, get_address(biases), block_count, stride)
            bias = biases[leaf]
            biases[leaf] = np.inf
            margins[row] = _find_minimum(values, get_address(biases), block_count, stride)[1] - distance
            biases[leaf] = bias
            mean_margin += margins[row] / row_count
        for is_second_pass in range(2):
            for row in range(row_count):
                if (margins[row] < mean_margin) == is_second_pass:
                    leaf = _find_minimum(
                        get_address(products) + LANE_BYTES * row, get_address(biases), block_count, stride
                    )[0]
                    while sizes[leaf] == LANE_COUNT:  # only if every product overflowed
                        leaf += 1
                    leaves[row] = leaf
                    sizes[leaf] += 1
                    if sizes[leaf] == LANE_COUNT:
                        biases[leaf] = np.inf
        _compute_means(vectors, weights, leaves, means, totals)


@outline
def _encode_leaf_centroid(mean: int, scratch: int, padded_dimension: int, header: int, lane: int) -> None:
    """Write a leaf's code and factors, and replace `mean` with the decoded centroid.

    The bias is left at the squared quantization error, negated.
    """
    squared_norm = compute_dot_product(mean, mean, padded_dimension)
    threshold = _FIRST_THRESHOLD * np.sqrt(squared_norm / padded_dimension)
    remainder, levels = scratch, scratch + 4 * padded_dimension
    for offset in range(0, 4 * padded_dimension, LANE_BYTES):
        store(remainder + offset, load(F32x32, mean + offset))
        store(levels + offset, splat(F32x32, 0))
    for plane in range(HEADER_PLANES):
        write_signs(remainder, padded_dimension, header + 4 * padded_dimension * plane, lane)
        for offset in range(0, 4 * padded_dimension, LANE_BYTES):
            signs = compute_signs(load(F32x32, remainder + offset))
            store(remainder + offset, load(F32x32, remainder + offset) - signs * threshold)
            store(levels + offset, load(F32x32, levels + offset) * 2 + signs)
        threshold /= 2
    # This scale makes the error orthogonal to the centroid, so that distances to it are unbiased.
    scale = (
        squared_norm / compute_dot_product(mean, levels, padded_dimension)
        if squared_norm > 0
        else np.float32(0)
    )
    for offset in range(0, 4 * padded_dimension, LANE_BYTES):
        store(mean + offset, load(F32x32, levels + offset) * scale)
    decoded_squared_norm = compute_dot_product(mean, mean, padded_dimension)
    factors = header + HEADER_PLANES * 4 * padded_dimension
    make_pointer(factors + SCALES, np.float32)[lane] = scale
    make_pointer(factors + SQUARED_NORMS, np.float32)[lane] = decoded_squared_norm
    make_pointer(factors + BIASES, np.float32)[lane] = squared_norm - decoded_squared_norm


@outline
def _shape_noise(residual: int, directions: np.ndarray, scratch: int) -> int:
    """Return a perturbed residual, in `scratch`, whose code has almost no error along `directions`.

    Feeding that error back flips the few signs that are nearest to zero, which adds little error elsewhere.
    """
    padded_dimension = directions.shape[1]
    perturbed, error = scratch, scratch + 4 * padded_dimension
    magnitudes = splat(F32x32, 0)
    for offset in range(0, 4 * padded_dimension, LANE_BYTES):
        values = load(F32x32, residual + offset)
        magnitudes += values * compute_signs(values)
        store(perturbed + offset, values)
    squared_norm = compute_dot_product(residual, residual, padded_dimension)
    factor = squared_norm / reduce_sum(magnitudes) if squared_norm > 0 else np.float32(0)
    for gain in _FEEDBACK_GAINS:
        for offset in range(0, 4 * padded_dimension, LANE_BYTES):
            decoded = compute_signs(load(F32x32, perturbed + offset)) * factor
            store(error + offset, decoded - load(F32x32, residual + offset))
        for index in range(len(directions)):
            direction = get_address(directions[index])
            correction = np.float32(-gain) * compute_dot_product(error, direction, padded_dimension)
            _add_scaled(perturbed, direction, correction, padded_dimension)
    return perturbed


@kernel
def encode_list(
    vectors: OutFloats2,
    weights: Floats1,
    entry_ids: Ints1,
    directions: Floats2,
    centroid: OutFloats2,
    out: OutBytes1,
) -> float:
    """Write one list of rotated `vectors` to the zeroed `out`, and its mean to `centroid` (one row).

    `weights` are the rows' weights in every mean. The errors of the codes are made orthogonal to the
    orthonormal `directions`. Overwrites `vectors`, and returns the list's RMS radius.
    """
    row_count, padded_dimension = vectors.shape
    leaf_count = -(-row_count // MEAN_LEAF_ROWS)
    header_size, block_size = get_header_size(padded_dimension), get_block_size(padded_dimension)
    header_count = (leaf_count + 31) >> 5
    first_block = get_address(out) + header_count * header_size
    leaves = np.zeros(row_count, np.int64)
    sizes = np.zeros(LANE_COUNT * header_count, np.int64)
    squared_errors = np.zeros(LANE_COUNT * header_count, np.float32)
    means = np.zeros((leaf_count, padded_dimension), np.float32)
    scratch = np.zeros(2 * padded_dimension, np.float32)

    _compute_means(vectors, weights, leaves, centroid, scratch)
    squared_radius = 0.0
    for row in range(row_count):
        vector = get_address(vectors[row])
        _add_scaled(vector, get_address(centroid), np.float32(-1), padded_dimension)
        squared_radius += compute_dot_product(vector, vector, padded_dimension) / row_count
    _cluster_leaves(vectors, weights, leaves, means)
    for leaf in range(leaf_count):
        header = get_address(out) + (leaf >> 5) * header_size
        _encode_leaf_centroid(
            get_address(means[leaf]), get_address(scratch), padded_dimension, header, leaf & 31
        )
        clear_block(first_block + leaf * block_size, padded_dimension)
    for row in range(row_count):
        leaf = leaves[row]
        vector, mean, block = (
            get_address(vectors[row]),
            get_address(means[leaf]),
            first_block + leaf * block_size,
        )
        _add_scaled(vector, mean, np.float32(-1), padded_dimension)
        sign_source = _shape_noise(vector, directions, get_address(scratch)) if len(directions) else vector
        encode_residual(vector, sign_source, mean, padded_dimension, block, sizes[leaf])
        make_pointer(block + block_size - LANE_BYTES, np.int32)[sizes[leaf]] = entry_ids[row]
        squared_errors[leaf] += compute_dot_product(vector, vector, padded_dimension)
        sizes[leaf] += 1
    for leaf in range(len(sizes)):
        factors = (
            get_address(out)
            + (leaf >> 5) * header_size
            + HEADER_PLANES * 4 * padded_dimension
            + 4 * (leaf & 31)
        )
        bias = make_pointer(factors + BIASES, np.float32)
        leaf_squared_radius = (
            max(squared_errors[leaf] / sizes[leaf] + bias[0], 0.0) if sizes[leaf] else np.nan
        )
        make_pointer(factors + RADII, np.float32)[0] = np.sqrt(leaf_squared_radius)
        bias[0] += RADIUS_WEIGHT * leaf_squared_radius
    return np.sqrt(squared_radius)
