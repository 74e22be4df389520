"""A suite's score over tasks and seeds, as in Agarwal and others, *Deep Reinforcement Learning at
the Edge of the Statistical Precipice* (2021). `scores` is `[..., seeds, tasks]`."""

from collections.abc import Callable

import numpy as np
from scipy import stats

RESAMPLES = 10_000
Aggregate = Callable[[np.ndarray], np.ndarray]


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Of the middle half of all runs."""
    return stats.trim_mean(scores.reshape(*scores.shape[:-2], -1), 0.25, axis=-1)


def mean(scores: np.ndarray) -> np.ndarray:
    return scores.mean((-2, -1))


def median(scores: np.ndarray) -> np.ndarray:
    """Of the tasks' means."""
    return np.median(scores.mean(-2), axis=-1)


AGGREGATES: dict[str, Aggregate] = {"iqm": interquartile_mean, "mean": mean, "median": median}


def interval(aggregate: Aggregate, scores: np.ndarray) -> tuple[float, float] | None:
    """The 95% percentile bootstrap, which draws the seeds of each task apart. One seed has none."""
    if len(scores) < 2:
        return None
    low, high = stats.bootstrap(
        tuple(scores.T),
        lambda *tasks, axis: aggregate(np.stack(tasks, -1)),
        n_resamples=RESAMPLES,
        batch=1000,
        method="percentile",
        random_state=np.random.default_rng(0),
    ).confidence_interval
    return float(low), float(high)
