"""One round of M's training, carried on from the last."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldmodels import seeding
from worldmodels.config.model_sections import RnnTraining
from worldmodels.config.schema import at_round
from worldmodels.models import descent, kinds
from worldmodels.models.memory import Memory
from worldmodels.models.memory_loss import Batch, Weighting, memory_losses
from worldmodels.replay.history import History
from worldmodels.training.trainee import Trainee
from worldmodels.weights import Weights
from worldmodels.workers.tape import Tape
from worldmodels.workers.threads import torch_threads

KIND = "carried memory"
FOLLOW = 0.02
RECENT_SHARE = 0.15
BATCHES_FOR_STATES = 320  # after so many, the states that windows begin from are too stale


@dataclass(frozen=True)
class MemoryRound:
    settings: RnnTraining
    seed: int
    round: int
    device: torch.device
    state: Weights | None  # what the last round returned

    def __call__(self, history: History) -> Weights:
        """The new state: M, its average and its optimiser."""
        settings = self.settings
        sizes = {
            "latent_dim": history.z.shape[1],
            "action_space": history.task.action_space.model_dump(mode="json"),
        } | settings.sizes()
        inputs = history.vae, history.steps, at_round(settings.epochs, self.round)
        job = seeding.fingerprint(inputs, settings.fingerprint_values(), self.seed, self.round)
        if self.state is not None and self.state.meta["job"] == job:
            return self.state
        if settings.reward_clip:
            history = replace(history, rewards=history.rewards.clip(*settings.reward_clip))
        with torch_threads(1), descent.seeded(seeding.derive(self.seed, "memory", self.round)):
            arrays, figures = self._train(history, sizes)
        meta = {"job": job, "round": self.round, "model": sizes, "vae": history.vae}
        return Weights(KIND, arrays, meta | {"figures": figures})

    def _train(
        self, history: History, sizes: dict[str, Any]
    ) -> tuple[dict[str, np.ndarray], dict[str, float]]:
        settings = self.settings
        new = kinds.new_memory(sizes)
        memory = Trainee("memory", new, settings.learning_rate, FOLLOW, self.device)
        if self.state is not None:
            memory.restore(self.state)
        units = history.units(self.device)
        for model in memory.both:
            model.fit_units(units, trained=self.state is not None)
        weighting = Weighting(settings.beta, units.change_std)
        epochs = at_round(settings.epochs, self.round if self.state else 1)

        def learn(*batch: Any) -> Tensor:
            parts = memory_losses(memory.model, Batch(*batch), weighting=weighting)
            loss = (
                parts.nll
                + settings.reward_weight * parts.reward
                + settings.termination_weight * parts.termination
            )
            memory.step(loss)
            return loss.detach()

        update = Tape(learn, self.device, memory.model)
        batches = self._batches(history, memory.model, epochs * (settings.steps_per_epoch or 0))
        losses = [update(*batch) for batch in batches]
        figures = {"train_loss": float(torch.stack(losses).mean())} if losses else {}
        return memory.arrays(), figures

    def _batches(self, history: History, memory: Memory, count: int) -> Iterator[Batch]:
        size = self.settings.batch_size
        length = self.settings.sequence_len
        rng = seeding.generator(self.seed, "memory", self.round)
        for done in range(0, count, BATCHES_FOR_STATES):
            wanted = size * min(BATCHES_FOR_STATES, count - done)
            shares = rng.random(wanted)
            recent = rng.random(wanted) < self.settings.recent
            places = history.places(np.where(recent, 1 - RECENT_SHARE * shares, shares), length)
            states = history.states(memory, places)
            for first in range(0, wanted, size):
                rows = slice(first, first + size)
                yield history.windows(places.take(rows), length, states[rows])
