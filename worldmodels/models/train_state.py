"""A network in training, with its optimiser and the running average of its weights."""

import copy
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from worldmodels.models import checkpoints
from worldmodels.weights import Weights, prefixed

Model = TypeVar("Model", bound=nn.Module)


class Averaging(NamedTuple):
    """Step n keeps the share min(decay, n / (n + ramp)) of the average."""

    decay: float
    ramp: int = 0
    # A pass over all weights is dear, so steps share one until their joint decay is under this.
    update_below: float = 1.0


@dataclass(frozen=True)
class Optimiser:
    """The settings of AdamW, and of what is done around each of its steps."""

    learning_rate: float
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    warm_up_steps: int = 1
    max_gradient: float | None = None  # its norm
    averaging: Averaging | None = None


class TrainState(Generic[Model]):
    """`learning_rate` may be changed between steps.

    With no averaging, `average` is the model itself.
    """

    def __init__(self, model: Model, settings: Optimiser, device: torch.device) -> None:
        self.average = model
        if settings.averaging is not None:
            self.average = checkpoints.place(copy.deepcopy(model), device)
            self.average.requires_grad_(False).eval()
        self.model = checkpoints.place(model, device).train()
        self.learning_rate = settings.learning_rate
        self.averaging = settings.averaging
        self.steps = 0
        self._settings = settings
        self._decay = 1.0  # since the average was last updated
        self._names = [name for name, x in self.model.named_parameters() if x.requires_grad]
        self._weights: list[Tensor] = [self.model.get_parameter(name) for name in self._names]
        self._averages: list[Tensor] = [self.average.get_parameter(name) for name in self._names]
        self._optimiser = torch.optim.AdamW(
            self._weights,
            settings.learning_rate,
            settings.betas,
            settings.eps,
            settings.weight_decay,
            fused=device.type in ("cpu", "cuda"),
        )

    @property
    def both(self) -> tuple[Model, Model]:
        return self.model, self.average

    def step(self, loss: Tensor) -> None:
        loss.backward(inputs=self._weights)
        self.descend()

    def descend(self) -> None:
        """The step, for weights that have their gradients already."""
        settings = self._settings
        self.steps += 1
        (group,) = self._optimiser.param_groups
        group["lr"] = self.learning_rate * min(self.steps / settings.warm_up_steps, 1)
        if settings.max_gradient is not None:
            nn.utils.clip_grad_norm_(self._weights, settings.max_gradient)
        self._optimiser.step()
        self._optimiser.zero_grad()
        if (averaging := self.averaging) is not None:
            self._decay *= min(averaging.decay, self.steps / (self.steps + averaging.ramp))
            if self._decay < averaging.update_below:
                self.update_average()

    @torch.no_grad()
    def update_average(self) -> None:
        """Take in the steps that are still waiting for their pass."""
        if self._decay == 1:
            return
        get_ema_multi_avg_fn(self._decay)(self._averages, self._weights, None)
        for copied, buffer in zip(self.average.buffers(), self.model.buffers(), strict=True):
            copied.copy_(buffer)
        self._decay = 1.0

    def is_finite(self) -> bool:
        return all(bool(weight.isfinite().all()) for weight in self._weights)

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = prefixed("model", checkpoints.arrays_of(self.model))
        if self.averaging is not None:
            self.update_average()
            arrays |= prefixed("average", checkpoints.arrays_of(self.average))
        return arrays | self.optimiser_arrays()

    def restore(self, saved: Weights) -> None:
        """From the `arrays` of a state like this one."""
        with checkpoints.interpreting(saved):
            self.model.load_state_dict(checkpoints.tensors_of(saved.under("model")))
            if self.averaging is not None:
                self.average.load_state_dict(checkpoints.tensors_of(saved.under("average")))
            self.restore_optimiser(saved)

    def optimiser_arrays(self) -> dict[str, np.ndarray]:
        return {
            f"adam.{self._names[index]}.{key}": value.cpu().numpy().copy()
            for index, moments in self._optimiser.state_dict()["state"].items()
            for key, value in moments.items()
        }

    def restore_optimiser(self, saved: Weights) -> None:
        if "moments" in saved.arrays:
            saved = self._with_named_moments(saved)
        state = {}
        for index, (name, weight) in enumerate(zip(self._names, self._weights, strict=True)):
            # A weight that has never had a gradient has no moments.
            if moments := checkpoints.tensors_of(saved.under(f"adam.{name}")):
                for key in "exp_avg", "exp_avg_sq":
                    # Fused Adam walks raw memory, so moments must be laid out like their weight.
                    moments[key] = torch.empty_like(weight).copy_(moments[key])
                state[index] = moments
        self.steps = max((int(moments["step"]) for moments in state.values()), default=0)
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": state})

    def _with_named_moments(self, saved: Weights) -> Weights:
        """Earlier releases stored the moments of all weights end to end, `[2, N]`."""
        ends = np.cumsum([weight.numel() for weight in self._weights])
        parts = np.split(saved.arrays["moments"], ends[:-1], axis=1)
        arrays: dict[str, np.ndarray] = {}
        for name, weight, part in zip(self._names, self._weights, parts, strict=True):
            mean, square = part.reshape(2, *weight.shape)
            moments = {"step": saved.arrays["steps"], "exp_avg": mean, "exp_avg_sq": square}
            arrays |= prefixed(f"adam.{name}", moments)
        return Weights(saved.kind, arrays, saved.meta, saved.origin)
