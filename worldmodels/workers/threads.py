"""How many threads torch uses.

Rounding depends on the count, and an episode magnifies it. So play, dreams and conversion always
use one, and get their speed from worker processes.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """0 leaves the count as it is."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
