"""Converts the three kinds of query (features, codes and stored rows) into searches over query ranges."""

from collections.abc import Mapping

import numpy as np

from streamhash.core.source import DEFAULT_VIEW, Source
from streamhash.errors import InputError
from streamhash.models.base import read_view_batch
from streamhash.readers.features import Features, open_source
from streamhash.readers.names import normalize_name
from streamhash.search.executor import Searcher, SearchRequest
from streamhash.search.results import Neighbors
from streamhash.store.schema import FEATURE_NAMES_KEY
from streamhash.store.snapshot import Snapshot


def open_feature_views(snapshot: Snapshot, features: Features, remedy: str) -> dict[str, Source]:
    """Open `features` and check them against the index. `remedy` is the advice for an index of codes."""
    views = _open_views(snapshot, features, remedy)
    stored_names = snapshot.user_metadata.get(FEATURE_NAMES_KEY, {})
    return {view: _align_features(source, stored_names.get(view)) for view, source in views.items()}


def _align_features(source: Source, stored_names: list[str] | None) -> Source:
    """Order named feature columns as in the index. Columns that share no name with it match by position."""
    names = source.feature_names
    if names is None or stored_names is None or names == stored_names:
        return source
    spellings = {normalize_name(name): name for name in names} | {name: name for name in names}
    matches = [spellings.get(name) or spellings.get(normalize_name(name)) for name in stored_names]
    if not any(matches):
        return source
    for stored_name, match in zip(stored_names, matches, strict=True):
        if match is None:
            raise InputError(
                f"{source.name} has no feature column {stored_name!r}, which the index was built with. "
                "Rename the columns, or pass an array to match them by position."
            )
    if len(set(matches)) != len(names):
        raise InputError(
            f"The feature columns of {source.name} differ from the index's in letter case or repetition. "
            "Rename the columns, or pass an array to match them by position."
        )
    return source.reorder_features(list(filter(None, matches)))


def _open_views(snapshot: Snapshot, features: Features, remedy: str) -> dict[str, Source]:
    if snapshot.model is not None:
        return snapshot.model.open_views(features)
    if not snapshot.has_vectors:
        raise InputError(f"{snapshot.path} holds precomputed codes and has no model. {remedy}")
    source = open_source(features)
    if source.dimension != snapshot.dimension:
        raise InputError(
            f"{source.name} has dimension {source.dimension}, but {snapshot.path} has dimension "
            f"{snapshot.dimension}. Pass features from the same extractor."
        )
    return {DEFAULT_VIEW: source}


def get_row_count(views: Mapping[str, Source]) -> int:
    return next(iter(views.values())).row_count


def search_feature_range(
    searcher: Searcher,
    views: Mapping[str, Source],
    rescore: bool,
    request: SearchRequest,
    query_range: tuple[int, int],
) -> Neighbors:
    batch = read_view_batch(views, query_range)
    if searcher.snapshot.model is None:
        return searcher.search_vectors(batch[DEFAULT_VIEW], request)
    return searcher.search_features(batch, request, rescore)


def search_code_range(
    searcher: Searcher, codes: np.ndarray, request: SearchRequest, query_range: tuple[int, int]
) -> Neighbors:
    return searcher.search_codes(codes[slice(*query_range)], request)


def search_stored_range(
    searcher: Searcher,
    row_addresses: np.ndarray,
    rescore: bool,
    request: SearchRequest,
    query_range: tuple[int, int],
) -> Neighbors:
    snapshot = searcher.snapshot
    row_addresses = row_addresses[slice(*query_range)]
    if rescore and snapshot.has_vectors:
        return searcher.search_vectors(snapshot.read_vectors(row_addresses), request)
    return searcher.search_codes(snapshot.read_codes(row_addresses), request._replace(recall=1.0))
