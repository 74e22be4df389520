"""The time of 8 seeds as one batch, and of the same 8 runs one after another.

Both are in this process, after a run that loads everything. Evaluation and the report are left out.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

from measuring import report_figures

import worldmodels

SEEDS = range(8)
WARM_UP_STEPS = 250
ONLY_TRAINING = {"run.eval_episodes": 0, "run.report": False}


def seconds_of(env_id: str, steps: int, **seeding: Any) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        began = time.perf_counter()
        folder = Path(scratch, "run")
        worldmodels.run(env_id, folder, steps=steps, overrides=ONLY_TRAINING, quiet=True, **seeding)
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env_id", nargs="?", default="Hopper-v5")
    parser.add_argument("--steps", type=int, default=5000)
    options = parser.parse_args()
    seconds_of(options.env_id, WARM_UP_STEPS, workers=1)
    batch = seconds_of(options.env_id, options.steps, seeds=SEEDS)
    apart = sum(seconds_of(options.env_id, options.steps, seed=seed) for seed in SEEDS)
    what = f"{len(SEEDS)} seeds of {options.env_id}, {options.steps} steps"
    figures = {"seconds as a batch": batch, "seconds apart": apart, "ratio": apart / batch}
    report_figures("seeds", ((f"{what}: {name}", value) for name, value in figures.items()))


if __name__ == "__main__":
    main()
