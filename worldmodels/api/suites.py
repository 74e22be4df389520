"""The command that runs a benchmark suite."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from worldmodels.api.paths import as_path
from worldmodels.config.arguments import checked
from worldmodels.errors import WorldModelsError
from worldmodels.progress import reporting
from worldmodels.runs.open import available_device
from worldmodels.store.recording import PathLike
from worldmodels.suites.protocol import SUITES, Settings
from worldmodels.suites.running import run_suite


@checked
def bench(
    suite: str,
    run_dir: PathLike | None = None,
    *,
    tasks: Sequence[str] | list[str] | None = None,
    seeds: Sequence[int] | list[int] | None = None,
    steps: int | None = None,
    episodes: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    device: str | int | torch.device | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Train and score the general method on "atari100k", "dmc", "dmc-pixels" or "gym", by default
    on all `tasks` with seed 0. Returns the rows `summary` and `tasks`, and the core-hours."""
    if suite not in SUITES:
        raise WorldModelsError(f"There is no suite {suite!r}. Choose from {', '.join(SUITES)}.")
    chosen = SUITES[suite]
    seeds = [0] if seeds is None else seeds
    if not seeds or len(set(seeds)) < len(seeds) or min(seeds) < 0:
        raise WorldModelsError(f"seeds must be different, and 0 or more, not {seeds!r:.80}.")
    device = device or "cpu"
    with reporting(quiet):
        return run_suite(
            chosen,
            Settings.of(chosen, steps, episodes, overrides or {}),
            chosen.tasks(tasks),
            seeds,
            as_path(run_dir) or Path("data", "runs", suite),
            workers=workers,
            cluster=cluster,
            # A cluster's workers may have a device that this machine lacks.
            device=str(available_device(device) if cluster is None else device),
        )
