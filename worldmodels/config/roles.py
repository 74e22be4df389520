"""What a setting affects. A field declares it, as in `Annotated[int, INCIDENTAL]`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Incidental:
    """It does not change what an epoch, a generation or an episode computes."""


@dataclass(frozen=True)
class Shapes:
    """It is an argument of its section's network, so it cannot change once that exists."""

    stored_as: str = ""  # the argument's name, if that is not the key
    optional: bool = False  # at its default it is not stored


@dataclass(frozen=True)
class Ignored:
    """It has no effect when its section passes a test."""

    reason: str
    when: Callable[[Any], object]


INCIDENTAL = Incidental()
