"""With no simulator, further models of the logs stand in for it: one that C dreams in, and judges.

The ensemble is trained to forecast under the logged actions. On a rhythm such as a gait it does
that best by carrying the rhythm on, and then it promises the same whatever a new controller does.
An LSTM that is trained on single steps has to learn what the actions do, but needs long logs.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from worldmodels import seeding
from worldmodels.config.defaults import ENSEMBLE, LOG_EPOCHS
from worldmodels.config.model_sections import RnnTraining
from worldmodels.config.schema import at_round
from worldmodels.models import checkpoints
from worldmodels.models.ensemble import Ensemble
from worldmodels.models.memory import Expectation, Memory, features_of
from worldmodels.progress import log
from worldmodels.replay.history import History
from worldmodels.training.dynamics import MemoryRound
from worldmodels.training.experience import best_last
from worldmodels.training.fit import fit
from worldmodels.training.spec import Stored
from worldmodels.training.work import settings_that_count
from worldmodels.weights import Weights, prefixed

LONG_LOGS = 10_000  # steps
EPOCH_UPDATES = 250
EPOCH_STEPS = 2000  # an LSTM has an epoch for so many logged steps
MOST_EPOCHS = 24
JUDGES = 3  # if they are LSTMs
JUDGE_SHARE = 0.6  # of those epochs


class StandIn(Memory):
    """Predicts as the `world` does, and shows C what it would see of `memory`."""

    def __init__(self, memory: Memory, world: Memory) -> None:
        super().__init__(memory.latent_dim, memory.codec.space)
        self.memory = memory
        self.world = world
        self.disturbances = memory.disturbances
        self._sizes = [each.initial(1).shape[1] for each in (memory, world)]
        self.to(memory.device)

    def initial(self, batch: int) -> Tensor:
        return torch.cat([self.memory.initial(batch), self.world.initial(batch)], -1)

    def features(self, state: Tensor) -> Tensor:
        return self.memory.features(state[:, : self._sizes[0]])

    def _seen(self, z: Tensor, state: Tensor) -> Tensor:
        return features_of(self.memory, z, state[:, : self._sizes[0]])

    def advance(self, state: Tensor, z: Tensor, action: Tensor) -> Tensor:
        parts = zip((self.memory, self.world), state.split(self._sizes, -1), strict=True)
        return torch.cat([model.advance(own, z, action) for model, own in parts], -1)

    def step(self, state: Tensor, z: Tensor, action: Tensor) -> tuple[Tensor, Expectation]:
        of_memory, of_world = state.split(self._sizes, -1)
        of_world, expected = self.world.step(of_world, z, action)
        return torch.cat([self.memory.advance(of_memory, z, action), of_world], -1), expected


def dream_world(
    memory: Weights, history: History, seed: int, device: torch.device, state: Weights | None
) -> Weights | None:
    """The LSTM that C is to dream in, or None if that is to be M. The `history` has its best
    episodes last. The control `state` of an earlier round may have the LSTM already."""
    if history.steps < LONG_LOGS or memory.meta["model"].get("kind") != "ensemble":
        return None
    stored = None if state is None else world_in(state)
    if stored is not None and stored.meta["logs"] == history.identity:
        return stored
    log.info("Training an LSTM for C to dream in.")
    seed = seeding.derive(seed, "dream world")
    world = _trained(_lstm(history, 1.0), None, history, seed, device)
    return replace(world, meta={"model": world.meta["model"], "logs": history.identity})


def world_in(control_state: Weights) -> Weights | None:
    if (meta := control_state.meta.get("world")) is None:
        return None
    return Weights("memory", control_state.under("world"), meta, control_state.origin)


def train_judges(
    own: RnnTraining,
    vae: Weights,
    history: History,
    seed: int,
    device: torch.device,
    stored: Weights | None,
) -> Weights:
    """Models that no controller has trained in, unless the `stored` ones are those. They are LSTMs,
    or an ensemble with the settings of the run's `own` M, if that is one."""
    if history.steps >= LONG_LOGS and history.has_signal():
        settings, count = _lstm(history, JUDGE_SHARE), JUDGES
    else:
        settings, count = _ensemble(own), 1
    seeds = [seeding.derive(seed, "judge", number) for number in range(count)]
    parts = history.identity, settings_that_count(settings), settings.epochs, seeds
    work = seeding.fingerprint(*parts)
    if stored is not None and stored.meta.get("work") == work:
        return stored
    log.info("Training the judges, which later checks will use again.")
    logs = history if settings.is_ensemble else best_last(history)
    judges = [_trained(settings, vae, logs, each, device) for each in seeds]
    arrays: dict[str, np.ndarray] = {}
    for number, judge in enumerate(judges):
        arrays |= prefixed(str(number), judge.arrays)
    return Weights(
        "judges", arrays, {"model": judges[0].meta["model"], "count": count, "work": work}
    )


def judges_in(judges: Weights) -> list[Memory]:
    """An ensemble's members each held out another part of the logs, and each judges alone."""
    with checkpoints.interpreting(judges):
        each = [replace(judges, arrays=judges.under(str(n))) for n in range(judges.meta["count"])]
    first, *others = map(checkpoints.memory_from, each)
    if isinstance(first, Ensemble):
        return [first.member(number) for number in range(first.members)]
    return [first, *others]


def _trained(
    settings: RnnTraining, vae: Weights | None, history: History, seed: int, device: torch.device
) -> Weights:
    """From nothing. The `vae` tells which entries of z are disturbances."""
    plan = MemoryRound(settings, seed, 1, device, vae, [], Stored(None, None), has_simulator=False)
    with plan.computing():
        for progress in fit(*plan.on_history(history)):
            if progress.checkpoint is not None:
                kept = progress.checkpoint
    return kept


def _lstm(history: History, share: float) -> RnnTraining:
    """As in a run with a simulator."""
    epochs = round(share * min(history.steps / EPOCH_STEPS, MOST_EPOCHS))
    return RnnTraining(epochs=(epochs,), steps_per_epoch=EPOCH_UPDATES, patience=MOST_EPOCHS)


def _ensemble(own: RnnTraining) -> RnnTraining:
    """Rewards count as they were logged."""
    if own.is_ensemble:
        epochs = max(at_round(own.epochs, 1), 1)
        return own.model_copy(update={"epochs": (epochs,), "reward_clip": None})
    usual = {key.removeprefix("rnn_training."): value for key, value in ENSEMBLE.items()}
    return RnnTraining(**usual, epochs=(LOG_EPOCHS,), sequence_len=0, recent=0.0)
