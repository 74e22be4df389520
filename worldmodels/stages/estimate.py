"""With no simulator, tries an agent in models of the logs that it was not trained in."""

import json
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from worldmodels import seeding
from worldmodels.agents.explorers import create_generating_agent
from worldmodels.agents.networks import AgentNetworks
from worldmodels.agents.players import check_agent_fits
from worldmodels.agents.rollout import PolicyOptions
from worldmodels.agents.trial import Act, LatentPolicy, Played, World, play_in
from worldmodels.dreams.aims import Aims, columns_of
from worldmodels.dreams.dream import Starts
from worldmodels.dreams.planner import Planning
from worldmodels.errors import WorldModelsError
from worldmodels.models import checkpoints
from worldmodels.models.calibration import Calibration
from worldmodels.models.memory import Memory
from worldmodels.progress import log
from worldmodels.replay.history import History, Places
from worldmodels.replay.stretches import Stretches
from worldmodels.reporting.estimate import (
    aim_figures,
    judged,
    return_figures,
    returns_of,
)
from worldmodels.runs.folder import RunFolder
from worldmodels.runs.history import load_history
from worldmodels.store import weights
from worldmodels.store.atomic import write_bytes
from worldmodels.training.calibrating import record_extent
from worldmodels.training.control import KIND
from worldmodels.training.lines import default_folds
from worldmodels.training.stand_ins import judges_in, train_judges, world_in
from worldmodels.weights import Weights
from worldmodels.workers.threads import torch_threads


def require_aim(run: RunFolder, *, has_signal: bool) -> None:
    if not (has_signal or run.config.control.has_aims):
        raise WorldModelsError(
            f"The logs of {run.path} have no rewards, so there is no return to estimate. Give set "
            "points or limits under [control] to have those checked. `wm predict` scores M."
        )


def estimate(
    run: RunFolder,
    agent: Weights | str,
    episodes: int,
    first_seed: int = 0,
    plan: Planning | None = None,
) -> dict[str, Any]:
    seeding.unseen_seeds(first_seed, episodes)
    history = load_history(run, whole=True)
    require_aim(run, has_signal=history.has_signal())
    trial = _Trial(run, history, agent, first_seed, plan)
    judges = _judges(run, history)
    each = -(-episodes // len(judges))
    played = trial.play(judges, each)
    outside = played.running & ~(_novelty(history, played) <= 1)
    figures: dict[str, Any] = {
        "episodes": each * len(judges),
        "steps": trial.stretches.steps,
        "judges": len(judges),
        "outside": float(outside.sum() / played.running.sum()),
    }
    if history.has_signal():
        rewards = history.at_steps(history.rewards)
        figures |= return_figures(played, outside, rewards, trial.stretches.returns)
        figures["promised"] = None
        if trial.own_memory is not None:
            at_home = trial.play([_dreamt_in(run, trial.own_memory)], each)
            figures["promised"] = float(returns_of(at_home, rewards)[0])
    if trial.aims.control.has_aims:
        figures |= aim_figures(played, trial.aims)
    figures = judged(figures) | {"agent": agent if isinstance(agent, str) else agent.identity}
    acts_as_usual = plan is None or run.config.control.has_aims
    if trial.own_memory is not None and acts_as_usual:
        with suppress(WorldModelsError):  # the folder may be read-only
            write_bytes(run.estimate, json.dumps(figures, indent=2).encode() + b"\n")
    return figures


def _judges(run: RunFolder, history: History) -> list[Memory]:
    stored = weights.load_if_present(run.judges, "judges")
    judges = train_judges(
        run.config.rnn_training, run.load("vae"), history, run.seed, run.compute.device, stored
    )
    if judges is not stored:
        try:
            weights.save(run.judges, judges)
        except WorldModelsError as error:
            log.warning(f"The judges cannot be kept, so the next check trains them again: {error}")
    return judges_in(judges)


def _dreamt_in(run: RunFolder, memory: Memory) -> Memory:
    """The model in which the run trains C."""
    state = weights.load_if_present(run.control_state, KIND)
    if state is None or (stored := world_in(state)) is None:
        return memory
    world = checkpoints.memory_from(stored)
    world.disturbances = memory.disturbances
    return world


def _novelty(history: History, played: Played) -> torch.Tensor:
    """Of every step, as an ensemble that was trained on these logs would measure it."""
    folds = default_folds(history)
    calibration = Calibration(history.z.shape[1], folds.columns.count)
    record_extent(calibration, folds)
    return calibration.novelty(folds.columns(played.z[:, :, :-1], played.actions))


class _Trial:
    """An agent, and the logs' own starts and disturbances for it to meet."""

    def __init__(
        self,
        run: RunFolder,
        history: History,
        agent: Weights | str,
        seed: int,
        plan: Planning | None,
    ) -> None:
        vae = run.load("vae")
        self._vision = checkpoints.vae_from(vae)
        self._history = history
        self._seed = seed
        self._plan = plan
        self._player: AgentNetworks | str
        self.own_memory: Memory | None = None  # the agent's, if that is of this V
        self.stretches = Stretches.of(history)
        self.aims = Aims(run.config.control, columns_of(self._vision, history.task), history.task)
        if isinstance(agent, str):
            if plan is not None:
                raise WorldModelsError("Only a world model's agent can plan.")
            self._player = agent
            return
        self._player = AgentNetworks(agent)
        if checkpoints.part_of(agent, "vae").identity == vae.identity:
            self.own_memory = self._player.memory
            return
        theirs = check_agent_fits(agent, history.task).signals
        if theirs and history.task.signals and theirs != history.task.signals:
            raise WorldModelsError(f"{agent.origin} was trained on other signals than these logs.")

    def play(self, models: list[Memory], episodes: int) -> Played:
        """So many in each model. All meet the same starts, so only the models differ."""
        history = self._history
        rng = seeding.generator(self._seed, "estimate")
        chosen = np.resize(rng.permutation(len(self.stretches.returns)), episodes)
        places = Places(*(x[chosen] for x in self.stretches.places))
        rows = history.rows(places, self.stretches.steps)
        z = torch.from_numpy(history.z[rows[:, 0]])
        known = self._disturbances(rows[:, 1:]) if models[0].disturbances else None
        with torch_threads(1):
            worlds = [World(x, Starts(z, history.states(x, places)), known) for x in models]
            act = self._new_policy(episodes * len(models))
            return play_in(worlds, act, self.stretches.steps, history.can_end, rng)

    def _disturbances(self, rows: np.ndarray) -> torch.Tensor:
        """As logged, but for those that the planner has a forecast of."""
        known = torch.from_numpy(self._history.z[rows])
        for name, changes in self.aims.control.forecast.items():
            column = self.aims.column(name, "disturbance")
            known[..., column.entry] = column.scaled(self.aims.scheduled(changes, 1, rows.shape[1]))
        return known

    def _new_policy(self, episodes: int) -> Act:
        player = self._player
        seeds = range(self._seed, self._seed + episodes)
        if isinstance(player, str):
            space = self._history.task.action_space
            explorers = [create_generating_agent(player, space, seed=seed) for seed in seeds]
            return lambda _, rows: np.stack([np.ravel(explorers[row].act()) for row in rows])
        options = PolicyOptions(seeds, (), plan=self._plan)
        if self.own_memory is not None:
            return LatentPolicy(player, options).act
        policy = player.policy(options)
        return lambda z, rows: policy.act(self._vision.decode(torch.from_numpy(z)).numpy(), rows)
