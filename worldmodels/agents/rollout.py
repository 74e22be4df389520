"""Plays a batch of episodes in step, so that a network runs once for all of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from worldmodels.envs.simulator import Simulator
from worldmodels.episode import Ending, Episode


class Policy(Protocol):
    def act(self, states: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Actions `[B, A]` for the episodes `rows` `[B]` that are still running."""


@dataclass(frozen=True)
class PolicyOptions:
    """How a player is to play a batch of episodes."""

    seeds: Sequence[int]
    worlds: Sequence[Any]  # a `Simulator` for each, or anything with its `task` and `raw`
    noise: tuple[float, float] | None = None  # the range of `recording.noise`
    hold: int = 1
    exploring: bool = False  # as the learner does in its own training
    controllers: np.ndarray | None = None


def rollout(
    simulators: Sequence[Simulator],
    policy: Policy,
    seeds: Sequence[int],
    *,
    keep_states: bool = False,
    stall_limit: int = 0,
    step_limit: int = 0,
    reset_options: Sequence[dict[str, Any]] = (),
    on_step: Callable[[], None] | None = None,
) -> list[Episode]:
    """One episode for each seed. After `stall_limit` decisions in a row with no positive reward,
    or `step_limit` in all, an episode is cut short."""
    space = simulators[0].task.action_space
    options = reset_options or [{}]
    latest = [
        simulator.reset(seed, options[seed % len(options)])
        for simulator, seed in zip(simulators, seeds, strict=True)
    ]
    steps: list[list[tuple[np.ndarray, np.ndarray, float]]] = [[] for _ in seeds]
    turns: list[list[dict[str, Any]]] = [[] for _ in seeds]
    stalled = [0] * len(seeds)
    finished: dict[int, Episode] = {}
    nothing = np.empty(0)
    while live := [row for row in range(len(seeds)) if row not in finished]:
        if on_step is not None:
            on_step()
        chosen = policy.act(np.stack([latest[row] for row in live]), np.array(live))
        for row, action in zip(live, space.typed(chosen), strict=True):
            seen = latest[row] if keep_states else nothing
            turns[row].append(simulators[row].turn())
            latest[row], reward, ending = simulators[row].step(action)
            steps[row].append((seen, action, reward))
            stalled[row] = 0 if reward > 0 else stalled[row] + 1
            if ending is None and (
                0 < stall_limit <= stalled[row] or len(steps[row]) == step_limit
            ):
                ending = Ending.CUT_SHORT
            if ending is not None:
                states, actions, rewards = (np.array(x) for x in zip(*steps[row], strict=True))
                final = latest[row] if keep_states and not simulators[row].ends_blank else None
                episode = Episode(states, actions, rewards, ending, final, seeds[row])
                if options[which := seeds[row] % len(options)]:
                    episode = replace(episode, per_episode={"options": which})
                finished[row] = _labelled(episode, turns[row], simulators[row])
                steps[row].clear()
    return [finished[row] for row in range(len(seeds))]


def _labelled(episode: Episode, turns: list[dict[str, Any]], simulator: Simulator) -> Episode:
    names = [name for name in turns[0] if all(name in turn for turn in turns)]
    per_step = {name: np.array([turn[name] for turn in turns]) for name in names}
    labels = {**episode.per_episode, **simulator.labels}
    if "player" in per_step:
        labels["final_player"] = int(simulator.turn().get("player", 0))
    return replace(episode, per_step=per_step, per_episode=labels)
