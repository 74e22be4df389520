import threading
from itertools import count

import pytest

from worldmodels.store.prefetch import GROUP, prefetched


@pytest.mark.parametrize("length", [0, 1, GROUP, 5 * GROUP + 1])
def test_the_same_items_in_order(length):
    with prefetched(iter(range(length)), 2) as items:
        assert list(items) == list(range(length))


def test_reading_ahead_is_bounded_and_ends_with_the_block():
    source = count()
    with prefetched(source, 3) as items:
        assert next(items) == 0
    assert GROUP <= next(source) <= 4 * GROUP
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("prefetch")]


def test_an_error_reaches_the_consumer():
    with prefetched((1 / n for n in (1, 0)), 2) as items, pytest.raises(ZeroDivisionError):
        list(items)
