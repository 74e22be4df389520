"""Keeps exceptions out of h5py, which can swallow them.

h5py calls back into Python when it writes and when it frees an object. An exception there, such as
the one that Ctrl-C raises, may be dropped along with the write. So while a file is being built,
exceptions are put aside, and raised at the next point where our own code is running.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType


class _State(threading.local):
    deferring = False
    error: BaseException | None = None


_state = _State()


def defer(error: BaseException) -> None:
    """Keep the first error, unless a request to stop follows it."""
    if _state.error is None or not isinstance(error, Exception):
        _state.error = error


def raise_deferred() -> None:
    """Long loops call this, so that they stop promptly."""
    if _state.error is not None:
        raise _state.error


@contextmanager
def deferring() -> Iterator[None]:
    """Whatever is deferred in the block, or raised by a signal handler, is raised by its end."""
    nested = _state.deferring
    try:
        _state.deferring = True
        with ExitStack() as stack:
            # Python runs signal handlers in no other thread.
            if not nested and threading.current_thread() is threading.main_thread():
                for number in signal.valid_signals():
                    if callable(handler := signal.getsignal(number)):
                        stack.callback(signal.signal, number, handler)
                        signal.signal(number, partial(_handle, handler))
            yield
    finally:
        _state.deferring = nested
        try:
            raise_deferred()
        finally:
            _state.error = None


def _handle(handler: Callable[..., object], number: int, frame: FrameType | None) -> None:
    try:
        handler(number, frame)
    except BaseException as error:
        if not _state.deferring:
            raise
        defer(error)
