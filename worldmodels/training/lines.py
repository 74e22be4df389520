"""Ridge regression, with its penalty and order chosen by held-out error over many steps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from worldmodels.models.calibration import HORIZON
from worldmodels.models.ensemble import BASELINE_CONTEXT, MEMBERS
from worldmodels.models.line import Columns, Line, Options, options_of, orders_up_to
from worldmodels.replay.history import History
from worldmodels.store.split import held_out_steps
from worldmodels.training.folds import Folds, mean_squares

PENALTIES = tuple(10.0**power for power in np.arange(-9, 1.1, 0.5))  # for each row
FEW_INPUTS = 64  # with more, every other penalty is tried
LAG_POWER = 2  # a weight's penalty grows so with its lag, which makes a long context harmless
CHOICE_STEPS = 16
CHOICE_RUNS = 128  # for each member
MOST_ROWS = 50_000
MOST_VALUES = 12_000_000  # of the windows that are fitted to
LONGEST_CONTEXT = 32
CONTEXT_SHARE = 0.25  # of a usual step's past: the most for a context longer than the baseline's
MOST_INPUTS = 512
ROWS_PER_INPUT = 4
DOUBLING_GAIN = 0.02  # the share of the error that a context twice as long must save
SMALLEST_ERROR = 1e-5  # in deviations, and near what float32 can tell


class Fit(NamedTuple):
    weights: Tensor  # [M, order N + 1, Z]
    penalty: float
    log_error: float  # held out


def folds_of(
    history: History,
    columns: Columns,
    disturbances: Sequence[int],
    members: int = MEMBERS,
    fraction: float = 1 / MEMBERS,
) -> Folds:
    """Fits the `columns` to the history first."""
    columns.fit(torch.from_numpy(history.z), torch.from_numpy(history.actions))
    held = held_out_steps(history.lengths, fraction, members)
    with_final_rows = np.insert(held, np.cumsum(history.lengths), False, axis=1)
    return Folds(history, columns, with_final_rows, tuple(disturbances))


def default_folds(history: History, disturbances: Sequence[int] = ()) -> Folds:
    """With columns of their own, for use beside an M of any kind."""
    space = history.task.action_space
    columns = Columns(history.z.shape[1], space.dim, options_of(space))
    return folds_of(history, columns, disturbances)


def fit_baseline(history: History, disturbances: Sequence[int] = ()) -> Line:
    """Plain ridge regression on the last 4 observations and actions, to hold any M against."""
    folds = default_folds(history, disturbances)
    options = options_of(history.task.action_space)
    return LineSearch(folds, options, lag_power=0).line_from_all_rows(BASELINE_CONTEXT)


class LineSearch:
    """Each member's line is fitted to its own rows, and judged on the rest."""

    def __init__(self, folds: Folds, options: Options, lag_power: float = LAG_POWER) -> None:
        self._folds = folds
        self._options = options
        self._lag_power = lag_power
        self._fits: dict[int, Fit] = {}
        columns = folds.columns.count
        most_inputs = min(MOST_INPUTS, folds.has_next.sum() / ROWS_PER_INPUT)
        self._orders = [
            order
            for order in orders_up_to(LONGEST_CONTEXT)
            if order <= min(BASELINE_CONTEXT, folds.usual_past)
            or (order * columns <= most_inputs and order <= CONTEXT_SHARE * folds.usual_past)
        ]

    def best_context(self) -> int:
        """Never less than the baseline's, if the episodes are long enough for that."""
        least = min(BASELINE_CONTEXT, self._orders[-1])
        orders = [order for order in self._orders if order >= least]
        return min(orders, key=lambda x: self._fit(x).log_error + DOUBLING_GAIN * np.log2(x))

    def line(self, context: int) -> Line:
        return self._line_of(context, [self._fit(order).weights for order in orders_up_to(context)])

    def line_from_all_rows(self, context: int) -> Line:
        """With one member, and the penalties that were chosen."""
        trained = np.ones_like(self._folds.held[:1])
        orders = orders_up_to(context)
        weights = [self.ridge(order, [self._fit(order).penalty], trained)[0] for order in orders]
        line = self._line_of(context, weights)
        line.spreads.copy_(self.errors(self.line(context), 1)[:, 0])
        return line

    def errors(self, line: Line, steps: int = HORIZON) -> Tensor:
        """The held-out root mean square `[orders, steps, Z]` of runs that begin with each order. It
        never falls with the horizon, so it is also defined where no run is long enough."""
        folds = self._folds

        def squares(rows: np.ndarray, order: int) -> Tensor:
            runs = folds.runs(rows, line.context, order, steps, held=True)
            return mean_squares(runs.errors(line.run(runs)), runs.mask)

        anywhere = folds.held_out_rows(CHOICE_RUNS, min(line.context, folds.usual_past))
        each = torch.stack([squares(anywhere, order) for order in line.orders])
        if folds.opening_share(line.context):
            # An episode may open with something that happens nowhere else.
            for number, order in enumerate(line.orders[:-1]):
                openings = folds.held_out_rows(CHOICE_RUNS, order, exactly=True)
                each[number] = each[number].maximum(squares(openings, order))
        return each.sqrt().cummax(1).values.clamp(min=SMALLEST_ERROR)

    def rows_for(self, order: int) -> np.ndarray:
        folds = self._folds
        most = min(MOST_ROWS, MOST_VALUES // (order * folds.columns.count))
        return folds.sample(min(order, folds.usual_past), most)

    def ridge(
        self,
        order: int,
        penalties: Sequence[float],
        trained: np.ndarray,
        targets: Tensor | None = None,
    ) -> Tensor:
        """`[penalties, M, order N + 1, Z]`, for members that are `trained` `[M, R]` on some rows.
        The `targets` `[M, rows_for(order), Z]` are the changes of z unless given."""
        folds = self._folds
        rows = self.rows_for(order)
        x = pad(folds.windows(rows, order, order), (0, 1), value=1.0).double()
        if targets is None:
            targets = folds.changes(rows).expand(len(trained), -1, -1)
        lags = torch.arange(1, order + 1).repeat_interleave(folds.columns.count).double()
        # The intercept is all but free.
        shape = pad(lags**self._lag_power, (0, 1), value=1e-6).diag()
        gram = x.T @ x
        each = []
        for is_trained, y in zip(torch.from_numpy(trained[:, rows]), targets, strict=True):
            left_out = x[~is_trained]
            own = gram - left_out.T @ left_out
            moments = x.T @ (y.double() * is_trained[:, None])
            count = max(int(is_trained.sum()), 1)
            solved = [torch.linalg.solve(own + p * count * shape, moments) for p in penalties]
            each.append(torch.stack(solved).float())
        return torch.stack(each, 1)

    def penalties(self, order: int) -> Sequence[float]:
        return PENALTIES if order * self._folds.columns.count <= FEW_INPUTS else PENALTIES[::2]

    def _fit(self, order: int) -> Fit:
        if order not in self._fits:
            self._fits[order] = self._search(order)
        return self._fits[order]

    def _search(self, order: int) -> Fit:
        folds = self._folds
        # All orders are judged on the same runs.
        rows = folds.held_out_rows(CHOICE_RUNS, self._orders[-1])
        runs = folds.runs(rows, order, order, CHOICE_STEPS, held=True)
        penalties = self.penalties(order)
        candidates = self.ridge(order, penalties, ~folds.held)
        line = self._new_line(order, len(folds.held))
        scores = []
        for weights in candidates:
            line.lines[-1].copy_(weights)
            scores.append(self._log_error(mean_squares(runs.errors(line.run(runs)), runs.mask)))
        best = int(np.argmin(scores))
        return Fit(candidates[best].clone(), penalties[best], scores[best])

    @staticmethod
    def _log_error(squares: Tensor) -> float:
        """Of `[T, Z]`. Each horizon counts alike, however large its errors are."""
        return float((squares.mean(1) + SMALLEST_ERROR**2).log().mean() / 2)

    def _line_of(self, context: int, weights: Sequence[Tensor]) -> Line:
        line = self._new_line(context, len(weights[0]))
        line.weights.copy_(torch.cat(list(weights), 1))
        return line

    def _new_line(self, context: int, members: int) -> Line:
        folds = self._folds
        space = folds.history.task.action_space
        line = Line(folds.latent_dim, space, context, self._options, members)
        line.columns.load_state_dict(folds.columns.state_dict())
        line.disturbances = folds.disturbances
        return line
