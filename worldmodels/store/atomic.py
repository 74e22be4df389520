"""Writes that leave the old file or the new one, and locks that admit one writer."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from worldmodels.errors import WorldModelsError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a full disk or a read-only folder as the user's problem."""
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error).partition("\n")[0]
        raise WorldModelsError(
            f"Cannot write {path}: {reason}. What was saved before is intact; "
            "fix that and repeat the command."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path to fill, which then takes the place of `path`. One writer at a time."""
    path = path.resolve()  # write through a symbolic link, not over it
    temporary = path.with_name(f".{path.name}.tmp")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.replace(path)
            _sync_folder(path.parent)
        finally:
            with suppress(OSError):
                temporary.unlink()


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(data)


@contextmanager
def locked(lock_file: Path, subject: Path) -> Iterator[None]:
    """Hold a lock that the system frees when this process ends, however it ends."""
    lock = filelock.FileLock(lock_file, blocking=False)
    with writing(subject):
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise WorldModelsError(
                f"{subject} is in use by another command. Wait for it, or choose another path."
            ) from None
    try:
        yield
    finally:
        lock.release()


def _sync_folder(folder: Path) -> None:
    # Windows and some network file systems cannot sync a folder.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
