"""Worker processes on this machine."""

import json
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import gettempdir
from typing import Any
from uuid import uuid4

import loky
import psutil
from tqdm import tqdm

from worldmodels.errors import WorldModelsError
from worldmodels.workers.allocator import keep_freed_memory
from worldmodels.workers.jobs import (
    Holder,
    Pending,
    Shared,
    guarded,
    listening,
    supervise,
)

_ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
}
# loky restarts a worker that has grown by so many bytes. A batch of seeds passes its own 300 MB.
_LEAK_LIMIT = {"LOKY_MAX_MEMORY_LEAK_SIZE": "3e9"}
_holder = Holder()


class _NotHeld(Exception):
    pass


class LocalPool:
    """A job cannot choose its process. So the first jobs carry what is shared, and a later one
    that meets a process without it is sent again, with it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._executor: Any = None
        self._key: str | None = None
        self._sent = 0
        # Written only by a watchdog, as it kills a worker whose environment hangs.
        self._reason = Path(gettempdir(), f"worldmodels-hang-{uuid4().hex}")
        self._notes = Path(gettempdir(), f"worldmodels-notes-{uuid4().hex}")  # a line for each
        self._notes_read = 0  # bytes

    def submit(self, function: Callable[..., Any], shared: Shared[Any], job: Any) -> Pending:
        if self._executor is None:
            self._executor = loky.ProcessPoolExecutor(
                self.size,
                initializer=_start_worker,
                initargs=(os.getpid(), str(self._reason)),
                env=_ONE_THREAD | _LEAK_LIMIT,
            )
        self._sent = self._sent + 1 if shared.key == self._key else 1
        self._key = shared.key
        cargo = shared if self._sent <= self.size else shared.key
        with self._reporting_hangs():
            future = self._executor.submit(_work, self._notes, function, cargo, job)

        def wait() -> Any:
            with self._reporting_hangs():
                try:
                    return future.result()
                except _NotHeld:
                    # The process that lacks it may not be the one that takes this job.
                    self._sent = 0
                    return self._executor.submit(_work, self._notes, function, shared, job).result()

        return Pending(future.done, wait)

    def notes(self) -> list[Any]:
        if not self._notes.exists():
            return []
        with self._notes.open("rb") as file:
            file.seek(self._notes_read)
            lines = [line for line in file if line.endswith(b"\n")]
        self._notes_read += sum(map(len, lines))
        return list(map(json.loads, lines))

    @contextmanager
    def _reporting_hangs(self) -> Iterator[None]:
        """A hang is not tried again, as other deaths are: each try would take as long."""
        try:
            yield
        except BrokenExecutor as error:
            if not self._reason.exists():
                raise
            reason = self._reason.read_text("utf-8")
            self.close()
            raise WorldModelsError(reason) from error

    def close(self) -> None:
        if self._executor is not None:
            # loky does not wait for this thread, which frees the queue's semaphores as it ends. If
            # Python exits in the middle of that, it warns of a leak.
            feeder = getattr(getattr(self._executor, "_call_queue", None), "_thread", None)
            self._executor.shutdown(wait=True, kill_workers=True)
            if feeder is not None:
                feeder.join(1)
            self._executor = None
            self._key = None
            self._reason.unlink(missing_ok=True)
            self._notes.unlink(missing_ok=True)
            self._notes_read = 0


def _work(notes: Path, function: Callable[..., Any], shared: Shared[Any] | str, job: Any) -> Any:
    if isinstance(shared, Shared):
        _holder.of(shared)
    elif shared != _holder.key:
        raise _NotHeld
    with listening(partial(_add_note, notes)):
        return guarded(function, _holder.value, job)


def _add_note(notes: Path, note: Any) -> None:
    with suppress(OSError), notes.open("a") as file:
        file.write(f"{json.dumps(note)}\n")


def _start_worker(parent: int, reason: str) -> None:
    # Ctrl-C reaches the whole process group, and the parent decides what happens.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)  # stdout is for results, whatever an environment prints
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed worker would leak
    keep_freed_memory()
    # The thread ends an orphan, and the watchdog one whose simulator leaves no thread a turn.
    supervise(parent=parent, file=reason)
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
