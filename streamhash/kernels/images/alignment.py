"""Align two small images by scale, translation and orientation, and measure how their detail agrees.

Both images are area-sampled on one grid over the shared region and high-pass filtered, so that brightness,
color and the smooth gradients that unrelated photos have in common do not count as agreement.
"""

from typing import Annotated

import numpy as np

from streamhash.kernels.images.sampling import find_content_box, integrate_image, sample_grid
from streamhash.kernels.images.window_search import (
    GRID_SIZE,
    INTERVALS,
    ORIENTATION_COUNT,
    find_best_window,
    hash_grid,
    hash_windows,
)
from streamhash.kernels.intrinsics import popcount
from streamhash.kernels.jit import (
    Floats1,
    Longs2,
    OutFloats1,
    OutFloats2,
    allocating,
    kernel,
    outline,
    reads,
    writes,
)

Bytes3 = Annotated[np.ndarray, reads("uint8", 3)]
OutFloats3 = Annotated[np.ndarray, writes("float32", 3)]
OutFloats4 = Annotated[np.ndarray, writes("float32", 4)]

FINE_CELL_COUNT = 26
_CELL_COUNTS = (10, 10, 12, 12, 16, 16, 20, FINE_CELL_COUNT, FINE_CELL_COUNT)  # one Gauss-Newton step each
_MIN_AGREEMENTS = (-1.0, -1.0, 0.2, 0.3, 0.3, 0.35, 0.35, 0.3, 0.3)  # below these, a start is abandoned
_CONCLUSIVE_AGREEMENT = 0.85
_MAX_START_COUNT = 5
_MAX_START_COST = 36  # differing signs, of 224
_FRAME_BONUS = 12  # offsets the advantage that a search over many windows has
_NOISE_ENERGY = 0.05  # squared gray levels of high-pass detail
SIGNAL_ENERGY = np.float32(0.6)  # the detail at which a cell starts to count as evidence
_PRIOR_EVIDENCE = 8.0  # cells: the weight of the agreement on the preceding, coarser grid
_SHIFT = 0.25  # cells, for finite differences
_TEMPLATE, _IMAGE, _Y_SHIFTED, _X_SHIFTED, _RAW = range(5)  # working grids
_COST, _TEMPLATE_INDEX, _ORIENTATION, _IS_FRAME, _INTERVAL = range(5)  # fields of a start; two intervals
_FRAME = 2


@outline
def _sample_detail(
    integral: np.ndarray, box: np.ndarray, cell_count: int, grids: np.ndarray, index: int
) -> None:
    """Write to `grids[index]` each interior cell minus the mean of its 3 x 3 neighborhood."""
    raw, detail = grids[_RAW], grids[index]
    sample_grid(integral, box, cell_count, raw)
    for y in range(cell_count - 2):
        for x in range(cell_count - 2):
            total = np.float32(0)
            for offset in range(3):
                total += raw[y + offset, x] + raw[y + offset, x + 1] + raw[y + offset, x + 2]
            detail[y, x] = raw[y + 1, x + 1] - total * np.float32(1 / 9)


@outline
def _clip_boxes(boxes: np.ndarray, content: np.ndarray) -> bool:
    """Shrink the template box and the image box alike, until the latter is within `content`."""
    for axis in range(2):
        scale = (boxes[0, axis, 1] - boxes[0, axis, 0]) / (boxes[1, axis, 1] - boxes[1, axis, 0])
        for side in range(2):
            clipped = min(max(boxes[1, axis, side], content[axis, 0]), content[axis, 1])
            boxes[0, axis, side] += scale * (clipped - boxes[1, axis, side])
            boxes[1, axis, side] = clipped
        if not boxes[1, axis, 1] - boxes[1, axis, 0] >= 4:
            return False
    return True


@outline
def _estimate_gain(grids: np.ndarray, size: int) -> np.float32:
    """Return the contrast of the image relative to the template. A few strong cells have little effect."""
    template_level = image_level = np.float32(1)
    for y in range(size):
        for x in range(size):
            template, image = grids[_TEMPLATE, y, x], grids[_IMAGE, y, x]
            weight = max(template * image, np.float32(0)) / (template**2 + image**2 + SIGNAL_ENERGY) ** 2
            template_level += template**2 * weight
            image_level += image**2 * weight
    return np.sqrt(image_level / template_level)


@outline
def _compare_detail(grids: np.ndarray, size: int, gain: np.float32) -> tuple[float, float]:
    """Return the sum over cells of their agreement in [-1, 1] times their evidence, and the sum of evidence.

    The evidence of a cell rises from 0 to 1 as its detail rises above the noise.
    """
    agreement_total = evidence_total = np.float32(0)
    for y in range(size):
        for x in range(size):
            template, image = gain * grids[_TEMPLATE, y, x], grids[_IMAGE, y, x]
            energy = template**2 + image**2
            weight = energy / (energy + SIGNAL_ENERGY) ** 2
            agreement_total += np.float32(2) * template * image * weight
            evidence_total += energy * weight
    return agreement_total, evidence_total


@outline
def _compute_step(grids: np.ndarray, size: int, gain: float, system: np.ndarray) -> None:
    """Write to `system[:4, 4]` the robust Gauss-Newton step of the four sides of the image box, in cells."""
    template, image = grids[_TEMPLATE], grids[_IMAGE]
    terms = system[4]
    for i in range(4):
        for j in range(5):
            system[i, j] = 1.0 if i == j else 0.0
    for y in range(size):
        for x in range(size):
            y_slope = (grids[_Y_SHIFTED, y, x] - image[y, x]) / _SHIFT
            x_slope = (grids[_X_SHIFTED, y, x] - image[y, x]) / _SHIFT
            y_fraction, x_fraction = (y + 1.5) / (size + 2), (x + 1.5) / (size + 2)
            terms[0], terms[1] = y_slope * (1 - y_fraction), y_slope * y_fraction
            terms[2], terms[3] = x_slope * (1 - x_fraction), x_slope * x_fraction
            terms[4] = gain * template[y, x] - image[y, x]
            weight = 1 / (terms[4] ** 2 + 0.1 * (y_slope**2 + x_slope**2) + 4 * _NOISE_ENERGY)
            for i in range(4):
                for j in range(5):
                    system[i, j] += weight * terms[i] * terms[j]
    for pivot in range(4):  # Gauss-Jordan elimination; the matrix is positive definite
        for i in range(4):
            factor = system[i, pivot] / system[pivot, pivot] if i != pivot else 0.0
            for j in range(5):
                system[i, j] -= factor * system[pivot, j]
    for i in range(4):
        system[i, 4] = min(max(1.5 * system[i, 4] / system[i, i], -0.7), 0.7)


@allocating
def _refine_boxes(
    template: np.ndarray, image: np.ndarray, content: np.ndarray, boxes: np.ndarray, grids: np.ndarray
) -> float:
    """Move `boxes` (template, image) to a local optimum, and return the agreement there."""
    system = np.empty((5, 5))
    shifted = np.empty((2, 2))
    agreement = prior = 0.7
    for iteration in range(len(_CELL_COUNTS)):
        cell_count = _CELL_COUNTS[iteration]
        _sample_detail(template, boxes[0], cell_count, grids, _TEMPLATE)
        _sample_detail(image, boxes[1], cell_count, grids, _IMAGE)
        gain = _estimate_gain(grids, cell_count - 2)
        agreement_total, evidence = _compare_detail(grids, cell_count - 2, gain)
        agreement = (agreement_total + _PRIOR_EVIDENCE * prior) / (evidence + _PRIOR_EVIDENCE)
        prior = agreement if iteration else prior
        if agreement < _MIN_AGREEMENTS[iteration]:
            return agreement - 1
        for axis in range(2):
            for i in range(4):
                extent = boxes[1, axis, 1] - boxes[1, axis, 0]
                shift = _SHIFT * extent / cell_count if i // 2 == axis else 0.0
                shifted[i // 2, i % 2] = boxes[1, i // 2, i % 2] + shift
            _sample_detail(image, shifted, cell_count, grids, _Y_SHIFTED + axis)
        _compute_step(grids, cell_count - 2, gain, system)
        for axis in range(2):
            cell_size = (boxes[1, axis, 1] - boxes[1, axis, 0]) / cell_count
            for side in range(2):
                boxes[1, axis, side] += cell_size * system[2 * axis + side, 4]
        if not _clip_boxes(boxes, content):
            return -2.0
    return agreement


@outline
def _get_area(box: np.ndarray) -> float:
    return abs((box[0, 1] - box[0, 0]) * (box[1, 1] - box[1, 0]))


@outline
def _get_aspect_ratio(box: np.ndarray) -> float:
    return abs((box[1, 1] - box[1, 0]) / (box[0, 1] - box[0, 0]))


@outline
def _prepare_image(pixels: np.ndarray, integrals: np.ndarray, content: np.ndarray) -> None:
    """Write the integral image, its transpose, and the content box."""
    find_content_box(pixels, content)
    integrate_image(pixels, integrals[0])
    for y in range(len(pixels) + 1):
        for x in range(len(pixels) + 1):
            integrals[1, y, x] = integrals[0, x, y]


@allocating
def _find_starts(integrals: np.ndarray, regions: np.ndarray, grid: np.ndarray, starts: np.ndarray) -> None:
    """Write an initial alignment for each orientation of three hypotheses.

    The content of either image may be a window of the other's, or the two frames may coincide.
    """
    hashes = np.empty((len(INTERVALS), 4, len(INTERVALS)), np.int64)
    words = np.empty((2, 4), np.int64)
    for hypothesis in range(3):
        template, is_frame = hypothesis & 1, hypothesis >> 1
        if is_frame:
            sample_grid(integrals[1, 0], regions[_FRAME], GRID_SIZE, grid)
            hash_grid(grid, 0, words[1])
        else:
            hash_windows(integrals[1 - template, 0], regions[1 - template], hashes)
        sample_grid(integrals[template, 0], regions[_FRAME if is_frame else template], GRID_SIZE, grid)
        for orientation in range(ORIENTATION_COUNT):
            hash_grid(grid, orientation, words[0])
            start = starts[hypothesis * ORIENTATION_COUNT + orientation]
            start[_TEMPLATE_INDEX], start[_ORIENTATION], start[_IS_FRAME] = template, orientation, is_frame
            if is_frame:
                start[_COST], start[_INTERVAL], start[_INTERVAL + 1] = -_FRAME_BONUS, 0, 0
                for word in range(4):
                    start[_COST] += popcount(words[0, word] ^ words[1, word])
            else:
                start[_COST], start[_INTERVAL], start[_INTERVAL + 1] = find_best_window(hashes, words[0])


@outline
def _initialize_boxes(
    start: np.ndarray, template_region: np.ndarray, region: np.ndarray, boxes: np.ndarray
) -> None:
    orientation = start[_ORIENTATION]
    for axis in range(2):
        for side in range(2):
            boxes[0, axis, side] = template_region[
                axis ^ (orientation >> 2), side ^ (orientation >> axis & 1)
            ]
            fraction = INTERVALS[start[_INTERVAL + axis], side]
            boxes[1, axis, side] = region[axis, 0] + fraction * (region[axis, 1] - region[axis, 0])


@outline
def _write_grid(integral: np.ndarray, box: np.ndarray, buffer: np.ndarray, output: np.ndarray) -> None:
    sample_grid(integral, box, len(output), buffer)
    for y in range(len(output)):
        for x in range(len(output)):
            output[y, x] = buffer[y, x]


@kernel
def align_pairs(
    images: Bytes3,
    aspect_ratios: Floats1,
    pairs: Longs2,
    agreements: OutFloats1,
    coverages: OutFloats2,
    stretches: OutFloats1,
    aligned_grids: OutFloats4,
) -> None:
    """Write the best alignment of each pair of `images`, or leave the outputs as they are if there is none.

    The outputs are its agreement in [-1, 1], the fraction (2,) of each image that is shared, the factor by
    which it changes the aspect ratio, and both images (2, 26, 26) on the shared region. `agreements` must
    hold the least agreement of interest, and `aspect_ratios` are width / height of the original photos.
    """
    size = images.shape[1]
    integrals = np.zeros((2, 2, size + 1, size + 1), np.float32)
    regions = np.empty((3, 2, 2))  # the content box of each image, and the frame
    for axis in range(2):
        regions[_FRAME, axis, 0], regions[_FRAME, axis, 1] = 0, size
    grids = np.zeros((5, 2 * FINE_CELL_COUNT, size + 1), np.float32)
    boxes = np.empty((2, 2, 2))
    starts = np.empty((3 * ORIENTATION_COUNT, 6), np.int64)
    for pair in range(len(pairs)):
        for i in range(2):
            _prepare_image(images[pairs[pair, i]], integrals[i], regions[i])
        _find_starts(integrals, regions, grids[_RAW], starts)
        for _ in range(_MAX_START_COUNT):
            start = starts[0]
            for other in starts:
                start = other if other[_COST] < start[_COST] else start
            if start[_COST] > _MAX_START_COST or agreements[pair] >= _CONCLUSIVE_AGREEMENT:
                break
            start[_COST] = _MAX_START_COST + 1
            template = start[_TEMPLATE_INDEX]
            template_region = regions[_FRAME if start[_IS_FRAME] else template]
            region = regions[_FRAME if start[_IS_FRAME] else 1 - template]
            _initialize_boxes(start, template_region, region, boxes)
            template_integral, integral = (
                integrals[template, start[_ORIENTATION] >> 2],
                integrals[1 - template, 0],
            )
            agreement = _refine_boxes(template_integral, integral, region, boxes, grids)
            if agreement > agreements[pair]:
                agreements[pair] = agreement
                coverages[pair, 0] = _get_area(boxes[0]) / _get_area(template_region)
                coverages[pair, 1] = _get_area(boxes[1]) / _get_area(region)
                template_ratio = aspect_ratios[pairs[pair, template]]
                template_ratio = 1 / template_ratio if start[_ORIENTATION] >> 2 else template_ratio
                image_ratio = aspect_ratios[pairs[pair, 1 - template]] * _get_aspect_ratio(boxes[1])
                stretches[pair] = template_ratio * _get_aspect_ratio(boxes[0]) / image_ratio
                _write_grid(template_integral, boxes[0], grids[_RAW], aligned_grids[pair, 0])
                _write_grid(integral, boxes[1], grids[_RAW], aligned_grids[pair, 1])


@kernel
def sample_contents(images: Bytes3, output: OutFloats3) -> None:
    """Write each image without its uniform borders, area-sampled to the shape of `output[i]`."""
    size = images.shape[1]
    integrals = np.zeros((2, size + 1, size + 1), np.float32)
    content = np.empty((2, 2))
    buffer = np.empty((2 * output.shape[1], size + 1), np.float32)
    for i in range(len(images)):
        _prepare_image(images[i], integrals, content)
        _write_grid(integrals[0], content, buffer, output[i])
