"""What a setting affects. A field declares it, as in `Annotated[int, INCIDENTAL]`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Incidental:
    """It does not change what an epoch, a generation or an episode computes."""


@dataclass(frozen=True)
class Shapes:
    """It is an argument of its section's network, so it cannot change once that exists."""

    stored_as: str = ""  # the argument's name, if that is not the key
    optional: bool = False  # at its default it is not stored


INCIDENTAL = Incidental()
