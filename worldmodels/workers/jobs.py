"""What a map, its pools and its workers agree on."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from worldmodels.errors import WorldModelsError

Value = TypeVar("Value")
Listener = Callable[[Any], None]

_listener: ContextVar[Listener] = ContextVar("listener", default=lambda _: None)


class Pending(NamedTuple):
    is_done: Callable[[], bool]
    wait: Callable[[], Any]  # for the job's result


@dataclass(frozen=True)
class Shared(Generic[Value]):
    """What many jobs need, such as a network. A worker gets it and builds it once for each key."""

    key: str
    build: Callable[[], Value]


class Pool(Protocol):
    @property
    def size(self) -> int: ...

    def submit(self, function: Callable[..., Any], shared: Shared[Any], job: Any) -> Pending: ...

    def notes(self) -> list[Any]:
        """What its jobs have told since the last call."""

    def close(self) -> None: ...


class Holder:
    """Keeps the latest shared value."""

    def __init__(self) -> None:
        self.key: str | None = None
        self.value: Any = None

    def of(self, shared: Shared[Value]) -> Value:
        if shared.key != self.key:
            self.value, self.key = guarded(shared.build), shared.key
        return self.value


def guarded(function: Callable[..., Value], *arguments: Any) -> Value:
    try:
        return function(*arguments)
    except WorldModelsError:
        raise
    except Exception as error:
        raise WorldModelsError(
            f"A worker raised {type(error).__name__}: {error}\nAdd --debug to see where."
        ) from error


def tell(note: Any) -> None:
    """In a long job: send plain data, such as its progress, to whoever waits for it."""
    _listener.get()(note)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def supervise(**supervisor: str | int) -> None:
    """In a worker: tell the simulators' watchdog whom to report to. See `envs/guard.py`."""
    os.environ["WORLDMODELS_SUPERVISOR"] = json.dumps(supervisor)
