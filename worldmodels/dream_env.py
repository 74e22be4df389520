"""`worldmodels/Dream-v0`: a trained world model as a Gymnasium environment."""

import os
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

from worldmodels.agents.jobs import close_simulators
from worldmodels.config.arguments import checked
from worldmodels.dreams.model import checked_starts
from worldmodels.errors import WorldModelsError
from worldmodels.models.multi_view import MultiView
from worldmodels.plots.states import as_pictures
from worldmodels.runs.lookup import find_run
from worldmodels.runs.trained import TrainedRun
from worldmodels.task import ActionSpace
from worldmodels.views import unpack

OBSERVATIONS = ("latent", "latent+memory", "pixels")


class _Dreaming:
    """What one environment and a batch of them have in common."""

    @checked
    def __init__(
        self,
        run: str | os.PathLike[str] = "carracing",
        temperature: float | None = None,
        observation: str = "latent",
        start: Any = "opening",
        horizon: int | None = None,
        latest: bool = False,
        render_mode: str | None = None,
    ) -> None:
        if observation not in OBSERVATIONS:
            raise WorldModelsError(f"observation is one of {OBSERVATIONS}, not {observation!r}.")
        if horizon is not None and horizon < 1:
            raise WorldModelsError(f"horizon must be at least 1, not {horizon}.")
        if render_mode not in (None, "rgb_array"):
            raise WorldModelsError(f'render_mode is "rgb_array" or None, not {render_mode!r}.')
        try:
            self.model = model = TrainedRun(find_run(run), latest=latest)
            self.episodes = model.dream_episodes(temperature, start)
            self.horizon = horizon or model.usual_length
            fps = 1 / model.seconds_per_step
        finally:
            close_simulators()
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": fps}
        self.render_mode = render_mode
        self._observation = observation
        self.action_space = _gym_space(model.memory.codec.space)
        self.observation_space = _space_of(_first(self.reset(1, np.random.default_rng(0), None)))

    def observe(self) -> Any:
        if self._observation == "pixels":
            states, vae = self.model.decode(self.episodes.now.z), self.model.vae
            return unpack(vae.readings, states) if isinstance(vae, MultiView) else states
        seen = self.episodes.now.z if self._observation == "latent" else self.episodes.features()
        return seen.numpy().copy()

    def reset(self, count: int, rng: np.random.Generator, options: Any) -> Any:
        if not isinstance(options, Mapping | None) or set(options or ()) - {"state"}:
            raise WorldModelsError(f'The only reset option is "state", but got {options!r:.80}.')
        given = checked_starts(self.model.memory, options["state"], count) if options else None
        self.episodes.reset(count, rng, given)
        return self.observe()

    def pictures(self) -> Any:
        if self.render_mode is None:
            return None
        return np.array(as_pictures(self.model.decode(self.episodes.now.z), self.model.vae))


class DreamEnv(gym.Env):
    """One step is one decision of the agent. docs/dreams.md explains the keywords."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, **options: Any) -> None:
        self._dream = dream = _Dreaming(**options)
        self.metadata, self.render_mode = dream.metadata, dream.render_mode
        self.observation_space, self.action_space = dream.observation_space, dream.action_space
        self._steps = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        observation = _first(self._dream.reset(1, self.np_random, options))
        self._steps = 0
        return observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        (reward,), (ended,) = self._dream.episodes.step(action)
        self._steps += 1
        out_of_time = self._steps >= self._dream.horizon
        return _first(self._dream.observe()), float(reward), bool(ended), out_of_time, {}

    def render(self) -> Any:
        pictures = self._dream.pictures()
        return None if pictures is None else pictures[0]


class DreamVectorEnv(gym.vector.VectorEnv):
    """`num_envs` dreams as one batch. An episode that has ended resets on its next step."""

    def __init__(
        self, num_envs: int = 1, max_episode_steps: int | None = None, **options: Any
    ) -> None:
        if num_envs < 1:
            raise WorldModelsError(f"num_envs must be at least 1, not {num_envs}.")
        self._dream = dream = _Dreaming(**options)
        self._horizon = min(dream.horizon, max_episode_steps or dream.horizon)
        self.num_envs, self.render_mode = num_envs, dream.render_mode
        self.metadata = dream.metadata | {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
        self.single_observation_space = dream.observation_space
        self.single_action_space = dream.action_space
        self.observation_space = batch_space(dream.observation_space, num_envs)
        self.action_space = batch_space(dream.action_space, num_envs)
        self._steps: np.ndarray | None = None
        self._over = np.zeros(num_envs, bool)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict]:
        if isinstance(seed, list | tuple):  # the batch has one generator
            seed = int(np.random.SeedSequence(seed).generate_state(1)[0])
        super().reset(seed=seed)
        observations = self._dream.reset(self.num_envs, self.np_random, options)
        self._steps, self._over = np.zeros(self.num_envs, int), np.zeros(self.num_envs, bool)
        return observations, {}

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict]:
        if self._steps is None:
            raise gym.error.ResetNeeded("Call reset before step.")
        rewards, ended = self._dream.episodes.step(actions)
        self._steps += 1
        if self._over.any():
            self._dream.episodes.restart(self._over)
            rewards[self._over], ended[self._over], self._steps[self._over] = 0, False, 0
        out_of_time = self._steps >= self._horizon
        self._over = ended | out_of_time
        return self._dream.observe(), rewards, ended, out_of_time, {}

    def render(self) -> Any:
        pictures = self._dream.pictures()
        return None if pictures is None else tuple(pictures)


def _first(batch: Any) -> Any:
    return {name: x[0, ...] for name, x in batch.items()} if isinstance(batch, dict) else batch[0]


def _space_of(example: Any) -> gym.Space:
    if isinstance(example, dict):
        return gym.spaces.Dict({name: _space_of(part) for name, part in example.items()})
    most = np.finfo(np.float32).max
    low, high = (0, 255) if example.dtype == np.uint8 else (-most, most)
    return gym.spaces.Box(low, high, example.shape, example.dtype)


def _gym_space(space: ActionSpace) -> gym.Space:
    low, high = (bound.astype(space.dtype).reshape(space.shape) for bound in space.bounds)
    dtype: Any = np.dtype(space.dtype).type
    if space.kind == "discrete":
        return gym.spaces.Discrete(space.choices[0], start=int(low))
    if space.kind == "multi_discrete":
        return gym.spaces.MultiDiscrete(np.reshape(space.choices, space.shape), dtype, start=low)
    if space.kind == "multi_binary":
        return gym.spaces.MultiBinary(space.shape[0] if len(space.shape) == 1 else space.shape)
    return gym.spaces.Box(low, high, space.shape, dtype)
