"""The loop that trains V and M: epochs, validation, early stopping and exact resumption."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn

from worldmodels import seeding
from worldmodels.config.model_sections import Training
from worldmodels.config.schema import at_round
from worldmodels.errors import WorldModelsError
from worldmodels.models import checkpoints, descent
from worldmodels.progress import bar, log
from worldmodels.runs.logs import Logs
from worldmodels.store import weights
from worldmodels.store.batches import HDF5DataGenerator
from worldmodels.store.prefetch import prefetched
from worldmodels.store.recording import Recording
from worldmodels.weights import Weights, prefixed
from worldmodels.workers.threads import torch_threads

Model = TypeVar("Model", bound=nn.Module)

# What is validated and saved is a running average of the weights. It does the work of a decaying
# learning rate without needing to know the last epoch, so training can always be extended.
AVERAGE_DECAY = 0.99
UPDATE_AT_DECAY = 0.92  # a pass over all weights is dear, so several steps share one
WARM_UP_STEPS = 20
VALIDATION_BATCHES = 32


@runtime_checkable
class Callback(Protocol):
    def on_epoch_end(self, model: Any, name: str) -> object: ...


@dataclass(frozen=True)
class TrainingSpec(Generic[Model]):
    kind: str
    section: str  # of the config, for messages
    settings: Training
    seed: int
    round: int
    device: torch.device
    logs: Logs
    checkpoint: Path
    state_file: Path  # to resume from
    meta: dict[str, Any]  # "model" holds the sizes, "inputs" the files' identities
    new: Callable[[Any], Model]
    # Fits a model's units to the data; the flag says that it has never been trained.
    prepare: Callable[[Model, bool], None]
    loss: Callable[[Model, Any, np.random.Generator], Tensor]
    validate: Callable[[Model], dict[str, float]]  # has at least "val_loss"
    batches: HDF5DataGenerator
    read_ahead: int = 2  # groups of batches
    max_gradient: float | None = None
    callbacks: Sequence[Callback] = ()


def fit(spec: TrainingSpec[Model]) -> dict[str, float]:
    """Train on from the checkpoint, if there is one. Returns the best epoch's validation figures,
    or nothing if no epoch was kept."""
    with torch_threads(spec.settings.threads):
        return _fit(spec)


def _fit(spec: TrainingSpec[Model]) -> dict[str, float]:
    settings = spec.settings
    job = seeding.fingerprint(spec.meta, settings.fingerprint_values(), spec.seed, spec.round)
    saved = weights.load_if_present(spec.checkpoint, spec.kind)
    if saved is not None and saved.meta.get("model") != spec.meta["model"]:
        raise WorldModelsError(
            f"{spec.checkpoint} has the sizes {saved.meta.get('model')}, but this needs "
            f"{spec.meta['model']}.\nMove that file away, or start a new run folder with -d."
        )
    ours = saved is not None and saved.meta.get("job") == job
    # A model that is new in a later round needs the first round's budget.
    fresh = saved is None or (ours and saved.meta["fresh"])
    epochs = at_round(settings.epochs, 1 if fresh else spec.round)
    if saved is not None and not epochs:
        log.info(f"{spec.kind}: unchanged, since {spec.section}.epochs is 0 in this round")
        return {}

    state = weights.load_if_present(spec.state_file, "training")
    if state is not None and state.meta.get("job") == job and (ours or _leads_from(state, saved)):
        trainer = Trainer.resume(spec, state)
    else:
        trainer = Trainer.begin(spec, saved)
        # Saved first, because the first epoch replaces the checkpoint that it starts from.
        weights.save(spec.state_file, trainer.state(job))
    history = trainer.history
    to_beat = math.inf
    # A new epoch must beat the earlier checkpoint on the held-out episodes. Otherwise a few epochs
    # in every round would add up to overfitting. An M that was made for another V is no rival.
    if saved is not None and not ours and saved.meta.get("vae") == spec.meta.get("vae"):
        to_beat = trainer.first_loss
        if saved.meta | spec.meta | {"round": spec.round} == saved.meta:
            log.info(f"{spec.kind}: training on from {spec.checkpoint} with the new settings")
    if len(history) > epochs:
        raise WorldModelsError(
            f"{spec.checkpoint} has had {len(history)} epochs, so {spec.section}.epochs "
            f"cannot be {epochs}. Raise it, or move that file away to start again."
        )

    def publish() -> None:
        meta = {"job": job, "fresh": fresh, "round": spec.round, "epoch": len(history)}
        meta |= spec.meta | {"config": settings.model_dump(mode="json"), "seed": spec.seed}
        arrays = checkpoints.arrays_of(trainer.average)
        weights.save(spec.checkpoint, Weights(spec.kind, arrays, meta))

    if not epochs:
        publish()
        return {}
    steps = settings.steps_per_epoch or len(spec.batches)
    with bar(f"train {spec.kind}", epochs * steps, "steps", len(history) * steps) as progress:
        while len(history) < epochs and trainer.epochs_since_best < settings.patience:
            figures = trainer.epoch(progress.update)
            progress.set_postfix(val_loss=figures["val_loss"], refresh=False)
            if trainer.epochs_since_best == 0 and figures["val_loss"] < to_beat:
                publish()
            row = {"round": spec.round, "job": job, "epoch": len(history), **figures}
            spec.logs.add(spec.kind, [row], key=("job", "epoch"))
            for callback in spec.callbacks:
                callback.on_epoch_end(trainer.average, f"round{spec.round}_epoch{len(history)}")
            weights.save(spec.state_file, trainer.state(job))
    if len(history) < epochs:
        log.info(f"{spec.kind}: stopped early, after {len(history)} of {epochs} epochs")
    best = history[-1 - trainer.epochs_since_best]
    if best["val_loss"] >= to_beat:
        log.warning(f"No epoch beat {spec.checkpoint}, so it is unchanged.")
        if saved is not None and saved.meta | spec.meta != saved.meta:
            # Later stages must still find the newest data through it.
            weights.save(spec.checkpoint, replace(saved, meta=saved.meta | spec.meta))
        return {}
    return best


def _leads_from(state: Weights, saved: Weights | None) -> bool:
    """Whether `state` may be resumed, though it has not yet replaced the checkpoint `saved`."""
    return not state.meta["history"] or (
        saved is not None and state.meta.get("began_from") == saved.identity
    )


class Trainer(Generic[Model]):
    def __init__(self, spec: TrainingSpec[Model], model: Model) -> None:
        self._spec = spec
        self.model = checkpoints.place(model, spec.device).train()
        self.average = checkpoints.place(copy.deepcopy(self.model), spec.device)
        self.average.requires_grad_(False).eval()
        self._decay = 1.0  # since the average was last updated
        self._optimiser = descent.adam(self.model)
        self.steps = 0
        self.first_loss = 0.0
        self.began_from: str | None = None
        self.history: list[dict[str, float]] = []

    @classmethod
    def begin(cls, spec: TrainingSpec[Model], saved: Weights | None) -> "Trainer[Model]":
        if saved is None:
            with descent.seeded(seeding.derive(spec.seed, spec.kind)):
                model = spec.new(spec.meta["model"])
        else:
            model = checkpoints.restore(spec.new, saved)
        spec.prepare(model, saved is None)
        trainer = cls(spec, model)
        trainer.first_loss = spec.validate(trainer.average)["val_loss"]
        trainer.began_from = None if saved is None else saved.identity
        return trainer

    @classmethod
    def resume(cls, spec: TrainingSpec[Model], state: Weights) -> "Trainer[Model]":
        current = Weights(spec.kind, state.under("model"), spec.meta, state.origin)
        trainer = cls(spec, checkpoints.restore(spec.new, current))
        with checkpoints.interpreting(state):
            trainer.average.load_state_dict(checkpoints.tensors_of(state.under("average")))
            checkpoints.restore_adam(trainer._optimiser, trainer.model, state)
            trainer.steps, trainer.first_loss = state.meta["steps"], state.meta["first_loss"]
            trainer.history = state.meta["history"]
            trainer.began_from = state.meta.get("began_from")
        return trainer

    def state(self, job: str) -> Weights:
        arrays = prefixed("model", checkpoints.arrays_of(self.model))
        arrays |= prefixed("average", checkpoints.arrays_of(self.average))
        arrays |= checkpoints.adam_arrays(self._optimiser, self.model)
        meta = {"steps": self.steps, "first_loss": self.first_loss, "history": self.history}
        return Weights("training", arrays, meta | {"job": job, "began_from": self.began_from})

    @property
    def epochs_since_best(self) -> int:
        losses = [figures["val_loss"] for figures in self.history]
        return len(losses) - 1 - losses.index(min(losses)) if losses else 0

    def epoch(self, on_step: Callable[[], object]) -> dict[str, float]:
        spec, number = self._spec, len(self.history)
        rng = seeding.generator(spec.seed, spec.kind, spec.round, number)
        losses = []
        batches = spec.batches.epoch(number, self._spec.settings.steps_per_epoch)
        # For a kind that draws from torch's own generator, as dropout does.
        seed = seeding.derive(spec.seed, spec.kind, spec.round, number)
        with prefetched(batches, spec.read_ahead) as ready, descent.seeded(seed):
            for batch in ready:
                losses.append(self.step(batch, rng))
                on_step()
        self._update_average()
        figures = {"train_loss": float(np.mean(losses)), **spec.validate(self.average)}
        # With few episodes the training and held-out losses can be far apart. So each has diverged
        # only if it is far above its own first value.
        for start, end in (
            (losses[0], figures["train_loss"]),
            (self.first_loss, figures["val_loss"]),
        ):
            level = max(start, self.first_loss)
            if not end < level + 10 * max(abs(level), 1):
                raise self._divergence(end)
        self.history.append(figures)
        return figures

    def step(self, batch: Any, rng: np.random.Generator) -> float:
        spec = self._spec
        self.steps += 1
        rate = self._spec.settings.learning_rate * min(self.steps / WARM_UP_STEPS, 1)
        loss = spec.loss(self.model, batch, rng)
        if not math.isfinite(value := loss.item()):
            raise self._divergence(value)
        descent.descend(self._optimiser, loss, rate, spec.max_gradient)
        self._decay *= min(AVERAGE_DECAY, self.steps / (self.steps + 9))
        if self._decay < UPDATE_AT_DECAY:
            self._update_average()
        return value

    @torch.no_grad()
    def _update_average(self) -> None:
        for average, weight in zip(self.average.parameters(), self.model.parameters(), strict=True):
            average.lerp_(weight, 1 - self._decay)
        for copied, buffer in zip(self.average.buffers(), self.model.buffers(), strict=True):
            copied.copy_(buffer)
        self._decay = 1.0

    def _divergence(self, loss: float) -> WorldModelsError:
        spec = self._spec
        return WorldModelsError(
            f"Training the {spec.kind} diverged in epoch {len(self.history) + 1}: the loss went "
            f"from {self.first_loss:.3g} to {loss:.3g}. The last good checkpoint is untouched.\n"
            f"Lower {spec.section}.learning_rate, which is {self._spec.settings.learning_rate:g}."
        )


def require_episodes(files: Sequence[Recording], usable: int, command: str) -> None:
    if usable < 2:
        names = ", ".join(str(file.path) for file in files)
        raise WorldModelsError(
            f"{command} needs at least 2 episodes, to train and to validate on, but has {usable} "
            f"from {names}. Add some with `wm record`."
        )


def normal_like(shape: Sequence[int], rng: np.random.Generator, device: torch.device) -> Tensor:
    return torch.from_numpy(rng.standard_normal(tuple(shape), np.float32)).to(device)
