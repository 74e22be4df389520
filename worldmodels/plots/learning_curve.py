"""How the agent improved from round to round."""

import csv
from collections.abc import Mapping, Sequence
from importlib import resources

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from worldmodels.config.schema import Config
from worldmodels.store.metrics import best_row, column

# What the literature calls our environments, and the works to mark on their curves.
_TASKS = {"CarRacing-v3": "CarRacing-v0", "VizdoomTakeCover-v1": "TakeCover"}
_MARKED = (
    "World Models (Ha and Schmidhuber 2018)",
    "World Models (temperature 1.15)",
    "AttentionAgent (Tang et al. 2020)",
)


def published_scores(env_id: str) -> dict[str, float]:
    table = resources.files("worldmodels.third_party") / "published_results.csv"
    rows = csv.DictReader(table.read_text(encoding="utf-8").splitlines())
    return {
        row["work"]: float(row["mean"])
        for row in rows
        if row["task"] == _TASKS.get(env_id) and row["work"] in _MARKED
    }


def learning_curve(rows: Sequence[Mapping[str, str]], config: Config) -> Figure:
    """From the rows of rounds.csv."""
    if config.has_critic_stage:
        return _by_steps(rows, config) if config.general.game_name else _dreamt(rows)
    rounds, mean, std, dream, real = (
        column(rows, name)
        for name in ("round", "return_mean", "return_std", "dream_score", "real_score")
    )
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    finished = column(rows, "finish") == 1
    rounds = rounds + finished / 2
    for place in zip(rounds[finished], mean[finished], strict=True):
        left.annotate("real\nfinish", place, (0, -36), textcoords="offset points", ha="center")
    left.errorbar(rounds, mean, std, marker="o", capsize=3, label="mean ± deviation")
    if (best := best_row(rows)) is not None:
        left.plot(
            rounds[best], mean[best], "*", markersize=16, zorder=3, label=f"best: {mean[best]:.1f}"
        )
    published = published_scores(config.general.game_name).items()
    for (work, score), style in zip(published, ("--", ":"), strict=False):
        left.axhline(score, color="dimgrey", linestyle=style, label=f"{work}: {score:g}")
    left.set(title="Real validation episodes", ylabel="return")
    right.plot(rounds, real, marker="o", label="real")
    right.plot(rounds, dream, marker="o", label="dream")
    horizon = config.es_training.horizon
    right.set(title="What the dream promised", ylabel=f"return over {horizon} steps")
    for axes in (left, right):
        axes.set_xlabel("round")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right", framealpha=0.6, fontsize="small")
    return figure


def _by_steps(rows: Sequence[Mapping[str, str]], config: Config) -> Figure:
    steps, played, mean, std = (
        column(rows, name) for name in ("env_steps", "train_return", "return_mean", "return_std")
    )
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, played, label="recent episodes, exploring")
    axes.errorbar(steps, mean, std, fmt="o", capsize=3, label="validation: mean ± deviation")
    if (best := best_row(rows)) is not None:
        axes.plot(steps[best], mean[best], "*", ms=16, zorder=3, label=f"kept: {mean[best]:.1f}")
    if (goal := config.run.stop_at) is not None:
        axes.axhline(goal, color="dimgrey", linestyle="--", label=f"stops at {goal:g}")
    axes.set(xlabel="real steps, without validation", ylabel="return", xlim=(0, None))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
    axes.legend(framealpha=0.6, fontsize="small")
    return figure


def _dreamt(rows: Sequence[Mapping[str, str]]) -> Figure:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(column(rows, "round"), column(rows, "dream_score"), ".-")
    axes.set(title="With no simulator, only the dream can tell", xlabel="round")
    axes.set_ylabel("discounted return in the dream")
    axes.grid(alpha=0.3)
    return figure
