"""The rollout callback that writes a recording."""

from typing import Any, Self

import numpy as np

from worldmodels.episode import Ending, Episode
from worldmodels.store.recording import PathLike
from worldmodels.store.writer import EpisodeWriter, cast
from worldmodels.task import ActionSpace


class StoreTransitions:
    """Adds episodes to a recording. Each is safe on disk as soon as it ends.

        with StoreTransitions("rollouts.h5", env) as store:
            state, _ = env.reset(seed=0)
            store.on_episode_start(seed=0)
            ...
            store.on_step(state, action, reward, next_state, terminated, truncated)

    `env` is optional: it lets the file name its environment and spaces. States are stored as they
    are given; a `state_dtype` that would change them is refused.
    """

    def __init__(
        self,
        path: PathLike,
        env: Any = None,
        *,
        chunk_size: int | None = None,
        state_dtype: Any = None,
    ) -> None:
        meta = {"env": _describe(env)}
        self._writer = EpisodeWriter(path, meta, chunk_size=chunk_size, state_dtype=state_dtype)
        space = meta["env"].get("action_space")
        self._continuous = space is not None and space["kind"] == "box"
        self._steps: list[tuple[np.ndarray, np.ndarray, float]] = []
        self._final: np.ndarray | None = None
        self._seed = -1

    def __len__(self) -> int:
        """Episodes saved, earlier ones included."""
        return len(self._writer)

    def on_episode_start(self, seed: int | None = None) -> None:
        """Optional: notes the seed, and saves an unfinished episode as cut short."""
        self._end(Ending.CUT_SHORT)
        self._seed = -1 if seed is None else int(seed)

    def on_step(
        self,
        state: Any,
        action: Any,
        reward: float,
        next_state: Any = None,
        terminated: bool = False,
        truncated: bool = False,
    ) -> None:
        """`state` was seen, `action` was taken, and the rest followed."""
        state, action = np.array(state, ndmin=1), np.array(action).reshape(-1)
        if self._writer.header is None:
            # The first action's own type may be too narrow for later ones.
            floats = action.dtype.kind == "f" or self._continuous
            action = cast(action, np.dtype(np.float64 if floats else np.int64), "actions")
        # Checked now, so that one bad step cannot take its episode with it.
        header = self._writer.expect(state, action)
        state = cast(state, header.state_dtype, "states")
        action = cast(action, header.action_dtype, "actions")
        final = None if next_state is None else np.array(next_state, ndmin=1)
        if final is not None:
            self._writer.expect(final, action)
            final = cast(final, header.state_dtype, "states")
        self._steps.append((state, action, float(reward)))
        self._final = final
        if (ending := Ending.of(terminated, truncated)) is not None:
            self._end(ending)

    def _end(self, ending: Ending) -> None:
        if self._steps:
            states, actions, rewards = (np.array(rows) for rows in zip(*self._steps, strict=True))
            self._writer.add([Episode(states, actions, rewards, ending, self._final, self._seed)])
        self._steps, self._seed = [], -1

    def close(self) -> None:
        """Save an unfinished episode as cut short, and join everything into the file."""
        with self._writer:
            self._end(Ending.CUT_SHORT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _describe(env: Any) -> dict[str, Any]:
    if env is None:
        return {}
    known = {
        "action_space": ActionSpace.of(env.action_space).model_dump(mode="json"),
        "observation_space": " ".join(str(env.observation_space).split())[:500],
    }
    return known if getattr(env, "spec", None) is None else {**known, "env_id": env.spec.id}
