"""A network's arrays with their description, as they go between models, workers and files."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from worldmodels.episode import digest
from worldmodels.errors import WorldModelsError
from worldmodels.seeding import fingerprint


@dataclass(frozen=True)
class Weights:
    kind: str
    arrays: dict[str, np.ndarray]
    meta: dict[str, Any]
    origin: str = ""  # the file, for messages

    @cached_property
    def identity(self) -> str:
        """A hash of the arrays alone, by which other files name these weights."""
        return f"{digest(self.arrays[name] for name in sorted(self.arrays)):016x}"

    @property
    def key(self) -> str:
        """As `identity`, but of the description too."""
        return fingerprint(self.identity, self.meta)

    def under(self, prefix: str) -> dict[str, np.ndarray]:
        """The arrays named `prefix.*`, without the prefix."""
        start = f"{prefix}."
        return {k.removeprefix(start): v for k, v in self.arrays.items() if k.startswith(start)}


def prefixed(prefix: str, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def check_pair(user: str, wanted: str | None, found: Weights, remedy: str) -> None:
    """`wanted` is None for a classic file, which names no partner."""
    if wanted is not None and wanted != found.identity:
        name = "VAE" if found.kind == "vae" else found.kind
        raise WorldModelsError(
            f"{user} was made with another {name} ({wanted}) than {found.origin} "
            f"({found.identity}). Run `{remedy}` again."
        )
