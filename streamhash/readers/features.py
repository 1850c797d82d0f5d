"""Converts the `features` argument to one Source per view."""

import os
import warnings
from collections.abc import Mapping

import numpy as np

from streamhash.core.source import DEFAULT_VIEW, ArraySource, Source
from streamhash.errors import InputError
from streamhash.readers.arrays import ArrayLike, convert_to_row_array, get_library_name, is_table, stack_rows
from streamhash.readers.location import Location, PathLike, compute_file_digest, parse_location
from streamhash.readers.names import Role
from streamhash.readers.open import FLAT_SUFFIXES, open_arrays
from streamhash.runtime.threads import fork_lock

type Features = ArrayLike | PathLike | list[PathLike] | Mapping[str, ArrayLike | PathLike]

_COMPARED_ID_COUNT = 1 << 16


class _FlatFileSource(ArraySource):
    """A file that is one unnamed matrix. Reading it does not import Arrow."""

    def __init__(self, array: ArrayLike, location: Location) -> None:
        super().__init__(array, location.path)
        self._location = location.to_absolute()

    def get_change_token(self) -> object:
        return self._location, compute_file_digest([self._location.path])


def open_source(
    features: ArrayLike,
    name: str = "features",
    *,
    queries: bool = False,
    role: Role = "features",
    bits: int | None = None,
) -> Source:
    """Open an array, one vector, a table, a path or a list of paths.

    `queries` selects the queries of a benchmark file. `role` and `bits` serve `open_code_source`.
    """
    if type(features) is not np.ndarray:
        if isinstance(features, Source):
            return features
        paths = features if isinstance(features, list | tuple) and features else [features]
        if all(isinstance(path, str | os.PathLike) for path in paths):
            return _open_files(list(map(parse_location, paths)), role, queries, bits)
        is_arrow = get_library_name(features) in ("pyarrow", "polars")
        if is_table(features) or (
            is_arrow and "list" in str(getattr(features, "type", None) or features.dtype).lower()
        ):
            with fork_lock:
                from streamhash.readers.tables.frames import convert_mapping, convert_to_table
                from streamhash.readers.tables.source import TableSource

            table = (
                convert_to_table(features, name)
                if is_table(features)
                else convert_mapping({"vector": features}, name)
            )
            return TableSource(table, role, bits=bits)
        features = convert_to_row_array(features, name)
    if len(features.shape) == 1:
        values = features[:]
        is_column = values.dtype == object and len(values) and np.ndim(values[0]) == 1
        features = stack_rows(values, name) if is_column else values[None]
    return ArraySource(features, name)


def _open_files(locations: list[Location], role: Role, queries: bool, bits: int | None) -> Source:
    location = locations[0]
    if (
        len(locations) == 1
        and location.suffix in FLAT_SUFFIXES
        and not location.name
        and os.path.isfile(location.path)
    ):
        array = open_arrays(location)[""]
        if len(array.shape) == 1 and role == "features" and array.dtype.kind in "fiub":
            array = array[:][None]
        if (
            len(array.shape) == 2
            and array.dtype.kind in "fiub"
            and (role == "features" or array.shape[1] > 1)
        ):
            return _FlatFileSource(array, location)
    with fork_lock:
        from streamhash.readers.tables.source import TableSource

    return TableSource(locations, role, queries=queries, bits=bits)


def open_views(features: Features) -> dict[str, Source]:
    """Return one Source per view, all with the same row count."""
    if type(features) is np.ndarray or not isinstance(features, Mapping):
        return {DEFAULT_VIEW: open_source(features)}
    if get_library_name(features) == "datasets":
        raise InputError(f"features has the splits {', '.join(features)}. Pass one, as in dataset['train'].")
    for view in features:
        if not isinstance(view, str) or not view:
            raise InputError(f"View names must be non-empty strings such as 'image', got {view!r}.")
    views = {view: open_source(value, view) for view, value in features.items()}
    if len({source.row_count for source in views.values()}) != 1:
        counts = ", ".join(f"{source.name} has {source.row_count:,} rows" for source in views.values())
        raise InputError(
            f"features must have one view or more, each with one row per item: {counts or 'got none'}."
        )
    if len(views) > 1 and not any(isinstance(value, Source) for value in features.values()):
        _warn_about_id_order(*views.values())
    return views


def _warn_about_id_order(first: Source, *others: Source) -> None:
    """Views are paired by position, which is wrong if they list the same ids in different orders."""
    for other in others:
        if first.ids is not None and other.ids is not None:
            first_ids, other_ids = (ids[:_COMPARED_ID_COUNT].tolist() for ids in (first.ids, other.ids))
            if first_ids != other_ids and not set(first_ids).isdisjoint(other_ids):
                warnings.warn(
                    f"{first.name} and {other.name} list shared ids in different orders, and rows are "
                    "paired by position. If equal ids denote the same item, sort both alike.",
                    stacklevel=3,
                )
