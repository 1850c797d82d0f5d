"""Resolves the arguments of `Model.encode`. No other module of this package imports the readers.

They are imported on first use, so that opening an index does not load them.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from streamhash.core.labels import Labels
from streamhash.core.source import DEFAULT_VIEW, Source
from streamhash.errors import InputError
from streamhash.runtime.threads import fork_lock

if TYPE_CHECKING:
    from streamhash.readers.features import Features as Features
    from streamhash.readers.labels import LabelInput as LabelInput


def open_model_views(features: Features, view_dimensions: Mapping[str, int]) -> dict[str, Source]:
    """Open `features` under the view names of a model, and check their dimensions."""
    views = open_named_sources(features)
    if len(view_dimensions) == 1 and list(views) == [DEFAULT_VIEW]:
        views = dict(zip(view_dimensions, views.values(), strict=True))
    for view, source in views.items():
        if view not in view_dimensions:
            view_names = ", ".join(map(repr, view_dimensions))
            raise InputError(f"The model has no view {view!r}. Name one or more of its views: {view_names}.")
        if source.dimension != view_dimensions[view]:
            raise InputError(
                f"{source.name} has {source.dimension} columns, but the model was fitted on "
                f"{view_dimensions[view]}. Pass features from the same extractor."
            )
    return views


def open_named_sources(features: Features) -> dict[str, Source]:
    """Open one input or a mapping of inputs, and check that their row counts agree."""
    with fork_lock:
        from streamhash.readers.features import open_views
    return open_views(features)


def open_row_labels(labels: LabelInput, row_count: int) -> Labels:
    with fork_lock:
        from streamhash.readers.labels import open_labels
    return open_labels(labels, row_count)
