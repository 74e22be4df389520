"""The updates of C and the critic: of one run, or of several seeds as one batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldmodels.config.model_sections import AcTraining
from worldmodels.dreams.dream import Sampling
from worldmodels.dreams.out_of_distribution import OutOfDistributionPenalty
from worldmodels.models.controller import Controller
from worldmodels.models.critic import Critic
from worldmodels.models.devices import sent
from worldmodels.models.train_state import TrainState
from worldmodels.training.actor_critic_loss import ActorCriticLoss, Found, Goal
from worldmodels.training.experience import Experience
from worldmodels.training.graphs import Graphed
from worldmodels.training.stacking import Stacked
from worldmodels.workers.allocator import keep_freed_memory

FIRST_LOG_TEMPERATURE = -3.0
LOG_TEMPERATURES = (-9.0, 1.0)
TEMPERATURE_ADAPTATION = 0.02
UNIT_ADAPTATION = 0.01
LAST_RATE = 0.3  # of the learning rates
SETTLING = 0.25  # the last share of the run, over which they fall to that
FIGURES = ("mean_value", "entropy")


@dataclass
class ActorCritic:
    """All of an update but its loss: drawing what that needs, and acting on what it finds."""

    settings: AcTraining
    goal: Goal
    experience: Experience
    sampling: Sampling
    controller: TrainState[Controller]
    critic: TrainState[Critic]
    caution: OutOfDistributionPenalty | None
    log_temperature: Tensor  # it is updated in place
    rng: np.random.Generator

    def __post_init__(self) -> None:
        self.networks: list[TrainState[Any]] = [self.controller, self.critic]
        self.networks += self.experience.networks
        self.loss = ActorCriticLoss(
            self.settings,
            self.goal,
            self.experience,
            self.sampling.temperature if self.experience.memory.stochastic else 0.0,
            self.controller,
            self.critic,
            self.caution,
            self.log_temperature,
        )
        self._figures: list[Tensor] = []

    def draw(self) -> tuple[Tensor, ...]:
        """The arguments of the loss."""
        memory = self.experience.memory
        dreams, steps = self.settings.dreams, self.loss.dream_steps
        drawn = self.experience.draw(dreams, self.rng)
        action_noise = sent(self.loss.exploration.noise(self.rng, dreams, steps + 1), memory.device)
        normal, uniform, _ = self.sampling.noise(memory, dreams, steps, self.rng)
        return action_noise, normal, normal[:0] if uniform is None else uniform, *drawn

    @torch.no_grad()  # a graph gives a gradient to all its results
    def learn(self, found: Found) -> None:
        """Once the weights have their gradients."""
        for network in self.networks:
            network.descend()
        self.experience.remember(found.returns, found.states)
        shortfall = self.loss.exploration.target_entropy(self.goal.entropy_gap) - found.entropy
        self.log_temperature.add_(TEMPERATURE_ADAPTATION * shortfall.clamp(-1, 1))
        self.log_temperature.clamp_(*LOG_TEMPERATURES)
        critic = self.critic.model
        centre = critic.centre.lerp(found.mean, UNIT_ADAPTATION)
        scale = critic.scale.lerp(found.std, UNIT_ADAPTATION).clamp(min=self.goal.least_scale)
        for each in self.critic.both:
            each.rescale(centre, scale)
        self._figures.append(torch.stack([found.mean, found.entropy]))

    def figures(self) -> dict[str, float]:
        """Their means over the updates so far."""
        if not self._figures:
            return {}
        return dict(zip(FIGURES, torch.stack(self._figures).mean(0).tolist(), strict=True))


def rate_share(progress: float) -> float:
    """Steps shrink towards the end, so that the last agent is as good as any."""
    return float(np.interp(progress, (1 - SETTLING, 1), (1, LAST_RATE)))


def update_alone(learner: ActorCritic, updates: int, *, graphed: bool) -> None:
    loss = Graphed(learner.loss) if graphed else learner.loss
    for _ in range(updates):
        found = loss(*learner.draw())
        found.loss.backward()
        learner.learn(found)


def update_together(learners: Sequence[ActorCritic], updates: int, *, graphed: bool) -> None:
    """Their losses must differ in nothing but their tensors."""
    keep_freed_memory()
    stacked = Stacked([learner.loss for learner in learners])
    loss = Graphed(stacked) if graphed else stacked
    for _ in range(updates):
        draws = zip(*(learner.draw() for learner in learners), strict=True)
        found = loss(*map(torch.stack, draws))
        found.loss.sum().backward()
        stacked.hand_out_gradients()
        for learner, *own in zip(learners, *found, strict=True):
            learner.learn(Found(*own))
