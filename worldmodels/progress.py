"""Logs and progress bars, on stderr."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

log = logging.getLogger("worldmodels")


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


@contextmanager
def reporting(quiet: bool) -> Iterator[None]:
    """Show progress for the duration; only warnings if `quiet`."""
    handler, level = _AboveBars(), log.level
    if not log.hasHandlers():
        log.addHandler(handler)
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


@contextmanager
def hushed() -> Iterator[None]:
    """Only warnings meanwhile, and no new bars. One that is showing goes on."""
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        yield
    finally:
        log.setLevel(level)


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Each message meanwhile begins with the `name` of the run that it is about."""

    def named(record: logging.LogRecord) -> bool:
        record.msg = f"{name}: {record.msg}"
        return True

    log.addFilter(named)
    try:
        yield
    finally:
        log.removeFilter(named)


def bar(label: str, total: int, unit: str, done: int = 0) -> tqdm:
    """A bar with the time remaining. In a log file it is written rarely."""
    live = sys.stderr.isatty()
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        unit=f" {unit}",
        leave=False,
        dynamic_ncols=True,
        mininterval=0.2 if live else 30,
        maxinterval=60,
        delay=0 if live else 30,
        disable=not log.isEnabledFor(logging.INFO),
    )
