"""Conversion of FEATURES and --columns arguments to the values that the API takes."""

import glob
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from streamhash.api.index import Index

type FeaturePaths = str | list[str] | dict[str, str]

_VIEW_ARGUMENT = re.compile(r"([^\W\d][\w-]*)=(.+)", re.DOTALL)


def parse_feature_arguments(arguments: Sequence[str]) -> FeaturePaths:
    """Return one path, a list of paths to concatenate, or the mapping that VIEW=PATH arguments give."""
    views: dict[str, str] = {}
    for argument in arguments:
        match = _VIEW_ARGUMENT.fullmatch(argument)
        # A Hive partition such as year=2024/part.parquet has the same syntax, and is a path.
        if match and not os.path.exists(argument) and not glob.glob(argument.partition(":")[0]):
            if match[1] in views:
                raise click.UsageError(f"View {match[1]!r} is repeated. Quote a glob to concatenate files.")
            views[match[1]] = match[2]
    if views and len(views) < len(arguments):
        raise click.UsageError("Name every view, as in image=img.zarr text=txt.zarr.")
    if views or len(arguments) == 1:
        return views or arguments[0]
    if len({re.sub(r"\d+", "0", argument) for argument in arguments}) > 1:
        return list(arguments)
    from streamhash.readers.listing import sort_naturally

    return sort_naturally(arguments)  # a shell sorts part-10 before part-2


def parse_column_names(index: Index, arguments: Sequence[str]) -> list[str] | None:
    """Split each --columns value at commas, unless it is a column name. `*` is every non-binary column."""
    if not arguments:
        return None
    stored_names = index.column_names
    names: list[str] = []
    for argument in arguments:
        if argument in stored_names:
            names.append(argument)
        elif argument == "*":
            names += [field.name for field in index.schema if "binary" not in str(field.type)]
        else:
            names += filter(None, map(str.strip, argument.split(",")))
    return list(dict.fromkeys(names))
