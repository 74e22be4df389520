"""The time to reach a score: `wm run`, then Stable-Baselines3's PPO and SAC at their defaults.

Each runs alone. A peer is stopped once it has had `--patience` times as long as ours, or longer
than the other took. Its start-up and its tests are not counted, and ours are.
"""

import argparse
import json
import shutil
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import stable_baselines3
from general import FIRST_SEED
from measuring import RESULTS, measure, report
from stable_baselines3.common.callbacks import ConvertCallback

from worldmodels.seeding import TRAINING_SEEDS, VALIDATION_SEEDS
from worldmodels.store.metrics import read_rows

TARGETS = {"Hopper-v5": 2500, "HalfCheetah-v5": 4000}
EPISODES = 50  # that score each learner's last agent
TEST_EVERY = 10  # seconds
TEST_EPISODES = 5
NEAR = 0.6  # of the target: a peer is tested once an episode of its training has come so far
Row = dict[str, Any]


def ours(task: str, seed: int) -> Row:
    folder = Path(f"data/runs/{task}-to-{TARGETS[task]}-seed{seed}")
    shutil.rmtree(folder, ignore_errors=True)
    target = f"run.stop_at={TARGETS[task]}"
    took = measure("run", task, "--seed", seed, "--set", target, "-d", folder, "--quiet")
    scored = measure("eval", "-n", EPISODES, "--seed", FIRST_SEED, "--json", "-d", folder)
    rounds = read_rows(folder / "logs/rounds.csv")
    last = rounds[-1]
    return {
        "reached": any(float(x["return_mean"] or 0) >= TARGETS[task] for x in rounds),
        "seconds": round(took.seconds),
        "env_steps": int(last["env_steps"]) + int(last["validation_steps"]),
        "mean": round(json.loads(scored.stdout)["mean"], 1),
    }


def mean_return(peer: Any, task: str, first_seed: int, episodes: int) -> float:
    env = gym.wrappers.RecordEpisodeStatistics(gym.make(task))
    for seed in range(first_seed, first_seed + episodes):
        observation, _ = env.reset(seed=seed)
        ended = [False]
        while not any(ended):
            action, _ = peer.predict(observation, deterministic=True)
            observation, _, *ended, _ = env.step(action)
    return float(np.mean(env.return_queue))


def theirs(task: str, seed: int, name: str, most_seconds: float) -> Row:
    kind = getattr(stable_baselines3, name)
    peer = kind("MlpPolicy", gym.make(task), seed=TRAINING_SEEDS[seed], device="cpu")
    target = TARGETS[task]
    seconds = 0.0
    reached = False
    began = time.perf_counter()

    def goes_on(*_: object) -> bool:
        nonlocal seconds, reached, began
        if (spent := time.perf_counter() - began) < TEST_EVERY:
            return True
        seconds += spent
        if any(episode["r"] > NEAR * target for episode in peer.ep_info_buffer):
            reached = mean_return(peer, task, VALIDATION_SEEDS[0], TEST_EPISODES) >= target
        began = time.perf_counter()
        return not reached and seconds < most_seconds

    peer.learn(10**9, ConvertCallback(goes_on))
    row = {"reached": reached, "seconds": round(seconds), "env_steps": peer.num_timesteps}
    return row | {"mean": round(mean_return(peer, task, FIRST_SEED, EPISODES), 1)}


def save(task: str, learner: str, seed: int, figures: Row) -> None:
    new = {"task": task, "target": TARGETS[task], "learner": learner, "seed": seed} | figures
    rows = [*read_rows(RESULTS / "peers.csv"), new]
    report("peers", list({(x["task"], x["learner"], str(x["seed"])): x for x in rows}.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TARGETS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--patience", type=float, default=10)
    options = parser.parse_args()
    for task in options.tasks:
        row = ours(task, options.seed)
        save(task, "ours", options.seed, row)
        most_seconds = options.patience * row["seconds"]
        for name in "PPO", "SAC":
            row = theirs(task, options.seed, name, most_seconds)
            save(task, name, options.seed, row)
            most_seconds = min(most_seconds, row["seconds"])


if __name__ == "__main__":
    main()
