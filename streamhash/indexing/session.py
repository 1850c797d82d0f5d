"""WriteSession: the index's lock, the current transaction, and the order of the steps of a commit."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from pathlib import Path

from streamhash.errors import DamageError, InputError, LockedError, StorageError, StreamhashError
from streamhash.indexing.commit import prepare_commit, publish_commit, remove_orphan_files
from streamhash.indexing.maintenance.background import FileRemover, report_maintenance_error
from streamhash.indexing.maintenance.scheduler import Maintainer
from streamhash.indexing.merge import merge_shards, plan_compaction
from streamhash.indexing.policy import MaintenancePolicy
from streamhash.indexing.transaction import Transaction
from streamhash.io import disk
from streamhash.io.lock import DirectoryLock
from streamhash.runtime.executor import get_client, use_client
from streamhash.runtime.memory import split_range
from streamhash.runtime.progress import track_progress
from streamhash.store.loading import open_snapshot
from streamhash.store.manifest import read_manifest
from streamhash.store.snapshot import Snapshot

_COMPACTION_RUNS_PER_COMMIT = 8  # a compaction needs free disk space for this many shards
# A commit of this many rows that also doubles the index is a bulk load, and does all maintenance itself.
_MIN_BULK_ROWS = 10_000

_logger = logging.getLogger("streamhash")


class WriteSession:
    """Thread-safe: calls run one at a time, on the Dask client that was in use when it was opened."""

    def __init__(
        self,
        directory: Path,
        timeout: float,
        previous: Snapshot | None = None,
        on_commit: Callable[[Snapshot], object] | None = None,
    ) -> None:
        read_manifest(directory)  # so that no lock file is created in a directory that is not an index
        self._on_commit = on_commit
        self._client = get_client()
        self._call_lock = threading.RLock()
        self._publish_error: BaseException | None = None
        self._is_compaction_pending = False
        self._maintainer = Maintainer()
        self._file_remover = FileRemover()
        self._lock = DirectoryLock(directory, timeout)
        try:
            self._transaction = Transaction(open_snapshot(directory, previous))
            remove_orphan_files(self.snapshot)
        except BaseException:
            self._lock.release()
            raise
        self._initial_rows_added = self.snapshot.rows_added

    @property
    def snapshot(self) -> Snapshot:
        """The latest commit."""
        return self._transaction.base

    @property
    def closed(self) -> bool:
        return self._lock.closed

    @contextmanager
    def begin_call(self) -> Iterator[Transaction]:
        """Yield the transaction. If the block raises, its uncommitted changes are undone."""
        self._validate_open()  # before locking, because a forked child may inherit a held lock
        with self._call_lock, use_client(self._client):
            self._validate_open()
            savepoint = copy(self._transaction)
            path_count = len(savepoint.layout.created_paths)
            try:
                yield self._transaction
            except BaseException:
                if self._transaction.layout is not savepoint.layout:  # the block has committed
                    savepoint = Transaction(self.snapshot)
                    path_count = 0
                if self._publish_error is None:
                    self._transaction.layout.remove_files(path_count)
                self._transaction = savepoint
                raise

    def commit(
        self,
        checkpoint: object = None,
        metadata_changes: Mapping[str, object] | None = None,
        *,
        maintain: bool = True,
        is_final: bool = False,
    ) -> None:
        """Commit the transaction. `is_final` also finishes all maintenance, since no commit follows."""
        with self.begin_call() as transaction:
            pending = transaction.flush()
            if checkpoint is not None:
                pending = replace(pending, stored_checkpoint=checkpoint)
            if metadata_changes:
                merged = {**pending.user_metadata, **metadata_changes}
                user_metadata = {key: value for key, value in merged.items() if value is not None}
                pending = replace(pending, user_metadata=user_metadata)
            is_bulk_load = transaction.added_count >= max(_MIN_BULK_ROWS, len(pending) / 2)
            if self._is_compaction_pending or not maintain:
                policy = MaintenancePolicy.SKIP
            elif is_final or is_bulk_load or self._client is not None:
                policy = MaintenancePolicy.INCREMENTAL
            else:
                policy = MaintenancePolicy.DEFERRED
            self._commit_with_maintenance(pending, policy)
            if self._is_compaction_pending:
                self.compact()

    def _commit_with_maintenance(self, pending: Snapshot, policy: MaintenancePolicy) -> None:
        layout = self._transaction.layout
        added_count = self._transaction.added_count
        if policy is MaintenancePolicy.INCREMENTAL:
            added_count = pending.rows_added - self._initial_rows_added
        path_count = len(layout.created_paths)
        try:
            pending = self._maintainer.run_maintenance(pending, layout, policy, added_count)
        except (StorageError, DamageError) as error:  # the rows themselves can still be committed
            report_maintenance_error(error)
            layout.remove_files(path_count)
            policy = MaintenancePolicy.SKIP
        self._publish(pending, is_streaming=policy is MaintenancePolicy.DEFERRED)
        if policy is MaintenancePolicy.DEFERRED:
            self._maintainer.start_background_tasks(self.snapshot, layout, added_count)

    def compact(self) -> None:
        with self.begin_call() as transaction:
            self._is_compaction_pending = transaction.has_changes
            if self._is_compaction_pending:
                return
            self._maintainer.cancel_tasks()
            runs = plan_compaction(self.snapshot.shards, transaction.layout)
            steps = split_range(len(runs), _COMPACTION_RUNS_PER_COMMIT)
            if not steps:
                self.commit_rewrite(self.snapshot, MaintenancePolicy.INCREMENTAL)
            # Last run first, so that the shard indices of the remaining runs stay valid.
            for start, stop in track_progress(reversed(steps), "Compacting", len(steps)):
                pending = merge_shards(self.snapshot, runs[start:stop], self._transaction.layout)
                self.commit_rewrite(
                    pending, MaintenancePolicy.INCREMENTAL if start else MaintenancePolicy.FULL
                )

    def commit_rewrite(self, pending: Snapshot, policy: MaintenancePolicy) -> None:
        """Commit the same rows in other shards. Call it inside `begin_call`, with no background task."""
        layout = replace(self._transaction.layout, bits=pending.bits)
        self._publish(self._maintainer.run_maintenance(pending, layout, policy, added_count=0))

    def _publish(self, pending: Snapshot, *, is_streaming: bool = False) -> None:
        base = self.snapshot
        layout = self._transaction.layout
        snapshot = prepare_commit(pending, base, layout)
        if snapshot is not base and not self._lock.is_held():
            raise LockedError(
                f"The lock file of {base.path} was removed, so nothing was committed. Try again."
            )
        try:
            if snapshot is not base:
                publish_commit(snapshot, base)
            self._transaction = Transaction(snapshot)
        except BaseException as error:
            # After a failed sync or rename, the state of the disk is unknown.
            self._publish_error = error
            raise
        if self._on_commit is not None:
            self._on_commit(snapshot)
        for path in layout.created_paths:
            if path.name not in snapshot.files:
                disk.remove_file(path)
        self._file_remover.remove_files(
            [file for name, file in base.files.items() if name not in snapshot.files],
            in_background=is_streaming,
        )

    def close(self) -> None:
        if self.closed:
            return
        with self._call_lock:
            try:
                self._maintainer.cancel_tasks()
                self._file_remover.wait_until_idle()
                if self._lock.is_held():
                    remove_orphan_files(open_snapshot(self.snapshot.path, self.snapshot))
            except StreamhashError as error:  # the next writer removes what remains
                _logger.debug("Could not remove the orphan files of %s: %s", self.snapshot.path, error)
            finally:
                self._lock.release()

    def _validate_open(self) -> None:
        if self.closed:
            raise InputError("This writer is closed, or belongs to a parent process. Open a new one.")
        if self._publish_error is not None:
            raise StorageError(
                f"This writer lost its uncommitted changes ({self._publish_error}). The index is at its last "
                "commit: open a new writer, and resume from the checkpoint."
            )
