"""One ordered map over local processes."""

import ctypes
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future
from contextlib import suppress
from typing import Any, Self, TypeVar

import loky
import psutil

from worldmodels.errors import WorldModelsError
from worldmodels.progress import log

Job = TypeVar("Job")
Result = TypeVar("Result")

ATTEMPTS = 3
MAX_DEFAULT_WORKERS = 8  # each holds its own copy of torch
_ONE_THREAD = {
    f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS", "OPENCV_FOR")
}


class Workers:
    """Processes start on first use. With a count of 1, jobs run in this process."""

    def __init__(self, count: int | None = None) -> None:
        if count is not None and count < 1:
            raise WorldModelsError(f"workers must be at least 1, not {count}.")
        self.count = count or min(loky.cpu_count(), MAX_DEFAULT_WORKERS)
        self._pool: Any = None

    def map(self, function: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        """Results in the jobs' order. Jobs must be repeatable: those of a dead worker run again."""
        if self.count == 1:
            yield from (_guarded(function, job) for job in jobs)
            return
        waiting = iter(jobs)
        running: deque[tuple[Job, Future[Result] | None]] = deque()
        deaths = 0
        while True:
            try:
                # A short queue bounds the finished results that wait in memory.
                while len(running) < 2 * self.count and (job := next(waiting, None)) is not None:
                    running.append((job, None))
                for index, (job, future) in enumerate(list(running)):
                    running[index] = job, future or self._submit(function, job)
                if not running:
                    return
                first = running[0][1]
                assert first is not None
                result = first.result()
            except BrokenExecutor as error:
                self.close()
                if (deaths := deaths + 1) == ATTEMPTS:
                    raise WorldModelsError(
                        f"A worker process died {ATTEMPTS} times on the same job. It may be out "
                        "of memory, or the environment crashes: try --workers 1 --debug."
                    ) from error
                log.warning("A worker process died. Its work is being repeated.")
                running = deque((job, None) for job, _ in running)
                continue
            running.popleft()
            deaths = 0
            yield result

    def _submit(self, function: Callable[[Job], Result], job: Job) -> "Future[Result]":
        if self._pool is None:
            self._pool = loky.ProcessPoolExecutor(
                self.count, initializer=_start_worker, initargs=(os.getpid(),), env=_ONE_THREAD
            )
        return self._pool.submit(_guarded, function, job)

    def close(self) -> None:
        """End the workers and whatever they started."""
        if self._pool is not None:
            self._pool.shutdown(wait=True, kill_workers=True)
            self._pool = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def keep_freed_memory() -> None:
    """Stop glibc from handing each large tensor back to the system, only to fault it in again."""
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            trim_threshold, mmap_threshold = -1, -3
            ctypes.CDLL(None).mallopt(trim_threshold, 128 << 20)
            ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def _guarded(function: Callable[[Job], Result], job: Job) -> Result:
    try:
        return function(job)
    except WorldModelsError:
        raise
    except Exception as error:
        raise WorldModelsError(
            f"A worker raised {type(error).__name__}: {error}\nAdd --debug to see where."
        ) from error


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
