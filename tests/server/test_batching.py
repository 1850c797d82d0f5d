import asyncio
from concurrent.futures import ThreadPoolExecutor

from streamhash.server.batching import Batcher


def submit_all(run_batch, keyed_queries):
    async def gather_results():
        with ThreadPoolExecutor(1) as pool:
            batcher = Batcher(run_batch, lambda key: 3, pool)
            futures = [batcher.submit(key, query) for key, query in keyed_queries]
            return await asyncio.gather(*futures, return_exceptions=True)

    return asyncio.run(gather_results())


def test_queries_are_batched_by_key_up_to_the_maximum_size():
    batches = []

    def run_batch(key, queries):
        batches.append((key, queries))
        return [query * 10 for query in queries]

    results = submit_all(run_batch, zip("aabaa", range(5), strict=True))

    assert results == [0, 10, 20, 30, 40]
    assert sorted(batches) == [("a", [0, 1, 3]), ("a", [4]), ("b", [2])]


def test_failed_batch_does_not_stop_the_next_one():
    error = ValueError()

    def run_batch(key, queries):
        if 0 in queries:
            raise error
        return queries

    assert submit_all(run_batch, [("a", query) for query in range(4)]) == [error, error, error, 3]
