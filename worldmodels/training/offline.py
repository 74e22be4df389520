"""Trains C with no simulator, where nothing can correct it or M."""

import numpy as np
import torch
from torch import Tensor

from worldmodels.dreams.out_of_distribution import OutOfDistributionPenalty
from worldmodels.models.exploration import Categorical
from worldmodels.models.layers import Units
from worldmodels.models.memory import Memory
from worldmodels.progress import bar
from worldmodels.replay.history import History
from worldmodels.training.actor_critic import ActorCritic, rate_share
from worldmodels.training.experience import FixedLatents, RealSteps

CLONING_UPDATES = 300
CLONING_FOCUS = 4  # times `recency`
CLONING = (1.0, 0.5)  # its weight at first and from half way on, in units of the critic's scale


def learn_from_logs(learner: ActorCritic, history: History, progress: np.ndarray) -> None:
    """C begins as a copy of the `history`'s last episodes, and is let go by degrees.

    One round is usually all that there is, so the schedules move within it: `progress` is the share
    of the run that is done at each update.
    """
    settings = learner.settings
    controller, critic = learner.controller, learner.critic
    best = FixedLatents(learner.experience.memory, history, CLONING_FOCUS * settings.recency)
    if not controller.steps:
        for _ in range(min(CLONING_UPDATES, len(progress) // 4)):
            controller.step(_cloning_loss(learner, best))
    with bar("train controller", len(progress), "steps") as shown:
        for done in progress.tolist():
            controller.learning_rate = rate_share(done) * settings.learning_rate
            critic.learning_rate = rate_share(done) * settings.critic_learning_rate
            weight = settings.caution * float(np.interp(done, (0, 0.5), CLONING))
            cloning = weight * _cloning_loss(learner, best)
            found = learner.loss(*learner.draw())
            (found.loss + cloning).backward()
            learner.learn(found)
            shown.update()


def _cloning_loss(learner: ActorCritic, best: FixedLatents) -> Tensor:
    """The cross-entropy of the recorded choices, or the squared error in [-1, 1]."""
    real: RealSteps = best.reader(*best.draw(0, learner.rng))
    codec = best.memory.codec
    exploration = learner.loss.exploration
    mask = real.steps.mask
    outputs = learner.controller.model(real.features[:, :-1][mask])
    actions = real.steps.actions[mask]
    if isinstance(exploration, Categorical):
        return -exploration.log_prob(outputs, actions).mean() / len(codec.choices)
    return (codec.features(codec.actions(outputs)) - codec.features(actions)).square().mean()


def caution_for(
    memory: Memory, history: History, units: Units, weight: float
) -> OutOfDistributionPenalty | None:
    if not weight:
        return None
    odd = np.repeat(np.arange(len(history.lengths)) % 2 == 1, history.lengths)
    arrays = history.at_steps(history.z), history.at_steps(history.actions), odd
    z, actions, marks = (torch.from_numpy(x).to(memory.device) for x in arrays)
    return OutOfDistributionPenalty(memory.inputs(z, actions), marks, units.rewards, weight)
