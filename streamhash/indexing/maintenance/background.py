"""Runs maintenance tasks on threads that a writer owns.

A task reads only committed, immutable files and writes only new ones. Its result takes effect when a later
commit applies it, so a crash or a cancellation at any point leaves nothing but orphan files.
"""

import logging
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import CancelledError
from contextvars import copy_context
from dataclasses import replace
from threading import Event, Thread, main_thread

from streamhash.errors import StreamhashError
from streamhash.indexing.shard_writer import ShardLayout
from streamhash.io import disk
from streamhash.io.sections import SectionFile
from streamhash.runtime.progress import report_progress_to
from streamhash.store.snapshot import Snapshot

# Applies a task's result to a pending snapshot, which may be several commits newer than the task's input.
type SnapshotChange = Callable[[Snapshot, ShardLayout], Snapshot]
type Work = Callable[[ShardLayout], SnapshotChange]

_MAX_INLINE_REMOVAL_BYTES = 1 << 20
_THREAD_NAME = "streamhash-maintenance"

_logger = logging.getLogger("streamhash")


class _Task:
    def __init__(self, work: Work, layout: ShardLayout, claims: Collection[str], cancelled: Event) -> None:
        self.claims = claims
        self.layout = replace(layout, created_paths=[])
        self.change: SnapshotChange | None = None
        self.error: BaseException | None = None
        self._cancelled = cancelled
        # The context carries the memory budget. An unclosed writer must not keep its process alive.
        self.thread = Thread(
            target=copy_context().run, args=(self._run, work), name=_THREAD_NAME, daemon=True
        )
        self.thread.start()

    def _run(self, work: Work) -> None:
        try:
            with report_progress_to(self._check_cancelled):
                change = work(self.layout)
            for path in self.layout.created_paths:
                disk.sync_file(path)
            self.change = change
        except BaseException as error:  # reported by the writer's thread
            self.error = error
            self.layout.remove_files()

    def _check_cancelled(self, *_progress: object) -> None:
        if self._cancelled.is_set():
            raise CancelledError


class BackgroundTasks:
    """Used only by the thread that holds the writer's call lock."""

    def __init__(self) -> None:
        self._tasks: list[_Task] = []
        self._cancelled = Event()
        self.has_failed = False

    def __len__(self) -> int:
        return len(self._tasks)

    @property
    def claims(self) -> set[str]:
        """The names of the shards, or other resources, that unapplied tasks work on."""
        return {name for task in self._tasks for name in task.claims}

    def start_task(self, work: Work, layout: ShardLayout, claims: Iterable[str]) -> None:
        # No thread can start once the interpreter is exiting.
        if not self.has_failed and main_thread().is_alive():
            self._tasks.append(_Task(work, layout, list(claims), self._cancelled))

    def wait_for_tasks(self) -> None:
        for task in self._tasks:
            task.thread.join()

    def wait_for_newest_task(self) -> None:
        for task in self._tasks[-1:]:
            task.thread.join()

    def apply_results(self, snapshot: Snapshot, layout: ShardLayout) -> Snapshot:
        """Apply the finished tasks to a pending snapshot. `layout` takes over their files."""
        for task in [task for task in self._tasks if not task.thread.is_alive()]:
            self._tasks.remove(task)
            layout.created_paths.extend(task.layout.created_paths)
            if task.change is not None:
                snapshot = task.change(snapshot, layout)
            elif isinstance(task.error, StreamhashError):
                self.has_failed = True
                report_maintenance_error(task.error)
            elif task.error is not None:
                self.has_failed = True
                raise task.error
        return snapshot

    def cancel_tasks(self) -> None:
        """Stop every task at its next progress report, and remove its files."""
        self._cancelled.set()
        self.wait_for_tasks()
        while self._tasks:
            self._tasks.pop().layout.remove_files()
        self._cancelled.clear()


class FileRemover:
    """Removes replaced files. Unlinking and unmapping a large one takes many times as long as a commit."""

    def __init__(self) -> None:
        self._threads: list[Thread] = []

    def remove_files(self, files: list[SectionFile], *, in_background: bool) -> None:
        """Empty `files`, so that their mappings are released on the thread that unlinks them."""
        is_large = sum(file.size for file in files) > _MAX_INLINE_REMOVAL_BYTES
        if not (in_background and is_large and main_thread().is_alive()):
            _remove_files(files)
            return
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        self._threads.append(Thread(target=_remove_files, args=(files,), name=_THREAD_NAME, daemon=True))
        self._threads[-1].start()

    def wait_until_idle(self) -> None:
        for thread in self._threads:
            thread.join()


def _remove_files(files: list[SectionFile]) -> None:
    while files:
        disk.remove_file(files.pop().path)


def report_maintenance_error(error: StreamhashError) -> None:
    _logger.warning("Index maintenance failed, so searches may be slower. Commits are unaffected. %s", error)
