"""Which "module:name" code may be run.

A run folder may come from anyone. So what it names is imported only if this user has named the same
code with the same arguments before.
"""

import importlib
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from worldmodels import seeding
from worldmodels.errors import WorldModelsError

_granted: set[Path] = set()  # for a user whose cache cannot be written
MAIN = "__main__:"  # what a notebook or a script defines, which no other process can import
_named: ContextVar[Collection[str]] = ContextVar("named", default=())


class Code(NamedTuple):
    name: str
    kwargs: Mapping[str, Any]

    @property
    def mark(self) -> Path:
        return cache_folder() / "trusted" / seeding.fingerprint(*self)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "worldmodels"


def is_granted(code: Code) -> bool:
    return code.name in _named.get() or code.mark in _granted or code.mark.exists()


def grant(code: Code) -> None:
    if ":" in code.name:
        _granted.add(code.mark)
        with suppress(OSError):
            code.mark.parent.mkdir(parents=True, exist_ok=True)
            code.mark.touch()


def require(code: Code, origin: object, key: str) -> None:
    if ":" in code.name and not is_granted(code):
        raise WorldModelsError(
            f"{origin} asks to run the code {code.name!r}. If you trust it and its arguments, "
            f"name it yourself once, with --set {key}=NAME."
        )


def require_kinds(description: Any, origin: object) -> None:
    """For every network in a stored file's description."""
    if not isinstance(description, Mapping):
        return
    code = Code(str(description.get("kind", "")), description.get("kind_kwargs", {}))
    if ":" in code.name and not is_granted(code):
        raise WorldModelsError(
            f"{origin} asks to run the code {code.name!r}. If you trust it and its arguments, "
            "name it yourself: once with --set SECTION.kind=NAME, or in Python with trust=NAME."
        )
    for key, part in description.items():
        if key not in ("kind_kwargs", "env_kwargs", "loss_term_kwargs"):
            require_kinds(part, origin)


@contextmanager
def naming(names: Collection[str]) -> Iterator[None]:
    """The user vouches for this code meanwhile."""
    token = _named.set(names)
    try:
        yield
    finally:
        _named.reset(token)


def name_of(value: object) -> object:
    """A class or a function as its "module:name". Anything else stays as it is."""
    if not callable(value):
        return value
    module = getattr(value, "__module__", "")
    name = getattr(value, "__qualname__", "")
    if getattr(sys.modules.get(module), name, None) is not value:
        raise ValueError(
            "must be a class or a function from the top level of a module or a notebook, in its "
            "newest definition, since a run stores only its name"
        )
    return f"{module}:{name}"


def find(name: str) -> Any:
    """What "module:name" stands for. The caller has checked that it is trusted."""
    module, _, attribute = name.rpartition(":")
    if name.startswith(MAIN) and not hasattr(sys.modules[module], attribute):
        raise LookupError(
            f"a notebook or a script defined it. Define or import {attribute} there again, and "
            "pass workers=1"
        )
    return getattr(import_named(module), attribute)


def import_named(module: str) -> ModuleType:
    """It may be a file in the working directory."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    return importlib.import_module(module)
