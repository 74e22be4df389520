"""What `fit` is given, and what it gives back."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn

from worldmodels.config.model_sections import Training
from worldmodels.models.train_state import Averaging, Optimiser
from worldmodels.training.job import Figures
from worldmodels.training.work import Work, settings_that_count
from worldmodels.weights import Weights

Model = TypeVar("Model", bound=nn.Module)

STATE_KIND = "training"
# What is validated and saved is a running average of the weights. It does the work of a decaying
# learning rate without needing to know the last epoch, so training can always be extended.
AVERAGING = Averaging(decay=0.99, ramp=9, update_below=0.92)
WARM_UP_STEPS = 20
VALIDATION_BATCHES = 32
SIZES_FROM_DATA = ("action_space", "disturbances")


def carried_optimiser(learning_rate: float, averaging: Averaging) -> Optimiser:
    """For a network that trains on from round to round, while its data change."""
    return Optimiser(
        learning_rate,
        betas=(0.9, 0.99),
        weight_decay=0.02,
        warm_up_steps=50,
        max_gradient=1.0,
        averaging=averaging,
    )


@runtime_checkable
class Callback(Protocol):
    def on_epoch_end(self, model: Any, name: str) -> object: ...


def for_epochs(callbacks: Sequence[object]) -> list[Callback]:
    return [each for each in callbacks if isinstance(each, Callback)]


def end_epoch(callbacks: Sequence[Callback], model: nn.Module, round_: int, epoch: int) -> None:
    for callback in callbacks:
        callback.on_epoch_end(model, f"round{round_}_epoch{epoch}")


@dataclass(frozen=True)
class TrainingSpec(Generic[Model]):
    kind: str
    section: str  # of the config, for messages
    settings: Training
    optimiser: Optimiser
    seed: int
    round: int
    device: torch.device
    meta: dict[str, Any]  # "model" holds the sizes, "inputs" the data's identities
    new: Callable[[Any], Model]
    # Fits a model's units to the data; the flag says that it has never been trained.
    prepare: Callable[[Model, bool], None]
    steps_per_epoch: int
    # An epoch's, given the model in training, the epoch's number and its random numbers.
    batches: Callable[[Model, int, np.random.Generator], Generator[Any, None, None]]
    loss: Callable[[Model, Any], Tensor]
    # Has at least "val_loss". None if nothing is held out, and then the last epoch is kept.
    validate: Callable[[Model], Figures] | None
    # Goes on from the last job's weights and optimiser, and not from the checkpoint.
    carry_on: bool = False
    callbacks: Sequence[Callback] = ()
    # `prepare` leaves a model that is fit for use. It is epoch 0, which the others must beat.
    keeps_start: bool = False
    least_gain: float = 0.0  # a smaller fall of the held-out loss does not renew the patience
    # Completes a model that is about to be the checkpoint.
    calibrate: Callable[[Model], None] | None = None
    # Training starts anew if new data change one of these sizes.
    restarts_on: Sequence[str] = SIZES_FROM_DATA

    @property
    def work(self) -> Work:
        named = {name: self.meta.get(name) for name in ("model", "vae", "inputs")}
        config = settings_that_count(self.settings)
        return named | {"config": config, "seed": self.seed, "round": self.round}


class Stored(NamedTuple):
    """What earlier training has left."""

    checkpoint: Weights | None  # the best epoch's running average
    state: Weights | None  # to resume from


class Progress(NamedTuple):
    """What is to be stored next. None leaves what is there."""

    checkpoint: Weights | None = None
    state: Weights | None = None
    rows: tuple[dict[str, object], ...] = ()  # for the log


def normal_like(shape: Sequence[int], rng: np.random.Generator, device: torch.device) -> Tensor:
    return torch.from_numpy(rng.standard_normal(tuple(shape), np.float32)).to(device)
