"""Environments with observations of every kind."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Shows(gym.Env):
    """Shows the same observation for three steps."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, value):
        self.observation_space = space
        self.value = value

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.value, {}

    def step(self, action):
        self.t += 1
        return self.value, 1.0, self.t == 3, False, {}


class Errand(gym.Env):
    """A camera shows a lamp on the left or right, and a dial says whether to go to it or away.
    Each of 10 steps pays 1 for the right side, so one of the two alone is worth 5."""

    observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (8, 8, 3), np.uint8), dial=spaces.Box(-1, 1, (1,))
    )
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.look(), {}

    def step(self, action):
        self.t += 1
        reward = float(action == self.side ^ self.away)
        return self.look(), reward, False, self.t == 10, {}

    def look(self):
        self.side, self.away = self.np_random.integers(2, size=2)
        camera = np.zeros((8, 8, 3), np.uint8)
        camera[2:6, 4 * self.side : 4 * self.side + 4] = 255, 200, 0
        return {"camera": camera, "dial": np.float32([2 * self.away - 1])}


class Robot(gym.Env):
    """Each of its parts shows the same one of four places, in a way of its own."""

    observation_space = spaces.Dict(
        arm=spaces.Dict(
            joints=spaces.Box(-np.inf, np.inf, (2,)), tool=spaces.Discrete(4, start=-1)
        ),
        camera=spaces.Box(0, 255, (2, 3, 12, 12), np.uint8),
        depth=spaces.Box(-np.inf, np.inf, (32, 32)),
        map=spaces.Box(0, 40, (5, 5), np.uint8),
        mission=spaces.Text(9),
    )
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.place = int(self.np_random.integers(4))
        return self.look(), {}

    def step(self, action):
        self.t += 1
        self.place = (self.place + action) % 4
        return self.look(), float(self.place == 0), False, self.t == 10, {}

    def look(self):
        place = self.place
        camera = np.zeros((2, 3, 12, 12), np.uint8)
        camera[1, :, 3 * place : 3 * place + 3] = 255
        depth = np.full((32, 32), 900, np.float32)
        depth[:, 8 * place : 8 * place + 8] = -300
        cells = np.ones((5, 5), np.uint8)
        cells[place, place] = 7
        arm = {"joints": np.float32([1000 * place, -0.001 * place]), "tool": place - 1}
        return {"arm": arm, "camera": camera, "depth": depth, "map": cells, "mission": "fetch"}
