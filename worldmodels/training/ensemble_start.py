"""Where an ensemble's training starts: from the best line, or from an earlier model."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from worldmodels.episode import Ending
from worldmodels.models.ensemble import Ensemble
from worldmodels.models.line import NEVER, Line, Options
from worldmodels.training.calibrating import record_extent
from worldmodels.training.folds import Folds, spread_out
from worldmodels.training.lines import SMALLEST_ERROR, LineSearch

WHITENING_ROWS = 8192
ROWS_AT_ONCE = 4096
ROOM = 0.1  # of a usual change
NEGLIGIBLE = 1e-3  # in deviations: where the line errs by less, there is little to gain


def fit_units(model: Ensemble, folds: Folds, *, trained: bool) -> None:
    """What a trained model predicts stays as it is."""
    history = folds.history
    model.line.columns.load_state_dict(folds.columns.state_dict())
    rows = spread_out(history.at_steps(torch.arange(len(folds.age)).numpy()), WHITENING_ROWS)
    model.fit_whitening(folds.windows(rows, model.context, model.context), trained=trained)
    rewards = history.at_steps(history.rewards).astype(float)
    is_constant = rewards.min() == rewards.max()
    std = abs(rewards[0]) or 1.0 if is_constant else rewards.std()
    model.rescale_rewards(float(rewards.mean()), float(std), trained=trained)
    end_bias = model.outcomes.last_bias.data[..., 1]
    if has_outcomes(folds):
        end_bias[end_bias == NEVER] = 0
    elif not trained:
        end_bias.fill_(NEVER)
    if trained:
        return
    changes = folds.changes(folds.sample(1, WHITENING_ROWS))
    change_std = changes.square().mean(0).sqrt()
    model.change_std.copy_(torch.where(change_std > SMALLEST_ERROR, change_std, 1.0))


def has_outcomes(folds: Folds) -> bool:
    """Whether rewards vary, or episodes end."""
    history = folds.history
    rewards = history.at_steps(history.rewards)
    return bool(rewards.min() < rewards.max() or (history.endings == Ending.TERMINATED).any())


def measure_by(model: Ensemble, line: Line, search: LineSearch, folds: Folds) -> None:
    """The line's errors are the units of the networks' output, of the spread and of the loss."""
    errors = search.errors(line)
    if share := folds.opening_share(model.context):
        # Or a line that fails only as episodes open would leave the networks no room to help it.
        variances = errors.square()
        errors = errors.maximum(variances[-1].lerp(variances.mean(0), share).sqrt())
    model.line.spreads.copy_(errors[:, 0])
    model.set_gain(errors[-1, 0] * folds.predicted)
    squares = (errors.square() * folds.predicted).sum(-1) / max(int(folds.predicted.sum()), 1)
    model.line_errors.copy_(squares.sqrt().clamp(min=NEGLIGIBLE))


def leave_room(model: Ensemble, folds: Folds) -> None:
    """For data that are still to be played, and that the line may fit far worse than these."""
    least = ROOM * model.change_std * folds.predicted.to(model.device)
    model.set_gain(model.gain.maximum(least))


@torch.no_grad()
def start_from(model: Ensemble, line: Line) -> None:
    """The networks add nothing yet."""
    model.line.weights.copy_(line.weights)
    model.dynamics.last.zero_()
    model.dynamics.last_bias.zero_()


@torch.no_grad()
def follow(
    model: Ensemble, search: LineSearch, folds: Folds, held_out_loss: Callable[[Ensemble], float]
) -> None:
    """Move a trained model's line by a ridge fit to what the model misses in these rows.

    The penalty pulls towards the line as it was, so a few rows of a changed machine are enough.
    """
    line = model.line
    moves = []
    for order in line.orders:
        penalties = search.penalties(model.context)
        moves.append(
            search.ridge(order, penalties, ~folds.held, _misses(model, search, folds, order))
        )
    before = line.weights.clone()
    best = before
    lowest = held_out_loss(model)
    for move in torch.cat(moves, 2):
        line.weights.copy_(before + move)
        if (loss := held_out_loss(model)) < lowest or math.isnan(lowest):
            lowest = loss
            best = before + move
    line.weights.copy_(best)


def record_data(model: Ensemble, folds: Folds, options: Options) -> None:
    """What a forecast needs to know of the logs, when they are no longer at hand."""
    record_extent(model.calibration, folds)
    plain = LineSearch(folds, options, lag_power=0)
    context = model.baseline.context
    model.baseline.load_state_dict(plain.line_from_all_rows(context).state_dict())
    model.member_baselines.load_state_dict(plain.line(context).state_dict())


def _misses(model: Ensemble, search: LineSearch, folds: Folds, order: int) -> Tensor:
    """Each member's, one step after the rows that a line of that order is fitted to."""
    rows = search.rows_for(order)
    parts = [folds.changes(rows[:0]).expand(model.members, -1, -1)]
    for first in range(0, len(rows), ROWS_AT_ONCE):
        each = rows[None, first : first + ROWS_AT_ONCE].repeat(model.members, 0)
        runs = folds.runs(each, model.context, order, 1, held=False)
        parts.append(-runs.errors(model.run(runs)[0])[:, :, 0] * folds.predicted)
    return torch.cat(parts, 1)
