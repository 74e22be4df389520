"""Finds continuous inputs for set points and limits, by quadratic programs on M's linearisation.

A plan is the inputs themselves, `[T, A]`. Each iteration adds a piecewise linear change to the last
one, so a decision carries on where the one before left off.
"""

from functools import cache

import daqp
import numpy as np
import torch
from torch import Tensor

from worldmodels.config.model_sections import Plan
from worldmodels.dreams.aims import TOLERANCE, Aims
from worldmodels.dreams.fused import FusedEnsemble
from worldmodels.dreams.outlook import Choice, Outlook
from worldmodels.errors import WorldModelsError
from worldmodels.models.ensemble import Ensemble
from worldmodels.models.memory import Memory

HORIZON = 32
ITERATIONS = 2
# Both in shares of an input's range.
NUDGE = 0.02  # by which slopes are measured
SETTLED = 0.15  # after a smaller change, the linearisation still holds
DAMPING = 1e-3  # on a change, so that inputs with no effect stay as they are
VIOLATION_WEIGHT = 1e6  # against 1 for a missed set point
SOLVED = (1, 4)  # DAQP's statuses: optimal, and optimal but for rounding


class GaussNewton:
    def __init__(self, memory: Memory, aims: Aims, settings: Plan) -> None:
        self._fused = FusedEnsemble(memory) if isinstance(memory, Ensemble) else None
        self._aims = aims
        self._iterations = settings.iterations or ITERATIONS
        self.horizon = settings.horizon or HORIZON
        self.blank = torch.full((self.horizon, len(aims.span)), torch.nan, dtype=torch.float64)

    def choose(self, outlook: Outlook, plans: Tensor) -> Choice:
        aims = self._aims
        last = outlook.last.double().numpy()
        inputs = self._start(plans.numpy(), last)
        for _ in range(self._iterations):
            before = inputs
            inputs, excess = self._improved(outlook, inputs, last)
            if (abs(inputs - before) / aims.span).max() < SETTLED or not outlook.has_time():
                break
        following = torch.from_numpy(np.concatenate([inputs[:, 1:], inputs[:, -1:]], 1))
        return Choice(torch.from_numpy(inputs[:, 0]), following, torch.from_numpy(excess))

    def _start(self, plans: np.ndarray, last: np.ndarray) -> np.ndarray:
        """`[E, T, A]` within the inputs' limits. With no plan yet, they stay as they are."""
        aims = self._aims
        middle = np.nan_to_num([aims.low, aims.high], posinf=0, neginf=0).mean(0)
        inputs = np.where(np.isnan(plans), np.where(np.isnan(last), middle, last)[:, None], plans)
        before = np.concatenate([last[:, None], inputs[:, :-1]], 1)
        if (abs(aims.allowed(inputs, before) - inputs) > TOLERANCE * aims.span).any():
            for t in range(self.horizon):
                last = inputs[:, t] = aims.allowed(inputs[:, t], last)
        return inputs

    def _improved(
        self, outlook: Outlook, inputs: np.ndarray, last: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Better inputs, and their excess over the output limits."""
        aims = self._aims
        shapes = _shapes(self.horizon, len(aims.span)) * aims.span
        nudges = NUDGE * np.concatenate([np.zeros_like(shapes[:1]), shapes])
        tried = torch.from_numpy(inputs[:, None] + nudges).flatten(0, 1)
        z, half_widths = outlook.respond(tried.float(), self._fused)
        steps = outlook.horizon
        before = outlook.last.repeat_interleave(len(nudges), 0)
        residuals = aims.residuals(z, tried[:, :steps], before, outlook.step)
        excess = aims.excess(z, half_widths.repeat_interleave(len(nudges), 0)).flatten(1)
        each = (x.unflatten(0, (len(inputs), len(nudges))).numpy() for x in (residuals, excess))
        improved, left = [], []
        for plan, previous, missed, beyond in zip(inputs, last, *each, strict=True):
            slopes = (beyond[1:] - beyond[0]).T / NUDGE
            rows, low, high = self._input_limits(plan[:steps], previous, shapes[:, :steps])
            jacobian = (missed[1:] - missed[0]).T / NUDGE
            change = _least_squares(jacobian, missed[0], rows, low, high, slopes, beyond[0])
            plan = plan + np.tensordot(change, shapes, 1)
            if outlook.distrusted:  # a decision that was only short of time keeps the plan's end
                plan[steps:] = plan[steps - 1]
            improved.append(plan)
            left.append((beyond[0] + slopes @ change).reshape(steps, -1))
        return np.stack(improved), np.stack(left)

    def _input_limits(
        self, plan: np.ndarray, last: np.ndarray, shapes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """low <= rows @ change <= high, for sizes and rates. No change always satisfies them."""
        aims = self._aims
        moves = np.diff(plan, axis=0, prepend=last[None])
        rows = np.stack([shapes, np.diff(shapes, axis=1, prepend=0)], 1) / aims.span
        low = np.minimum([aims.low - plan, -aims.rate - moves], 0) / aims.span
        high = np.maximum([aims.high - plan, aims.rate - moves], 0) / aims.span
        binds = np.isfinite(low) | np.isfinite(high)
        return rows[:, binds].T, low[binds], high[binds]


@cache
def _shapes(steps: int, inputs: int) -> np.ndarray:
    """Changes `[P, T, A]` that peak at the steps 0, 1, 2, 4, 8 and so on, for one input each."""
    knots = sorted({0, *(min(2**power, steps - 1) for power in range(steps.bit_length()))})
    peaks = np.stack([np.interp(np.arange(steps), knots, peak) for peak in np.eye(len(knots))])
    return np.einsum("kt,ab->katb", peaks, np.eye(inputs)).reshape(-1, steps, inputs)


def _least_squares(
    jacobian: np.ndarray,
    residuals: np.ndarray,
    rows: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    slopes: np.ndarray,
    excess: np.ndarray,
) -> np.ndarray:
    """The x with the least |residuals + jacobian x|², low <= rows x <= high, and
    excess + slopes x <= 0. If there is none, the last gives way, by the least sum of squares."""
    size = jacobian.shape[1]
    hessian = jacobian.T @ jacobian + DAMPING * np.eye(size)
    gradient = jacobian.T @ residuals
    matrix = np.concatenate([rows, slopes])
    upper = np.concatenate([high, -excess])
    lower = np.concatenate([low, np.full_like(excess, -np.inf)])
    x, _, status, _ = daqp.solve(hessian, gradient, np.ascontiguousarray(matrix), upper, lower)
    if status not in SOLVED:
        slack = len(excess)
        softened = VIOLATION_WEIGHT * np.eye(size + slack)
        softened[:size, :size] = hessian
        matrix = np.block([[rows, np.zeros((len(rows), slack))], [slopes, -np.eye(slack)]])
        matrix = np.ascontiguousarray(matrix)
        x, _, status, _ = daqp.solve(softened, np.pad(gradient, (0, slack)), matrix, upper, lower)
    if status not in SOLVED or not np.isfinite(x).all():
        raise WorldModelsError(
            f"No action could be computed from M's forecast (the solver's status is {status}). "
            "Check that the readings are in the units of the logs."
        )
    return x[:size]
