"""Stable-Baselines3's SAC and PPO at their defaults, for as long as `wm run` took on each task.

They run one at a time, or with --together on one core each. First run general.py on this machine.
"""

import argparse
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import gymnasium as gym
import numpy as np
import stable_baselines3
import torch
from general import EPISODES, FIRST_SEED, TASKS, saved
from measuring import RESULTS, hardware, report
from stable_baselines3.common.callbacks import ConvertCallback

from worldmodels.seeding import TRAINING_SEEDS
from worldmodels.store.metrics import read_rows


def our_minutes(task: str) -> float:
    """The longest that a run of the task took on this kind of machine."""
    rows = [row for key, row in saved().items() if key[:3] == (task, str(TASKS[task]), "nothing")]
    times = [
        float(row["minutes"]) for row in rows if row["minutes"] and row["hardware"] == hardware()
    ]
    if not times:
        sys.exit(f"No run of {task} has been timed on {hardware()}. Run general.py first.")
    return max(times)


def train(task: str, name: str, minutes: float, threads: int) -> dict[str, object]:
    torch.set_num_threads(threads)
    # SAC takes continuous actions only.
    keywords = {"continuous": True} if (name, task) == ("SAC", "LunarLander-v3") else {}
    peer = getattr(stable_baselines3, name)(
        "MlpPolicy", gym.make(task, **keywords), seed=TRAINING_SEEDS[0], device="cpu"
    )
    deadline = time.monotonic() + 60 * minutes
    peer.learn(10**9, ConvertCallback(lambda *_: time.monotonic() < deadline))
    env = gym.wrappers.RecordEpisodeStatistics(gym.make(task, **keywords))
    for seed in range(FIRST_SEED, FIRST_SEED + EPISODES):
        observation, _ = env.reset(seed=seed)
        ended = [False]
        while not any(ended):
            action, _ = peer.predict(observation, deterministic=True)
            observation, _, *ended, _ = env.step(action)
    row = {"task": task, "peer": name, "continuous": bool(keywords) or "", "minutes": minutes}
    row |= {"threads": threads, "env_steps": peer.num_timesteps}
    returns = np.array(env.return_queue)
    return row | {"mean": round(returns.mean(), 1), "std": round(returns.std(), 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS)[-4:])
    parser.add_argument("--together", action="store_true")
    options = parser.parse_args()
    threads = 1 if options.together else 2
    with ProcessPoolExecutor(2 if options.together else 1) as pool:
        runs = []
        for task in options.tasks:
            minutes = our_minutes(task)
            runs += [pool.submit(train, task, name, minutes, threads) for name in ("SAC", "PPO")]
        for each in runs:
            rows = [*read_rows(RESULTS / "peers.csv"), each.result()]
            report("peers", list({(row["task"], row["peer"]): row for row in rows}.values()))


if __name__ == "__main__":
    main()
