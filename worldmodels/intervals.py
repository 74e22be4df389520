"""How sure a mean is. Every interval is at 95%."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from worldmodels import seeding

Z = 1.959964
RESAMPLES = 10_000
Numbers = Sequence[float] | np.ndarray


def of_mean(values: Numbers) -> tuple[float, float] | None:
    """Student's, since a few episodes say little of their own spread. One has none."""
    from scipy.special import stdtrit

    if (count := len(values)) < 2:
        return None
    half = stdtrit(count - 1, 0.975) * np.std(values, ddof=1) / count**0.5
    return float(np.mean(values) - half), float(np.mean(values) + half)


def of_share(hits: int, count: int) -> tuple[float, float]:
    """Wilson's, which stays honest at none and at all."""
    centre = hits + Z**2 / 2
    half = Z * (hits * (count - hits) / count + Z**2 / 4) ** 0.5
    return max((centre - half) / (count + Z**2), 0.0), min((centre + half) / (count + Z**2), 1.0)


def bootstrapped(values: np.ndarray) -> np.ndarray:
    """Of the mean over the first axis, by resampling it: `[N, ...]` to `[2, ...]`."""
    count = len(values)
    weights = seeding.generator("bootstrap").multinomial(count, [1 / count] * count, RESAMPLES)
    return np.quantile(weights @ values / count, [0.025, 0.975], axis=0)


def of_episodes(returns: Numbers, successes: Sequence[bool | None]) -> dict[str, Any]:
    """Where any episode says whether it succeeded, one that does not has failed."""
    interval = of_mean(returns)
    figures: dict[str, Any] = {"interval": interval and list(interval)}
    if any(success is not None for success in successes):
        hits = sum(map(bool, successes))
        figures["success_rate"] = hits / len(successes)
        figures["success_interval"] = list(of_share(hits, len(successes)))
    return figures


def as_columns(returns: Numbers, successes: Sequence[bool | None]) -> dict[str, object]:
    """For a row of a log."""
    figures = of_episodes(returns, successes)
    low, high = figures["interval"] or (None, None)
    row: dict[str, object] = {
        "return_mean": float(np.mean(returns)),
        "return_std": float(np.std(returns)),
    }
    row |= {"return_low": low, "return_high": high}
    if "success_rate" in figures:
        low, high = figures["success_interval"]
        row |= {"success_rate": figures["success_rate"], "success_low": low, "success_high": high}
    return row


def in_words(row: dict[str, Any]) -> str:
    """Of such a row."""
    text = f"return {row['return_mean']:.1f} ± {row['return_std']:.1f}"
    if row["return_low"] is not None:
        text += f", mean within {row['return_low']:.1f} to {row['return_high']:.1f}"
    if "success_rate" in row:
        text += f", success {row['success_rate']:.0%}"
    return text
