"""A `map` that computes results in background threads before they are consumed."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

DEFAULT_THREAD_COUNT = min(os.process_cpu_count() or 1, 8)


def prefetch_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int = DEFAULT_THREAD_COUNT
) -> Iterator[Result]:
    """Applies `function` to `items` in a thread pool and yields the results in order.

    >>> list(prefetch_map(abs, [-1, 2, -3]))
    [1, 2, 3]

    Args:
        function: The function to apply. It must be thread-safe.
        items: The arguments. They are read lazily, in the caller's thread.
        thread_count: The maximum number of results that are computed ahead of the consumer.

    Raises:
        Exception: Any exception from `function`, when its result is reached.
    """
    pool = ThreadPoolExecutor(thread_count, thread_name_prefix="tfrobust")
    pending: collections.deque[Future[Result]] = collections.deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # The garbage collector may close an abandoned generator from a worker thread, which cannot join itself.
        pool.shutdown(wait=False, cancel_futures=True)
