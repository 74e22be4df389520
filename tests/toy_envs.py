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
    """The first frame lights the left or the right. Four frames later, choosing that side pays 1
    and the other -1; then it lights again. The frames in between show only a clock, so without
    memory the mean return is 0."""

    observation_space = spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.side = 0, int(self.np_random.integers(2))
        return self.frame(), {}

    def step(self, action):
        self.t += 1
        reward = 0.0 if self.t != 5 else 1.0 if action == self.side else -1.0
        return self.frame(), reward, self.t == 6, False, {}

    def frame(self):
        frame = np.zeros((16, 16, 3), np.uint8)
        frame[10:, 2 * self.t : 2 * self.t + 3] = 255
        if self.t in (0, 5):
            frame[:8, 8 * self.side : 8 * self.side + 8] = 255
        return frame


class Shapes(gym.Env):
    """A bright bar on the left of a dark picture, in whichever form is asked for."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, sees="colour", takes="discrete", ends=True, render_mode=None):
        self.sees, self.ends, self.render_mode = sees, ends, render_mode
        self.action_space = {
            "discrete": spaces.Discrete(3, start=-1),
            "box": spaces.Box(np.float32([-5, 10]), np.float32([-1, np.inf])),
            "multi_discrete": spaces.MultiDiscrete([2, 3]),
            "multi_binary": spaces.MultiBinary(3),
            "text": spaces.Text(3),
        }[takes]
        image, numbers = spaces.Box(0, 255, (30, 40, 3), np.uint8), spaces.Box(-99, 99, (3,))
        self.observation_space = {
            "colour": image,
            "grey": spaces.Box(0, 255, (30, 40), np.uint8),
            "first": spaces.Box(0, 255, (3, 30, 40), np.uint8),
            "alpha": spaces.Box(0, 255, (30, 40, 4), np.uint8),
            "float": spaces.Box(-1, 1, (30, 40, 1)),
            "dict": spaces.Dict(speed=numbers, eyes=spaces.Dict(front=image)),
            "two": spaces.Dict(front=image, rear=image),
            "vector": numbers,
        }[sees]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.t += 1
        return self.observe(), 0.0, self.ends and self.t == 5, False, {}

    def render(self):
        assert self.render_mode == "rgb_array"
        return self.image()

    def image(self):
        image = np.zeros((30, 40, 3), np.uint8)
        image[:, :10], image[-1, -1] = 204, self.t % 9
        return image

    def observe(self):
        image, numbers = self.image(), np.float32([self.t % 9, 50, -2])
        return {
            "colour": image,
            "grey": image[..., 0],
            "first": image.transpose(2, 0, 1),
            "alpha": np.dstack([image, image[..., 0]]),
            "float": image[..., :1] / np.float32(127.5) - 1,
            "dict": {"speed": numbers, "eyes": {"front": image}},
            "two": {"front": image, "rear": 255 - image},
            "vector": numbers,
        }[self.sees]


class Blind(Shapes):
    metadata = {}  # noqa: RUF012

    def __init__(self):
        super().__init__("vector")


class Sprites(Square):
    """A bold square and a faint one, each anywhere on a grey field."""

    observation_space = spaces.Box(0, 255, (24, 32, 1), np.uint8)

    def frame(self):
        frame = np.full((24, 32, 1), 100, np.uint8)
        self.places = self.np_random.integers(0, (20, 28), (2, 2))
        for (row, column), shade in zip(self.places, (255, 20), strict=True):
            frame[row : row + 5, column : column + 5] = shade
        return frame
