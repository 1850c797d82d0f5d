"""Area sampling of small square images through their integral images.

A box is float64 (2, 2): the start and stop of a rectangle along the vertical and the horizontal axis, in
pixels. A stop before its start mirrors that axis.
"""

import numpy as np

from streamhash.kernels.jit import outline

_MAX_BORDER_RANGE = 6  # gray levels within a line of a uniform border
_MIN_BORDER_CONTRAST = 12  # gray levels between a border and some pixel next to it
_MAX_BORDER_LAYERS = 2
_MIN_CONTENT_PIXELS = 12


@outline
def integrate_image(image: np.ndarray, integral: np.ndarray) -> None:
    """Write the summed-area table (size + 1, size + 1) of `image - 128`. Its first row and column stay 0."""
    for y in range(len(image)):
        row_total = np.float32(0)
        for x in range(len(image)):
            row_total += np.float32(image[y, x]) - np.float32(128)
            integral[y + 1, x + 1] = integral[y, x + 1] + row_total


@outline
def resample_rows(source: np.ndarray, start: float, stop: float, cell_count: int, output: np.ndarray) -> None:
    """Write to `output[:cell_count]` the mean rows of equal cells in [start, stop), given cumulative rows."""
    size = len(source) - 1
    step = (stop - start) / cell_count
    for cell in range(cell_count):
        low = min(max(start + min(cell * step, (cell + 1) * step), 0.0), size - 0.01)
        high = min(max(start + max(cell * step, (cell + 1) * step), 0.01), size - 0.001)
        low_row, high_row = int(low), int(high)
        low_weight, high_weight = np.float32(low - low_row), np.float32(high - high_row)
        scale = np.float32(1 / (high - low))
        for x in range(source.shape[1]):
            low_sum = source[low_row, x] + low_weight * (source[low_row + 1, x] - source[low_row, x])
            high_sum = source[high_row, x] + high_weight * (source[high_row + 1, x] - source[high_row, x])
            output[cell, x] = (high_sum - low_sum) * scale


@outline
def sample_grid(integral: np.ndarray, box: np.ndarray, cell_count: int, output: np.ndarray) -> None:
    """Write the mean of each cell of `box` to `output[:cell_count, :cell_count]`, indexed [y, x].

    `output` is float32 (2 * cell_count or more, size + 1), and the rest of it is overwritten.
    """
    size = len(integral) - 1
    resample_rows(integral, box[0, 0], box[0, 1], cell_count, output)
    step = (box[1, 1] - box[1, 0]) / cell_count
    for cell in range(cell_count):
        low = min(max(box[1, 0] + min(cell * step, (cell + 1) * step), 0.0), size - 0.01)
        high = min(max(box[1, 0] + max(cell * step, (cell + 1) * step), 0.01), size - 0.001)
        low_x, high_x = int(low), int(high)
        low_weight, high_weight = np.float32(low - low_x), np.float32(high - high_x)
        scale = np.float32(1 / (high - low))
        for y in range(cell_count):
            low_sum = output[y, low_x] + low_weight * (output[y, low_x + 1] - output[y, low_x])
            high_sum = output[y, high_x] + high_weight * (output[y, high_x + 1] - output[y, high_x])
            output[cell_count + y, cell] = (high_sum - low_sum) * scale
    for y in range(cell_count):
        for x in range(cell_count):
            output[y, x] = output[cell_count + y, x]


@outline
def _get_line_range(image: np.ndarray, axis: int, line: int, start: int, stop: int) -> tuple[int, int]:
    low, high = 255, 0
    for i in range(start, stop):
        value = np.int64(image[line, i] if axis == 0 else image[i, line])
        low, high = min(low, value), max(high, value)
    return low, high


@outline
def find_content_box(image: np.ndarray, box: np.ndarray) -> None:
    """Write the box of `image` without uniform borders, such as a frame or the margins of a drawing."""
    for axis in range(2):
        box[axis, 0], box[axis, 1] = 0, len(image)
    for iteration in range(4 * _MAX_BORDER_LAYERS):
        axis, side = divmod(iteration % 4, 2)
        start, stop = int(box[1 - axis, 0]), int(box[1 - axis, 1])
        direction = 1 - 2 * side
        edge = int(box[axis, side]) - side
        max_width = int(box[axis, 1] - box[axis, 0]) - _MIN_CONTENT_PIXELS
        border_low, border_high = _get_line_range(image, axis, edge, start, stop)
        if border_high - border_low > _MAX_BORDER_RANGE:
            continue
        for width in range(1, max_width):
            low, high = _get_line_range(image, axis, edge + direction * width, start, stop)
            if max(high, border_high) - min(low, border_low) > _MAX_BORDER_RANGE:
                # This line blends the border with the content. A smooth gradient has no such step.
                next_low, next_high = _get_line_range(
                    image, axis, edge + direction * (width + 1), start, stop
                )
                if max(next_high, border_high) - min(next_low, border_low) >= _MIN_BORDER_CONTRAST:
                    box[axis, side] += direction * (width + 1)
                break
