"""What can be known of an environment before it is played, for choosing its settings."""

import math
from typing import NamedTuple

import gymnasium as gym

from worldmodels.config.schema import General
from worldmodels.envs.description import can_draw, leaves
from worldmodels.envs.guard import Guard
from worldmodels.envs.making import make_env
from worldmodels.envs.observation import pick
from worldmodels.task import is_image

NUMERIC = (gym.spaces.Box, gym.spaces.MultiBinary, gym.spaces.Discrete, gym.spaces.MultiDiscrete)


class Part(NamedTuple):
    """An innermost space of the observation."""

    name: str
    text: str  # as Gymnasium prints it
    size: int  # 0 if it is not an array of numbers
    image: bool
    category: bool
    bounded: bool


class Survey(NamedTuple):
    parts: list[Part]
    draws: bool
    threshold: float | None  # the return at which it is registered as solved


def survey(general: General) -> Survey:
    guard = Guard(general.step_timeout)
    env = guard.call(make_env, general)
    key = general.observation_key
    try:
        spaces = leaves(pick(env.observation_space, key), key)
        parts = [_part(name, space) for name, space in spaces]
        spec = env.unwrapped.spec
        return Survey(parts, can_draw(env), None if spec is None else spec.reward_threshold)
    finally:
        guard.doing("while it was closed")
        guard.call(env.close)


def _part(name: str, space: gym.Space) -> Part:
    size = math.prod(space.shape or ()) if isinstance(space, NUMERIC) else 0
    category = isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete)
    bounded = not isinstance(space, gym.spaces.Box) or space.is_bounded()
    return Part(name, f"{space!s:.80}", size, is_image(space.shape), category, bounded)
