"""The picture of `wm bench`."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

COLUMNS = 5
MARKERS = "os^DvP"


class Panel(NamedTuple):
    title: str
    curve: np.ndarray  # [steps]
    published: Mapping[str, float]  # by method
    band: np.ndarray | None = None  # [2, steps]
    seeds: np.ndarray | None = None  # [steps, seeds]


def suite_figure(
    title: str,
    unit: str,
    steps: np.ndarray,
    published_steps: int,
    overall: Sequence[Panel],
    tasks: Sequence[Panel],
) -> Figure:
    rows = math.ceil(len(tasks) / COLUMNS)
    heights = [3.0, 2.1 * rows]
    figure = Figure(figsize=(13, sum(heights) + 0.9), layout="constrained")
    grid = figure.add_gridspec(2, height_ratios=heights)
    top, bottom = (figure.add_subfigure(grid[row]) for row in range(2))
    methods = list(tasks[0].published)
    for part, panels, shape, label in (
        (top, overall, (1, len(overall)), unit),
        (bottom, tasks, (rows, min(len(tasks), COLUMNS)), "return"),
    ):
        for number, panel in enumerate(panels):
            axes = part.add_subplot(*shape, number + 1)
            _draw(axes, panel, steps, published_steps, methods)
            axes.set_ylabel("" if number % shape[1] else label)
            axes.set_xlabel("steps" if number + shape[1] >= len(panels) else "")
    has_bands = overall[0].band is not None
    spread = "Bands: 95% stratified bootstrap. Thin lines: seeds." if has_bands else "One seed."
    figure.suptitle(
        f"{title}\n{spread} Marks: published means.", fontsize="medium", parse_math=False
    )
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=7)
    return figure


def _draw(
    axes: Axes, panel: Panel, steps: np.ndarray, published_steps: int, methods: list[str]
) -> None:
    if panel.band is not None:
        axes.fill_between(steps, *panel.band, color="C0", alpha=0.2, linewidth=0)
    if panel.seeds is not None:
        axes.plot(steps, panel.seeds, color="C0", alpha=0.35, linewidth=0.7)
    axes.plot(steps, panel.curve, ".-", color="C0", label="worldmodels")
    for method, score in panel.published.items():
        number = methods.index(method)
        marker = MARKERS[number % len(MARKERS)]
        axes.plot(
            published_steps, score, marker, color=f"C{number + 1}", fillstyle="none", label=method
        )
    axes.set_title(panel.title, fontsize="medium")
    axes.set_xlim(0, None)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
