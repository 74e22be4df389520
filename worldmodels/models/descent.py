"""What every network's training has in common: a seeded start, and one step downhill."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For new weights. The caller's own random numbers are left as they were."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def adam(model: nn.Module, *, eps: float = 1e-8, weight_decay: float = 0) -> torch.optim.Optimizer:
    fused = next(model.parameters()).device.type in ("cpu", "cuda")
    kind = torch.optim.AdamW if weight_decay else torch.optim.Adam
    return kind(model.parameters(), eps=eps, weight_decay=weight_decay, fused=fused)


def descend(
    optimiser: torch.optim.Optimizer, loss: Tensor, rate: float, max_gradient: float | None
) -> None:
    (group,) = optimiser.param_groups
    group["lr"] = rate
    optimiser.zero_grad()
    loss.backward()
    if max_gradient is not None:
        nn.utils.clip_grad_norm_(group["params"], max_gradient)
    optimiser.step()
