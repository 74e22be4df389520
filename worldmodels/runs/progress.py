"""What a run's logs say of how far it got, and when."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from worldmodels.errors import WorldModelsError
from worldmodels.runs.folder import RunFolder
from worldmodels.runs.planning import agent_to_plan_with
from worldmodels.store.metrics import best_row, column

CLOSING = ("evaluate", "report")


class LearningCurve(NamedTuple):
    """A number for each row of the run's log, or NaN."""

    steps: np.ndarray
    minutes: np.ndarray
    validation: np.ndarray
    exploring: np.ndarray
    kept: int | None  # the row of the best agent

    @classmethod
    def of(cls, run: RunFolder) -> "LearningCurve":
        timing = [row for row in run.logs.rows("timing") if row.get("stage") not in CLOSING]
        minutes = column(timing, "seconds") / 60
        total = minutes.sum() if timing else np.nan
        if not run.config.method.is_world_model:
            rows = run.logs.rows("learning")
            steps, exploring = column(rows, "frames"), column(rows, "play_return")
            # A learner is timed as a whole.
            elapsed = total * steps / max(steps.max(initial=0), 1)
        else:
            rows = run.logs.rows("rounds")
            steps, exploring = column(rows, "env_steps"), column(rows, "train_return")
            finish = np.array([row.get("stage") == "finish" for row in timing], bool)
            when = column(timing, "round") + finish / 2
            ends = column(rows, "round") + np.nan_to_num(column(rows, "finish")) / 2
            elapsed = np.array([minutes[when <= end].sum() if timing else np.nan for end in ends])
        return cls(steps, elapsed, column(rows, "return_mean"), exploring, best_row(rows))


def closing_evaluation(run: RunFolder) -> dict[str, Any] | None:
    """If it was of the agent that is now the best."""
    with suppress(OSError, ValueError, KeyError, TypeError, WorldModelsError):
        scores = json.loads(run.evaluation.read_bytes())
        if scores["agent"] == run.best_agent().identity and np.isfinite(scores["mean"]):
            return dict(scores)
    return None


def stored_estimate(run: RunFolder) -> dict[str, Any] | None:
    """What `wm eval` last found with no simulator, if that was of the best agent."""
    with suppress(OSError, ValueError, KeyError, TypeError, WorldModelsError):
        figures = json.loads(run.estimate.read_bytes())
        if figures["agent"] == agent_to_plan_with(run).identity:
            return dict(figures)
    return None
