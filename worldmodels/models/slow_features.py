"""Linear projections that are fitted in closed form: principal components, and slow features."""

import torch
from torch import Tensor
from torch.nn.functional import pad

# Of the mean variance of a step. Without it, a feature that is still by chance would be chosen.
RIDGE = 0.03


def principal_axes(rows: Tensor, count: int) -> Tensor:
    """`[F, count]` for centred `[N, F]`, or fewer if there are no more."""
    return torch.svd_lowrank(rows, min(count, *rows.shape), niter=1)[2]


def slow_axes(rows: Tensor, actions: Tensor, stretches: Tensor, count: int) -> Tensor:
    """Slow feature analysis (Wiskott and Sejnowski, 2002), where a change that the actions explain
    is free. It gives the axes `[F, count]` for centred features `[N, F]`, the actions `[N, A]` that
    followed them, and the number `[N]` of each row's stretch of consecutive steps.

    An axis w has a large w' C w / w' R w. R is the covariance of what is left of a step's change,
    once it is regressed on the last two actions. For the first half of the axes, C is the
    covariance within stretches, or whatever sets one episode apart from another would take them
    all. For the rest it is the whole covariance. Along each axis, a step's change has a variance
    of up to 1, so a distance counts steps.
    """
    rows = rows.double()
    continues = stretches[1:] == stretches[:-1]
    changes = rows.diff(dim=0)[continues]
    earlier = pad(actions[:-1] * continues[:, None], (0, 0, 1, 0))
    causes = pad(torch.cat([actions, earlier], 1), (0, 1), value=1.0)[:-1][continues].double()
    unexplained = changes - causes @ (torch.linalg.pinv(causes) @ changes)

    whole = _covariance(rows)
    step = _covariance(changes)
    level = RIDGE * step.diag().mean() + 1e-6 * whole.diag().mean() + 1e-20
    ridge = level * torch.eye(len(step))
    free = _whitening(_covariance(unexplained) + ridge)
    means = rows.new_zeros(int(stretches.max()) + 1, rows.shape[1]).index_add_(0, stretches, rows)
    within = _covariance(rows - means[stretches] / stretches.bincount()[stretches, None])
    chosen = []
    for covariance, share in (within, count - count // 2), (whole, count // 2):
        ranked = free @ torch.linalg.eigh(free.T @ covariance @ free)[1].flip(1)
        chosen.append(ranked[:, :share])
        free = ranked[:, share:]
    axes = torch.cat(chosen, 1)
    axes = axes @ _whitening(axes.T @ (step + ridge) @ axes)
    return pad(axes, (0, count - axes.shape[1])).float()


def _covariance(rows: Tensor) -> Tensor:
    return rows.T @ rows / max(len(rows), 1)


def _whitening(covariance: Tensor) -> Tensor:
    """W with W' C W = I. It is triangular, so each axis is mixed only with those before it."""
    return torch.linalg.inv(torch.linalg.cholesky(covariance)).T
