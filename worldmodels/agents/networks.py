"""V, M and C put together to act."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldmodels import seeding
from worldmodels.agents.explorers import RandomAgent
from worldmodels.agents.rollout import PolicyOptions
from worldmodels.agents.stored_task import stored_task
from worldmodels.dreams.aims import columns_of
from worldmodels.dreams.cross_entropy import Guides
from worldmodels.dreams.dream import Starts
from worldmodels.dreams.look_ahead import LookAhead, Looking
from worldmodels.dreams.planner import Planner
from worldmodels.dreams.returns import Objective
from worldmodels.envs import adapters
from worldmodels.episode import Episode
from worldmodels.models import checkpoints
from worldmodels.models.actions import ActionCodec
from worldmodels.models.critic import DiscreteCritic
from worldmodels.models.exploration import exploration_for
from worldmodels.models.memory import Memory, features_of, observe
from worldmodels.models.vision import Vision
from worldmodels.weights import Weights


class AgentNetworks:
    """The networks of a stored agent."""

    def __init__(self, agent: Weights) -> None:
        vae, memory, controller = checkpoints.unbundle(agent)
        self.vae = checkpoints.vae_from(vae)
        self.memory = checkpoints.memory_from(memory)
        space = self.memory.codec.space
        with checkpoints.interpreting(agent):
            self.task = stored_task(controller.meta["task"])
            self.codec = ActionCodec(
                space, adapters.action_map(controller.meta["action_map"], space)
            )
        self.controller = checkpoints.controller_from(controller, self.memory, self.codec)
        self.samples = bool(controller.meta.get("samples"))  # it has learned how widely to explore
        self._agent = agent
        self.look_ahead = self._look_ahead()

    def _look_ahead(self) -> LookAhead | None:
        """It takes C's place, in an agent that was trained with it."""
        if not self._agent.meta.get("critic", {}).get("look_ahead"):
            return None
        critic, looking = self.guides.critic, self.guides.looking
        if looking is None or not isinstance(critic, DiscreteCritic):
            return None
        return LookAhead(self.memory, critic, looking)

    @cached_property
    def guides(self) -> Guides:
        """For a planner. The rewards are clipped and capped as they were in training."""
        agent = self._agent
        settings = agent.meta["controller"].get("config", {})
        clip = agent.meta["memory"].get("config", {}).get("reward_clip")
        caps = settings.get("reward_cap")
        objective = Objective(
            clip and tuple(clip), caps and caps[-1], settings.get("cap_window", 1)
        )
        critic = looking = None
        if "critic" in agent.meta:
            critic = checkpoints.critic_from(checkpoints.part_of(agent, "critic"))
            objective = replace(objective, discount=agent.meta["critic"]["discount"] or 1.0)
            if stored := agent.meta["critic"].get("look_ahead"):
                with checkpoints.interpreting(agent):
                    looking = Looking(**stored)
        return Guides(self.codec, self.controller, critic, objective, looking)

    @torch.no_grad()
    def actions(self, features: Tensor) -> np.ndarray:
        return self.codec.actions(self.controller(features)).numpy()

    def policy(self, options: PolicyOptions) -> "AgentPolicy":
        return AgentPolicy(self, options)


@torch.inference_mode()
def features(vae: Vision, memory: Memory, episode: Episode) -> np.ndarray:
    """[z, h] at each of an episode's states, the final one included."""
    final = [] if episode.final_state is None else [episode.final_state[None]]
    frames = torch.from_numpy(np.concatenate([episode.states, *final]))
    z = vae.encode_sequence(frames)
    actions = torch.from_numpy(episode.actions).float()
    return features_of(memory, z, observe(memory, z[None], actions[None])[0]).numpy()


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
        self._drift = [seeding.correlated_noise(rng, (codec.n_outputs,)) for rng in self._rngs]
        self._random = [RandomAgent(codec.space, seed=seed) for seed in seeds]
        self._held: list[list[Any]] = [[] for _ in seeds]
        self._random_steps: list[list[bool]] = [[] for _ in seeds]

    def actions(self, outputs: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
        if self._codec.space.continuous:
            noise = np.stack([next(self._drift[row]) * self._scales[row] for row in rows])
            return self._codec.actions(outputs, torch.from_numpy(noise).float())
        return self.interrupt(self._codec.actions(outputs), rows)

    def interrupt(self, actions: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
        """Replace some discrete actions `[B, A]`, in place."""
        for place, row in enumerate(rows):
            rng, held = self._rngs[row], self._held[row]
            if not held and rng.random() < self._scales[row]:
                held += [np.ravel(self._random[row].act())] * (int(rng.integers(self._hold)) + 1)
            self._random_steps[row].append(bool(held))
            if held:
                actions[place] = torch.from_numpy(held.pop())
        return actions

    def annotate(self, episodes: list[Episode]) -> list[Episode]:
        """Mark the steps whose action was chosen by looking."""
        each = zip(episodes, self._random_steps, strict=True)
        return [_marked(episode, ~np.array(random) if random else True) for episode, random in each]


def _marked(episode: Episode, informed: np.ndarray | bool) -> Episode:
    column = np.full(len(episode), informed)
    return replace(episode, per_step={**episode.per_step, "informed": column})


class Sampler:
    """A controller's own exploration, as in its dreams, times a scale drawn for each episode.

    For discrete actions the noise is held, for a mean of 1 to `hold` decisions that is drawn for
    each episode too. Some rewards need one choice many times running, as fresh noise never gives.
    """

    def __init__(
        self, networks: AgentNetworks, scales: tuple[float, float], hold: int, seeds: Sequence[int]
    ) -> None:
        self._exploration = exploration_for(networks.codec)
        self._rngs = [seeding.generator(seed, "noise") for seed in seeds]
        self._scales = [rng.uniform(min(scales), max(scales)) for rng in self._rngs]
        longest = 1 if networks.codec.space.continuous else hold
        self._holds = [longest ** rng.random() for rng in self._rngs]
        self._noise = np.stack([self._draw(row) for row in range(len(seeds))])

    def perturbed(self, outputs: Tensor, spread: Tensor, rows: np.ndarray) -> Tensor:
        for row in rows:
            if self._rngs[row].random() * self._holds[row] < 1:
                self._noise[row] = self._draw(row)
        return self._exploration.perturb(outputs, spread, torch.from_numpy(self._noise[rows]))

    def _draw(self, row: int) -> np.ndarray:
        return self._exploration.noise(self._rngs[row]) * self._scales[row]


class LastSeen:
    """What each episode of a batch showed at its last decision, which V may look at too."""

    def __init__(self) -> None:
        self._states: dict[int, np.ndarray] = {}  # by row

    def encode(self, vae: Vision, states: np.ndarray, rows: np.ndarray) -> Tensor:
        """The mean z of the `states` that follow."""
        previous = [self._states.get(row, state) for row, state in zip(rows, states, strict=True)]
        return vae.encode(torch.from_numpy(states), torch.from_numpy(np.stack(previous)))[0]

    def update(self, states: np.ndarray, rows: np.ndarray) -> None:
        self._states.update(zip(rows, states.copy(), strict=True))


class AgentPolicy:
    """An agent playing a batch of episodes, optionally with other `controllers` than its own."""

    def __init__(self, networks: AgentNetworks, options: PolicyOptions) -> None:
        self._networks = networks
        self._controllers = options.controllers
        self._state = networks.memory.initial(len(options.seeds)).detach().clone()
        self._last_seen = LastSeen()
        self._noise = None
        self._sampler = None
        self.planner = None
        self._before: Starts | None = None  # the planner's last decision
        if options.plan is not None:
            names = columns_of(networks.vae, networks.task), networks.task
            self.planner = Planner(
                networks.memory, networks.guides, options.plan, *names, len(options.seeds)
            )
        if options.noise is not None and networks.samples and options.controllers is None:
            self._sampler = Sampler(networks, options.noise, options.hold, options.seeds)
        elif options.noise is not None:
            self._noise = Noise(networks.codec, options.noise, options.hold, options.seeds)

    @torch.inference_mode()
    def features(self, states: np.ndarray, rows: np.ndarray) -> Tensor:
        z = self._last_seen.encode(self._networks.vae, states, rows)
        return features_of(self._networks.memory, z, self._state[rows])

    @torch.inference_mode()
    def remember(
        self, states: np.ndarray, features: Tensor, actions: Tensor, rows: np.ndarray
    ) -> None:
        self._last_seen.update(states, rows)
        now = self._now(features, rows)
        if self.planner is None:
            self._state[rows] = self._networks.memory.advance(now.state, now.z, actions)
        else:
            self._before = now
            self._state[rows] = self.planner.remember(now, actions, rows)
            self.planner.steps += 1

    @torch.inference_mode()
    def amend(self, actions: Tensor, rows: np.ndarray) -> None:
        """These were taken in place of the planner's last ones, or before its first."""
        assert self.planner is not None
        if self._before is None:
            self.planner.follow(actions, rows)
        else:
            self._state[rows] = self.planner.remember(self._before, actions, rows)

    @torch.inference_mode()
    def act(self, states: np.ndarray, rows: np.ndarray, **for_planner: Any) -> np.ndarray:
        seen = self.features(states, rows)
        if self.planner is None:
            actions = self._steered(seen, rows)
        else:
            actions = self.planner.decide(self._now(seen, rows), rows, **for_planner)
        self.remember(states, seen, actions, rows)
        return actions.numpy()

    def _now(self, seen: Tensor, rows: np.ndarray) -> Starts:
        return Starts(seen[:, : self._networks.memory.latent_dim], self._state[rows])

    def _steered(self, seen: Tensor, rows: np.ndarray) -> Tensor:
        networks = self._networks
        if self._controllers is None:
            if networks.look_ahead is None:
                outputs, spread = networks.controller.with_spread(seen)
            else:
                outputs = networks.look_ahead(self._now(seen, rows))
                spread = torch.zeros_like(outputs)
            if self._sampler is not None:
                outputs = self._sampler.perturbed(outputs, spread, rows)
        else:
            parameters = torch.from_numpy(self._controllers[rows])
            outputs = networks.controller.population(parameters, seen[:, None])[:, 0]
        if self._noise is None:
            return networks.codec.actions(outputs)
        return self._noise.actions(outputs, rows)

    def annotate(self, episodes: list[Episode]) -> list[Episode]:
        if self._sampler is not None:
            return [_marked(episode, True) for episode in episodes]
        return episodes if self._noise is None else self._noise.annotate(episodes)
