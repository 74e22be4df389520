"""Runs `wm run ENV_ID` from pixels, with no settings, and scores each agent on unseen episodes.

Each run is saved as it ends, and one that has its row is not run again.
"""

import argparse
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Lock

from measuring import RESULTS, measure, report

from worldmodels.runs.starting import file_name
from worldmodels.store.metrics import best_row, read_rows

# The episodes to score, and what the task itself needs on the command line.
TASKS = {
    "ALE/Pong-v5": (30, []),
    "VizdoomTakeCover-v1": (100, ["--set", "general.max_episode_steps=2100"]),
    "CarRacing-v3": (100, []),
    "ALE/Boxing-v5": (30, []),
    "Pendulum-v1": (100, ["--observe", "pixels"]),
}
UNTUNED = {"ALE/Breakout-v5": (30, []), "minigrid:MiniGrid-DoorKey-5x5-v0": (100, [])}
FIRST_SEED = 1000
_saving = Lock()


def saved() -> dict[tuple[str, str], dict[str, str]]:
    return {(row["task"], row["seed"]): row for row in read_rows(RESULTS / "pixels.csv")}


def run(task: str, seed: int, *, timed: bool) -> None:
    episodes, needs = (TASKS | UNTUNED)[task]
    folder = Path(f"data/runs/{file_name(task)}-pixels-seed{seed}")
    if timed:
        shutil.rmtree(folder, ignore_errors=True)
    options = ["-d", folder, "--quiet", *([] if timed else ["--workers", 1])]
    # Untimed, the closing evaluation would only repeat a part of the one below.
    closing = [] if timed else ["--set", "run.eval_episodes=0"]
    took = measure("run", task, "--seed", seed, *needs, *closing, *options)
    trusted = ["--set", f"general.game_name={task}"]
    scoring = "eval", "-n", episodes, "--seed", FIRST_SEED, "--json", *trusted, *options
    score = json.loads(measure(*scoring).stdout)
    rounds = read_rows(folder / "logs/rounds.csv")
    row: dict[str, object] = {"task": task, "seed": seed, "episodes": episodes}
    row |= {name: round(score[name], 2) for name in ("mean", "std")}
    row |= {name: rounds[-1][name] for name in ("env_steps", "validation_steps")}
    row["kept_round"] = rounds[best_row(rounds) or -1]["round"]
    row |= {"cores": 2 if timed else 1, "minutes": round(took.seconds / 60, 1) if timed else None}
    row["peak_mb"] = round(took.peak_mb)
    with _saving:
        rows = saved() | {(task, str(seed)): row}
        report("pixels", [rows[key] for key in sorted(rows)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument(
        "--untimed", action="store_true", help="two runs at a time, on one core each"
    )
    options = parser.parse_args()
    wanted = [(task, seed) for seed in options.seeds for task in options.tasks]
    left = [(task, seed) for task, seed in wanted if (task, str(seed)) not in saved()]
    with ThreadPoolExecutor(2 if options.untimed else 1) as pool:
        list(pool.map(lambda each: run(*each, timed=not options.untimed), left))


if __name__ == "__main__":
    main()
