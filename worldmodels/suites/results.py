"""A suite's tables, its arrays for rliable, and its picture."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from worldmodels.plots.canvas import save_figure
from worldmodels.plots.suite import Panel, suite_figure
from worldmodels.store import metrics
from worldmodels.store.atomic import write_bytes
from worldmodels.suites import aggregates
from worldmodels.suites.protocol import STEPS, Settings, Suite
from worldmodels.suites.run import Scores, SuiteRun

OURS = "worldmodels"
SCORES_TABLE = "scores.csv"
Bands = dict[str, np.ndarray | None]  # each aggregate's interval, `[2, steps]`. One seed has none


def add_scores(folder: Path, runs: Sequence[SuiteRun]) -> None:
    """Those of other tasks and seeds stay in the table."""
    rows = []
    for run in runs:
        for each in Scores.read(run.folder).evaluations:
            score = np.mean(each.returns, keepdims=True)
            rows.append(
                {
                    "task": run.task,
                    "seed": run.seed,
                    "steps": each.steps,
                    "score": score.item(),
                    "normalised": run.suite.normalised(score, [run.task]).item(),
                    "std": float(np.std(each.returns)),
                    "episodes": len(each.returns),
                    "cut_short": each.cut_short,
                    "learned_from": each.learned_from,
                    "training_core_seconds": round(each.training_core_seconds, 1),
                    "evaluation_core_seconds": round(each.evaluation_core_seconds, 1),
                }
            )
    if rows:
        metrics.write_rows(folder / SCORES_TABLE, rows, key=["task", "seed", "steps"])


def summarise(folder: Path, runs: Sequence[SuiteRun]) -> dict[str, Any]:
    """`runs` are finished, and hold every task for each seed in turn."""
    suite = runs[0].suite
    settings = runs[0].settings
    tasks = list(dict.fromkeys(run.task for run in runs))
    seeds = list(dict.fromkeys(run.seed for run in runs))
    evaluations = [Scores.read(run.folder).evaluations for run in runs]
    returns = np.array([[np.mean(each.returns) for each in run] for run in evaluations])
    returns = returns.T.reshape(-1, len(seeds), len(tasks))  # [steps, seeds, tasks]
    scores = suite.normalised(returns, tasks)
    published = suite.published(tasks)
    comparable = {
        method: suite.normalised(theirs, tasks)[None]
        for method, theirs in published.items()
        if np.isfinite(theirs).all()
    }
    bands = {name: _band(each, scores) for name, each in aggregates.AGGREGATES.items()}

    summary = [_our_row(scores[-1], bands, settings)]
    summary += [_published_row(method, theirs) for method, theirs in comparable.items()]
    by_task = [
        {"task": task, OURS: float(returns[-1, :, n].mean())}
        | {method: None if np.isnan(x[n]) else float(x[n]) for method, x in published.items()}
        for n, task in enumerate(tasks)
    ]
    metrics.write_table(folder / "summary.csv", summary)
    metrics.write_table(folder / "tasks.csv", by_task)
    arrays = io.BytesIO()
    np.savez(
        arrays,
        scores=scores[-1],
        curves=np.moveaxis(scores, 0, -1),
        returns=np.moveaxis(returns, 0, -1),
        steps=settings.evaluation_steps,
        tasks=tasks,
        seeds=seeds,
    )
    write_bytes(folder / "scores.npz", arrays.getvalue())
    _draw(folder / "curves.png", suite, settings, tasks, returns, bands, comparable)

    training = sum(run[-1].training_core_seconds for run in evaluations)
    scoring = sum(each.evaluation_core_seconds for run in evaluations for each in run)
    return {
        "suite": suite.name,
        "run_dir": str(folder),
        "unit": suite.unit,
        "seeds": seeds,
        "summary": summary,
        "tasks": by_task,
        "training_core_hours": training / 3600,
        "evaluation_core_hours": scoring / 3600,
        "departures": settings.departures(),
    }


def _band(aggregate: aggregates.Aggregate, scores: np.ndarray) -> np.ndarray | None:
    intervals = [aggregates.interval(aggregate, at_step) for at_step in scores]
    return None if intervals[0] is None else np.array(intervals).T


def _our_row(scores: np.ndarray, bands: Bands, settings: Settings) -> dict[str, Any]:
    row: dict[str, Any] = {"method": OURS, "steps": settings.steps}
    for name, aggregate in aggregates.AGGREGATES.items():
        band = bands[name]
        low, high = (None, None) if band is None else band[:, -1].tolist()
        row |= {name: float(aggregate(scores)), f"{name}_low": low, f"{name}_high": high}
    return row


def _published_row(method: str, task_means: np.ndarray) -> dict[str, Any]:
    """Its interquartile mean would take the score of each of its runs."""
    row: dict[str, Any] = {"method": method, "steps": STEPS}
    return row | {x: float(aggregates.AGGREGATES[x](task_means)) for x in ("mean", "median")}


def _draw(
    path: Path,
    suite: Suite,
    settings: Settings,
    tasks: list[str],
    returns: np.ndarray,
    bands: Bands,
    comparable: dict[str, np.ndarray],
) -> None:
    scores = suite.normalised(returns, tasks)
    overall = []
    for name, aggregate in aggregates.AGGREGATES.items():
        marks = {} if name == "iqm" else {k: float(aggregate(x)) for k, x in comparable.items()}
        title = "interquartile mean" if name == "iqm" else name
        overall.append(Panel(title, aggregate(scores), marks, band=bands[name]))
    published = suite.published(tasks)
    by_task = []
    for n, task in enumerate(tasks):
        marks = {method: float(theirs[n]) for method, theirs in published.items()}
        by_task.append(Panel(task, returns[..., n].mean(1), marks, seeds=returns[..., n]))
    title = f"{suite.name}: {len(tasks)} of {len(suite.tasks())} tasks"
    title = "; ".join([title, *settings.departures()])
    steps = np.array(settings.evaluation_steps)
    save_figure(path, suite_figure(title, suite.unit, steps, STEPS, overall, by_task))
