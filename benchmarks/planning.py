"""Scores C against the planner on the same unseen episodes, and times a decision of each.

An agent that is missing from `--runs` is trained by `wm run ENV_ID --steps 100000`.
"""

import argparse
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from measuring import RESULTS, measure, report

from worldmodels import intervals
from worldmodels.agents.agent import Agent
from worldmodels.agents.jobs import Play, play_here
from worldmodels.config.model_sections import Plan
from worldmodels.dreams.planner import Planning
from worldmodels.envs.simulator import Simulator
from worldmodels.runs.folder import RunFolder
from worldmodels.store.metrics import read_rows

TASKS = {
    "lunarlander": "LunarLander-v3",
    "hopper": "Hopper-v5",
    "walker2d": "Walker2d-v5",
    "halfcheetah": "HalfCheetah-v5",
    "bipedalwalker": "BipedalWalker-v3",
}
STEPS = 100_000
TIMED_DECISIONS = 200


def scores(run: RunFolder, seeds: range, plan: Planning | None) -> np.ndarray:
    """On the stock environment, with all episodes side by side."""
    simulators = [Simulator(run.eval_env) for _ in seeds]
    episodes = play_here(simulators, Play(run.eval_env, run.best_agent(), seeds, plan=plan))
    return np.array([run.score(episode) for episode in episodes])


def milliseconds(env_id: str, agent: Agent) -> float:
    """The median processor time of `act`, with its preprocessing."""
    env = gym.make(env_id)
    seconds, over = [], True
    for step in range(TIMED_DECISIONS):
        if over:
            observation, _ = env.reset(seed=step)
            agent.reset()
        began = time.process_time()
        action = agent.act(observation)
        seconds.append(time.process_time() - began)
        observation, _, *ended, _ = env.step(action)
        over = any(ended)
    return round(1000 * float(np.median(seconds)), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--runs", type=Path, default=Path("data/runs"), help="holds TASK/")
    parser.add_argument("--seed", type=int, default=2000, help="of the first episode")
    parser.add_argument("--episodes", type=int, default=50)
    options = parser.parse_args()
    seeds = range(options.seed, options.seed + options.episodes)
    rows = {row["task"]: row for row in read_rows(RESULTS / "planning.csv")}
    for task in options.tasks:
        if not (folder := options.runs / task).exists():
            measure("run", TASKS[task], "--steps", STEPS, "-d", folder, "--quiet")
        run = RunFolder.read(folder, None)
        row, returns = {"task": task, "episodes": len(seeds)}, {}
        for by, plan in ("controller", None), ("planner", Planning(Plan())):
            returns[by] = scores(run, seeds, plan)
            row |= {by: round(returns[by].mean(), 1), f"{by}_std": round(returns[by].std(), 1)}
            row[f"{by}_ms"] = milliseconds(TASKS[task], Agent(run.best_agent(), plan))
        low, high = intervals.of_mean(returns["planner"] - returns["controller"])
        rows[task] = row | {"gain_low": round(low, 1), "gain_high": round(high, 1)}
        report("planning", list(rows.values()))


if __name__ == "__main__":
    main()
