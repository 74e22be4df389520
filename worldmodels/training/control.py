"""One round of C's and the critic's training, carried on from the last. A V that learns features
is trained in it too, and then so is M."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from worldmodels import seeding
from worldmodels.config.schema import Config, at_round
from worldmodels.dreams.dream import Sampling
from worldmodels.dreams.look_ahead import Looking, has_few_options
from worldmodels.episode import Ending
from worldmodels.errors import WorldModelsError
from worldmodels.models import checkpoints, descent, kinds
from worldmodels.models.controller import Controller
from worldmodels.models.critic import Critic, new_critic
from worldmodels.models.layers import Units, standardise_inputs
from worldmodels.models.precision import fast_products
from worldmodels.models.train_state import Averaging, TrainState
from worldmodels.replay.history import History
from worldmodels.training.actor_critic import (
    FIRST_LOG_TEMPERATURE,
    ActorCritic,
    rate_share,
    update_alone,
    update_together,
)
from worldmodels.training.actor_critic_loss import REAL_TRACE, Goal
from worldmodels.training.experience import Experience, FixedLatents, best_last
from worldmodels.training.joint import LearnedLatents
from worldmodels.training.offline import caution_for, learn_from_logs
from worldmodels.training.spec import carried_optimiser
from worldmodels.training.stand_ins import StandIn, dream_world
from worldmodels.training.work import differences, settings_that_count
from worldmodels.weights import Weights, prefixed
from worldmodels.workers.threads import torch_threads

KIND = "actor and critic"
NETWORKS = ("controller", "critic", "vae", "memory")  # in the order of `ActorCritic.networks`
CONTROLLER_AVERAGING = Averaging(decay=0.95)
CRITIC_AVERAGING = Averaging(decay=0.85)
# The averages of networks that learn together must lag alike, or they would not fit each other.
JOINT_AVERAGING = Averaging(decay=0.98, update_below=0.93)
JOINT_WEIGHT_DECAY = 0.1
FIRST_CRITIC_SCALE = 5  # in units of reward
DISCOUNT = 0.987
DISCOUNT_WITH_ENDS = 0.996  # a fall or a goal is the outcome of many earlier steps
FIRST_HORIZON = 0.3  # of the last one, 1 / (1 - discount), which is reached half way
LOOK_AHEAD_TEMPERATURE = 0.5  # of C's
FEATURE_CHANGE = 0.5  # the unit in which M predicts a learned number


@dataclass(frozen=True)
class ControlRound:
    config: Config
    round: int
    device: torch.device
    model: Weights  # M; or V as it starts, if that learns features
    state: Weights | None  # what the last round returned

    def __call__(self, history: History) -> Weights:
        """The new state: every network that was trained, with its average and its optimiser."""
        if (state := self.trained_already(history)) is not None:
            return state
        work = _with_fingerprint(self.work(history))
        history = history.with_rewards_clipped(self.config.rnn_training.reward_clip)
        world = None
        if self._is_offline and self.updates:
            history = best_last(history)
            if self.config.ac_training.horizon:
                seed = self.config.general.seed
                world = dream_world(self.model, history, seed, self.device, self.state)
        by_line = self.config.rnn_training.is_ensemble and world is None
        with self.computing(by_line=by_line), self.seeded():
            learner, meta = self.learner(history, world)
            if self._is_offline:
                progress = np.linspace(self.round - 1, self.round, self.updates, endpoint=False)
                learn_from_logs(learner, history, np.minimum(progress / self.config.rounds, 1))
            else:
                update_alone(learner, self.updates, graphed=self.is_graphed)
        return self.state_of(learner, meta | work, world)

    def work(self, history: History) -> dict[str, Any]:
        """All that decides the result."""
        config = self.config
        settings = settings_that_count(config.ac_training)
        work = {
            "inputs": history.identity,
            "config": settings | {"temperature": config.rnn_training.temperature},
            "seed": config.general.seed,
            "round": self.round,
        }
        if config.learns_features:
            parts = config.vae_training, config.rnn_training
            return work | dict(zip(("vae", "memory"), map(settings_that_count, parts), strict=True))
        return work | {"vae": history.vae, "memory": self.model.identity}

    def trained_already(self, history: History) -> Weights | None:
        work = self.work(history)
        # Earlier releases stored only some of these.
        if self.state is None or differences(work | self.state.meta, work):
            return None
        return self.state

    @contextmanager
    def computing(self, *, by_line: bool = False) -> Iterator[None]:
        """A line needs every digit of its products."""
        threads = 1
        if self.config.learns_features:  # one core plays meanwhile
            threads = self.config.vae_training.threads or max(torch.get_num_threads() - 1, 1)
        with torch_threads(threads), fast_products(not by_line):
            yield

    def seeded(self) -> AbstractContextManager[None]:
        return descent.seeded(seeding.derive(self.config.general.seed, "control", self.round))

    def learner(
        self, history: History, world: Weights | None = None
    ) -> tuple[ActorCritic, dict[str, Any]]:
        """And the descriptions of its networks."""
        config = self.config
        settings = config.ac_training
        experience: Experience
        if config.learns_features:
            experience, units, meta = self._learned_latents(history)
        else:
            memory = checkpoints.place(checkpoints.memory_from(self.model), self.device)
            if world is not None:
                stands_in = checkpoints.place(checkpoints.memory_from(world), self.device)
                memory = StandIn(memory, stands_in)
            # Only the weights are frozen: gradients pass through M to the actions.
            experience = FixedLatents(memory.requires_grad_(False), history, settings.recency)
            units, meta = history.units(self.device), {}
        memory = experience.memory
        goal = self._goal(history)
        space = memory.codec.space.model_dump(mode="json")
        sizes = checkpoints.controller_sizes(memory, memory.codec)
        critic_sizes = settings.sizes() | {"n_features": sizes["n_features"], "action_space": space}
        # New logs may widen the range of the actions, which changes what C's outputs mean.
        is_same = self.state is not None and self.state.meta.get("action_space", space) == space
        state = self.state if is_same else None
        controller = self._controller(sizes, state)
        critic, log_temperature = self._critic(critic_sizes, state, history, goal)
        for model in (*controller.both, *critic.both):
            standardise_inputs(model, units)

        sampling = Sampling(config.rnn_training.temperature, config.es_training.sampling)
        caution = caution_for(memory, history, units, settings.caution if self._is_offline else 0)
        rng = seeding.generator(config.general.seed, "control", self.round)
        learner = ActorCritic(
            settings, goal, experience, sampling, controller, critic, caution, log_temperature, rng
        )
        if isinstance(experience, LearnedLatents):
            experience.appraise(learner.loss.appraise, goal.discount, REAL_TRACE)
        meta |= {"critic": critic_sizes, "action_space": space, "discount": goal.discount}
        return learner, meta

    def state_of(
        self, learner: ActorCritic, meta: dict[str, Any], world: Weights | None = None
    ) -> Weights:
        arrays = {"tuned": learner.log_temperature[None].cpu().numpy()}
        for name, network in zip(NETWORKS, learner.networks, strict=False):
            arrays |= _arrays(name, network, self.config.general.seed)
        meta = meta | {"figures": learner.figures()}
        depth, goal = learner.settings.look_ahead, learner.goal
        if depth and has_few_options(learner.experience.memory):
            temperature = LOOK_AHEAD_TEMPERATURE * float(learner.log_temperature.exp())
            meta["look_ahead"] = Looking(depth, goal.discount, temperature, goal.can_end)._asdict()
        if world is not None:
            arrays |= prefixed("world", world.arrays)
            meta["world"] = world.meta
        return Weights(KIND, arrays, meta)

    @property
    def updates(self) -> int:
        return at_round(self.config.ac_training.updates, self.round)

    @property
    def is_graphed(self) -> bool:
        # Their indices would be copied from the host at every step.
        has_disturbances = "disturbances" in self.model.meta["model"]
        return self.device.type == "cuda" and has_plain_loss(self.config) and not has_disturbances

    @property
    def _is_offline(self) -> bool:
        return not self.config.general.game_name

    @property
    def _progress(self) -> float:
        return min(self.round / self.config.rounds, 1)

    def _goal(self, history: History) -> Goal:
        """A short horizon is learned sooner, and a long one is right in the end."""
        settings = self.config.ac_training
        discount = settings.discount or (DISCOUNT_WITH_ENDS if history.can_end else DISCOUNT)
        horizon = FIRST_HORIZON ** max(1 - 2 * self._progress, 0) / (1 - discount)
        first, last = settings.entropy_gap
        rewards = history.at_steps(history.rewards)
        unit = np.abs(rewards - np.median(rewards)).mean() or abs(rewards[0]) or 1.0
        return Goal(
            max(1 - 1 / horizon, discount / 2),
            first + (last - first) * self._progress,
            float(unit),
            history.can_end,
        )

    def _in_training(
        self, model: Any, learning_rate: float, averaging: Averaging
    ) -> TrainState[Any]:
        if self.config.rounds > 1:
            learning_rate *= rate_share(self._progress)
        optimiser = carried_optimiser(learning_rate, averaging)
        if self.config.learns_features:
            optimiser = replace(
                optimiser, averaging=JOINT_AVERAGING, weight_decay=JOINT_WEIGHT_DECAY
            )
        return TrainState(model, optimiser, self.device)

    def _controller(self, sizes: dict[str, int], state: Weights | None) -> TrainState[Controller]:
        new = kinds.new_controller(sizes | self.config.es_training.sizes())
        rate = self.config.ac_training.learning_rate
        controller = self._in_training(new, rate, CONTROLLER_AVERAGING)
        if state is not None:
            controller.restore(replace(state, arrays=state.under("controller")))
        return controller

    def _critic(
        self, sizes: dict[str, Any], state: Weights | None, history: History, goal: Goal
    ) -> tuple[TrainState[Critic], torch.Tensor]:
        """And the log of the temperature, which is in its units."""
        rate = self.config.ac_training.critic_learning_rate
        new = new_critic(sizes)
        new.scale.fill_(FIRST_CRITIC_SCALE * goal.least_scale)
        critic = self._in_training(new, rate, CRITIC_AVERAGING)
        log_temperature = FIRST_LOG_TEMPERATURE
        # Learning would take long to find that every value is near 100 / (1 - discount).
        shift = _mean_value(history, goal.discount)
        # A stored critic that values states alone is of no use here.
        if state is not None and "action_space" in state.meta["critic"]:
            critic.restore(replace(state, arrays=state.under("critic")))
            log_temperature = float(state.arrays["tuned"][0])
            shift -= _mean_value(history, state.meta.get("discount") or goal.discount)
        for model in critic.both:
            model.centre.add_(shift)
        return critic, torch.tensor(log_temperature, device=self.device)

    def _learned_latents(self, history: History) -> tuple[Experience, Units, dict[str, Any]]:
        """And the units of z, and the descriptions of V and M."""
        config = self.config
        new_vision = checkpoints.vae_from(self.model)
        space = history.task.action_space.model_dump(mode="json")
        sizes = {"latent_dim": new_vision.latent_dim, "action_space": space}
        sizes |= config.rnn_training.sizes()
        vision, memory = (
            self._in_training(model, settings.learning_rate, JOINT_AVERAGING)
            for model, settings in (
                (new_vision, config.vae_training),
                (kinds.new_memory(sizes), config.rnn_training),
            )
        )
        if (state := self.state) is not None:
            vision.restore(replace(state, arrays=state.under("vae")))
            memory.restore(replace(state, arrays=state.under("memory")))
        experience = LearnedLatents(config, vision, memory, history.with_frames())
        # Units that followed the learned numbers would change what the networks have learned.
        learned = new_vision.learned_entries().to(self.device)
        mean, std, change_std, rewards = experience.history.units(self.device)
        units = Units(
            mean.masked_fill(learned, 0),
            std.masked_fill(learned, 1),
            change_std.masked_fill(learned, FEATURE_CHANGE),
            rewards,
        )
        for model in memory.both:
            model.fit_units(units, trained=state is not None)
        return experience, units, {"vae_model": self.model.meta["model"], "memory_model": sizes}


def train_together(lessons: Sequence[tuple[ControlRound, History]]) -> list[Weights]:
    """What each round would give, but for rounding. They are of configs that differ only in their
    seeds, and that `trains_in_batches` accepts."""
    states = [each.trained_already(history) for each, history in lessons]
    alike: dict[object, list[int]] = defaultdict(list)
    for place, (each, history) in enumerate(lessons):
        if states[place] is None:
            alike[each.round, history.can_end].append(place)  # which set the discount
    for places in alike.values():
        for place, state in zip(places, _train_alike([lessons[n] for n in places]), strict=True):
            states[place] = state
    return [state for state in states if state is not None]


def _train_alike(lessons: Sequence[tuple[ControlRound, History]]) -> Iterator[Weights]:
    first, _ = lessons[0]
    clip = first.config.rnn_training.reward_clip
    made = []
    with first.computing():
        # MKL rounds a batch of one in its own way, and a second copy costs little.
        for each, history in lessons if len(lessons) > 1 else [*lessons, *lessons]:
            with each.seeded():
                made.append(each.learner(history.with_rewards_clipped(clip)))
        update_together([learner for learner, _ in made], first.updates, graphed=first.is_graphed)
    for (each, history), (learner, meta) in zip(lessons, made, strict=False):
        yield each.state_of(learner, meta | _with_fingerprint(each.work(history)))


def has_plain_loss(config: Config) -> bool:
    """Whether `ActorCriticLoss` is known to keep its promise: a user's code might not."""
    memory = config.rnn_training
    is_lstm = memory.kind in ("change_lstm", "motion_lstm") and not memory.loss_term
    return is_lstm and config.es_training.kind == "mlp" and bool(config.general.game_name)


def trains_in_batches(config: Config) -> bool:
    """Where V learns, a batch would have to hold every seed's frames."""
    return config.run.learner == "general" and has_plain_loss(config) and not config.learns_features


def _with_fingerprint(work: dict[str, Any]) -> dict[str, Any]:
    return work | {"job": seeding.fingerprint(work)}


def _mean_value(history: History, discount: float) -> float:
    """If rewards and ends came at their mean rates."""
    ends = np.count_nonzero(history.endings == Ending.TERMINATED) / history.steps
    reward = history.at_steps(history.rewards).mean(dtype=np.float64)
    return float(reward / (1 - discount * (1 - ends)))


def _arrays(name: str, network: TrainState[Any], seed: int) -> dict[str, np.ndarray]:
    if not network.is_finite():
        raise WorldModelsError(
            f"Training the {name} diverged, with seed {seed}. What was saved before is untouched. "
            f"Lower its learning rate, which is {network.learning_rate:g}, and repeat the command."
        )
    return prefixed(name, network.arrays())
