"""A process that watches another one's simulators. `guard.py` starts it, as a script.

A thread could not do this: native code that is stuck may hold the GIL for ever.

It ends a call of an environment that takes too long, a worker whose parent has died, and whatever
the simulators started if their own process is killed.
"""

import json
import mmap
import os
import signal
import struct
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

# The two processes share memory. It holds the call under way: its number (0 between calls), its
# limit in seconds, its step, and JSON with `when` and the `supervisor`.
CALL = struct.Struct("qdq2000s")
NUMBER = struct.Struct("q")
OVERDUE = CALL.size  # where the watchdog writes the number of a call that has taken too long
SIZE = CALL.size + NUMBER.size
# Asks the call to raise. By default it is ignored, so it is safe to send. Windows has none.
ALARM = getattr(signal, "SIGURG", None)
TICK = 0.25
GRACE = 3.0  # seconds from the alarm to the kill
SCAN_SHARE = 0.005  # of a core, for listing processes


def hang_message(when: str, limit: float) -> str:
    return (
        f"The environment did not answer for {limit:g} seconds {when}. If it needs longer, raise "
        "general.step_timeout; 0 is no limit."
    )


def main(host_id: int, parent_id: int, spared: set[int]) -> None:
    """The host holds the simulators. If it is a worker, it must not outlive its parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    shared = mmap.mmap(sys.stdin.fileno(), SIZE)
    host = psutil.Process(host_id)
    family = _Family(host, spared | {os.getpid(), os.getppid()})
    # One that is gone may raise this at any look.
    with suppress(psutil.NoSuchProcess):
        _watch(shared, host, psutil.Process(parent_id or host_id), family)
    family.kill()


def _watch(
    shared: mmap.mmap, host: psutil.Process, parent: psutil.Process, family: "_Family"
) -> None:
    """Returns when the host or its parent is dead, or a call is past saving."""
    watched = 0
    waited = 0.0
    while all(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in (host, parent)):
        family.update_if_due()
        time.sleep(TICK)
        number, limit, step, context = CALL.unpack_from(shared)
        if number != watched or number == 0:
            watched = number
            waited = 0.0
        elif limit and host.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            # Ticks are counted, not the clock, which may run on while the machine sleeps.
            waited += TICK
            if waited >= limit + GRACE:
                about = json.loads(context.rstrip(b"\0"))
                when = about["when"].format(step=step)
                with suppress(OSError):  # it must end even if nobody can be told
                    _report(hang_message(when, limit), about["supervisor"])
                return
            if waited >= limit and ALARM is not None:
                NUMBER.pack_into(shared, OVERDUE, number)
                host.send_signal(ALARM)


class _Family:
    """The host and what it has started. Once it is dead, its children cannot be looked up."""

    def __init__(self, host: psutil.Process, spared: set[int]) -> None:
        self._host = host
        self._spared = spared
        self._children: list[psutil.Process] = []
        self._due = 0.0

    def update_if_due(self) -> None:
        if time.monotonic() >= self._due:
            before = time.process_time()
            self._update()
            self._due = time.monotonic() + (time.process_time() - before) / SCAN_SHARE

    def _update(self) -> None:
        children = {child for child in self._children if child.is_running()}
        with suppress(psutil.Error):
            for child in self._host.children():
                if child.pid not in self._spared:
                    children.update([child, *child.children(recursive=True)])
        self._children = list(children)

    def kill(self) -> None:
        self._update()
        # The host goes first, or it might report its children's death as the cause.
        for process in self._host, *self._children:
            with suppress(psutil.Error):
                process.kill()


def _report(message: str, supervisor: dict[str, Any]) -> None:
    """Say why the host is about to be killed, to whoever waits for it."""
    if "file" in supervisor:
        # The first of several workers gives the reason.
        with (
            suppress(FileExistsError),
            Path(supervisor["file"]).open("x", encoding="utf-8") as file,
        ):
            file.write(message)
        return
    print(f"\nError: {message}", file=sys.stderr, flush=True)
    if "scheduler" in supervisor:
        import distributed

        with distributed.Client(supervisor["scheduler"]) as client:
            client.log_event(supervisor["topic"], message)


if __name__ == "__main__":
    host_id, parent_id, *spared = map(int, sys.argv[1:])
    with suppress(psutil.NoSuchProcess):
        main(host_id, parent_id, set(spared))
