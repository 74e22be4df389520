"""A network that trains on from round to round, with its optimiser and its running average."""

import copy
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from worldmodels.errors import WorldModelsError
from worldmodels.models import checkpoints, descent
from worldmodels.weights import Weights, prefixed

Model = TypeVar("Model", bound=nn.Module)

WEIGHT_DECAY = 0.02
WARM_UP_STEPS = 50
MAX_GRADIENT = 1.0


class Trainee(Generic[Model]):
    def __init__(
        self, name: str, model: Model, rate: float, follow: float, device: torch.device
    ) -> None:
        """Each step moves the average the share `follow` of the way to the model."""
        self.name = name
        self.model = checkpoints.place(model, device).train()
        self.average = checkpoints.place(copy.deepcopy(model), device).requires_grad_(False).eval()
        self.steps = 0
        self._rate = rate
        self._optimiser = descent.adam(self.model, weight_decay=WEIGHT_DECAY, memory=0.99)
        self._follow = get_ema_multi_avg_fn(1 - follow)
        self._weights = list(self.average.parameters()), list(self.model.parameters())

    @property
    def both(self) -> tuple[Model, Model]:
        return self.model, self.average

    def step(self, loss: Tensor) -> None:
        self.steps += 1
        rate = self._rate * min(self.steps / WARM_UP_STEPS, 1)
        descent.descend(self._optimiser, loss, rate, MAX_GRADIENT)
        self._follow(*self._weights, None)

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = prefixed("model", checkpoints.arrays_of(self.model))
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise WorldModelsError(
                f"Training the {self.name} diverged. What was saved before is untouched. "
                f"Lower its learning rate, which is {self._rate:g}, and repeat the command."
            )
        arrays |= prefixed("average", checkpoints.arrays_of(self.average))
        arrays |= checkpoints.adam_arrays(self._optimiser, self.model)
        return prefixed(self.name, arrays | {"steps": np.array(self.steps)})

    def restore(self, state: Weights) -> None:
        own = Weights(state.kind, state.under(self.name), {}, state.origin)
        with checkpoints.interpreting(state):
            self.model.load_state_dict(checkpoints.tensors_of(own.under("model")))
            self.average.load_state_dict(checkpoints.tensors_of(own.under("average")))
            checkpoints.restore_adam(self._optimiser, self.model, own)
            self.steps = int(own.arrays["steps"])


def average_in(state: Weights, name: str) -> dict[str, np.ndarray]:
    """The running average of the trainee of that name, which is what dreams and plays."""
    return state.under(f"{name}.average")
