"""Which "module:name" code may be run.

A run folder may come from anyone. So what it names is imported only if this user has named the same
code with the same arguments before.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from worldmodels import seeding
from worldmodels.errors import WorldModelsError

_granted: set[Path] = set()  # for a user whose cache cannot be written


class Code(NamedTuple):
    name: str
    kwargs: Mapping[str, Any]

    @property
    def mark(self) -> Path:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        return cache / "worldmodels" / "trusted" / seeding.fingerprint(*self)


def is_granted(code: Code) -> bool:
    return code.mark in _granted or code.mark.exists()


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
