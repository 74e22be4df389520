"""From the keys that are held to an action."""

from collections.abc import Mapping, Sequence, Set

import numpy as np

from worldmodels.envs import adapters
from worldmodels.errors import WorldModelsError
from worldmodels.task import ActionSpace

IDLE = "idle"
Table = Mapping[str, Sequence[float]]


class Keymap:
    """`table` gives the action of a key or of a chord such as "up+space", and of "idle"."""

    def __init__(self, space: ActionSpace, table: Table, env_id: str) -> None:
        self._space = space
        self._actions: dict[frozenset[str], np.ndarray] = {}
        for name, value in (table or _usual_keys(space, env_id)).items():
            action = np.array(value, np.float64)
            fits = len(action) == space.dim and np.array_equal(action, action.clip(*space.bounds))
            if not fits or not (space.continuous or np.array_equal(action, action.round())):
                raise WorldModelsError(f"play.keys.{name} = {value} is not one of the {space}.")
            chord = frozenset(part.strip() for part in name.lower().split("+")) - {IDLE}
            self._actions[chord] = action
        self.names = sorted(frozenset().union(*self._actions))

    def action(self, held: Set[str]) -> np.ndarray | None:
        """None if there is nothing to do: without "idle", the game waits for a key."""
        chords = [chord for chord in self._actions if chord <= held]
        if not chords:
            return None
        if self._space.kind == "discrete":
            return self._actions[max(chords, key=len)]
        # Steering and a pedal can be worked together, so each key adds its own change.
        rest = self._actions.get(frozenset(), _at_rest(self._space))
        changes = [self._actions[c] - rest for c in chords if not any(c < d for d in chords)]
        return (rest + np.sum(changes, 0)).clip(*self._space.bounds)


def _at_rest(space: ActionSpace) -> np.ndarray:
    return np.zeros(space.dim).clip(*space.bounds)


def _usual_keys(space: ActionSpace, env_id: str) -> Table:
    rest = _at_rest(space)
    low, high = space.bounds
    table = {IDLE: rest.tolist()}
    own = adapters.named(env_id).keys
    if own and all(len(action) == space.dim for action in own.values()):
        return {**table, **own}
    if space.kind == "discrete":
        return table | {str(digit): [low[0] + digit] for digit in range(min(space.choices[0], 10))}
    ends = np.where(np.isfinite([low, high]), [low, high], [rest - 1, rest + 1])
    pairs = [("left", "right"), ("down", "up"), "12", "34", "56", "78", "90"]
    for axis, pair in enumerate(pairs[: space.dim]):
        for name, end in zip(pair, ends[:, axis], strict=True):
            table[name] = np.where(np.arange(space.dim) == axis, end, rest).tolist()
    return table
