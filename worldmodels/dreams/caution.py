"""With no simulator, nothing corrects M where it has seen no data. Dreams pay to go there."""

import torch
from torch import Tensor

REFERENCES = 2048
USUAL_SHARE = 0.95


class Caution:
    """A cost on how far a step lies from the nearest recorded one, in z and action together.

    Nothing is paid within the distance that 95% of recorded steps keep to those of other episodes.
    At twice that distance, a step costs `weight` times the range of the rewards, 0 included.
    """

    def __init__(self, steps: Tensor, odd: Tensor, rewards: Tensor, weight: float) -> None:
        """`steps` `[N, Z + A]` are the recorded ones, and `odd` `[N]` marks every other episode."""
        std = steps.std(0, correction=0)
        self._scale = 1 / torch.where(std > 1e-6, std, 1.0)
        points = steps * self._scale
        if odd.all() or not odd.any():
            odd = torch.arange(len(odd), device=odd.device) >= len(odd) / 2
        self._known = _thinned(points[~odd])
        usual = self._distance(_thinned(points[odd])).quantile(USUAL_SHARE) if odd.any() else 0
        self._known = _thinned(points)
        self._usual = max(float(usual), 0.01)
        self._price = weight * float(rewards.max().clamp(min=0) - rewards.min().clamp(max=0))

    def cost(self, steps: Tensor) -> Tensor:
        """`[..., Z + A]` to `[...]`. Its gradient leads back towards the data."""
        return self._price * (self._distance(steps * self._scale) / self._usual - 1).relu()

    def _distance(self, points: Tensor) -> Tensor:
        with torch.no_grad():
            nearest = torch.cdist(points.flatten(0, -2), self._known).argmin(-1)
        return (points - self._known[nearest].view_as(points)).norm(dim=-1)


def _thinned(points: Tensor) -> Tensor:
    return points[:: -(-len(points) // REFERENCES) or 1]
