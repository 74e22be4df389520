"""An environment that misbehaves on request."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

from tests.toy import toy

PICTURE = (8, 8, 3)


def unruly(how, when="step", timeout=300, sees="vector", **general):
    general |= {
        "game_name": f"{__name__}:Unruly",
        "env_kwargs": {"how": how, "when": when, "sees": sees},
        "step_timeout": timeout,
    }
    return toy(general={"state_shape": [2] if sees == "vector" else PICTURE} | general)


class Unruly(gym.Env):
    """Episodes have 5 steps. It misbehaves at the third, or wherever `when` says, until there is a
    file named "mended"."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    action_space = gym.spaces.Discrete(2)

    def __init__(self, how, when, sees, render_mode=None):
        self.how = how
        self.when = when
        self.sees = sees
        self.render_mode = render_mode
        box = gym.spaces.Box(0, 1, PICTURE if sees == "image" else (2,), np.float64)
        self.observation_space = gym.spaces.Dict(eye=box) if sees == "dict" else box
        self.at("make")

    def reset(self, *, seed=None, options=None):
        self.t = 0
        self.at("reset")
        return self.look(0), {}

    def step(self, action):
        self.t += 1
        reward, level = (self.at("step"), self.at("look")) if self.t == 3 else (0, 0)
        return self.look(level), reward, self.t == 5, False, {}

    def look(self, level):
        numbers = np.full(PICTURE if self.sees == "image" else 2, level, np.float64)
        return {"eye": numbers} if self.sees == "dict" else numbers

    def render(self):
        self.at("render")
        # As highway-env does.
        return np.full(PICTURE, 0 if os.getenv("SDL_VIDEODRIVER") == "dummy" else 255, np.uint8)

    def close(self):
        self.at("close")

    def at(self, moment):
        if moment != self.when or Path("mended").exists():
            return 0
        match self.how:
            case "exit":
                sys.exit(0)
            case "sigterm":
                signal.raise_signal(signal.SIGTERM)
            case "sleep":
                time.sleep(60)
            case "stop":
                os.kill(os.getpid(), signal.SIGSTOP)
            case "lock":
                lock_up()
            case number:
                return float(number)
        return 0


def lock_up():
    """Start an engine, then hang in native code that holds the GIL and ignores signals."""
    engine = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    Path(f"engine-{engine.pid}").touch()
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    ctypes.PyDLL(None).sleep(60)
