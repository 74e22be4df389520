"""Times each training stage on a GPU, and on 2 cores of the same machine, from the same files.

A time is of the whole stage: reading, validating and saving count, and drawing pictures does not.
"""

import argparse
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from measuring import report

from worldmodels.agents.jobs import close_simulators
from worldmodels.pipeline import stages
from worldmodels.progress import reporting
from worldmodels.runs.folder import RunFolder
from worldmodels.runs.starting import config_for_env
from worldmodels.workers import Workers
from worldmodels.workers.compute import Compute

NO_EXTRAS = {"vae_training.pictures": False, "rnn_training.pictures": False}


class Trial(NamedTuple):
    """One round, at the sizes of a run's middle rounds."""

    source: str  # a preset, or an environment for the general method
    overrides: dict[str, Any]
    stages: list[str]


TRIALS = [
    Trial(
        "carracing",
        {"vae_training.epochs": 3, "rnn_training.epochs": 3, "es_training.epochs": 100}
        | {"es_training.validation_episodes": 0},
        ["train_vae", "train_mem", "train_es"],
    ),
    Trial("BipedalWalker-v3", {"rnn_training.epochs": 1}, ["train_mem", "train_ac"]),
    Trial(
        "CarRacing-v3",
        {"vae_training.epochs": 2, "rnn_training.epochs": 3},
        ["train_vae", "train_mem", "train_ac"],
    ),
]


def seconds_of(stage: Callable[[RunFolder], object], run: RunFolder) -> float:
    began = time.perf_counter()
    stage(run)
    return time.perf_counter() - began


def times(start: RunFolder, names: list[str], compute: Compute) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        run = RunFolder.read(shutil.copytree(start.path, Path(scratch, "run")), None)
        run.compute = compute
        seconds = {"train_vae": seconds_of(stages.train_vae, run)}
        stages.convert(run)
        later = [name for name in names if name not in seconds]
        return seconds | {name: seconds_of(getattr(stages, name), run) for name in later}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--no-baseline", action="store_true")
    options = parser.parse_args()
    # Neighbouring numbers may be two threads of one core.
    os.sched_setaffinity(0, {0, psutil.cpu_count() // psutil.cpu_count(logical=False)})
    torch.set_num_threads(2)
    rows = []
    for source, overrides, names in TRIALS:
        with tempfile.TemporaryDirectory() as scratch, Workers(2) as workers, reporting(True):
            overrides = overrides | NO_EXTRAS
            config = config_for_env(source, overrides, None) if "-v" in source else source
            start = RunFolder.read(Path(scratch), config, overrides)
            start.compute = Compute(workers)
            start.save()
            stages.record(start, fill_round=True)
            close_simulators()
            # The first time, CUDA loads its libraries and kernels.
            _, gpu = (times(start, names, Compute(workers, options.device)) for _ in range(2))
            cpu = gpu if options.no_baseline else times(start, names, start.compute)
        for name in names:
            row = {"config": source, "stage": name.replace("_", "-")}
            row |= {"cpu_seconds": round(cpu[name], 2), "gpu_seconds": round(gpu[name], 2)}
            rows.append(row | {"ratio": round(cpu[name] / gpu[name], 1)})
        report("gpu", rows, options.device)


if __name__ == "__main__":
    main()
