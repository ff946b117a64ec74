"""Working ahead of a consumer, in order and in bounded memory."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Threads:
    """`steps` counts the items done, and `busy_seconds` is the mean time that a thread has worked."""

    def __init__(self, count: int, name: str) -> None:
        self.count, self.steps, self.busy_seconds = count, 0, 0.0
        self._executor = ThreadPoolExecutor(count, name)

    def map_ahead(
        self, work: Callable[[Item], Result], items: Iterable[Item]
    ) -> Generator[Result, None, None]:
        """Like `map`, with two items a thread under way. Closing it waits until none is."""
        under_way: deque[Future[Result]] = deque()
        try:
            for item in items:
                under_way.append(self._executor.submit(self._timed, work, item))
                if len(under_way) > 2 * self.count:
                    yield under_way.popleft().result()
            while under_way:
                yield under_way.popleft().result()
        finally:
            wait([future for future in under_way if not future.cancel()])

    def _timed(self, work: Callable[[Item], Result], item: Item) -> Result:
        began = time.perf_counter()
        result = work(item)
        seconds = (time.perf_counter() - began) / self.count
        self.steps, self.busy_seconds = self.steps + 1, self.busy_seconds + seconds
        return result


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
