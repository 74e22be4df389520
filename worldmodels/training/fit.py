"""The loop that trains V and M: epochs, validation, early stopping and exact resumption.

It touches no file. It starts from stored weights, and yields the new ones after every epoch.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Generic

import numpy as np

from worldmodels import seeding
from worldmodels.config.schema import at_round
from worldmodels.errors import WorldModelsError
from worldmodels.models import checkpoints, descent
from worldmodels.models.train_state import TrainState
from worldmodels.progress import bar, log
from worldmodels.training.job import Figures, Job
from worldmodels.training.spec import (
    SIZES_FROM_DATA,
    STATE_KIND,
    Model,
    Progress,
    Stored,
    TrainingSpec,
    end_epoch,
)
from worldmodels.training.work import differences
from worldmodels.weights import Weights


def fit(spec: TrainingSpec[Model], stored: Stored) -> Iterator[Progress]:
    """Train on from what is stored. Work that is finished trains nothing."""
    stored = _usable(spec, stored)
    checkpoint = stored.checkpoint
    job = _job_to_resume(spec, stored)
    # A model that is new in a later round needs the first round's budget.
    fresh = checkpoint is None or (job is not None and job.fresh)
    epochs = at_round(spec.settings.epochs, 1 if fresh else spec.round)
    if checkpoint is not None and not epochs:
        log.info(f"{spec.kind}: unchanged, since {spec.section}.epochs is 0 in this round")
        return

    if job is None or stored.state is None:
        trainer = Trainer.begin(spec, stored)
        # Saved first, because the first epoch replaces the checkpoint that it starts from.
        yield Progress(state=trainer.state())
    else:
        trainer = Trainer(spec, _restored(spec, stored.state), job)
    job = trainer.job
    if len(job.history) > epochs and checkpoint is not None:
        raise WorldModelsError(
            f"{checkpoint.origin} has had {len(job.history)} epochs, so {spec.section}.epochs "
            f"cannot be {epochs}. Raise it, or move that file away to start again."
        )
    if job.start is not None and not job.history:
        yield Progress(trainer.checkpoint(), rows=(trainer.row(job.start),))
    elif not epochs:
        yield Progress(checkpoint=trainer.checkpoint())
    if not epochs:
        return

    yield from trainer.epochs(until=epochs)
    if len(job.history) < epochs:
        log.info(f"{spec.kind}: stopped early, after {job.epochs} epochs")
    if checkpoint is None or trainer.has_published or job.start is not None:
        return
    if job.kept is None and not job.earlier_losses:
        log.warning(f"No epoch beat {checkpoint.origin}, so it is unchanged.")
    # Later stages must still find the newest data through it.
    about_data = (spec.meta.keys() & checkpoint.meta.keys()) - {"model"}
    meta = checkpoint.meta | {key: spec.meta[key] for key in about_data}
    if meta != checkpoint.meta:
        yield Progress(replace(checkpoint, meta=meta))


def _usable(spec: TrainingSpec[Model], stored: Stored) -> Stored:
    """Nothing, if new data have changed what the network takes in."""
    if stored.checkpoint is None:
        return stored
    theirs = stored.checkpoint.meta.get("model", {})
    sizes = spec.meta["model"]
    configured = {key: value for key, value in sizes.items() if key not in SIZES_FROM_DATA}
    if differences({"model": theirs}, {"model": configured}):
        raise WorldModelsError(
            f"{stored.checkpoint.origin} has the sizes {theirs}, but this needs {sizes}.\n"
            "Move that file away, or start a new run folder with -d."
        )
    for key in spec.restarts_on:
        if theirs.get(key) != sizes.get(key):
            log.warning(f"{spec.kind}: starts anew, since the data have changed its {key}.")
            return Stored(None, None)
    return stored


def _job_to_resume(spec: TrainingSpec[Model], stored: Stored) -> Job | None:
    """The stored one, if it is this work and the checkpoint has not been replaced by hand."""
    if stored.state is None:
        return None
    job = Job.of(stored.state)
    if differences(job.work, spec.work):
        return None
    checkpoint = stored.checkpoint
    if checkpoint is None:
        return job if job.fresh and not job.history else None
    is_ours = checkpoint.meta.get("job") == job.label
    return job if is_ours or checkpoint.identity == job.began_from else None


def _restored(spec: TrainingSpec[Model], state: Weights) -> TrainState[Model]:
    current = Weights(spec.kind, state.under("model"), spec.meta, state.origin)
    network = TrainState(checkpoints.restore(spec.new, current), spec.optimiser, spec.device)
    network.restore(state)
    return network


def _starting_network(spec: TrainingSpec[Model], stored: Stored) -> TrainState[Model]:
    checkpoint, state = stored
    if checkpoint is not None and state is not None and spec.carry_on:
        network = _restored(spec, state)
        for model in network.both:
            spec.prepare(model, False)
        return network
    if checkpoint is None:
        with descent.seeded(seeding.derive(spec.seed, spec.kind)):
            model = spec.new(spec.meta["model"])
    else:
        model = checkpoints.restore(spec.new, checkpoint)
    spec.prepare(model, checkpoint is None)
    return TrainState(model, spec.optimiser, spec.device)


def _rival(spec: TrainingSpec[Model], checkpoint: Weights | None) -> Weights | None:
    """The checkpoint, if a new epoch must beat it on the held-out data. Otherwise a few epochs in
    every round would add up to overfitting."""
    if checkpoint is None or checkpoint.meta.get("vae") != spec.meta.get("vae"):
        return None
    # A network that carries on is to take in new data, even if none of it is held out.
    has_new_data = checkpoint.meta.get("inputs") != spec.meta["inputs"]
    return None if spec.carry_on and has_new_data else checkpoint


class Trainer(Generic[Model]):
    def __init__(self, spec: TrainingSpec[Model], network: TrainState[Model], job: Job) -> None:
        self._spec = spec
        self._network = network
        self.job = job
        self.has_published = False

    @classmethod
    def begin(cls, spec: TrainingSpec[Model], stored: Stored) -> "Trainer[Model]":
        checkpoint, state = stored
        network = _starting_network(spec, stored)
        job = Job(spec.work, seeding.fingerprint(spec.work), fresh=checkpoint is None)
        job.began_from = None if checkpoint is None else checkpoint.identity
        rival = _rival(spec, checkpoint)
        previous = None if state is None else Job.of(state)
        changed = set() if previous is None else differences(previous.work, spec.work)
        if rival is not None and changed == {"config"}:
            log.info(f"{spec.kind}: training on from {rival.origin} with the new settings")
        if spec.validate is not None and spec.keeps_start:
            job.start = spec.validate(network.average)
            job.first_loss = job.to_beat = job.start["val_loss"]
        elif spec.validate is not None and not spec.carry_on:
            job.first_loss = spec.validate(network.average)["val_loss"]
            job.to_beat = None if rival is None else job.first_loss
        elif spec.validate is not None and rival is not None:
            if previous is not None and changed == {"round"}:
                job.follow(previous)
            if job.to_beat is None:
                model = checkpoints.place(checkpoints.restore(spec.new, rival), spec.device)
                job.to_beat = spec.validate(model)["val_loss"]
        return cls(spec, network, job)

    def epochs(self, until: int) -> Iterator[Progress]:
        spec = self._spec
        job = self.job
        steps = spec.steps_per_epoch
        done = len(job.history) * steps
        with bar(f"train {spec.kind}", until * steps, "steps", done) as progress:
            while len(job.history) < until and not self._has_stalled:
                figures = self.epoch(progress.update)
                job.history.append(figures)
                if "val_loss" in figures:
                    progress.set_postfix(val_loss=figures["val_loss"], refresh=False)
                checkpoint = None
                if job.kept is figures:
                    checkpoint = self.checkpoint()
                    self.has_published = True
                end_epoch(spec.callbacks, self._network.average, spec.round, len(job.history))
                yield Progress(checkpoint, self.state(), (self.row(figures),))

    @property
    def _has_stalled(self) -> bool:
        return self.job.epochs_since_gain(self._spec.least_gain) >= self._spec.settings.patience

    def row(self, figures: Figures) -> dict[str, object]:
        """For the log. Epoch 0 has no training loss."""
        place = {"round": self._spec.round, "job": self.job.label, "epoch": self.job.epochs}
        return {**place, "train_loss": None, **figures}

    def epoch(self, on_step: Callable[[], object]) -> Figures:
        spec = self._spec
        network = self._network
        number = len(self.job.history)
        rng = seeding.generator(spec.seed, spec.kind, spec.round, number)
        # For a kind that draws from torch's own generator, as dropout does.
        seed = seeding.derive(spec.seed, spec.kind, spec.round, number)
        losses = []
        with closing(spec.batches(network.model, number, rng)) as batches, descent.seeded(seed):
            for batch in batches:
                loss = spec.loss(network.model, batch)
                losses.append(loss.item())
                if not math.isfinite(losses[-1]):
                    raise self._divergence(losses[0], losses[-1])
                network.step(loss)
                on_step()
        network.update_average()
        figures = {"train_loss": float(np.mean(losses))}
        if spec.validate is not None:
            figures |= spec.validate(network.average)
        self._check_divergence(losses[0], figures)
        return figures

    def checkpoint(self) -> Weights:
        spec = self._spec
        if spec.calibrate is not None:
            spec.calibrate(self._network.average)
        meta = {"job": self.job.label, "round": spec.round, "epoch": self.job.epochs}
        meta |= spec.meta | {"config": spec.settings.model_dump(mode="json"), "seed": spec.seed}
        return Weights(spec.kind, checkpoints.arrays_of(self._network.average), meta)

    def state(self) -> Weights:
        return Weights(STATE_KIND, self._network.arrays(), self.job.as_meta())

    def _check_divergence(self, first_batch: float, figures: Figures) -> None:
        held_out = figures.get("val_loss", 0.0)
        if not (self._network.is_finite() and math.isfinite(held_out)):
            raise self._divergence(first_batch, math.nan)
        if (first := self.job.first_loss) is None:
            return
        # With few episodes the training and held-out losses can be far apart. So each has diverged
        # only if it is far above its own first value.
        if _is_far_above(figures["train_loss"], max(first_batch, first)):
            raise self._divergence(first_batch, figures["train_loss"])
        is_overfitting = figures["train_loss"] < min(first_batch, first)
        if _is_far_above(held_out, first) and not is_overfitting:
            raise self._divergence(first, held_out)

    def _divergence(self, before: float, after: float) -> WorldModelsError:
        spec = self._spec
        return WorldModelsError(
            f"Training the {spec.kind} diverged in epoch {len(self.job.history) + 1}: the loss "
            f"went from {before:.3g} to {after:.3g}. The last good checkpoint is untouched.\n"
            f"Lower {spec.section}.learning_rate, which is {spec.settings.learning_rate:g}."
        )


def _is_far_above(loss: float, level: float) -> bool:
    return loss >= level + 10 * max(abs(level), 1)
