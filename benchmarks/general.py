"""Runs `wm run ENV_ID --steps N` on eight tasks, and scores each agent on 50 unseen episodes.

Each run is saved as it ends, and one that has its row is not run again.
"""

import argparse
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Lock

from measuring import RESULTS, measure, report

from worldmodels.store.metrics import read_rows

TASKS = {
    "CartPole-v1": 20_000,
    "Pendulum-v1": 20_000,
    "Acrobot-v1": 50_000,
    "MountainCarContinuous-v0": 50_000,
    "LunarLander-v3": 100_000,
    "BipedalWalker-v3": 100_000,
    "Hopper-v5": 100_000,
    "HalfCheetah-v5": 100_000,
}
WITHOUT = {
    "nothing": [],
    "cma-es": ["--set", "es_training.epochs=0"],
    "critic": ["--set", "ac_training.critic=false"],
    "hidden-layers": ["--set", "es_training.hidden_layers=[]"],
}
EPISODES = 50
FIRST_SEED = 1000  # lower ones were looked at while the settings were chosen
LEARNING = ("record", "train_mem", "play_and_train", "train_es", "evaluate")
KEY = ("task", "steps", "without", "seed")
_saving = Lock()


def saved() -> dict[tuple[str, ...], dict[str, str]]:
    return {tuple(row[name] for name in KEY): row for row in read_rows(RESULTS / "general.csv")}


def run(task: str, steps: int, without: str, seed: int, *, timed: bool) -> None:
    folder = Path(f"data/runs/{task}-{steps}-without-{without}-seed{seed}")
    if timed:
        shutil.rmtree(folder, ignore_errors=True)
    cores = [] if timed else ["--workers", 1]
    options = ["-d", folder, "--quiet", *cores]
    took = measure("run", task, "--steps", steps, "--seed", seed, *WITHOUT[without], *options)
    score = json.loads(
        measure("eval", "-n", EPISODES, "--seed", FIRST_SEED, "--json", *options).stdout
    )
    last = read_rows(folder / "logs/rounds.csv")[-1]
    row = dict(zip(KEY, (task, steps, without, seed), strict=True))
    row |= {name: round(score[name], 1) for name in ("mean", "std")}
    row |= {name: last[name] for name in ("env_steps", "validation_steps")}
    if timed:
        stages = read_rows(folder / "logs/timing.csv")
        busy = sum(float(stage["seconds"]) for stage in stages if stage["stage"] in LEARNING)
        row |= {"minutes": round(took.seconds / 60, 1), "peak_mb": round(took.peak_mb)}
        row["overhead"] = round(1 - busy / took.seconds, 3)
    with _saving:
        rows = saved() | {tuple(str(row[name]) for name in KEY): row}
        report("general", [rows[key] for key in sorted(rows)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, help="in place of each task's own")
    parser.add_argument("--without", nargs="+", choices=list(WITHOUT), default=["nothing"])
    parser.add_argument(
        "--untimed", action="store_true", help="two runs at a time, on one core each"
    )
    options = parser.parse_args()
    wanted = [
        (task, options.steps or TASKS[task], without, seed)
        for task in options.tasks
        for without in options.without
        for seed in options.seeds
    ]
    left = [each for each in wanted if tuple(map(str, each)) not in saved()]
    with ThreadPoolExecutor(2 if options.untimed else 1) as pool:
        list(pool.map(lambda each: run(*each, timed=not options.untimed), left))


if __name__ == "__main__":
    main()
