"""A network that trains on from round to round, with its optimiser and its running average."""

import copy
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.swa_utils import get_ema_multi_avg_fn

from worldmodels.errors import WorldModelsError
from worldmodels.models import checkpoints
from worldmodels.weights import Weights, prefixed

Model = TypeVar("Model", bound=nn.Module)

ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "weight_decay": 0.02}
ADAM |= {"amsgrad": False, "maximize": False}
WARM_UP_STEPS = 50
MAX_GRADIENT = 1.0


class Trainee(Generic[Model]):
    def __init__(
        self, name: str, model: Model, rate: float, follow: float, device: torch.device
    ) -> None:
        """Each step moves the average the share `follow` of the way to the model."""
        self.name = name
        self.average = checkpoints.place(copy.deepcopy(model), device).requires_grad_(False).eval()
        self.model = checkpoints.place(model, device).train()
        # A tensor, so that a tape counts them too.
        self._steps = torch.zeros((), dtype=torch.float64)
        self._rate = rate
        self.follow_at(follow)
        pairs = zip(self.model.parameters(), self.average.parameters(), strict=True)
        trained = [(weight, average) for weight, average in pairs if weight.requires_grad]
        self._weights: list[Tensor] = [weight for weight, _ in trained]
        self._averages: list[Tensor] = [average for _, average in trained]
        # On networks this small, an `Optimizer` spends longer on its books than on arithmetic.
        self._moments = torch.zeros(2, sum(map(torch.numel, self._weights)), device=device)
        self._means, self._squares = map(self._shaped, self._moments)

    @property
    def both(self) -> tuple[Model, Model]:
        return self.model, self.average

    def follow_at(self, share: float) -> None:
        self._follow = get_ema_multi_avg_fn(1 - share)

    def step(self, loss: Tensor) -> None:
        """AdamW, after clipping the gradient's norm."""
        parts = torch.autograd.grad(loss, self._weights, materialize_grads=True)
        gradient = torch.cat([part.reshape(-1) for part in parts])
        gradient /= (gradient.norm() / MAX_GRADIENT).clamp(min=1)
        counts = gradient.new_empty(len(parts)).fill_(self._steps.float()).unbind()
        rate = self._rate * (self._steps.add_(1) / WARM_UP_STEPS).clamp(max=1)
        with torch.no_grad():
            adamw(
                self._weights,
                self._shaped(gradient),
                self._means,
                self._squares,
                [],
                list(counts),
                fused=gradient.device.type in ("cpu", "cuda"),
                lr=rate if gradient.device.type == "cpu" else float(rate),
                **ADAM,
            )
        self._follow(self._averages, self._weights, None)

    def _shaped(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([weight.numel() for weight in self._weights])
        return [part.view(weight.shape) for part, weight in zip(parts, self._weights, strict=True)]

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = prefixed("model", checkpoints.arrays_of(self.model))
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise WorldModelsError(
                f"Training the {self.name} diverged. What was saved before is untouched. "
                f"Lower its learning rate, which is {self._rate:g}, and repeat the command."
            )
        arrays |= prefixed("average", checkpoints.arrays_of(self.average))
        arrays["moments"] = self._moments.cpu().numpy()
        return prefixed(self.name, arrays | {"steps": np.array(int(self._steps))})

    def restore(self, state: Weights) -> None:
        own = Weights(state.kind, state.under(self.name), {}, state.origin)
        with checkpoints.interpreting(state):
            self.model.load_state_dict(checkpoints.tensors_of(own.under("model")))
            self.average.load_state_dict(checkpoints.tensors_of(own.under("average")))
            self._moments.copy_(torch.tensor(own.arrays["moments"]))
            self._steps.fill_(int(own.arrays["steps"]))


def average_in(state: Weights, name: str) -> dict[str, np.ndarray]:
    """The running average of the trainee of that name, which is what dreams and plays."""
    return state.under(f"{name}.average")
