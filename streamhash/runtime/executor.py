"""Ordered, memory-bounded maps over blocks, on Dask's threaded scheduler or on a cluster.

The cluster is ambient: a public entry point selects it with `use_client`, and no code below takes a client.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from itertools import islice
from typing import Any, Protocol, cast
from weakref import WeakSet

from streamhash.errors import InputError
from streamhash.runtime.blas import limit_blas_threads
from streamhash.runtime.memory import get_memory_budget, memory_limit
from streamhash.runtime.progress import track_progress
from streamhash.runtime.threads import get_core_count

_BYTES_PER_THREAD = 96 << 20  # one block with its temporaries, and the results queued behind it
_BLOCKS_PER_THREAD = 4
_thread_state = threading.local()


class Client(Protocol):
    """The part of `distributed.Client` that streamhash calls. That package is optional."""

    def submit(self, func: Callable[..., object], /, *args: object, pure: bool) -> Any: ...

    def run(self, function: Callable[..., object], /, *args: object) -> Any: ...

    def nthreads(self) -> Any: ...


_client: ContextVar[Client | None] = ContextVar("client", default=None)
_max_threads: ContextVar[int] = ContextVar("max_threads")
_used_clients: WeakSet[Client] = WeakSet()


@contextmanager
def use_client(client: Client | None) -> Iterator[None]:
    """Run the maps inside a `with` block on the cluster of `client`. None keeps the enclosing choice."""
    if client is not None and not hasattr(client, "submit"):
        raise InputError(f"client must be a distributed.Client, got {type(client).__name__}.")
    with _client.set(client or _client.get()):
        yield


@contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Run the local maps inside a `with` block on at most `thread_count` threads."""
    with _max_threads.set(min(thread_count, get_core_count())):
        yield


def get_client() -> Client | None:
    """Return the client in use. There is none inside a task."""
    return None if _is_in_task() else _client.get()


def has_run_tasks(client: Client) -> bool:
    """Return whether any map has submitted work to `client`."""
    return client in _used_clients


def count_task_slots() -> int:
    """Return the total thread count of the cluster in use, or 1 without a cluster."""
    client = get_client()
    return 1 if client is None else max(1, sum(client.nthreads().values()))


def check_workers_can_read(path: str | os.PathLike[str], description: str) -> None:
    """Raise InputError if `path` does not exist on every worker of the cluster in use."""
    if (client := get_client()) is None:
        return
    absolute_path = os.path.abspath(path)
    for worker, exists in client.run(os.path.exists, absolute_path).items():
        if not exists:
            raise InputError(
                f"The Dask worker {worker} cannot see {description} at {absolute_path}. "
                "Use storage that every worker mounts at the same path."
            )


def map_blocks[Block, Result](
    work: Callable[[Block], Result], blocks: Sequence[Block], *, label: str = ""
) -> Iterator[Result]:
    """Yield `work(block)` for each block in order, on the cluster in use or else on local threads.

    Bind constants to `work` with `functools.partial`: it is sent to each worker once. A task may run
    twice if its worker dies. `label` is the title of the progress bar.
    """
    if get_client() is None:
        return map_blocks_locally(work, blocks, label=label)
    return track_progress(map_stream_on_cluster(work, blocks), label, len(blocks))


def map_stream_on_cluster[Block, Result](
    work: Callable[[Block], Result], blocks: Iterable[Block]
) -> Iterator[Result]:
    """Like `map_blocks`, for blocks of unknown count. A cluster must be in use."""
    client = get_client()
    assert client is not None
    return _map_on_cluster(work, blocks, client, count_task_slots())


def map_blocks_locally[Block, Result](
    work: Callable[[Block], Result], blocks: Sequence[Block], *, label: str = ""
) -> Iterator[Result]:
    """Like `map_blocks`, for work that must stay in this process. A map inside a task is serial."""
    if len(blocks) <= 1 or _is_in_task():
        return map(work, blocks)
    return track_progress(_map_on_threads(work, blocks), label, len(blocks))


def sum_blocks[Block, Terms: tuple[Any, ...]](
    work: Callable[[Block], Terms], blocks: Sequence[Block], *, label: str = ""
) -> Terms:
    """Add the tuples that `work` returns elementwise, in block order, so that the sums are reproducible."""
    return _sum_tuples(map_blocks(work, blocks, label=label))


def sum_blocks_locally[Block, Terms: tuple[Any, ...]](
    work: Callable[[Block], Terms], blocks: Sequence[Block], *, label: str = ""
) -> Terms:
    """Like `sum_blocks`, for work that must stay in this process."""
    return _sum_tuples(map_blocks_locally(work, blocks, label=label))


def _sum_tuples[Terms: tuple[Any, ...]](results: Iterator[Terms]) -> Terms:
    totals = next(results)
    for terms in results:
        totals = cast(Terms, tuple(total + term for total, term in zip(totals, terms, strict=True)))
    return totals


def _is_in_task() -> bool:
    return getattr(_thread_state, "in_task", False)


def _run_task[Block, Result](work: Callable[[Block], Result], block: Block) -> Result:
    _thread_state.in_task = True
    try:
        return work(block)
    finally:
        _thread_state.in_task = False


def _run_remote_task[Block, Result](work: Callable[[Block], Result], block: Block, budget: int) -> Result:
    with memory_limit(budget):
        return _run_task(work, block)


def _map_on_threads[Block, Result](
    work: Callable[[Block], Result], blocks: Sequence[Block]
) -> Iterator[Result]:
    import dask.threaded

    thread_count = max(1, min(_max_threads.get(get_core_count()), get_memory_budget() // _BYTES_PER_THREAD))
    batch_size = thread_count * _BLOCKS_PER_THREAD // 2
    with (
        limit_blas_threads(),
        ThreadPoolExecutor(thread_count) as workers,
        ThreadPoolExecutor(2) as schedulers,
    ):

        def submit_batch(start: int) -> Future[Sequence[Result]]:
            graph = {
                f"block-{index:06}": (partial(copy_context().run, _run_task, work, block),)
                for index, block in enumerate(blocks[start : start + batch_size])
            }
            return schedulers.submit(dask.threaded.get, graph, list(graph), pool=workers)

        # Two batches overlap, so that no core idles during the last block of a batch or the consumer.
        for results in _iterate_results(map(submit_batch, range(0, len(blocks), batch_size)), 2):
            yield from results


def _map_on_cluster[Block, Result](
    work: Callable[[Block], Result], blocks: Iterable[Block], client: Client, slot_count: int
) -> Iterator[Result]:
    _used_clients.add(client)
    # A task rather than scattered data, because the scheduler can recompute it if its worker dies.
    shared_work = client.submit(partial(_return_value, work), pure=False)
    task = partial(_run_remote_task, budget=get_memory_budget())
    futures = (client.submit(partial(task, block=block), shared_work, pure=False) for block in blocks)
    yield from _iterate_results(futures, slot_count * _BLOCKS_PER_THREAD)


def _return_value[Value](value: Value) -> Value:
    return value


def _iterate_results[Result](futures: Iterator[Future[Result]], max_pending: int) -> Iterator[Result]:
    """Yield results in order, with at most `max_pending` futures submitted and not yet consumed."""
    pending = deque(islice(futures, max_pending))
    try:
        while pending:
            yield pending[0].result()
            pending.popleft()
            pending.extend(islice(futures, 1))
    finally:
        for future in pending:
            future.cancel()
