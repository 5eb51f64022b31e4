"""The loader's only concurrency. The steps themselves start no threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def ordered_map(
    function: Callable[[_Item], _Result], items: Iterable[_Item], *, max_in_flight: int
) -> Iterator[tuple[_Item, Future[_Result]]]:
    """Run `function` on threads, and yield each item with its future, in the items' order.

    Up to `max_in_flight` items are started ahead, the one just yielded included. `items` is read
    on the caller's thread, and is asked again after every result even if it had run dry. It can
    therefore be a queue that refills, and the threads then stay busy across the gaps.
    """
    source = iter(items)
    in_flight: deque[tuple[_Item, Future[_Result]]] = deque()
    with ThreadPoolExecutor(max_in_flight, "raypipe") as threads:
        while True:
            for item in islice(source, max_in_flight - len(in_flight)):
                in_flight.append((item, threads.submit(function, item)))
            if not in_flight:
                return
            yield in_flight.popleft()
