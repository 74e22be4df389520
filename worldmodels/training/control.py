"""One round of C's and the critic's training, carried on from the last."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldmodels import seeding
from worldmodels.config.schema import Config, at_round
from worldmodels.dreams.caution import Caution
from worldmodels.dreams.dream import Sampling
from worldmodels.dreams.replayed import Replayed, replayed
from worldmodels.models import checkpoints, descent, kinds
from worldmodels.models.critic import new_critic
from worldmodels.models.layers import standardise_inputs
from worldmodels.models.memory import Memory
from worldmodels.replay.history import History
from worldmodels.training.actor_critic import ActorCritic
from worldmodels.training.real_steps import FIRST_LOG_TEMPERATURE, RealStepLearner
from worldmodels.training.trainee import Trainee
from worldmodels.weights import Weights
from worldmodels.workers.threads import torch_threads

KIND = "actor and critic"
CONTROLLER_FOLLOW = 0.05
CRITIC_FOLLOW = 0.15
WINDOWS = 2048
WINDOW_STEPS = 16
UPDATES_FOR_WINDOWS = 320
FIRST_CRITIC_SCALE = 5  # in units of reward
# Of a round that begins afresh: the last share of its updates, and how the averages follow in it.
SETTLING_SHARE = 0.3
SETTLED_FOLLOW = 0.003


@dataclass(frozen=True)
class ControlRound:
    config: Config
    round: int
    device: torch.device
    memory: Weights
    state: Weights | None  # what the last round returned

    def __call__(self, history: History) -> Weights:
        """The new state: C and the critic, with their averages and optimisers."""
        config = self.config
        seed = config.general.seed
        inputs = self.memory.identity, history.steps, config.rnn_training.temperature
        job = seeding.fingerprint(inputs, config.ac_training.fingerprint_values(), seed, self.round)
        if self.state is not None and self.state.meta["job"] == job:
            return self.state
        if clip := config.rnn_training.reward_clip:
            history = replace(history, rewards=history.rewards.clip(*clip))
        with torch_threads(1), descent.seeded(seeding.derive(seed, "control", self.round)):
            arrays, meta = self._train(history, seeding.generator(seed, "control", self.round))
        partners = {"vae": history.vae, "memory": self.memory.identity}
        return Weights(KIND, arrays, meta | partners | {"job": job, "round": self.round})

    def _train(
        self, history: History, rng: np.random.Generator
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        config = self.config
        settings = config.ac_training
        memory = checkpoints.place(checkpoints.memory_from(self.memory), self.device)
        # Only the weights are frozen: gradients pass through M to the actions.
        memory.requires_grad_(False)
        sizes = checkpoints.controller_sizes(memory, memory.codec)
        critic_sizes: dict[str, Any] = settings.sizes() | {"n_features": sizes["n_features"]}
        real = settings.world == "real"
        if real:
            critic_sizes["action_space"] = memory.codec.space.model_dump(mode="json")
        new = kinds.new_controller(sizes | config.es_training.sizes())
        controller = Trainee(
            "controller", new, settings.learning_rate, CONTROLLER_FOLLOW, self.device
        )
        untrained = new_critic(critic_sizes)
        untrained.scale.fill_(FIRST_CRITIC_SCALE * float(memory.reward_std))
        follow = CONTROLLER_FOLLOW if real else CRITIC_FOLLOW
        critic = Trainee("critic", untrained, settings.critic_learning_rate, follow, self.device)
        first_tuned = [FIRST_LOG_TEMPERATURE] if real else [float(memory.reward_std), 0.0]
        tuned = torch.tensor(first_tuned, device=self.device)
        afresh = config.begins_afresh(self.round)
        if self.state is not None and not afresh:
            controller.restore(self.state)
            critic.restore(self.state)
            tuned = torch.tensor(self.state.arrays["tuned"], device=self.device)
        units = history.units(self.device)
        for model in (*controller.both, *critic.both):
            standardise_inputs(model, units)

        first, last = settings.entropy_gap
        gap = first + (last - first) * min(self.round / config.rounds, 1)

        def learn(count: int) -> Iterator[Tensor]:
            if real:
                learner = RealStepLearner(settings, memory, history, controller, critic, tuned[0])
                yield from learner.updates(count, gap, rng)
                return
            sampling = Sampling(config.rnn_training.temperature, config.es_training.sampling)
            caution = self._caution(memory, history, units.rewards)
            for done in range(0, count, UPDATES_FOR_WINDOWS):
                starts = replay_some(memory, history, settings.recency, rng)
                dreamer = ActorCritic(
                    settings, memory, sampling, controller, critic, starts, caution, tuned
                )
                yield from dreamer.updates(min(UPDATES_FOR_WINDOWS, count - done), gap, rng)

        count = at_round(settings.updates, self.round)
        if afresh:
            total = count * settings.afresh
            count = round(SETTLING_SHARE * total)
            list(learn(total - count))
            controller.follow_at(SETTLED_FOLLOW)
            critic.follow_at(SETTLED_FOLLOW)
        rows = list(learn(count))
        means = torch.stack(rows).mean(0).tolist() if rows else []
        names = "mean_value" if real else "dream_return", "entropy"
        figures = dict(zip(names, means, strict=False))
        arrays = controller.arrays() | critic.arrays() | {"tuned": tuned.cpu().numpy()}
        return arrays, {"critic": critic_sizes, "discount": settings.discount, "figures": figures}

    def _caution(self, memory: Memory, history: History, rewards: Tensor) -> Caution | None:
        weight = self.config.ac_training.caution
        if self.config.general.game_name or not weight:
            return None
        odd = np.repeat(np.arange(len(history.lengths)) % 2 == 1, history.lengths)
        arrays = history.at_steps(history.z), history.at_steps(history.actions), odd
        z, actions, marks = (torch.from_numpy(x).to(self.device) for x in arrays)
        return Caution(memory.inputs(z, actions), marks, rewards, weight)


def replay_some(
    memory: Memory, history: History, recency: float, rng: np.random.Generator
) -> Replayed:
    """A step that lies the share x of the way through the history has a chance of x^recency.

    Where the first agents blundered, values are far from those that the newest meets. A critic that
    had to fit them all would be too coarse to tell one good action from another.
    """
    places = history.places(rng.power(1 + recency, WINDOWS), WINDOW_STEPS)
    return replayed(memory, history.windows(places, WINDOW_STEPS, history.states(memory, places)))
