"""Measures an ensemble's bands, and the edge of its data, on held-out steps."""

import numpy as np
import torch

from worldmodels.models.calibration import (
    COVERAGE,
    REFERENCES,
    USUAL_SHARE,
    Calibration,
    nearest,
    typical_spread,
)
from worldmodels.models.ensemble import Ensemble
from worldmodels.models.line import Runs
from worldmodels.training.folds import Folds, spread_out

FEWEST_RUNS = 20  # that reach a horizon, for it to be measured
# A quantile of n independent errors is itself uncertain, so it is widened by 1 + this / n.
SMALL_SAMPLE = 0.5
# One member on steps that it never saw errs more than the ensemble will on new ones, and a member
# that has seen them errs less. So, as in Efron's .632 estimator, the second is given a share.
SEEN_SHARE = 0.3
SMALLEST_EDGE = 0.05


@torch.no_grad()
def calibrate_bands(model: Ensemble, runs: Runs, held_steps: int) -> None:
    """From `runs` among so many held-out steps. Each error is measured in the spread that was
    expected by the member which never saw the step."""
    predicted, tops = model.run(runs)
    swapped = runs._replace(past=runs.past.roll(1, 0), future=runs.future.roll(1, 0))
    predicted = predicted.lerp(model.run(swapped)[0].roll(-1, 0), SEEN_SHARE)
    line = model.line
    of_line = line.spreads[line.number_for(runs.seen + runs.taught)]
    spreads = model.spreads(torch.stack(tops, 2).flatten(1, 2), of_line).view_as(predicted)
    ratios = (runs.errors(predicted).abs() / typical_spread(spreads)).nan_to_num(1e30, 1e30)
    # A run that has left its member's held-out steps does not count again further on.
    mask = runs.mask.cummin(-1).values.flatten(0, 1).cpu()
    ratios = ratios.flatten(0, 1).cpu()
    counts = mask.sum(0).tolist()
    multiples = []
    for t, count in enumerate(counts):
        if not count or (t and count < max(FEWEST_RUNS, counts[0] / 4)):
            break
        # Runs that overlap err together.
        independent = min(count, max(held_steps / (t + 1), 1))
        quantile = np.quantile(ratios[mask[:, t], t].numpy(), COVERAGE, axis=0)
        multiples.append(torch.from_numpy(quantile) * (1 + SMALL_SAMPLE / independent))
    calibration = model.calibration
    calibration.multiples.zero_()
    calibration.horizon.fill_(len(multiples))
    if multiples:
        calibration.multiples[: len(multiples)] = torch.stack(multiples)


def record_extent(calibration: Calibration, folds: Folds) -> None:
    """One that was measured before also keeps some of what it saw then."""
    is_first = not calibration.horizon
    values = folds.values
    rows = spread_out(folds.history.at_steps(np.arange(len(values))), REFERENCES)
    references = values[np.resize(rows, REFERENCES)]
    low, high = values.aminmax(dim=0)
    if not is_first:
        # Where the new rows are few, each is there twice and none is lost.
        references = torch.cat([references[::2], calibration.references[::2]])
        if len(rows) <= REFERENCES // 2:
            references[: len(rows)] = values[rows]
        low = low.minimum(calibration.extremes[0])
        high = high.maximum(calibration.extremes[1])
    distances = [
        nearest(values[spread_out(np.flatnonzero(held), REFERENCES)], values[rows[~held[rows]]])
        for held in folds.held
        if held.any() and not held[rows].all()
    ]
    edge = float(torch.cat(distances).quantile(USUAL_SHARE)) if distances else 0.0
    calibration.references.copy_(references)
    calibration.extremes.copy_(torch.stack([low, high]))
    calibration.edge.fill_(max(edge, SMALLEST_EDGE))
