"""Reads ahead in a thread, so that training does not wait for the disk."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")

# Items are handed over in groups, since each hand-over wakes a thread.
GROUP = 4


@contextmanager
def prefetched(items: Iterator[Item], groups: int) -> Iterator[Iterator[Item]]:
    """The same items and errors in the same order, with up to `groups` groups held ready."""
    reader = ThreadPoolExecutor(1, "prefetch")

    def read() -> list[Item]:
        return list(islice(items, GROUP))

    def ready() -> Iterator[Item]:
        coming = deque(reader.submit(read) for _ in range(groups))
        while group := coming.popleft().result():
            coming.append(reader.submit(read))
            yield from group

    try:
        yield ready()
    finally:
        reader.shutdown(cancel_futures=True)
