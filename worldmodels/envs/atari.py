"""Atari games, which appear once ale_py is imported."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from worldmodels.envs.adapter import Adapter
from worldmodels.errors import missing_extra


class Atari(Adapter):
    ids = r"ALE/.*|[A-Z][-\w]+-v[04]"  # the older names look like any other
    package = "ale_py"

    @staticmethod
    def register(name: str) -> None:
        try:
            import ale_py
        except ImportError as error:
            if name.rpartition("-")[0] not in {spec.name for spec in gym.registry.values()}:
                subject = f"{name} is not registered. If it is an Atari game, it"
                raise missing_extra("atari", subject) from error
        else:
            ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)

    @staticmethod
    def own_limit(env: gym.Env) -> int | None:
        inner: Any = env.unwrapped
        frames = inner.ale.getInt("max_num_frames_per_episode")
        return math.ceil(frames / np.min(inner._frameskip)) or None

    def steps_per_second(self) -> float:
        # Its render_fps ignores the frames that it skips.
        return 60 / float(np.mean(self.inner._frameskip))
