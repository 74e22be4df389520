"""Learns with no simulator from the recording of a run that was stopped at half its score, and
holds `wm eval`'s estimates against the true returns of ten controllers.

Folders and rows that exist are not made again.
"""

import argparse
import os
import shutil
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from measuring import RESULTS, measure, report, scratch_run
from scipy.stats import spearmanr

from worldmodels.agents.jobs import Play, play
from worldmodels.config.schema import General
from worldmodels.runs.folder import RunFolder
from worldmodels.runs.history import load_history
from worldmodels.stages.estimate import estimate
from worldmodels.stages.train_ac import train_ac
from worldmodels.store import weights
from worldmodels.store.metrics import read_rows
from worldmodels.training import control
from worldmodels.training.stand_ins import world_in
from worldmodels.weights import Weights
from worldmodels.workers import Workers

HALF_SCORES = {"HalfCheetah": 4600, "Hopper": 1358}  # of results/general.csv
HOME = Path("data/runs/offline")
OPTIONS = "--quiet", "--workers", 1
FIRST_SEED = 1000  # lower ones were looked at while the settings were chosen
EPISODES = 50
CHECK_EPISODES = 12  # both real and estimated


class Recipe(NamedTuple):
    updates: int
    caution: float = 1.0
    recency: float = 2.0
    in_memory: bool = False  # it dreams in M, and not in the LSTM


RECIPES = {
    "20 updates": Recipe(20),
    "200 updates": Recipe(200),
    "50 updates": Recipe(50),
    "200 updates, all episodes alike": Recipe(200, recency=0),
    "200 updates, no caution": Recipe(200, caution=0),
    "200 updates, much caution": Recipe(200, caution=30),
    "300 updates in M, no caution": Recipe(300, caution=0, in_memory=True),
}


def stopped_run(task: str) -> RunFolder:
    folder = HOME / f"{task}-stopped"
    if not (folder.exists() and RunFolder.read(folder, None).finished):
        stop = f"--set=run.stop_at={HALF_SCORES[task]}", "--set=run.eval_episodes=0"
        measure("run", f"{task}-v5", "--steps", 100_000, "--seed", 0, *stop, "-d", folder, *OPTIONS)
    return RunFolder.read(folder, None)


def offline_run(task: str, stopped: RunFolder) -> RunFolder:
    folder = HOME / task
    if not (folder.exists() and RunFolder.read(folder, None).finished):
        measure("run", stopped.rollouts, "-d", folder, *OPTIONS)
    return RunFolder.read(folder, None)


def true_returns(env: General, agent: Weights | str, episodes: int) -> np.ndarray:
    request = Play(env, agent, range(FIRST_SEED, FIRST_SEED + episodes), batch=episodes)
    with Workers(1) as workers:
        return np.array([episode.score for batch in play(workers, request) for episode in batch])


def score(task: str, stopped: RunFolder, run: RunFolder) -> dict[str, object]:
    history = load_history(run)
    online = true_returns(stopped.env, stopped.latest_agent(), EPISODES)
    offline = true_returns(stopped.env, run.best_agent(), EPISODES)
    figures = {
        "best_logged": history.returns().max(),
        "last_agent": online.mean(),
        "last_agent_std": online.std(),
        "offline": offline.mean(),
        "offline_std": offline.std(),
    }
    row = {"task": task, "steps": history.steps} | {k: round(x) for k, x in figures.items()}
    return row | {"ratio": round(offline.mean() / online.mean(), 2)}


def trained_by(recipe: Recipe, run: RunFolder) -> RunFolder:
    """Another C, beside the run's own M, LSTM and judges."""
    folder = HOME / "scratch"
    shutil.rmtree(folder, ignore_errors=True)
    scratch_run(run.path, folder, run.memory.name, run.judges.name)
    settings = {f"ac_training.{x}": getattr(recipe, x) for x in ("updates", "caution", "recency")}
    other = RunFolder.read(folder, None, settings)
    world = None if recipe.in_memory else world_in(weights.load(run.control_state, control.KIND))
    with patch.object(control, "dream_world", return_value=world):
        train_ac(other, load_history(other))
    return other


def check(task: str, name: str, stopped: RunFolder, run: RunFolder) -> dict[str, object]:
    agent: Weights | str
    if name in RECIPES:
        run = trained_by(RECIPES[name], run)
        agent = run.latest_agent()
    else:
        agent = {"default": run.best_agent(), "online": stopped.latest_agent()}.get(name, name)
    found = estimate(run, agent, CHECK_EPISODES, FIRST_SEED)
    env = stopped.env.model_copy(update={"max_episode_steps": found["steps"]})
    low, high = found["interval"]
    figures = {"true": true_returns(env, agent, CHECK_EPISODES).mean(), "low": low, "high": high}
    figures |= {x: found[x] for x in ("estimate", "promised")}
    row = {"task": task, "controller": name} | {k: x and round(x) for k, x in figures.items()}
    return row | {"outside": round(found["outside"], 3), "trust": found["trust"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["score", "check"])
    parser.add_argument("tasks", nargs="*", default=list(HALF_SCORES))
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    results = f"offline_{options.part}"
    rows: list = read_rows(RESULTS / f"{results}.csv")
    for task in options.tasks:
        stopped = stopped_run(task)
        run = offline_run(task, stopped)
        done = {row.get("controller") for row in rows if row["task"] == task}
        if options.part == "score":
            rows += [] if done else [score(task, stopped, run)]
            report(results, rows)
            continue
        for name in "default", "online", "random", *RECIPES:
            if name not in done:
                rows.append(check(task, name, stopped, run))
                report(results, rows)
        pairs = [(float(x["true"]), float(x["estimate"])) for x in rows if x["task"] == task]
        print(f"{task}: rank correlation {spearmanr(pairs).statistic:.2f}")


if __name__ == "__main__":
    main()
