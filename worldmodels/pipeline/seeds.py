"""`wm run --seeds`: in batches where the method allows it, or else one after another."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

from worldmodels.pipeline import running
from worldmodels.runs.folder import RunFolder
from worldmodels.training.control import trains_in_batches

MOST_SEEDS = 16  # in a batch, since each holds its history and its files


def run_seeds(
    openings: Sequence[AbstractContextManager[RunFolder]], pipe: Path | None
) -> Iterator[dict[str, Any]]:
    """Trains and closes each run, and gives the results in order."""
    size = math.ceil(len(openings) / math.ceil(len(openings) / MOST_SEEDS))
    waiting = list(openings)
    while waiting:
        with ExitStack() as stack:
            runs = [stack.enter_context(waiting.pop(0))]
            if len(openings) > 1 and trains_in_batches(runs[0].config):
                while waiting and len(runs) < size:
                    runs.append(stack.enter_context(waiting.pop(0)))
                    runs[-1].compute = runs[0].compute
                for alike in _by_settings(runs):
                    _train(alike, pipe)
            else:
                running.train(runs[0], pipe=pipe)
            results = [running.close(run) for run in runs]
        yield from results


def _by_settings(runs: Sequence[RunFolder]) -> list[list[RunFolder]]:
    """Runs that have begun keep their own settings, which may differ."""
    groups: dict[str, list[RunFolder]] = {}
    for run in runs:
        settings = run.config.flat() | {"general.seed": None}
        groups.setdefault(repr(settings), []).append(run)
    return list(groups.values())


def _train(runs: list[RunFolder], pipe: Path | None) -> None:
    if trains_in_batches(runs[0].config):
        running.train_seeds(runs, pipe)
        return
    for run in runs:
        running.train(run, pipe=pipe)
