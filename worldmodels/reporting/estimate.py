"""What an agent's episodes in the judges come to, in figures and in plain words."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldmodels import intervals
from worldmodels.agents.trial import Played
from worldmodels.dreams.aims import TOLERANCE, Aims
from worldmodels.intervals import from_to, readable

Figures = dict[str, Any]

BEST_SHARE = 0.1  # of the logs' stretches
# Of the agent's steps. The logs' own held-out steps have 1% outside.
SOME_OUTSIDE = 0.1
MOST_OUTSIDE = 0.3


def returns_of(played: Played, rewards: np.ndarray) -> np.ndarray:
    """In each world, `[W]`. No step is worth more or less than any of the logged `rewards`."""
    counted = played.rewards.double().clamp(rewards.min(), rewards.max())
    return torch.where(played.running, counted, 0).sum(-1).mean(-1).numpy()


def return_figures(
    played: Played, outside: Tensor, rewards: np.ndarray, logged: np.ndarray
) -> Figures:
    """Nothing is known of a step outside the logs. The estimate takes the judges' word for it, but
    the interval reaches down to where it is worth the lowest of the logged `rewards`."""
    by_judge = returns_of(played, rewards)
    wary = played._replace(rewards=played.rewards.masked_fill(outside, float(rewards.min())))
    low, _ = intervals.of_another(returns_of(wary, rewards))
    least, high = intervals.of_another(by_judge)
    best = np.sort(logged)[-max(round(BEST_SHARE * len(logged)), 1) :]
    interval = intervals.of_mean(logged)
    return {
        "estimate": float(by_judge.mean()),
        "interval": [min(low, least), high],
        "by_judge": by_judge.tolist(),
        "logs": {
            "mean": float(logged.mean()),
            "interval": interval and list(interval),
            "best_tenth": float(best.mean()),
            "episodes": len(logged),
        },
    }


def aim_figures(played: Played, aims: Aims) -> Figures:
    """Each set point's root mean squared error, and the share of episodes that break each limit on
    a reading. One that begins beyond a limit breaks it only by leaving it again."""
    running = played.running
    tracking = {}
    for name, changes in aims.control.track.items():
        column = aims.column(name, "observation", "action")
        is_input = column.role == "action"
        values = (played.actions if is_input else played.z[:, :, 1:])[..., column.entry]
        wanted = column.scaled(aims.scheduled(changes, int(not is_input), running.shape[-1]))
        squares = torch.where(running, (values - wanted) * column.scale, 0).square()
        errors = (squares.sum((1, 2)) / running.sum((1, 2))).sqrt().numpy()
        low, high = intervals.of_another(errors)
        tracking[name] = {"error": float(errors.mean()), "interval": [max(low, 0.0), high]}
    broken: dict[str, Tensor] = {}
    for name, column, sign, value in aims.output_limits:
        beyond = sign * (played.z[..., column.entry] - column.scaled(value)) > TOLERANCE
        leaves = beyond[..., 1:] & ~beyond[..., :-1] & running
        # One that never comes inside has not kept it either.
        broken[name] = broken.get(name, False) | leaves.any(-1) | beyond.all(-1)
    return {"tracking": tracking, "broken": {x: float(broken[x].float().mean()) for x in broken}}


def judged(figures: Figures) -> Figures:
    """With the `trust` that they deserve, and a `verdict`."""
    doubts = list(_doubts(figures))
    grades = {grade for grade, _ in doubts}
    trust = "none" if "none" in grades else "low" if grades else "fair"
    advice = {
        "fair": "Trust: fair. The agent stays where the logs can speak. The judges learned from "
        "those same logs, and miss failures that are rare in them, so the truth can lie under the "
        "interval. Watch its first real run.",
        "low": "Trust: low. Take these figures as a rough guide, and try the agent with care.",
        "none": "Trust: none. The logs cannot tell how this agent will do. Log more where it goes, "
        "or train it again with a higher ac_training.caution.",
    }
    verdict = [*_against_logs(figures, trust), *(text for _, text in doubts), advice[trust]]
    return figures | {"trust": trust, "verdict": verdict}


def in_words(figures: Figures) -> list[str]:
    episodes = f"{figures['episodes']:,} episodes of up to {figures['steps']:,} steps"
    lines = [f"With no simulator, {episodes} were played in {figures['judges']} new models."]
    if "estimate" in figures:
        logs = figures["logs"]
        within = f" ({from_to(*logs['interval'])})" if logs["interval"] else ""
        lines += [
            f"Estimated return: {readable(figures['estimate'])} ({from_to(*figures['interval'])})",
            f"The logs' own: {readable(logs['mean'])}{within}, and {readable(logs['best_tenth'])} "
            "in their best tenth",
        ]
    for name, each in figures.get("tracking", {}).items():
        error = f"{readable(each['error'])} ({from_to(*each['interval'])})"
        lines.append(f"Root mean squared error of {name} from its set point: {error}")
    for name, share in figures.get("broken", {}).items():
        lines.append(f"Episodes that break a limit of {name}: {share:.0%}")
    lines.append(f"Steps outside the logs: {figures['outside']:.0%}")
    return lines + figures["verdict"]


def _against_logs(figures: Figures, trust: str) -> Iterator[str]:
    if "estimate" not in figures or trust == "none":
        return
    low, high = figures["interval"]
    logs = figures["logs"]
    least, most = logs["interval"] or (-np.inf, np.inf)
    if low > most:
        yield "The agent is likely to do better than the logs did on average."
    elif high < least:
        yield "The agent is likely to do worse than the logs did on average."
    else:
        yield "The check cannot tell whether the agent does better than the logs did."


def _doubts(figures: Figures) -> Iterator[tuple[str, str]]:
    """Each with the most trust that it leaves."""
    if figures["outside"] > SOME_OUTSIDE:
        yield (
            "none" if figures["outside"] > MOST_OUTSIDE else "low",
            "It often goes where the logs never did, and there every model is guessing.",
        )
    if "estimate" not in figures:
        return
    promised = figures["promised"]
    # Outside the logs the judges disagree so widely that their interval would hold any promise.
    is_outside = figures["outside"] > SOME_OUTSIDE
    credible = max(figures["by_judge"]) if is_outside else figures["interval"][1]
    if promised is not None and promised > credible:
        yield (
            "low",
            f"It may exploit the model that it learned in, which promises {readable(promised)}.",
        )
