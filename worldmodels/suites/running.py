"""Shares a suite's runs among workers, and saves each one's scores as it ends."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

import loky
import psutil
from pydantic import BaseModel, ValidationError

from worldmodels import seeding
from worldmodels.config.loading import load
from worldmodels.errors import WorldModelsError
from worldmodels.intervals import readable
from worldmodels.progress import bar, log
from worldmodels.runs.open import workers_for
from worldmodels.store.atomic import locked, write_bytes
from worldmodels.suites import results
from worldmodels.suites.protocol import Settings, Suite
from worldmodels.suites.run import Scores, SuiteRun
from worldmodels.workers import Workers

SUITE_FILE = "suite.json"


class _Stored(BaseModel):
    name: str  # by which a cluster's workers know its unfinished runs
    settings: Settings


def run_suite(
    suite: Suite,
    settings: Settings,
    tasks: Sequence[str],
    seeds: Sequence[int],
    folder: Path,
    *,
    workers: int | None,
    cluster: str | None,
    device: str,
) -> dict[str, Any]:
    if cluster is not None and workers is not None:
        raise WorldModelsError("A cluster has its own workers: leave out --workers.")
    workers = workers_for(load({}, settings.overrides).config, workers, cluster)
    count = min(_that_fit(suite) if workers is None else workers, len(tasks) * len(seeds))
    with Workers(count, cluster) as pool, locked(folder / ".lock", folder):
        name = _claim(folder, settings)
        # A seed of every task comes first, so that a suite that is cut short has a whole result.
        runs = [
            SuiteRun(
                suite,
                settings,
                task,
                seed,
                folder / task / f"seed{seed}",
                device,
                None if cluster is None else seeding.fingerprint(name, task, seed),
            )
            for seed in seeds
            for task in tasks
        ]
        failed = _train(pool, runs, folder)
        if failed:
            raise WorldModelsError(
                f"{len(failed)} of {len(runs)} runs failed, so there is no summary: "
                f"{'; '.join(map(str, failed))}. Repeat the command to resume them."
            )
        return results.summarise(folder, runs)


def _that_fit(suite: Suite) -> int:
    """A run for each core, as far as the free memory goes."""
    in_memory = int(psutil.virtual_memory().available / (suite.gigabytes * 1e9))
    return max(min(loky.cpu_count(), in_memory), 1)


def _claim(folder: Path, settings: Settings) -> str:
    """Scores under different settings never share a folder."""
    path = folder / SUITE_FILE
    if not path.exists():
        if any(entry.name[0] != "." for entry in folder.iterdir()):
            raise WorldModelsError(f"{folder} holds something else. Name another folder with -d.")
    else:
        try:
            stored = _Stored.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise WorldModelsError(f"{path} is damaged, or is not a suite's file.") from error
        before = stored.settings.model_dump(mode="json")
        now = settings.model_dump(mode="json")
        if before == now:
            return stored.name
        if any(folder.glob("*/seed*/*.json")):
            key = next(key for key in now if now[key] != before[key])
            raise WorldModelsError(
                f"{folder} was begun with {key} = {before[key]!r}, not {now[key]!r}. Repeat that "
                "command, or name another folder with -d."
            )
    stored = _Stored(name=uuid4().hex, settings=settings)
    write_bytes(path, f"{stored.model_dump_json(indent=2)}\n".encode())
    return stored.name


def _train(workers: Workers, runs: Sequence[SuiteRun], folder: Path) -> list[SuiteRun]:
    """Returns those that failed. One failure does not cost the others their night."""
    steps = runs[0].settings.steps
    so_far = {str(run): Scores.read(run.folder) for run in runs}
    finished = [run for run in runs if so_far[str(run)].reach(steps)]
    waiting = [run for run in runs if not so_far[str(run)].reach(steps)]
    results.add_scores(folder, finished)
    played = {name: scores.learned_from for name, scores in so_far.items()}
    failed = []
    with bar(runs[0].suite.name, steps * len(runs), "steps", sum(played.values())) as progress:

        def advance(note: tuple[str, int]) -> None:
            name, reached = note
            progress.set_postfix_str(f"{len(finished)} of {len(runs)} runs done", refresh=False)
            progress.update(max(reached - played[name], 0))
            played[name] = max(reached, played[name])

        for run, outcome in workers.as_completed(SuiteRun.__call__, waiting, advance):
            if outcome.error:
                log.warning(f"{run} failed: {outcome.error}")
                failed.append(run)
                continue
            for name, content in outcome.files.items():
                write_bytes(run.folder / name, content)
            results.add_scores(folder, [run])
            finished.append(run)
            advance((str(run), steps))
            log.info(f"[{len(finished)}/{len(runs)}] {run}: {_in_words(Scores.read(run.folder))}")
    return failed


def _in_words(scores: Scores) -> str:
    last = scores.evaluations[-1]
    score = sum(last.returns) / len(last.returns)
    return f"{readable(score)}, after {last.training_core_seconds / 60:.1f} core-minutes"
