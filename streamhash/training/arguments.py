"""Argument checks that the fit functions share."""

from functools import partial
from numbers import Real

from streamhash.core.source import Source
from streamhash.errors import InputError
from streamhash.limits import validate_integer
from streamhash.models.anchors import check_non_negative
from streamhash.readers.features import Features, open_views
from streamhash.runtime.executor import map_blocks

DEFAULT_BITS = 64  # of KSpH and MESH


def validate_seed(seed: object) -> int:
    return validate_integer("seed", seed, 0, 2**64 - 1)


def validate_number(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise InputError(f"{name} must be a number from {low:,} to {high:,}, got {value!r}.")
    return float(value)


def open_single_view(features: Features, method_name: str) -> tuple[str, Source]:
    """Return the name and source of the only view, which must not be empty."""
    views = open_views(features)
    if len(views) != 1:
        raise InputError(f"{method_name} takes one view, got {len(views)}. Use method='mesh' for several.")
    ((view, source),) = views.items()
    if not source.row_count:
        raise InputError(f"{source.name} has no rows. A fit needs at least one.")
    return view, source


def check_histogram_source(source: Source) -> None:
    """Raise InputError for the first row that has a negative value."""
    for _ in map_blocks(
        partial(_check_histogram_range, source), source.split_blocks(), label="Checking rows"
    ):
        pass


def _check_histogram_range(source: Source, row_range: tuple[int, int]) -> None:
    check_non_negative(source.read(*row_range), source.name, row_range[0])
