"""Converts the `labels` argument to Labels."""

import os
from collections.abc import Iterable, Mapping

from streamhash.core.labels import Labels
from streamhash.errors import InputError
from streamhash.readers.arrays import (
    ArrayLike,
    convert_to_list,
    convert_to_row_array,
    get_library_name,
    is_table,
)
from streamhash.readers.features import Features, open_views
from streamhash.readers.ids import Ids, open_ids
from streamhash.readers.location import PathLike, parse_location
from streamhash.readers.names import suggest_header

type LabelInput = Labels | Iterable[object] | Mapping[int | str, object] | ArrayLike | PathLike


def open_labels(labels: LabelInput, row_count: int, ids: Ids | None = None) -> Labels:
    """Open labels for `row_count` rows. A mapping, or a table with an id column, is joined on `ids`."""
    name, advice = "labels", ""
    if isinstance(labels, str | os.PathLike | Mapping) or is_table(labels):
        result = _join_labels(labels, row_count, ids)
        if isinstance(labels, str | os.PathLike):
            name, advice = os.fspath(labels), suggest_header("label", len(result) - row_count)
    elif isinstance(labels, Labels):
        result = labels
    elif get_library_name(labels) in ("pyarrow", "polars"):
        result = Labels.from_rows(convert_to_list(labels), name)
    elif hasattr(labels, "shape"):
        array = convert_to_row_array(labels, name)
        result = Labels.from_array(array[:] if array.shape else array[None], name)  # type: ignore[index]
    else:
        result = Labels.from_rows(list(labels) if isinstance(labels, Iterable) else [labels], name)
    if len(result) != row_count:
        raise InputError(
            f"{name}: labels for {len(result):,} rows, but there are {row_count:,} rows. "
            f"Pass one entry per row, empty if it has no label.{advice}"
        )
    return result


def _join_labels(labels: LabelInput, row_count: int, ids: Ids | None) -> Labels:
    from streamhash.readers.listing import list_files
    from streamhash.readers.tables.frames import convert_to_table
    from streamhash.readers.tables.ids import JoinTarget, compute_keys
    from streamhash.readers.tables.labels import join_labels, read_label_files, read_label_table

    target = JoinTarget(None if ids is None else open_ids(ids, row_count), row_count)
    if isinstance(labels, Mapping):
        return join_labels(
            Labels.from_rows(list(labels.values()), "labels"), compute_keys(labels), target, "labels"
        )
    if not isinstance(labels, str | os.PathLike):
        return read_label_table(convert_to_table(labels, "labels"), target)
    location = parse_location(labels)
    return read_label_files(list_files(location, "labels"), target, str(location))


def read_feature_labels(
    features: Features, ids: Ids | None, labels: LabelInput | None, class_names: Ids | None = None
) -> Labels:
    """Return `labels`, or else the features' own, with numbered classes replaced by `class_names`."""
    source = next(iter(open_views(features).values()))
    result = (
        source.labels
        if labels is None
        else open_labels(labels, source.row_count, source.ids if ids is None else ids)
    )
    if result is None:
        raise InputError(f"{source.name} contains no labels. Pass labels.")
    return result if class_names is None else apply_class_names(result, class_names)


def apply_class_names(labels: Labels, class_names: Ids) -> Labels:
    """Name numbered classes. The first name is that of class 0, or of class 1 if the classes run from 1."""
    names = [str(name) for name in open_ids(class_names, None, str)[:].tolist()]
    numbers = [number for number in labels.classes if type(number) is int]
    first = 0 if 0 in numbers else 1 if len(names) in numbers else None
    if (
        len(numbers) < len(labels.classes)
        or first is None
        or not first <= min(numbers) <= max(numbers) < first + len(names)
    ):
        raise InputError(
            f"{class_names} has {len(names)} names, so the labels must be integers from 0 to "
            f"{len(names) - 1} or from 1 to {len(names)}."
        )
    return labels.rename_classes([names[number - first] for number in numbers])
