"""The two ends of a named pipe that carries episodes."""

import os
import queue
import select
import stat
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from worldmodels.episode import Episode
from worldmodels.errors import WorldModelsError
from worldmodels.progress import log
from worldmodels.store.atomic import writing
from worldmodels.store.wire import Decoder, Goodbye, encode

POLL_SECONDS = 0.05
LAST_CALL_SECONDS = 2.0  # for a frame that is on its way when the reader closes
WAITING_BYTES = 64 << 20  # with more than this unread, producers are made to wait
CAN_LOCK_PIPES = sys.platform == "linux"  # macOS refuses


def _make(path: Path) -> None:
    if not hasattr(os, "mkfifo"):
        raise WorldModelsError("Named pipes need Linux or macOS.")
    try:
        with suppress(FileExistsError):
            os.mkfifo(path, 0o600)
        if not stat.S_ISFIFO(path.stat().st_mode):
            raise WorldModelsError(f"{path} is not a named pipe. It is unchanged; name a new path.")
    except OSError as error:
        raise WorldModelsError(f"Cannot make the pipe {path}: {error.strerror}.") from error


def _open_lock(path: Path, pipe: int) -> int:
    """The descriptor of what producers lock to take turns: the pipe, or a file beside it."""
    if CAN_LOCK_PIPES:
        return os.dup(pipe)
    beside = Path(f"{path.resolve()}.lock")
    with writing(beside):
        return os.open(beside, os.O_RDWR | os.O_CREAT, 0o600)


def _lock(descriptor: int, how: str) -> bool:
    import fcntl

    flags = {"wait": fcntl.LOCK_EX, "try": fcntl.LOCK_EX | fcntl.LOCK_NB, "release": fcntl.LOCK_UN}
    try:
        fcntl.flock(descriptor, flags[how])
    except BlockingIOError:
        return False
    return True


class PipeWriter:
    def __init__(self, path: Path) -> None:
        _make(path)
        log.info(f"Waiting for a reader of {path}")
        self._descriptor = os.open(path, os.O_WRONLY)
        self._turn = _open_lock(path, self._descriptor)
        self.sent = 0

    def send(self, episode: Episode | Goodbye) -> bool:
        """False if the reader has gone."""
        rest = memoryview(encode(episode))
        _lock(self._turn, "wait")
        try:
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
        except BrokenPipeError:
            return False
        finally:
            _lock(self._turn, "release")
        self.sent += isinstance(episode, Episode)
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.send(Goodbye())
        os.close(self._descriptor)
        os.close(self._turn)


class PipeReader:
    """Reads in a thread, so that producers need not wait for training. Faults become warnings."""

    def __init__(self, path: Path) -> None:
        _make(path)
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._turn = _open_lock(path, self._descriptor)
        self._episodes: queue.SimpleQueue[Episode] = queue.SimpleQueue()
        self._decoder = Decoder()
        self._closing = threading.Event()
        self._read = self._taken = 0  # bytes of states
        self._owed_goodbye = False
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    def take(self, count: int, wait: float = 0.0) -> list[Episode]:
        """Up to `count` episodes, after waiting up to so many seconds for the first."""
        episodes: list[Episode] = []
        with suppress(queue.Empty):
            while len(episodes) < count:
                episodes.append(self._episodes.get(timeout=0 if episodes else wait))
                self._taken += episodes[-1].states.nbytes
        return episodes

    def close(self) -> list[Episode]:
        """Returns every episode that was sent whole and has not been taken."""
        self._closing.set()
        self._thread.join()
        deadline = time.monotonic() + LAST_CALL_SECONDS
        while not _lock(self._turn, "try") and time.monotonic() < deadline:
            self._read_once(0.001)
        while self._read_once(0) and time.monotonic() < deadline + LAST_CALL_SECONDS:
            pass
        os.close(self._descriptor)
        os.close(self._turn)
        self._feed(b"", ended=True)
        return self.take(self._episodes.qsize())

    def _listen(self) -> None:
        while not self._closing.is_set():
            if self._read - self._taken > WAITING_BYTES or not self._read_once(POLL_SECONDS):
                self._closing.wait(POLL_SECONDS)

    def _read_once(self, seconds: float) -> bool:
        select.select([self._descriptor], [], [], seconds)
        try:
            data = os.read(self._descriptor, 1 << 20)
        except BlockingIOError:
            return False
        # Nothing at all means that no producer has the pipe open.
        self._feed(data, ended=not data)
        if not data and self._owed_goodbye:
            log.warning(f"A producer left {self.path} with no goodbye. It may connect again.")
            self._owed_goodbye = False
        return bool(data)

    def _feed(self, data: bytes, *, ended: bool) -> None:
        for found in self._decoder.feed(data, ended=ended):
            self._owed_goodbye = not isinstance(found, Goodbye)
            if isinstance(found, str):
                log.warning(f"{self.path}: skipped {found}")
            elif isinstance(found, Episode):
                self._read += found.states.nbytes
                self._episodes.put(found)
