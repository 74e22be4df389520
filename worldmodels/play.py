"""Real episodes as jobs for workers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from worldmodels.agent import Mind, MindPolicy, Noise
from worldmodels.config.schema import General
from worldmodels.envs import making
from worldmodels.envs.simulator import Simulator
from worldmodels.episode import Episode
from worldmodels.errors import WorldModelsError
from worldmodels.explore import Explorers
from worldmodels.rollout import Policy, rollout
from worldmodels.store.weights import Weights
from worldmodels.task import Task
from worldmodels.threads import torch_threads
from worldmodels.workers import Workers
from worldmodels.workers.jobs import Shared

# Kept from job to job, because some simulators take seconds to start.
_simulators: dict[tuple[str, bool, bool], list[Simulator]] = {}


@dataclass(frozen=True)
class Play:
    """Episodes to play, one for each seed."""

    general: General
    agent: str | Weights  # an explorer's name, or a trained agent
    seeds: Sequence[int]
    fast: bool = False
    controllers: np.ndarray | None = None  # [episodes, Z + H + 1, outputs], for the agent's own
    noise: tuple[float, float] | None = None
    hold: int = 1
    stall_limit: int = 0
    step_limit: int = 0
    keep_states: bool = False
    film: int = 0  # the first episode comes back with up to this many pictures as its states
    watched: bool = False  # those are the environment's own drawing, not its observations
    # Batches never depend on the number of workers, so neither does the rounding.
    batch: int = 8
    registration: Any = None

    def part(self, first: int, count: int) -> "Play":
        rows = slice(first, first + count)
        controllers = None if self.controllers is None else self.controllers[rows]
        part = replace(self, seeds=self.seeds[rows], controllers=controllers)
        return replace(part, film=0, watched=False) if first else part


def play(workers: Workers, request: Play) -> Iterator[list[Episode]]:
    """Batches of finished episodes, in the seeds' order."""
    # A script may have registered the environment in this process only.
    registration, agent = making.registration(request.general.game_name), request.agent
    shared = Shared(agent if isinstance(agent, str) else agent.key, partial(load_player, agent))
    request = replace(request, agent="", registration=registration)
    firsts = range(0, len(request.seeds), request.batch)
    return workers.map(
        _play_batch, shared, (request.part(first, request.batch) for first in firsts)
    )


def load_player(agent: str | Weights) -> str | Mind:
    return agent if isinstance(agent, str) else Mind(agent)


def task_of(general: General) -> Task:
    with Simulator(general) as simulator:
        return simulator.task


def check_agent_fits(agent: Weights, task: Task) -> None:
    own = Mind(agent).task
    for key in ("state_shape", "crop_range", "action_repeat"):
        if getattr(own, key) != getattr(task, key):
            raise WorldModelsError(
                f"{agent.origin} was trained with general.{key} = {getattr(own, key)!r}, "
                f"not {getattr(task, key)!r}."
            )
    if not task.action_space.holds(own.action_space):
        raise WorldModelsError(
            f"{agent.origin} gives {own.action_space}, but {task.env_id} takes {task.action_space}."
        )


def close_simulators() -> None:
    while _simulators:
        for simulator in _simulators.popitem()[1]:
            simulator.close()


def _play_batch(player: str | Mind, job: Play) -> list[Episode]:
    making.register(job.registration)
    key = job.general.model_dump_json(), job.fast, job.watched
    if key not in _simulators:
        close_simulators()
    held = _simulators.setdefault(key, [])
    while len(held) < len(job.seeds):
        held.append(Simulator(job.general, fast=job.fast, watched=job.watched))
    return play_here(held[: len(job.seeds)], job, player)


def play_here(
    simulators: Sequence[Simulator], job: Play, player: str | Mind | None = None
) -> list[Episode]:
    """One batch, in this process. `player` is the job's agent, if that is loaded already."""
    film: list[np.ndarray] = []

    def shoot() -> None:
        if len(film) < job.film:
            film.append(simulators[0].picture())

    with torch_threads(1):
        episodes = rollout(
            simulators,
            _policy(player or load_player(job.agent), job, simulators[0].task),
            job.seeds,
            keep_states=job.keep_states,
            stall_limit=job.stall_limit,
            step_limit=job.step_limit,
            on_step=shoot if job.film else None,
        )
    if job.film:
        episodes[0] = replace(episodes[0], states=np.stack(film[: len(episodes[0])]))
    return episodes


def _policy(player: str | Mind, job: Play, task: Task) -> Policy:
    if isinstance(player, str):
        return Explorers(player, task.action_space, job.hold, job.seeds)
    noise = None if job.noise is None else Noise(player.codec, job.noise, job.hold, job.seeds)
    return MindPolicy(player, len(job.seeds), controllers=job.controllers, noise=noise)
