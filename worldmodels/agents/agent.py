"""A trained agent for a user's own loop."""

import time
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from worldmodels.agents.networks import AgentNetworks, AgentPolicy
from worldmodels.agents.players import load_player
from worldmodels.agents.rollout import PolicyOptions
from worldmodels.config.loading import section_with
from worldmodels.dreams.cross_entropy import distance_to
from worldmodels.dreams.planner import Decision, Planner, Planning
from worldmodels.envs.named import actions_by_name, observation_by_name, values_of
from worldmodels.envs.observation import Preprocessor
from worldmodels.errors import WorldModelsError
from worldmodels.models.actions import ActionCodec
from worldmodels.progress import log
from worldmodels.signals import Signal
from worldmodels.weights import Weights
from worldmodels.workers.threads import torch_threads

ONE_EPISODE = np.arange(1)


class Agent:
    """A trained agent for anyone's Gymnasium loop. It crops, resizes and repeats actions itself.

    If it has `signals`, an observation can also be a mapping from each name to its value.
    """

    def __init__(self, weights: Weights, plan: Planning | None = None, goal: Any = None) -> None:
        self._player = load_player(weights)
        if plan is not None and not isinstance(self._player, AgentNetworks):
            raise WorldModelsError("Only a world model's agent can plan.")
        self._preprocess = Preprocessor(self._player.task)
        self._codec = ActionCodec(self._player.task.action_space)
        self._plan = plan
        self.signals: tuple[Signal, ...] = self._player.task.signals
        self.step_seconds: float | None = self._player.task.step_seconds
        self.reset(goal)

    def reset(self, goal: Any = None) -> None:
        """Start an episode. One that plans can be given a new `goal`, a raw observation."""
        plan = self._plan
        if goal is not None:
            if plan is None or not isinstance(self._player, AgentNetworks):
                raise WorldModelsError("A goal needs an agent from load_agent(..., plan=True).")
            goal = self._checked(goal)
            with torch.no_grad():
                z, _ = self._player.vae.encode(torch.from_numpy(self._preprocess(goal)[None]))
            plan = plan._replace(cost=distance_to(z))
        world = SimpleNamespace(task=self._player.task, raw=None)
        self._policy = self._player.policy(PolicyOptions([0], [world], plan=plan))
        self._world = world
        self._plan = plan
        self._steps = 0
        self._action = np.empty(0)

    def aim(self, **control: Any) -> None:
        """Replace `track`, `limits` or other keys of [control], and carry on with the episode."""
        planner = self._planner("aim()")
        assert self._plan is not None
        plan = self._plan._replace(control=section_with("control", self._plan.control, control))
        planner.aim(plan)
        self._plan = plan

    @property
    def decision(self) -> Decision | None:
        """The planner's latest: its `inputs` by name, and the `violations` that it cannot avoid."""
        return next(iter(self._planner("decision").decisions), None)

    def act(
        self,
        observation: Any,
        policy: Callable[[np.ndarray], Any] | None = None,
        *,
        disturbances: Mapping[str, Any] | None = None,
        applied: Any = None,
    ) -> Any:
        """The action for `env.step`. Call it once for each step, with the raw observation. One
        that is refused leaves the agent as it was.

        A `policy` takes the controller's place: at each decision it gets the `features`.

        One that plans takes the `disturbances` that will be measured after each coming action, and
        the inputs that were really `applied` since its last decision, or before its first.
        """
        began = time.perf_counter()
        task = self._player.task
        observation = self._checked(observation)
        forecast = None if disturbances is None else self._forecast(disturbances)
        if applied is not None:
            self._planner("applied")
            applied = self._codec.checked(actions_by_name(task, applied), 1).detach()
        if self._plan is not None and self._plan.control.has_aims:
            if policy is not None:
                raise WorldModelsError(
                    "A policy would pass over this agent's set points and limits."
                )
            has_rates = np.isfinite(self._planner("limits").aims.rate).any()
            if has_rates and applied is None and not self._steps:
                log.warning("No rate limits the first action. Give act() the inputs `applied`.")
        if self._steps % task.action_repeat == 0:
            self._world.raw = observation
            with torch_threads(1):
                state = self._preprocess(observation)[None]
                if applied is not None:
                    self._networks().amend(applied, ONE_EPISODE)
                if policy is not None:
                    self._action = self._follow(state, policy)
                elif self._plan is None:
                    self._action = self._policy.act(state, ONE_EPISODE)
                else:
                    self._action = self._networks().act(
                        state, ONE_EPISODE, disturbances=forecast, began=began
                    )
        self._steps += 1
        return task.action_space.to_env(self._action[0])

    def features(self, observation: Any) -> np.ndarray:
        """[z, h] for the observation that `act` gets next. It leaves the agent as it was."""
        observation = self._checked(observation)
        state = self._preprocess(observation)[None]
        with torch_threads(1):
            return self._networks().features(state, ONE_EPISODE)[0].numpy()

    def _checked(self, observation: Any) -> Any:
        observation = observation_by_name(self._player.task, observation)
        self._preprocess.check(observation)
        return observation

    def _forecast(self, disturbances: Any) -> dict[str, np.ndarray]:
        aims = self._planner("disturbances").aims
        if not isinstance(disturbances, Mapping):
            raise WorldModelsError(f"disturbances are given by name, not as {disturbances!r:.80}.")
        forecast = {name: values_of(name, x, axes=2) for name, x in disturbances.items()}
        for name, values in forecast.items():
            aims.column(name, "disturbance")
            if len(values) != 1 or not values.numel():
                raise WorldModelsError(f"{name!r} must be one number, or one for each coming step.")
        return {name: values[0].detach().numpy() for name, values in forecast.items()}

    def _planner(self, wanted: str) -> Planner:
        if not isinstance(self._policy, AgentPolicy) or self._policy.planner is None:
            raise WorldModelsError(
                f"Only an agent that plans has `{wanted}`. Load it with set points, limits or "
                "plan=True."
            )
        return self._policy.planner

    def _follow(self, state: np.ndarray, policy: Callable[[np.ndarray], Any]) -> np.ndarray:
        if not callable(policy):
            raise WorldModelsError(
                f"policy must be a function of the features, not {policy!r:.80}."
            )
        features = self._networks().features(state, ONE_EPISODE)
        given = actions_by_name(self._player.task, policy(features[0].numpy().copy()))
        chosen = self._codec.checked(given, 1)
        action = self._codec.clipped(chosen.detach())  # as in the dream
        self._networks().remember(state, features, action, ONE_EPISODE)
        return action.numpy()

    def _networks(self) -> AgentPolicy:
        if not isinstance(self._policy, AgentPolicy):
            raise WorldModelsError("Only a world model's agent has the features [z, h].")
        return self._policy
