"""How sure a mean is, and how such figures are printed. Every interval is at 95%.

scipy is imported where it is used, since it would slow the start of every command.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

FEWEST_DIGITS = 3
MOST_DIGITS = 8  # that a spread can ask for. Past them lies the rounding of float32.
Numbers = Sequence[float] | np.ndarray


def readable(value: float | np.floating, spread: float = 0.0) -> str:
    """A figure of any size, with at least three significant digits and one decimal.

    A `spread` that is small beside the value adds the digits that show it.
    """
    if value == 0 or not math.isfinite(value):
        return f"{value + 0.0:.1f}"
    exponent = math.floor(math.log10(math.fabs(value)))
    digits = max(FEWEST_DIGITS, exponent + 2 if exponent < 16 else 0)
    if 0 < spread < math.inf:
        digits = max(digits, min(exponent - math.floor(math.log10(spread)) + 2, MOST_DIGITS))
    return str(float(f"{value:.{digits}g}"))


def plus_minus(mean: float, deviation: float) -> str:
    return f"{readable(mean, deviation)} ± {readable(deviation)}"


def from_to(low: float, high: float) -> str:
    return f"{readable(low, high - low)} to {readable(high, high - low)}"


def is_lossless(rows: Sequence[Mapping[str, Any]]) -> bool:
    """In rows of `wm predict`, V's error is nothing beside M's, so it is not worth showing."""
    errors = [row for row in rows if row["reconstruction"] is not None]
    if any(row["measure"] != "RMSE" for row in errors):
        return False
    return sum(x["reconstruction"] for x in errors) <= 1e-3 * sum(x["model"] for x in errors)


def of_mean(values: Numbers) -> tuple[float, float] | None:
    """Student's, since a few values say little of their own spread. One has none."""
    if len(values) < 2:
        return None
    low, high = of_means(np.asarray(values, float))
    return float(low), float(high)


def of_means(values: np.ndarray) -> np.ndarray:
    """Student's, over the first axis: `[N, ...]` to `[2, ...]`."""
    from scipy.special import stdtrit

    count = len(values)
    half = stdtrit(count - 1, 0.975) * values.std(0, ddof=1) / count**0.5
    return np.stack([values.mean(0) - half, values.mean(0) + half])


def of_another(values: Numbers) -> tuple[float, float]:
    """Student's prediction interval, for one more value like these two or more."""
    mean = float(np.mean(values))
    _, high = of_means(np.asarray(values, float))
    half = float(high - mean) * math.sqrt(len(values) + 1)
    return mean - half, mean + half


def of_difference(values: Numbers, baseline: Numbers) -> tuple[float, float] | None:
    """Welch's, of the mean of `values` less that of `baseline`. Each needs two values."""
    from scipy.stats import ttest_ind

    if min(len(values), len(baseline)) < 2:
        return None
    # Seeds that all reach a task's top score are equal, which scipy takes for lost precision.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        low, high = ttest_ind(values, baseline, equal_var=False).confidence_interval()
    return float(low), float(high)


def of_share(hits: int, count: int) -> tuple[float, float]:
    """Wilson's, which stays honest at none and at all."""
    from scipy.stats import binomtest

    low, high = binomtest(hits, count).proportion_ci(method="wilson")
    return float(low), float(high)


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
    text = f"return {plus_minus(row['return_mean'], row['return_std'])}"
    if row["return_low"] is not None:
        text += f", mean within {from_to(row['return_low'], row['return_high'])}"
    if "success_rate" in row:
        text += f", success {row['success_rate']:.0%}"
    return text
