"""Runs concurrent queries with equal parameters as one library call."""

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import Executor


class Batcher[Key: Hashable, Query, Result]:
    """Has at most one batch running per key. Queries that arrive meanwhile form the next batch.

    A query on an idle key starts at once, so batching adds no delay. Use it from one event loop.
    `run_batch(key, queries)` runs on `executor` and returns one result or exception per query.
    """

    def __init__(
        self,
        run_batch: Callable[[Key, list[Query]], list[Result | Exception]],
        get_max_batch_size: Callable[[Key], int],
        executor: Executor,
    ) -> None:
        self._run_batch = run_batch
        self._get_max_batch_size = get_max_batch_size
        self._executor = executor
        self._queues: dict[Key, list[tuple[Query, asyncio.Future[Result]]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()  # the event loop holds only weak references

    def submit(self, key: Key, query: Query) -> asyncio.Future[Result]:
        loop = asyncio.get_running_loop()
        if key not in self._queues:
            self._queues[key] = []
            task = loop.create_task(self._drain_queue(key))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        future: asyncio.Future[Result] = loop.create_future()
        self._queues[key].append((query, future))
        return future

    async def _drain_queue(self, key: Key) -> None:
        loop = asyncio.get_running_loop()
        queue = self._queues[key]
        max_batch_size = self._get_max_batch_size(key)
        while batch := queue[:max_batch_size]:
            del queue[:max_batch_size]
            queries = [query for query, _ in batch]
            try:
                results = await loop.run_in_executor(self._executor, self._run_batch, key, queries)
            except Exception as error:  # delivered to every request of the batch
                results = [error] * len(batch)
            for (_, future), result in zip(batch, results, strict=True):
                if future.cancelled():
                    continue
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)
        del self._queues[key]
