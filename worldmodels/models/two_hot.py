"""A number as a distribution over bins, so that a rare large one cannot swamp the small ones."""

import math

import torch
from torch import Tensor, nn

COUNT = 41
LOG_REACH = 7.0


class TwoHot(nn.Module):
    """Bins on a signed log scale. A target is shared between the two bins around it, in such
    proportions that their mean is the target."""

    reach = math.expm1(LOG_REACH)
    centres: Tensor

    def __init__(self) -> None:
        super().__init__()
        even = torch.linspace(-LOG_REACH, LOG_REACH, COUNT)
        self.register_buffer("centres", even.sign() * even.abs().expm1())

    def __len__(self) -> int:
        return COUNT

    def mean(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1) @ self.centres

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The cross-entropy of `[..., bins]` against `[...]`."""
        above = torch.searchsorted(self.centres, targets.contiguous()).clamp(1, COUNT - 1)
        low = self.centres[above - 1]
        share = ((targets - low) / (self.centres[above] - low)).clamp(0, 1)
        both = logits.log_softmax(-1).gather(-1, torch.stack([above - 1, above], -1))
        return -torch.lerp(both[..., 0], both[..., 1], share)
