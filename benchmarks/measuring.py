"""What the benchmarks share: measuring `wm` in a new process, scratch runs, result files."""

import contextlib
import csv
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch

import worldmodels
from worldmodels.agents.jobs import Play, close_simulators, play
from worldmodels.runs.folder import RunFolder
from worldmodels.workers import Workers

WM = [sys.executable, "-m", "worldmodels"]
RESULTS = Path(__file__).parent / "results"
Figures = Iterator[tuple[str, float]]


class Measured(NamedTuple):
    seconds: float
    peak_mb: float  # the largest sum of resident memory over all its processes
    stdout: str


def measure(*arguments: object) -> Measured:
    began, peak = time.perf_counter(), 0
    process = psutil.Popen([*WM, *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.25)
    if process.returncode:
        sys.exit(f"failed: wm {' '.join(map(str, arguments))}")
    return Measured(time.perf_counter() - began, peak / 1e6, process.stdout.read())


def rate(work: Callable[[], object], seconds: float = 2) -> float:
    """Calls a second."""
    work()
    began, calls = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        work()
        calls += 1
    return calls / (time.perf_counter() - began)


def compared(what: str, ours: float, name: str, theirs: float) -> Figures:
    yield f"{what}: ours", ours
    yield f"{what}: {name}", theirs
    yield f"{what}: ours over {name}", ours / theirs


def best_product_rate() -> float:
    """FLOP/s, of square matrices in torch or NumPy, with the threads that they now have."""
    rates = []
    for side in 256, 512, 1024, 2048:
        square = torch.randn(side, side)
        for a in square, square.numpy():
            rates.append(2 * side**3 * rate(lambda a=a: a @ a, 0.5))
    return max(rates)


def scratch_run(source: Path, folder: Path, *names: str) -> Path:
    """A run folder with another's config, V, latents and named files."""
    folder.mkdir()
    for name in ("run.json", "vae.safetensors", *names):
        shutil.copy(source / name, folder)
    (folder / "latents.h5").symlink_to((source / "latents.h5").resolve())
    return folder


@contextlib.contextmanager
def untrained(preset: str) -> Iterator[Path]:
    """A run folder whose agent has a new network, and searches as the preset does."""
    blank = {"learning.frames": 0, "learning.validation_episodes": 0}
    blank |= {"run.eval_episodes": 0, "run.report": False}
    with tempfile.TemporaryDirectory() as scratch:
        worldmodels.run(preset, scratch, overrides=blank, quiet=True)
        yield Path(scratch)


def unseen_returns(folder: Path, episodes: int) -> np.ndarray:
    """Of a run's best agent on the fast simulator, from seed 0 on."""
    run = RunFolder.read(folder, None)
    with Workers() as workers:
        request = Play(run.env, run.best_agent(), range(episodes), fast=True)
        returns = [episode.score for batch in play(workers, request) for episode in batch]
    close_simulators()
    return np.array(returns)


def hardware() -> str:
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).partition(": ")[2]
    return f"{os.cpu_count()} cores of {name}"


def report(name: str, rows: list[dict[str, object]]) -> None:
    """Print the rows, and write them to results/NAME.csv. An old row keeps its hardware."""
    names = [*{name: None for row in rows for name in row if name != "hardware"}, "hardware"]
    rows = [{"hardware": hardware()} | row for row in rows]
    RESULTS.mkdir(exist_ok=True)
    with (RESULTS / f"{name}.csv").open("w", newline="") as file:
        for stream in file, sys.stdout:
            writer = csv.DictWriter(stream, names, lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


def report_figures(name: str, *parts: Figures) -> None:
    report(name, [{"figure": k, "value": float(f"{x:.3g}")} for part in parts for k, x in part])
