"""Worker processes on this machine."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import loky
import psutil

from worldmodels.workers.jobs import Holder, Pending, Shared, guarded, keep_freed_memory

_ONE_THREAD = {
    f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS", "OPENCV_FOR")
}
_holder = Holder()


class _NotHeld(Exception):
    pass


class LocalPool:
    """A job cannot choose its process. So the first jobs carry what is shared, and a later one
    that meets a process without it is sent again, with it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._executor: Any = None
        self._key, self._sent = "", 0

    def submit(self, function: Callable[..., Any], shared: Shared[Any], job: Any) -> Pending:
        if self._executor is None:
            self._executor = loky.ProcessPoolExecutor(
                self.size, initializer=_start_worker, initargs=(os.getpid(),), env=_ONE_THREAD
            )
        self._key, self._sent = shared.key, self._sent + 1 if shared.key == self._key else 1
        cargo = shared if self._sent <= self.size else shared.key
        future = self._executor.submit(_work, function, cargo, job)

        def wait() -> Any:
            try:
                return future.result()
            except _NotHeld:
                self._sent = 0  # the process that lacks it may not be the one that takes this job
                return self._executor.submit(_work, function, shared, job).result()

        return wait

    def close(self) -> None:
        if self._executor is not None:
            # loky does not wait for this thread, which frees the queue's semaphores as it ends. If
            # Python exits in the middle of that, it warns of a leak.
            feeder = getattr(getattr(self._executor, "_call_queue", None), "_thread", None)
            self._executor.shutdown(wait=True, kill_workers=True)
            if feeder is not None:
                feeder.join(1)
            self._executor, self._key = None, ""


def _work(function: Callable[..., Any], shared: Shared[Any] | str, job: Any) -> Any:
    if isinstance(shared, Shared):
        _holder.of(shared)
    elif shared != _holder.key:
        raise _NotHeld
    return guarded(function, _holder.value, job)


def _start_worker(parent: int) -> None:
    # Ctrl-C reaches the whole process group, and the parent decides what happens.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)  # stdout is for results, whatever an environment prints
    keep_freed_memory()
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()


def _die_with(parent: int) -> None:
    with suppress(psutil.Error):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.25)
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(1)
