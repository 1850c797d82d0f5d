"""Writer: the only object that changes an index."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, Self, cast

import numpy as np

from streamhash.api.arguments import (
    BitOrder,
    ColumnsArgument,
    Filter,
    Ids,
    JsonValue,
    LabelsArgument,
    PathArgument,
)
from streamhash.api.queries import open_feature_views
from streamhash.api.view import SnapshotView
from streamhash.core.metadata import RowMetadata
from streamhash.core.source import Source
from streamhash.errors import InputError
from streamhash.indexing import operations
from streamhash.indexing.session import WriteSession
from streamhash.readers.codes import open_code_source, open_codes
from streamhash.readers.features import Features
from streamhash.readers.ids import open_id_values
from streamhash.readers.metadata import resolve_row_metadata, split_batches
from streamhash.runtime.executor import Client, use_client
from streamhash.runtime.progress import track_progress
from streamhash.store.manifest import resolve_index_path, to_json_value
from streamhash.store.snapshot import Snapshot


class Writer:
    """Holds an index's lock until it is closed. Readers see none of its changes before a commit.

    Each call takes effect whole or not at all, and the writer stays usable after one that fails. A `with`
    block commits at a normal exit, and discards the uncommitted changes after an exception.
    """

    def __init__(
        self,
        path: PathArgument,
        *,
        on_commit: Callable[[Snapshot], object] | None = None,
        wait: float = 5.0,
        client: Client | None = None,
        previous: Snapshot | None = None,
    ) -> None:
        """Wait up to `wait` seconds for the lock. Files that `previous` has open are reused."""
        if not (isinstance(cast(object, wait), Real) and wait >= 0):
            raise InputError(f"wait must be a nonnegative number of seconds, got {wait!r}.")
        with use_client(client):
            self._session = WriteSession(resolve_index_path(path), wait, previous, on_commit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        try:
            if exception_type is None and not self._session.closed:
                self._session.commit(is_final=True)
        finally:
            self.close()

    @property
    def snapshot(self) -> Snapshot:
        """The latest commit, for other modules of this package. Not a stable interface."""
        return self._session.snapshot

    @property
    def checkpoint(self) -> Any:
        """The checkpoint of the latest commit, which no other writer can change while this one is open."""
        return self.snapshot.checkpoint

    def add(
        self,
        features: Features,
        ids: Ids | None = None,
        labels: LabelsArgument | None = None,
        *,
        columns: ColumnsArgument | None = None,
    ) -> None:
        """Add rows. Without `ids`, they are numbered on from the highest id that the index has ever had.

        A row replaces an earlier one with the same id, and keeps its labels and any columns that this
        call does not give.
        """
        with self._session.begin_call() as transaction:
            snapshot = transaction.snapshot
            views = open_feature_views(snapshot, features, "Use add_codes.")
            source = next(iter(views.values()))
            metadata = resolve_row_metadata(source, source.row_count, ids, labels, columns, snapshot.id_type)
            operations.add_features(transaction, views, metadata)

    def add_codes(
        self,
        codes: Features,
        ids: Ids | None = None,
        labels: LabelsArgument | None = None,
        *,
        columns: ColumnsArgument | None = None,
        bit_order: BitOrder = "big",
    ) -> None:
        """`add` for packed codes. An empty index stores no vectors from then on."""
        with self._session.begin_call() as transaction:
            snapshot = transaction.snapshot
            bit_count = SnapshotView(snapshot).require_codes("add_codes")
            source = open_code_source(codes, bit_count)
            packed_codes = open_codes(source, bit_count, bit_order)
            metadata = resolve_row_metadata(source, len(packed_codes), ids, labels, columns, snapshot.id_type)
            operations.add_codes(transaction, packed_codes, metadata)

    def add_rows(self, content: Mapping[str, Source] | np.ndarray, metadata: RowMetadata) -> None:
        """`add` or `add_codes` for inputs that are already resolved. Not a stable interface."""
        with self._session.begin_call() as transaction:
            if isinstance(content, np.ndarray):
                operations.add_codes(transaction, content, metadata)
            else:
                operations.add_features(transaction, content, metadata)

    def extend(self, batches: Iterable[object]) -> None:
        """`add` each of a stream of features, (features, ids) or (features, ids, labels)."""
        if isinstance(batches, str | os.PathLike | Mapping) or not isinstance(batches, Iterable):
            raise InputError("extend takes an iterable of batches. For one batch, or a file, use add.")
        with self._session.begin_call():
            for features, ids, labels, columns in track_progress(split_batches(batches), "Adding", None):
                self.add(features, ids, labels, columns=columns)

    def update(
        self, ids: Ids, *, labels: LabelsArgument | None = None, columns: ColumnsArgument | None = None
    ) -> None:
        """Set the labels or some columns of existing rows. Their vectors and other columns stay."""
        if labels is None and columns is None:
            raise InputError("update needs labels= or columns=. To replace vectors, use add.")
        with self._session.begin_call() as transaction:
            view = SnapshotView(transaction.flush())
            id_column = open_id_values(ids, view.snapshot.id_type)
            row_addresses = view.require_rows(cast(Ids, id_column))
            metadata = resolve_row_metadata(
                None, len(id_column), id_column, labels, columns, view.snapshot.id_type
            )
            operations.update_rows(transaction, row_addresses, metadata)

    def copy(
        self,
        source_ids: Ids,
        ids: Ids,
        *,
        labels: LabelsArgument | None = None,
        columns: ColumnsArgument | None = None,
    ) -> None:
        """Add the rows of `source_ids` again under `ids`, with `labels` and `columns` overridden."""
        with self._session.begin_call() as transaction:
            view = SnapshotView(transaction.flush())
            row_addresses = view.require_rows(source_ids)
            id_type = view.snapshot.id_type
            metadata = resolve_row_metadata(
                None, len(row_addresses), open_id_values(ids, id_type), labels, columns, id_type
            )
            operations.copy_rows(transaction, row_addresses, metadata)

    def delete(self, ids: Ids | None = None, *, where: Filter | None = None) -> None:
        """Delete the rows that have one of `ids` and match `where`.

        Unknown ids are ignored, so a replay is harmless. A `str` is one id, and a `Path` is a file of ids.
        """
        if ids is None and where is None:
            raise InputError("delete needs ids or where=.")
        with self._session.begin_call() as transaction:
            id_column = None if ids is None else open_id_values(ids, transaction.snapshot.id_type)
            if where is not None:
                transaction.delete_rows(
                    SnapshotView(transaction.flush()).select_rows(where, ids=cast(Ids, id_column)).masks
                )
            elif id_column is not None:
                for packed_ids in transaction.snapshot.iter_packed_ids(id_column):
                    transaction.delete_ids(packed_ids)

    def set_sample_queries(self, queries: Features) -> None:
        """Tune the search index for queries like these, if they differ in distribution from the rows."""
        with self._session.begin_call() as transaction:
            views = open_feature_views(transaction.snapshot, queries, "It takes no sample_queries.")
            operations.set_sample_queries(transaction, views)

    def commit(
        self,
        checkpoint: JsonValue = None,
        *,
        settings: Mapping[str, JsonValue] | None = None,
        maintain: bool = True,
    ) -> None:
        """Make all changes so far durable and visible, atomically.

        `checkpoint` is any JSON value; without one, the previous one stays. `settings` are merged into the
        index's user metadata, where None removes a key. `maintain=False` leaves merging and the search
        index to a later commit.
        """
        self._session.commit(
            to_json_value("checkpoint", checkpoint),
            to_json_value("settings", dict(settings or {})),
            maintain=maintain,
        )

    def compact(self) -> None:
        """Free the space of deleted rows, and merge small shards.

        It never commits rows without their checkpoint: with uncommitted changes, it runs after their commit.
        """
        self._session.compact()

    def close(self) -> None:
        """Discard the uncommitted changes, and release the lock."""
        self._session.close()
