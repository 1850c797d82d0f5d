"""`open` and `create`."""

import logging
from collections.abc import Mapping

from streamhash.api.arguments import JsonValue, PathArgument
from streamhash.api.index import Index
from streamhash.models.base import Model
from streamhash.store.loading import open_snapshot
from streamhash.store.schema import PENDING_JOBS_KEY

_logger = logging.getLogger("streamhash")


def open(path: PathArgument) -> Index:
    """Open the index at `path` at its latest commit."""
    snapshot = open_snapshot(path)
    if PENDING_JOBS_KEY in snapshot.user_metadata:
        _logger.warning(
            "%s has only some rows of a build or add that has not finished. "
            "If it was interrupted, run it again.",
            snapshot.path,
        )
    return Index(snapshot)


def create(
    path: PathArgument,
    model: Model | None = None,
    *,
    bits: int | None = None,
    dimension: int | None = None,
    metric: str | None = None,
    vector_bits: int | None = None,
    codes_only: bool = False,
    settings: Mapping[str, JsonValue] | None = None,
) -> Index:
    """Create an empty index: for a `model`, for vectors of a `dimension`, or for precomputed codes of `bits`.

    `codes_only` omits the vectors: the index is far smaller, and ranks by code alone.
    """
    from streamhash.indexing.commit import create_index

    return Index(
        create_index(
            path,
            model,
            bits=bits,
            dimension=dimension,
            metric=metric,
            vector_bits=vector_bits,
            codes_only=codes_only,
            user_metadata=settings,
        )
    )
