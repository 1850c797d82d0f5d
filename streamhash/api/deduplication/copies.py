"""Index.copies_of: the stored copies of new rows, or of the rows of another index."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from streamhash.api.arguments import Filter
from streamhash.api.deduplication.groups import validate_thresholds
from streamhash.api.queries import get_row_count, open_feature_views
from streamhash.api.view import SnapshotView
from streamhash.core.source import DEFAULT_VIEW
from streamhash.duplicates.by_code import choose_default_radius
from streamhash.duplicates.by_photo import PhotoRecords, convert_matches_to_arrow, read_photo_records
from streamhash.duplicates.features import balance_views, get_view_dimensions, require_features
from streamhash.duplicates.lookup import CopyBatch, CopyLookup
from streamhash.duplicates.signature import has_signatures
from streamhash.errors import InputError
from streamhash.models.base import ViewBatch, read_view_batch
from streamhash.readers.features import Features
from streamhash.readers.names import normalize_name
from streamhash.runtime.executor import limit_threads
from streamhash.runtime.memory import get_block_row_count, split_range
from streamhash.runtime.progress import track_progress
from streamhash.runtime.scratch import open_scratch
from streamhash.runtime.threads import resolve_thread_count
from streamhash.search.results import RadiusHits, convert_ids_to_arrow
from streamhash.store.schema import FEATURE_NAMES_KEY, PHOTOS_KEY
from streamhash.store.snapshot import Snapshot

_MAX_BATCH_SIZE = 2048


class CopyHits(RadiusHits):
    """The copies of each query. If the queries have ids, such as the rows of an index, `query_ids` has them.

    `columns` and `to_arrow()` then have `query_id`, and `match` if photos were verified.
    """

    query_ids: np.ndarray | None = None


class QueryBatch(NamedTuple):
    views: ViewBatch
    codes: np.ndarray | None = None  # given only if there are no views to encode
    photos: PhotoRecords | None = None
    ids: np.ndarray | None = None


def find_copies(
    view: SnapshotView,
    queries: Features | SnapshotView,
    radius: int | None,
    max_distance: float | None,
    where: Filter | None,
    threads: int | None,
) -> CopyHits:
    if isinstance(queries, SnapshotView):
        _check_comparable(view.snapshot, queries.snapshot, radius)
        batches = _iter_index_batches(view.snapshot, queries.snapshot)
    else:
        views = open_feature_views(view.snapshot, queries, "Use within.")
        ranges = split_range(get_row_count(views), _get_batch_size(view.snapshot))
        batches = (QueryBatch(read_view_batch(views, row_range)) for row_range in _track_batches(ranges))
    return find_batch_copies(view, batches, radius, max_distance, where, threads)


def find_batch_copies(
    view: SnapshotView,
    batches: Iterable[QueryBatch],
    radius: int | None,
    max_distance: float | None,
    where: Filter | None,
    threads: int | None,
) -> CopyHits:
    snapshot = view.snapshot
    radius, max_distance = validate_thresholds(view, radius, max_distance)
    if radius is None and not snapshot.has_vectors:
        radius = choose_default_radius(snapshot)
    if radius is None:
        require_features(snapshot, "copies_of without a radius")
    row_filter = view.select_rows(where)
    thread_count = resolve_thread_count(threads)
    results = []
    query_ids = []
    with limit_threads(thread_count), open_scratch("copies") as scratch:
        lookup = CopyLookup(view.searcher, row_filter, max_distance, thread_count, scratch)
        for batch in batches:
            if radius is None:
                results.append(lookup.find_copies(_concatenate_views(snapshot, batch.views), batch.photos))
            else:
                codes = _get_codes(snapshot, batch)
                hits = view.searcher.code_searcher.find_within(codes, radius, row_filter, thread_count)
                results.append(CopyBatch(*hits))
            if batch.ids is not None:
                query_ids.append(batch.ids)
    return _create_hits(snapshot, results, np.concatenate(query_ids) if query_ids else None)


def _get_codes(snapshot: Snapshot, batch: QueryBatch) -> np.ndarray:
    if batch.codes is not None:
        return batch.codes
    assert snapshot.model is not None
    return snapshot.model.encode_batch(batch.views)


def _create_hits(snapshot: Snapshot, results: list[CopyBatch], query_ids: np.ndarray | None) -> CopyHits:
    results = results or [CopyBatch(np.zeros(1, np.int64), np.empty(0, np.int64), np.empty(0, np.float32))]
    counts = np.concatenate([np.diff(result.offsets) for result in results])
    ids = snapshot.read_ids(np.concatenate([result.row_addresses for result in results]))
    column_table = None
    if query_ids is not None:
        import pyarrow as pa

        columns = {"query_id": convert_ids_to_arrow(query_ids.repeat(counts))}
        if results[0].matches is not None:
            columns["match"] = convert_matches_to_arrow(
                np.concatenate([result.matches for result in results])
            )
        column_table = pa.table(columns)
    distances = np.concatenate([result.distances for result in results])
    hits = CopyHits(np.concatenate([[0], counts.cumsum()]), ids, distances, column_table)
    hits.query_ids = query_ids
    return hits


def _check_comparable(snapshot: Snapshot, other: Snapshot, radius: int | None) -> None:
    """Refuse two indexes whose rows are not known to come from one encoder, where they record it."""
    for role in ("encoder", "text_encoder"):
        records = [item.user_metadata.get(PHOTOS_KEY, {}).get(role) for item in (snapshot, other)]
        if all(records) and len({record["digest"] or record["name"] for record in records}) > 1:
            first, second = (f"{record['name']} (digest {record['digest']})" for record in records)
            raise InputError(
                f"The encoders differ: {snapshot.path} uses {first}, and {other.path} uses {second}. "
                "Build both indexes with one encoder."
            )
    other_names_by_view = other.user_metadata.get(FEATURE_NAMES_KEY, {})
    for view, names in snapshot.user_metadata.get(FEATURE_NAMES_KEY, {}).items():
        names, other_names = (
            list(map(normalize_name, values)) for values in (names, other_names_by_view.get(view, ()))
        )
        if names != other_names and not set(names).isdisjoint(other_names):
            raise InputError(
                f"{snapshot.path} and {other.path} have different feature columns, or the same ones in a "
                "different order. Pass the table instead of its index, or build both in one column order."
            )
    if _can_use_features(snapshot, other):
        dimensions = get_view_dimensions(snapshot), get_view_dimensions(other)
        if dimensions[0] != dimensions[1]:
            raise InputError(
                f"The encoders differ: {snapshot.path} has features of dimension {dimensions[0]}, and "
                f"{other.path} of dimension {dimensions[1]}. Build both indexes with one encoder."
            )
        return
    if radius is None and snapshot.has_vectors:
        require_features(other, "copies_of without a radius")
    digests = {item.model_file and item.model_file.digest for item in (snapshot, other)}
    if snapshot.bits != other.bits or len(digests) > 1:
        raise InputError(
            f"The codes of {snapshot.path} and {other.path} come from different models, so they cannot be "
            "compared. Build both indexes with one model."
        )


def _can_use_features(snapshot: Snapshot, other: Snapshot) -> bool:
    return other.has_features and (snapshot.has_vectors or snapshot.model is not None)


def _iter_index_batches(snapshot: Snapshot, other: Snapshot) -> Iterator[QueryBatch]:
    is_verified = has_signatures(snapshot) and has_signatures(other)
    for start, stop in _track_batches(split_range(len(other), _get_batch_size(snapshot))):
        row_addresses = other.get_live_addresses(np.arange(start, stop))
        ids = other.read_ids(row_addresses)
        if not _can_use_features(snapshot, other):
            yield QueryBatch({}, other.read_codes(row_addresses), None, ids)
            continue
        parts = np.split(
            other.read_features(row_addresses), np.cumsum(get_view_dimensions(other))[:-1], axis=1
        )
        views = dict(zip(_get_view_names(snapshot), map(np.ascontiguousarray, parts), strict=True))
        yield QueryBatch(views, None, read_photo_records(other, row_addresses) if is_verified else None, ids)


def _get_view_names(snapshot: Snapshot) -> list[str]:
    return [DEFAULT_VIEW] if snapshot.model is None else list(snapshot.model.view_dimensions)


def _concatenate_views(snapshot: Snapshot, views: ViewBatch) -> np.ndarray:
    """Lay out `views` as the index stores its features, with zeros for a missing view."""
    first_view = next(iter(views.values()))
    if len(dimensions := get_view_dimensions(snapshot)) == 1:
        return np.require(first_view, np.float32, ["C", "A"])
    parts = [
        views[name] if name in views else np.zeros((len(first_view), dimension), np.float32)
        for name, dimension in zip(_get_view_names(snapshot), dimensions, strict=True)
    ]
    return balance_views(snapshot, np.hstack(parts))


def _get_batch_size(snapshot: Snapshot) -> int:
    return min(_MAX_BATCH_SIZE, get_block_row_count(max(1, sum(get_view_dimensions(snapshot)))))


def _track_batches(ranges: list[tuple[int, int]]) -> Iterable[tuple[int, int]]:
    return track_progress(ranges, "Finding copies", len(ranges)) if len(ranges) > 1 else ranges
