"""Small environments whose right answers are known."""

import os
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counting(gym.Env):
    """The frame's three channels are the step, the last action and the seed; so is the reward."""

    def __init__(self, length=12, side=16, continuous=False):
        self.length = length
        self.observation_space = spaces.Box(0, 255, (side, side, 3), np.uint8)
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.last, self.tag = 0, 0, (seed or 0) % 251
        self.end = self.length + self.tag % 3
        return self.frame(), {}

    def step(self, action):
        self.last = int(action) if np.isscalar(action) else int(action[0] > 0)
        reward = self.t + self.last / 4
        self.t += 1
        return self.frame(), reward, self.t == self.end, False, {}

    def frame(self):
        colour = (self.t * 8 % 256, self.last * 60, self.tag)
        return np.full(self.observation_space.shape, colour, np.uint8)


class Constant(Counting):
    def frame(self):
        return np.zeros(self.observation_space.shape, np.uint8)


class Failing(Counting):
    """Raises, or kills its process: always, or only while the file `fuse` exists."""

    def __init__(self, how, fuse=""):
        super().__init__()
        self.how, self.fuse = how, fuse

    def step(self, action):
        if self.how == "raise":
            raise RuntimeError("the wheels came off")
        try:
            if self.fuse:
                Path(self.fuse).unlink()
            os._exit(1)
        except FileNotFoundError:
            return super().step(action)


class Square(gym.Env):
    """A square that the actions move. The reward is for being on the right."""

    observation_space = spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.place = 0, self.np_random.integers(0, 11, 2)
        return self.frame(), {}

    def step(self, action):
        self.t += 1
        self.place = (self.place + 2 * np.array([(0, 1), (0, -1), (1, 0), (-1, 0)][action])).clip(
            0, 10
        )
        return self.frame(), self.place[1] / 10, False, self.t == 20, {}

    def frame(self):
        frame = np.zeros((16, 16, 3), np.uint8)
        row, column = self.place
        frame[row : row + 6, column : column + 6] = 255
        return frame


class Cue(gym.Env):
    """The first frame lights the left or the right. Five frames later, that side pays 1 and the
    other -1. Frames in between show only a clock, so without memory the mean return is 0."""

    observation_space = spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.side = 0, int(self.np_random.integers(2))
        return self.frame(), {}

    def step(self, action):
        self.t += 1
        over = self.t == 6
        return self.frame(), over * (1.0 if action == self.side else -1.0), over, False, {}

    def frame(self):
        frame = np.zeros((16, 16, 3), np.uint8)
        frame[10:, 2 * self.t : 2 * self.t + 3] = 255
        if self.t == 0:
            frame[:8, 8 * self.side : 8 * self.side + 8] = 255
        return frame
