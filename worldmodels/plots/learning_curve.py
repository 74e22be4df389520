"""How the agent improved from round to round."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from worldmodels.plots.canvas import save_figure
from worldmodels.store.metrics import read_rows


def draw_learning_curve(table: Path, path: Path, horizon: int) -> None:
    rows = read_rows(table)
    rounds, mean, std, dream, real = (
        np.array([float(row.get(name) or "nan") for row in rows])
        for name in ("round", "return_mean", "return_std", "dream_score", "real_score")
    )
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.errorbar(rounds, mean, std, marker="o", capsize=3, label="mean ± deviation")
    if np.isfinite(mean).any():
        best = int(np.nanargmax(mean))
        left.plot(
            rounds[best], mean[best], "*", markersize=16, zorder=3, label=f"best: {mean[best]:.1f}"
        )
    left.set(title="Real validation episodes", ylabel="return")
    right.plot(rounds, real, marker="o", label="real")
    right.plot(rounds, dream, marker="o", label="dream")
    right.set(title="What the dream promised", ylabel=f"return over {horizon} steps")
    for axes in (left, right):
        axes.set_xlabel("round")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right", framealpha=0.6)
    save_figure(path, figure)
