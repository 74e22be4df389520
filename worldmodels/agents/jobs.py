"""Real episodes as jobs for workers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from worldmodels.agents.explorers import Explorers
from worldmodels.agents.players import Player, load_player
from worldmodels.agents.rollout import Policy, PolicyOptions, rollout
from worldmodels.config.schema import General
from worldmodels.dreams.planner import Planning
from worldmodels.envs import idle, making
from worldmodels.envs.simulator import CannotStart, Simulator
from worldmodels.episode import Episode
from worldmodels.progress import log
from worldmodels.task import Task
from worldmodels.weights import Weights
from worldmodels.workers import Workers
from worldmodels.workers.jobs import Shared
from worldmodels.workers.threads import torch_threads

SHORT_EPISODE = 80  # decisions
RECENT_EPISODES = 8

# What has been found out about environments, until `close_simulators`.
_tasks: dict[str, Task] = {}
_one_at_a_time: set[str] = set()  # the names of those that could not be opened twice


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
    exploring: bool = False
    stall_limit: int = 0
    step_limit: int = 0
    reset_options: Sequence[dict[str, Any]] = ()
    keep_states: bool = False
    film: int = 0  # the first episode comes back with up to this many pictures as its states
    watched: bool = False  # those are the environment's own drawing, not its observations
    # Batches never depend on the number of workers, so neither does the rounding.
    batch: int = 8
    registration: Any = None
    scratch: Path | None = None  # a folder for long episodes' states, for a writer to read
    plan: Planning | None = None
    form: dict[str, Any] | None = None  # a `Task.form` for the states; by default the agent's

    def with_noise(self, scale: float) -> "Play":
        """The same scale in every episode. An episode's seed decides its noise."""
        return replace(self, noise=(scale, scale) if scale else None)

    def part(self, first: int, count: int) -> "Play":
        rows = slice(first, first + count)
        controllers = None if self.controllers is None else self.controllers[rows]
        part = replace(self, seeds=self.seeds[rows], controllers=controllers)
        return replace(part, film=0, watched=False) if first else part


def play(workers: Workers, request: Play) -> Iterator[list[Episode]]:
    """Batches of finished episodes, in the seeds' order."""
    # A script may have registered the environment in this process only.
    registration, agent = making.registration(request.general.game_name), request.agent
    shared = Shared(agent if isinstance(agent, str) else agent.key, partial(_load, agent))
    request = replace(request, agent="", registration=registration)
    firsts = range(0, len(request.seeds), request.batch)
    return workers.map(
        _play_batch, shared, (request.part(first, request.batch) for first in firsts)
    )


@dataclass(frozen=True)
class PlaySteps:
    """Whole episodes, until they add up to enough decisions."""

    request: Play  # with no seeds; its `step_limit` cuts a long episode
    seeds: Callable[[int], int]  # of each episode, counted from 0
    wanted: int
    most: int  # the last episode is cut so as not to pass this
    round: int
    in_short_episodes: int = 0  # so many decisions come first, in episodes that are cut early
    side_by_side: int = 1  # at most; fewer once so many would overshoot
    recent_lengths: Sequence[int] = ()

    def __call__(self) -> list[Episode]:
        player = _load(self.request.agent)
        episodes: list[Episode] = []
        played = 0
        while played < self.wanted:
            recent = [*self.recent_lengths, *map(len, episodes)][-RECENT_EPISODES:]
            usual = float(np.mean(recent)) if recent else np.inf
            count = min(max(int((self.wanted - played) / usual), 1), self.side_by_side)
            limit = min(self.request.step_limit, (self.most - played) // count)
            if played < self.in_short_episodes:
                limit = min(limit, SHORT_EPISODE)
            seeds = [self.seeds(len(episodes) + n) for n in range(count)]
            batch = _play_batch(player, replace(self.request, seeds=seeds, step_limit=limit))
            episodes += [replace(episode, round=self.round) for episode in batch]
            played += sum(map(len, batch))
        return episodes


def _load(agent: str | Weights) -> str | Player:
    return agent if isinstance(agent, str) else load_player(agent)


def task_of(general: General) -> Task:
    """Remembered, since opening a simulator closes the idle ones."""
    key = _key(general, making.registration(general.game_name))
    if key not in _tasks:
        with Simulator(general) as simulator:
            _tasks[key] = simulator.task
    return _tasks[key]


def close_simulators() -> None:
    """Ends a command. Before the next one, its environment may be changed."""
    _tasks.clear()
    _one_at_a_time.clear()
    idle.close_all()


def _key(general: General, registration: Any) -> str:
    # A cluster's workers outlive a command, and the next may register the same name differently.
    # The run's seed is left out, so that the seeds of a batch share their simulators.
    return general.model_dump_json(exclude={"seed"}) + repr(registration)


def _play_batch(player: str | Player, job: Play) -> list[Episode]:
    """Side by side if the environment allows it. An episode depends on its seed either way."""
    making.register(job.registration)
    name = job.general.game_name
    if len(job.seeds) == 1 or name in _one_at_a_time:
        return _play_in_turn(player, job)
    try:
        return _play_side_by_side(player, job)
    except CannotStart:
        with suppress(Exception):  # one that never started may fail to close
            idle.close_all()
    # If it fails alone too, that is the error to report.
    episodes = _play_in_turn(player, job)
    _one_at_a_time.add(name)
    log.info(f"{name} could not be opened twice, so its episodes are played one at a time.")
    return episodes


def _play_in_turn(player: str | Player, job: Play) -> list[Episode]:
    return [_play_side_by_side(player, job.part(row, 1))[0] for row in range(len(job.seeds))]


def _play_side_by_side(player: str | Player, job: Play) -> list[Episode]:
    key = _key(job.general, job.registration), job.fast, job.watched
    simulators = idle.take(key)
    try:
        while len(simulators) < len(job.seeds):
            simulators.append(Simulator(job.general, fast=job.fast, watched=job.watched))
        return play_here(simulators[: len(job.seeds)], job, player)
    finally:
        idle.keep(key, simulators)


def play_here(
    simulators: Sequence[Simulator], job: Play, player: str | Player | None = None
) -> list[Episode]:
    """One batch, in this process. `player` is the job's agent, if that is loaded already."""
    film: list[np.ndarray] = []

    def shoot() -> None:
        if len(film) < job.film:
            film.append(simulators[0].picture())

    player = player or _load(job.agent)
    own_form = None if isinstance(player, str) else player.task.form
    for simulator in simulators:
        simulator.take_form(job.form or own_form)
    options = PolicyOptions(
        job.seeds, simulators, job.noise, job.hold, job.exploring, job.controllers, job.plan
    )
    policy: Policy = (
        Explorers(player, simulators, job.hold, job.seeds)
        if isinstance(player, str)
        else player.policy(options)
    )
    with torch_threads(1):
        episodes = rollout(
            simulators,
            policy,
            job.seeds,
            keep_states=job.keep_states,
            stall_limit=job.stall_limit,
            step_limit=job.step_limit,
            reset_options=job.reset_options,
            scratch=job.scratch,
            on_step=shoot if job.film else None,
        )
        if job.keep_states and hasattr(policy, "annotate"):
            episodes = policy.annotate(episodes)
    if job.film:
        episodes[0] = replace(episodes[0], states=np.stack(film[: len(episodes[0])]))
    return episodes
