"""Index, the public read interface. Its methods validate arguments and convert results."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from streamhash.api import queries as query_kinds
from streamhash.api.arguments import (
    ALL_COLUMNS,
    DEFAULT_RECALL,
    ColumnNames,
    Filter,
    Ids,
    LabelsArgument,
    PathArgument,
)
from streamhash.api.row_batch import RowBatch, create_empty_batch, iter_row_batches
from streamhash.api.view import SnapshotView
from streamhash.errors import InputError
from streamhash.models.base import Model
from streamhash.readers.codes import open_codes
from streamhash.readers.features import Features
from streamhash.runtime.executor import Client, use_client
from streamhash.runtime.threads import fork_lock, resolve_thread_count
from streamhash.search.results import Hits, RadiusHits, Rows, concatenate_radius_hits
from streamhash.store.loading import open_snapshot, reopen_snapshot, verify_snapshot
from streamhash.store.snapshot import Snapshot
from streamhash.store.summary import summarize_snapshot

if TYPE_CHECKING:
    import pyarrow as pa

    from streamhash.api.deduplication.copies import CopyHits
    from streamhash.api.deduplication.groups import DuplicateGroups
    from streamhash.api.writer import Writer


class Index:
    """A read-only view of one commit, safe to use from many threads. See `build`, `create` and `open`."""

    def __init__(self, source: Snapshot | PathArgument) -> None:
        self._view = SnapshotView(source if isinstance(source, Snapshot) else open_snapshot(source))

    @property
    def view(self) -> SnapshotView:
        """The current commit, for other modules of this package. Not a stable interface."""
        view = self._view
        view.searcher.check_file_lengths()
        return view

    @property
    def snapshot(self) -> Snapshot:
        return self.view.snapshot

    @property
    def path(self) -> Path:
        return self._view.snapshot.path

    @property
    def model(self) -> Model | None:
        """None in an index that was created without a model."""
        return self.snapshot.model

    @property
    def bits(self) -> int:
        return self._view.snapshot.bits

    @property
    def metric(self) -> str | None:
        """One of "l2", "cosine" and "ip", or None in an index of precomputed codes."""
        return self._view.snapshot.metric and self._view.snapshot.metric.value

    @property
    def dimension(self) -> int | None:
        """The length of a stored vector. None in an index of precomputed codes."""
        return self._view.snapshot.dimension or None

    @property
    def has_vectors(self) -> bool:
        return self._view.snapshot.has_vectors

    @property
    def id_type(self) -> type | None:
        """`int` or `str`, or None before the first row."""
        return self._view.snapshot.id_type

    @property
    def column_names(self) -> list[str]:
        return list(self._view.snapshot.column_names)

    @property
    def schema(self) -> pa.Schema:
        """The names and types of the columns, without `id`."""
        return self._view.snapshot.column_schema

    @property
    def checkpoint(self) -> Any:
        """The last JSON value passed to `writer.commit(checkpoint=...)`, or None."""
        return self._view.snapshot.checkpoint

    @property
    def user_metadata(self) -> dict[str, Any]:
        """A copy of the JSON values that an application stored with the index."""
        return deepcopy(self._view.snapshot.user_metadata)

    def __len__(self) -> int:
        return len(self._view.snapshot)

    def __contains__(self, row_id: object) -> bool:
        id_types = (str,) if self.id_type is str else (int, np.integer)
        if not isinstance(row_id, id_types) or isinstance(row_id, bool):
            return False
        try:
            return bool(self.contains([row_id if isinstance(row_id, str) else int(row_id)])[0])
        except InputError:  # too large or too long to be an id
            return False

    def __repr__(self) -> str:
        contents = (
            f"dimension {self.dimension}" if self.model is None and self.has_vectors else f"{self.bits} bits"
        )
        return f"<Index {self.path}: {len(self):,} rows of {contents}>"

    def __reduce__(self) -> tuple[Callable[..., Index], tuple[object, ...]]:
        snapshot = self._view.snapshot
        return _unpickle_index, (snapshot.path, snapshot.manifest_bytes)

    def search(
        self,
        queries: Features,
        k: int = 10,
        *,
        where: Filter | None = None,
        columns: ColumnNames | None = None,
        labels: LabelsArgument | None = None,
        ids: Ids | None = None,
        recall: float = DEFAULT_RECALL,
        rescore: bool = True,
        threads: int | None = None,
        client: Client | None = None,
    ) -> Hits:
        """Return the `k` nearest rows of each query in the index's metric, with the named `columns`.

        Only rows that match `where`, have any of `labels` and have any of `ids` are returned. On average a
        fraction `recall` of the true neighbors is found, and `recall=1` is exact. With `rescore=False`, and
        in an index without vectors, rows are ranked by code.
        """
        is_unfiltered = where is None and labels is None and ids is None
        if is_unfiltered and columns is None and rescore and client is None:
            if threads is not None and threads != 1:
                resolve_thread_count(threads)
            if (hits := self._view.searcher.search_single(queries, k, recall)) is not None:
                return hits
        view = self.view
        with use_client(client):
            views = query_kinds.open_feature_views(view.snapshot, queries, "Use search_codes.")
            if not rescore:
                view.require_codes("rescore=False")
            search_range = partial(query_kinds.search_feature_range, view.searcher, views, rescore)
            query_count = query_kinds.get_row_count(views)
            return view.find_hits(search_range, query_count, k, where, columns, labels, ids, recall, threads)

    def search_ids(
        self,
        query_ids: Ids,
        k: int = 10,
        *,
        where: Filter | None = None,
        columns: ColumnNames | None = None,
        labels: LabelsArgument | None = None,
        ids: Ids | None = None,
        recall: float = DEFAULT_RECALL,
        rescore: bool = True,
        threads: int | None = None,
        client: Client | None = None,
    ) -> Hits:
        """`search` with stored rows as the queries. A query's own row is a candidate like any other."""
        view = self.view
        if not rescore:
            view.require_codes("rescore=False")
        addresses = view.require_rows(query_ids)
        search_range = partial(query_kinds.search_stored_range, view.searcher, addresses, rescore)
        with use_client(client):
            return view.find_hits(
                search_range, len(addresses), k, where, columns, labels, ids, recall, threads
            )

    def search_codes(
        self,
        codes: Features,
        k: int = 10,
        *,
        where: Filter | None = None,
        columns: ColumnNames | None = None,
        labels: LabelsArgument | None = None,
        ids: Ids | None = None,
        recall: float | None = None,
        threads: int | None = None,
        client: Client | None = None,
    ) -> Hits:
        """Return the `k` rows nearest to each packed code in Hamming distance, ties in insertion order.

        The result is exact unless a `recall` below 1 is requested.
        """
        view = self.view
        packed = open_codes(codes, view.require_codes("search_codes"))
        search_range = partial(query_kinds.search_code_range, view.searcher, packed)
        recall = 1.0 if recall is None else recall
        with use_client(client):
            return view.find_hits(search_range, len(packed), k, where, columns, labels, ids, recall, threads)

    def within(
        self,
        codes: Features,
        radius: int = 3,
        *,
        where: Filter | None = None,
        columns: ColumnNames | None = None,
        labels: LabelsArgument | None = None,
        ids: Ids | None = None,
        threads: int | None = None,
    ) -> RadiusHits:
        """Return, for each packed code, every row at Hamming distance `radius` or less, nearest first."""
        batches = self.view.iter_radius_hits(codes, radius, where, columns, labels, ids, threads)
        return concatenate_radius_hits(list(batches))

    def iter_within(
        self,
        codes: Features,
        radius: int = 3,
        *,
        where: Filter | None = None,
        columns: ColumnNames | None = None,
        labels: LabelsArgument | None = None,
        ids: Ids | None = None,
        threads: int | None = None,
    ) -> Iterator[RadiusHits]:
        """Yield the result of `within` for consecutive batches of queries that fit the memory budget."""
        return self.view.iter_radius_hits(codes, radius, where, columns, labels, ids, threads)

    def duplicates(
        self,
        radius: int | None = None,
        *,
        max_distance: float | None = None,
        where: Filter | None = None,
        threads: int | None = None,
        client: Client | None = None,
    ) -> DuplicateGroups:
        """Return lists of ids that are copies, by verification for photos and by local thresholds otherwise.

        `max_distance` fixes the threshold, in the index's metric. `radius` joins codes by Hamming distance.
        """
        from streamhash.api.deduplication.groups import find_duplicates

        with use_client(client):
            return find_duplicates(self.view, radius, max_distance, where, threads)

    def copies_of(
        self,
        features: Features | Index,
        radius: int | None = None,
        *,
        max_distance: float | None = None,
        where: Filter | None = None,
        threads: int | None = None,
    ) -> CopyHits:
        """Return the stored copies of each new row, or of each row of another index. Nothing is added."""
        from streamhash.api.deduplication.copies import find_copies

        queries = features.view if isinstance(features, Index) else features
        return find_copies(self.view, queries, radius, max_distance, where, threads)

    def get(self, ids: Ids, columns: ColumnNames | None = ALL_COLUMNS) -> Rows:
        """Return the stored codes, vectors, labels and columns of `ids`. An unknown id is an error."""
        view = self.view
        return RowBatch(view, view.require_rows(ids), view.resolve_columns(columns)).to_rows()

    def contains(self, ids: Ids) -> np.ndarray:
        """Return one bool per id: whether the index has a row with it."""
        return self.view.find_rows(ids)[1] >= 0

    def count_rows(
        self, where: Filter | None = None, *, labels: LabelsArgument | None = None, ids: Ids | None = None
    ) -> int:
        """Return the number of rows that a search with these filters may return."""
        return self.view.select_rows(where, labels, ids).row_count

    def iter_rows(
        self,
        where: Filter | None = None,
        columns: ColumnNames | None = ALL_COLUMNS,
        *,
        batch_size: int | None = None,
        offset: int = 0,
        limit: int | None = None,
    ) -> Iterator[RowBatch]:
        """Yield up to `limit` matching rows after the first `offset`, in insertion order and in batches."""
        view = self.view
        return iter_row_batches(
            view, view.select_rows(where), view.resolve_columns(columns), batch_size, offset, limit
        )

    def to_arrow(
        self,
        where: Filter | None = None,
        columns: ColumnNames | None = ALL_COLUMNS,
        *,
        offset: int = 0,
        limit: int | None = None,
    ) -> pa.Table:
        """Return `id` and `columns` of the rows that `iter_rows` yields, as one table in memory."""
        import pyarrow as pa

        view = self.view
        column_names = view.resolve_columns(columns)
        batches = iter_row_batches(view, view.select_rows(where), column_names, None, offset, limit)
        tables = [batch.to_arrow() for batch in batches] or [
            create_empty_batch(view, column_names).to_arrow()
        ]
        return pa.concat_tables(tables, promote_options="permissive")

    def writer(self, *, wait: float = 5.0, client: Client | None = None) -> Writer:
        """Open the only writer, waiting up to `wait` seconds for the lock. This index follows its commits."""
        from streamhash.api.writer import Writer

        return Writer(
            self.path, on_commit=self._set_snapshot, wait=wait, client=client, previous=self.snapshot
        )

    def refresh(self) -> Self:
        """Move to the latest commit, whoever made it, and return this index."""
        while True:
            view = self.view
            snapshot = open_snapshot(view.snapshot.path, view.snapshot)
            if snapshot is view.snapshot:
                return self
            # Compare and swap: if another thread has moved on, `snapshot` may be the older commit.
            with fork_lock:
                if self._view is view:
                    self._view = SnapshotView(snapshot, view)
                    return self

    def verify(self) -> int:
        """Check every byte on disk and return the number of files. Raises DamageError for a corrupt one."""
        return verify_snapshot(self.snapshot)

    def info(self) -> dict[str, Any]:
        """Return rows, shards, bytes, columns, the model, and the drift of recent rows, as JSON values."""
        return summarize_snapshot(self.snapshot)

    def _set_snapshot(self, snapshot: Snapshot) -> None:
        """Called by a writer that holds the index's lock, so `snapshot` is the latest commit."""
        with fork_lock:
            if snapshot is not self._view.snapshot:
                self._view = SnapshotView(snapshot, self._view)


def _unpickle_index(path: Path, manifest_bytes: bytes) -> Index:
    return Index(reopen_snapshot(path, manifest_bytes))


def resolve_index(index: Index | PathArgument) -> Index:
    return index if isinstance(index, Index) else Index(index)
