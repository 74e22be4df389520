"""Scores C against the planner on three tasks, and times a decision of each.

`push` is the tutorial's, run from its own text, and has no simulator in training.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from measuring import RESULTS, measure, report

import worldmodels
from worldmodels.store.metrics import read_rows

TUTORIAL = Path(__file__).parent.parent / "docs" / "tutorial.md"
# The environment, and the episodes to score.
TASKS = {"push": ("push:Push", 50), "hopper": ("Hopper-v5", 20), "lander": ("LunarLander-v3", 20)}
STEPS = 30_000
FIRST_SEED = 1000
TIMED_DECISIONS = 200


def train(task: str, folder: Path) -> None:
    if task != "push":
        measure("run", TASKS[task][0], "--steps", STEPS, "-d", folder, "--quiet")
        return
    if not Path("push.h5").exists():
        Path("push.py").write_text(re.search(r"(# push.py.*?)```", TUTORIAL.read_text(), re.S)[1])
        subprocess.run([sys.executable, "push.py"], check=True)
        measure("import", "logs", "push.h5")
    measure("run", "push.h5", "-d", folder, "--quiet")


def milliseconds(env_id: str, folder: Path, plan: bool) -> float:
    """The median of `act`, with its preprocessing."""
    sys.path.insert(0, "")
    env = __import__("push").Push() if env_id == "push:Push" else gym.make(env_id)
    agent = worldmodels.load_agent(folder, plan=plan)
    seconds, over = [], True
    for step in range(TIMED_DECISIONS):
        if over:
            observation, _ = env.reset(seed=step)
            agent.reset()
        began = time.perf_counter()
        action = agent.act(observation)
        seconds.append(time.perf_counter() - began)
        observation, _, *ended, _ = env.step(action)
        over = any(ended)
    return round(1000 * float(np.median(seconds)), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    rows = {(row["task"], row["by"]): row for row in read_rows(RESULTS / "planning.csv")}
    for task in parser.parse_args().tasks:
        env_id, episodes = TASKS[task]
        train(task, folder := Path(f"data/runs/planning-{task}"))
        for by, plan in ("controller", []), ("planner", ["--plan"]):
            options = "-n", episodes, "--seed", FIRST_SEED, "--set", f"general.game_name={env_id}"
            score = json.loads(measure("eval", "-d", folder, "--json", *options, *plan).stdout)
            low, high = np.round(score["interval"], 1)
            row = {"task": task, "by": by, "episodes": episodes, "mean": round(score["mean"], 1)}
            row |= {"low": low, "high": high, "success_rate": score.get("success_rate")}
            rows[task, by] = row | {"milliseconds": milliseconds(env_id, folder, bool(plan))}
            report("planning", [rows[key] for key in sorted(rows)])


if __name__ == "__main__":
    main()
