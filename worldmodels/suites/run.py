"""One task and one seed of a suite, trained on one core and scored at fixed steps."""

import os
import shutil
import traceback
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock
from pydantic import BaseModel, ValidationError

from worldmodels import seeding
from worldmodels.agents.jobs import Play, play
from worldmodels.agents.validation import Candidate
from worldmodels.config.trust import cache_folder
from worldmodels.episode import Ending
from worldmodels.errors import WorldModelsError
from worldmodels.pipeline import running, starting
from worldmodels.progress import naming
from worldmodels.runs.folder import AGENT_FILE, CONFIG_FILE, RUN_FILE, RunFolder
from worldmodels.runs.open import Options
from worldmodels.store import parts, weights
from worldmodels.store.atomic import write_bytes, writing
from worldmodels.store.sources.request import Request
from worldmodels.suites.protocol import CURVE_DECISIONS, CURVE_EPISODES, FIXED, Settings, Suite
from worldmodels.workers import jobs
from worldmodels.workers.threads import torch_threads

SCORES_FILE = "scores.json"
SIDE_BY_SIDE = 10  # episodes of an evaluation


class Evaluation(BaseModel):
    steps: int
    learned_from: int  # steps; no more than `steps`
    returns: list[float]
    cut_short: int  # episodes
    first_seed: int
    training_core_seconds: float  # until the agent was made
    evaluation_core_seconds: float


class Scores(BaseModel):
    """Of a run so far."""

    evaluations: list[Evaluation] = []
    learned_from: int = 0  # by its newest agent
    training_core_seconds: float = 0.0

    @classmethod
    def read(cls, folder: Path) -> "Scores":
        path = folder / SCORES_FILE
        try:
            return cls.model_validate_json(path.read_bytes()) if path.exists() else cls()
        except ValidationError as error:
            raise WorldModelsError(
                f"{path} is damaged. Delete its folder to run it again."
            ) from error

    def reach(self, steps: int) -> bool:
        return any(each.steps == steps for each in self.evaluations)


class Outcome(NamedTuple):
    files: dict[str, bytes]  # what a run on another machine leaves, in the order to write it in
    error: str = ""


@dataclass(frozen=True)
class SuiteRun:
    suite: Suite
    settings: Settings
    task: str
    seed: int
    folder: Path
    device: str
    remote_name: str | None = None  # of its folder in the cache of a cluster's worker

    def __str__(self) -> str:
        return f"{self.task}, seed {self.seed}"

    def __call__(self) -> Outcome:
        """A mistake in the settings is raised, since every run would meet it."""
        folder = self.folder
        if self.remote_name is not None:
            folder = cache_folder() / "suites" / self.remote_name
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        # The worker of an interrupted command holds the run until its round ends.
        with FileLock(folder / ".suite.lock"), torch_threads(1), naming(str(self)):
            began = _core_seconds()
            with self._opened(folder) as run:
                try:
                    _Training(self, run, began).finish()
                except WorldModelsError as error:
                    return Outcome({}, str(error))
                except Exception:  # such as a lack of memory
                    return Outcome({}, traceback.format_exc().rstrip())
            if self.remote_name is None:
                return Outcome({})
            # This raises if the command has ended, and the run then stays here for the next one.
            jobs.tell((str(self), self.settings.steps))
            logs = [f"logs/{path.name}" for path in folder.glob("logs/*.csv")]
            names = [*logs, RUN_FILE, CONFIG_FILE, AGENT_FILE, SCORES_FILE]
            files = {name: (folder / name).read_bytes() for name in names}
            shutil.rmtree(folder, ignore_errors=True)
            return Outcome(files)

    @property
    def overrides(self) -> dict[str, Any]:
        protocol = {"general.action_repeat": self.suite.action_repeat}
        return protocol | self.settings.overrides | FIXED | {"run.steps": self.settings.steps}

    def _opened(self, folder: Path) -> AbstractContextManager[RunFolder]:
        options = Options(
            overrides=self.overrides, seed=self.seed, workers=1, device=self.device, quiet=True
        )
        env_id = self.suite.env_id.format(self.task)
        return starting.opened_for(env_id, folder, self.suite.observe, Request({}), options)


class _Training:
    """Rounds end with an episode, not at a fixed step. So the agent that is scored at a step is
    the last one that had learned from no more."""

    def __init__(self, job: SuiteRun, run: RunFolder, began: float) -> None:
        self._job = job
        self._run = run
        self._scores = Scores.read(run.path)
        self._counted = began  # the core time up to which the scores account for the work

    def finish(self) -> None:
        run = self._run
        if not run.finished:
            running.train(run, on_candidate=self._before_replacing)
        self._scores.training_core_seconds += self._uncounted()
        _free_disk(run)
        self._evaluate_up_to(self._job.settings.steps)

    def _before_replacing(self, candidate: Candidate) -> None:
        steps = candidate.row["env_steps"]
        assert isinstance(steps, int)
        round_seconds = self._uncounted()
        self._evaluate_up_to(steps - 1)
        self._scores.learned_from = steps
        self._scores.training_core_seconds += round_seconds
        self._save()
        jobs.tell((str(self._job), steps))

    def _evaluate_up_to(self, limit: int) -> None:
        for steps in self._job.settings.evaluation_steps:
            if steps <= limit and not self._scores.reach(steps):
                self._scores.evaluations.append(self._evaluate(steps))
                self._save()

    def _evaluate(self, steps: int) -> Evaluation:
        run = self._run
        settings = self._job.settings
        is_last = steps == settings.steps
        count = settings.episodes if is_last else min(CURVE_EPISODES, settings.episodes)
        first = seeding.derive(run.seed, "suite", steps) % (len(seeding.TEST_SEEDS) - count)
        agent = weights.load_if_present(run.best, "agent") or "random"
        seeds = seeding.unseen_seeds(first, count)
        limit = 0 if is_last else CURVE_DECISIONS
        request = Play(run.eval_env, agent, seeds, batch=SIDE_BY_SIDE, step_limit=limit)
        episodes = [each for batch in play(run.compute.workers, request) for each in batch]
        returns = list(map(run.score, episodes))
        if not np.isfinite(returns).all():
            raise WorldModelsError(f"At {steps:,} steps, an episode's return is not finite.")
        return Evaluation(
            steps=steps,
            learned_from=self._scores.learned_from,
            returns=returns,
            cut_short=sum(each.ending == Ending.CUT_SHORT for each in episodes),
            first_seed=first,
            training_core_seconds=self._scores.training_core_seconds,
            evaluation_core_seconds=self._uncounted(),
        )

    def _uncounted(self) -> float:
        before = self._counted
        self._counted = _core_seconds()
        return self._counted - before

    def _save(self) -> None:
        write_bytes(self._run.path / SCORES_FILE, self._scores.model_dump_json(indent=1).encode())


def _core_seconds() -> float:
    """Of this process, and of the children that it has waited for."""
    return sum(os.times()[:4])


def _free_disk(run: RunFolder) -> None:
    """What only training needs is nearly all of a run's size."""
    with writing(run.path):
        for file in run.rollouts, run.latents, run.vae, run.memory, run.controller:
            file.unlink(missing_ok=True)
    for folder in run.control_state.parent, parts.folder(run.rollouts):
        shutil.rmtree(folder, ignore_errors=True)
