"""Trains M: its loss, its optimiser, and the figures on held-out data."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldmodels import seeding
from worldmodels.config.model_sections import RnnTraining
from worldmodels.config.schema import at_round
from worldmodels.models import checkpoints, kinds
from worldmodels.models.disturbances import disturbance_entries
from worldmodels.models.memory import Memory
from worldmodels.models.memory_loss import Batch, Losses, memory_losses, repeat_last_nll
from worldmodels.models.precision import fast_products
from worldmodels.models.train_state import Averaging, Optimiser
from worldmodels.progress import hushed
from worldmodels.replay.history import History
from worldmodels.signals import stored_signals, with_role
from worldmodels.task import ActionSpace
from worldmodels.training import migration
from worldmodels.training.ensemble import LEAST_GAIN, EnsembleTraining
from worldmodels.training.fit import fit
from worldmodels.training.job import Figures
from worldmodels.training.loss_term import own_loss
from worldmodels.training.memory_data import HistoryLatents, MemoryData
from worldmodels.training.spec import (
    AVERAGING,
    WARM_UP_STEPS,
    Callback,
    Progress,
    Stored,
    TrainingSpec,
    carried_optimiser,
)
from worldmodels.weights import Weights
from worldmodels.workers.threads import torch_threads

CARRIED_AVERAGING = Averaging(decay=0.98)
FIGURES = ("val_loss", "val_nll", "val_reward", "val_termination", "val_drift")
BASELINES = ("nll_repeat_last", "nll_shuffled_actions")


@dataclass(frozen=True)
class MemoryRound:
    """M's training in one round. Calling it touches no file, so a worker can."""

    settings: RnnTraining
    seed: int
    round: int
    device: torch.device
    vae: Weights | None
    latents: list[str]  # the files' names, for later stages
    stored: Stored
    has_simulator: bool

    def __call__(self, history: History) -> list[Progress]:
        with self.computing(), hushed():
            return list(fit(*self.on_history(history)))

    @contextmanager
    def computing(self) -> Iterator[None]:
        """One that carries on trains beside C, and must give the same numbers if it does not."""
        settings = self.settings
        with (
            torch_threads(settings.threads or int(settings.carry_on)),
            fast_products(settings.carry_on and not settings.is_ensemble),
        ):
            yield

    def on_history(
        self, history: History, callbacks: Sequence[Callback] = ()
    ) -> tuple[TrainingSpec[Memory], Stored]:
        task = history.task
        sizes = self.sizes(history.z.shape[1], task.action_space, task.signals)
        meta = {"model": sizes, "vae": history.vae, "inputs": [history.identity]}
        if self.settings.is_ensemble:
            return self._ensemble_spec(history, meta, callbacks), self.stored
        data = HistoryLatents(self.settings, history, self.device)
        return self.spec(data, meta, callbacks), migration.with_inputs(self.stored, history)

    def sizes(self, latent_dim: int, space: ActionSpace, signals: Sequence[Any]) -> dict[str, Any]:
        sizes = {"latent_dim": latent_dim, "action_space": space.model_dump(mode="json")}
        if self.vae is not None and with_role(stored_signals(signals), "disturbance"):
            sizes["disturbances"] = disturbance_entries(checkpoints.vae_from(self.vae), signals)
        return sizes | self.settings.sizes()

    def spec(
        self, data: MemoryData, meta: dict[str, Any], callbacks: Sequence[Callback]
    ) -> TrainingSpec[Memory]:
        settings = self.settings
        steps = settings.steps_per_epoch or data.batches_per_pass

        def loss(model: Memory, batch: Batch) -> Tensor:
            losses = memory_losses(model, batch, settings.open_loop_steps, data.weighting)
            return _total(losses, settings) + own_loss(settings, model, batch)

        return TrainingSpec(
            kind="memory",
            section="rnn_training",
            settings=settings,
            optimiser=_optimiser(settings),
            seed=self.seed,
            round=self.round,
            device=self.device,
            meta=meta | {"latents": self.latents},
            new=kinds.new_memory,
            prepare=data.fit_units,
            steps_per_epoch=steps,
            batches=lambda model, epoch, rng: data.training(model, epoch, steps, rng),
            loss=loss,
            validate=partial(_validate, data, settings) if data.holds_out else None,
            carry_on=settings.carry_on,
            callbacks=callbacks,
        )

    def _ensemble_spec(
        self, history: History, meta: dict[str, Any], callbacks: Sequence[Callback]
    ) -> TrainingSpec[Any]:
        """Logs do not change from round to round. So they get one job, to which each round only
        adds its epochs."""
        settings = self.settings
        on_logs = not self.has_simulator
        if on_logs:
            epochs = sum(at_round(settings.epochs, number + 1) for number in range(self.round))
            settings = settings.model_copy(update={"epochs": (epochs,)})
        training = EnsembleTraining(
            settings, history, meta["model"], self.stored.checkpoint, holds_out=on_logs
        )
        steps = settings.steps_per_epoch or training.steps_per_epoch()
        averaging = AVERAGING if on_logs else CARRIED_AVERAGING
        return TrainingSpec(
            kind="memory",
            section="rnn_training",
            settings=settings,
            optimiser=carried_optimiser(settings.learning_rate, averaging),
            seed=self.seed,
            round=1 if on_logs else self.round,
            device=self.device,
            meta=meta | {"model": training.sizes, "latents": self.latents},
            new=kinds.new_memory,
            prepare=training.prepare,
            steps_per_epoch=steps,
            batches=lambda model, epoch, rng: training.batches(model, steps, rng),
            loss=training.loss,
            validate=training.validate if on_logs else None,
            carry_on=not on_logs,
            callbacks=callbacks,
            keeps_start=on_logs,
            least_gain=LEAST_GAIN,
            calibrate=training.calibrate if on_logs else None,
            restarts_on=("disturbances",),
        )


def _optimiser(settings: RnnTraining) -> Optimiser:
    if settings.carry_on:
        return carried_optimiser(settings.learning_rate, CARRIED_AVERAGING)
    return Optimiser(
        settings.learning_rate, warm_up_steps=WARM_UP_STEPS, max_gradient=1.0, averaging=AVERAGING
    )


def _total(losses: Losses, settings: RnnTraining) -> Tensor:
    outcomes = settings.reward_weight * losses.reward
    return losses.nll + outcomes + settings.termination_weight * losses.termination + losses.drift


@torch.no_grad()
def _validate(data: MemoryData, settings: RnnTraining, model: Memory) -> Figures:
    """The likelihood is not weighted: weights that follow the model would make epochs unlike."""
    rng = seeding.generator("validate")
    rows = []
    steps = []
    for batch in data.held_out(model, rng):
        losses = memory_losses(model, batch, settings.open_loop_steps)
        taken = batch.actions[batch.mask]
        shuffled = batch.actions.clone()
        shuffled[batch.mask] = taken[torch.from_numpy(rng.permutation(len(taken)))]
        baselines = (
            repeat_last_nll(batch, fit_spread=model.stochastic),
            memory_losses(model, batch._replace(actions=shuffled), settings.open_loop_steps).nll,
        )
        rows.append(torch.stack([_total(losses, settings), *losses, *baselines]).tolist())
        steps.append(len(taken))
    return dict(zip(FIGURES + BASELINES, np.average(rows, 0, steps).tolist(), strict=True))
