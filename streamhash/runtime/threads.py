"""A plain thread pool for searches, where a scheduler would cost more than a query. Fork-safe."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

from streamhash.limits import validate_integer

_MAX_THREADS = 1024

# `os.fork` waits for this lock. Hold it during lazy imports and kernel loading, whose own locks a child
# would otherwise inherit with no thread left to release them.
fork_lock = threading.RLock()
os.register_at_fork(
    before=fork_lock.acquire,
    after_in_parent=fork_lock.release,
    after_in_child=fork_lock._at_fork_reinit,  # type: ignore[attr-defined]
)


@cache
def get_core_count() -> int:
    return os.process_cpu_count() or 1


def resolve_thread_count(threads: int | None) -> int:
    """Validate a `threads` argument. None means every core."""
    return get_core_count() if threads is None else validate_integer("threads", threads, 1, _MAX_THREADS)


@cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MAX_THREADS, thread_name_prefix="streamhash")


os.register_at_fork(after_in_child=_get_pool.cache_clear)  # a child inherits the pool but not its threads


def run_threads[Task](work: Callable[[Task], object], tasks: Sequence[Task], threads: int) -> None:
    """Call `work` on every task, on this thread and up to `threads - 1` others.

    Keep each task to about 15 ms, because Ctrl-C is handled only between tasks.
    """
    task_queue = iter(tasks)

    def drain_queue() -> None:
        try:
            for task in task_queue:
                work(task)
        finally:
            for _ in task_queue:  # after an error, the other threads start no further task
                pass

    futures: list[Future[None]] = []
    try:
        # After the main thread has ended, the pool rejects work.
        if threading.main_thread().is_alive():
            futures.extend(_get_pool().submit(drain_queue) for _ in range(min(threads, len(tasks)) - 1))
        drain_queue()
    finally:
        for future in futures:
            if not future.cancel():
                future.result()
