"""V, M and C put together to act."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from worldmodels import checkpoints, seeding
from worldmodels.envs.observation import Preprocessor
from worldmodels.explore import RandomAgent
from worldmodels.models.actions import ActionCodec
from worldmodels.models.controller import controller_outputs
from worldmodels.models.mdn_rnn import State
from worldmodels.store.weights import Weights
from worldmodels.task import NOISE_MEMORY, NOISE_STEP, Task
from worldmodels.threads import torch_threads


class Mind:
    """The networks of a stored agent."""

    def __init__(self, agent: Weights) -> None:
        vae, memory, controller = checkpoints.unbundle(agent)
        self.vae, self.memory = checkpoints.vae_from(vae), checkpoints.memory_from(memory)
        with checkpoints.interpreting(agent):
            self.task = Task.model_validate(controller.meta["task"])
            self.codec = ActionCodec(self.memory.codec.space, controller.meta["action_map"])
            inputs = self.vae.latent_dim + self.memory.hidden_units + 1
            weights = checkpoints.tensors_of(controller.arrays)["weights"]
            self.controller = weights.view(inputs, self.codec.n_outputs)


class Noise:
    """Exploration around a trained policy, at a scale drawn for each episode.

    Continuous outputs get correlated noise of that deviation. A discrete action is replaced with
    that probability by a random one, which is kept for up to `hold` decisions.
    """

    def __init__(
        self, codec: ActionCodec, scales: tuple[float, float], hold: int, seeds: Sequence[int]
    ) -> None:
        self._codec, self._hold = codec, hold
        self._rngs = [seeding.generator(seed, "noise") for seed in seeds]
        self._scales = np.array([rng.uniform(min(scales), max(scales)) for rng in self._rngs])
        self._drift = np.zeros((len(seeds), codec.n_outputs))
        self._random = [RandomAgent(codec.space, seed=seed) for seed in seeds]
        self._held: list[list[Any]] = [[] for _ in seeds]

    def actions(self, outputs: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
        if self._codec.space.continuous:
            fresh = np.stack([self._rngs[row].standard_normal(outputs.shape[1]) for row in rows])
            self._drift[rows] = NOISE_MEMORY * self._drift[rows] + NOISE_STEP * fresh
            noise = self._drift[rows] * self._scales[rows, None]
            return self._codec.actions(outputs, torch.from_numpy(noise).float())
        actions = self._codec.actions(outputs)
        for place, row in enumerate(rows):
            rng, held = self._rngs[row], self._held[row]
            if not held and rng.random() < self._scales[row]:
                held += [np.ravel(self._random[row].act())] * (int(rng.integers(self._hold)) + 1)
            if held:
                actions[place] = torch.from_numpy(held.pop())
        return actions


class MindPolicy:
    """A mind playing a batch of episodes, optionally with its own `controllers` in each."""

    def __init__(
        self,
        mind: Mind,
        episodes: int,
        *,
        controllers: np.ndarray | None = None,
        noise: Noise | None = None,
    ) -> None:
        self._mind, self._noise = mind, noise
        self._state = mind.memory.initial_state(episodes)
        shared = mind.controller.expand(episodes, -1, -1)
        self._controllers = shared if controllers is None else torch.from_numpy(controllers)

    @torch.inference_mode()
    def act(self, states: np.ndarray, rows: np.ndarray) -> np.ndarray:
        mind, index = self._mind, torch.from_numpy(rows)
        z, _ = mind.vae.encode(torch.from_numpy(states))
        before = State(self._state.h[index], self._state.c[index])
        outputs = controller_outputs(self._controllers[index], z[:, None], before.h[:, None])[:, 0]
        if self._noise is None:
            actions = mind.codec.actions(outputs)
        else:
            actions = self._noise.actions(outputs, rows)
        self._state.h[index], self._state.c[index] = mind.memory.step(z, actions, before)
        return actions.numpy()


class Agent:
    """A trained agent for anyone's Gymnasium loop. It crops, resizes and repeats actions itself."""

    def __init__(self, weights: Weights) -> None:
        self._mind = Mind(weights)
        self._preprocess = Preprocessor(self._mind.task)
        self.reset()

    def reset(self) -> None:
        """Start an episode."""
        self._policy = MindPolicy(self._mind, 1)
        self._steps, self._action = 0, np.empty(0)

    def act(self, observation: Any) -> Any:
        """The action for `env.step`. Call it once for each step, with the raw observation."""
        task = self._mind.task
        if self._steps % task.action_repeat == 0:
            with torch_threads(1):
                self._action = self._policy.act(self._preprocess(observation)[None], np.arange(1))
        self._steps += 1
        return task.action_space.to_env(self._action[0])
