"""Hexagon: a cursor circles the centre, and dodges the walls that close in on it."""

from functools import cache
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

SIDE = 60
STEPS_PER_SECOND = 15
SECTORS = 6
NOTCHES = 4  # the cursor's places in a sector; it moves one in each step
FIELD_TURNS = 3 * NOTCHES * SECTORS  # angles at which the field can stand
# Distances from the centre, in cells. A wall moves in by its level's speed in each step.
HUB = 7
CURSOR = 12
EDGE = 90
THICKNESS = 6
VIEW_REACH = {"field": 72, "centre": 36}

ONE_WALL = (1, 0, 0, 0, 0, 0)
HALF = (1, 1, 1, 0, 0, 0)
SPOKES = (1, 0, 1, 0, 1, 0)
TWO_GAPS = (1, 1, 0, 1, 1, 0)
WIDE_GAP = (1, 1, 1, 1, 0, 0)
ONE_GAP = (1, 1, 1, 1, 1, 0)


class Level(NamedTuple):
    speed: int  # cells in a step
    interval: int  # steps between rings of walls; always enough to reach any gap
    spin: int  # angles that the field turns in a step
    patterns: tuple[tuple[int, ...], ...]


LEVELS = (
    Level(2, 20, 0, (ONE_WALL, HALF, SPOKES, TWO_GAPS)),
    Level(2, 18, 0, (HALF, SPOKES, TWO_GAPS, WIDE_GAP, ONE_GAP)),
    Level(2, 17, 1, (HALF, SPOKES, TWO_GAPS, WIDE_GAP, ONE_GAP)),
    Level(3, 12, 1, (HALF, SPOKES, TWO_GAPS)),
    Level(3, 16, 1, (SPOKES, TWO_GAPS, WIDE_GAP, ONE_GAP)),
    Level(3, 15, 2, (TWO_GAPS, WIDE_GAP, ONE_GAP)),
)


class Hexagon(gym.Env):
    """Action 0 waits, 1 moves the cursor anticlockwise and 2 clockwise. A wall's side blocks the
    cursor and its face ends the game. The return is the seconds survived. The enlarged view of
    the centre turns with the cursor.

    `reset(options={"level": k})` chooses a level from 0 to 5. Otherwise it is the seed modulo 6.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": STEPS_PER_SECOND}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.action_space = gym.spaces.Discrete(3)
        self.observation_space = gym.spaces.Dict(
            {name: gym.spaces.Box(0, 1, (SIDE, SIDE), np.uint8) for name in VIEW_REACH}
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        drawn, self.place, self._angle = self.np_random.integers(
            [6, SECTORS * NOTCHES, FIELD_TURNS]
        )
        number = (options or {}).get("level", int(drawn) if seed is None else seed % len(LEVELS))
        if number not in range(len(LEVELS)):
            raise ValueError(f"the levels are 0 to {len(LEVELS) - 1}, not {number!r}")
        self.level = LEVELS[number]
        self._direction = self.np_random.choice([-1, 1])
        # The last cell stands for everything beyond the edge.
        self.walls = np.zeros((SECTORS, EDGE + THICKNESS + 1), np.uint8)
        spacing = self.level.speed * self.level.interval
        self._steps = 0
        for distance in range(EDGE, CURSOR + spacing - 1, -spacing):
            self._add_ring(distance)
        return self._observe(), {"level": number}

    def _add_ring(self, distance: int) -> None:
        pattern = self.level.patterns[self.np_random.integers(len(self.level.patterns))]
        turned = np.roll(pattern, self.np_random.integers(SECTORS))
        self.walls[:, distance : distance + THICKNESS] = turned[:, None]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        wanted = (self.place + (0, 1, -1)[action]) % (SECTORS * NOTCHES)
        if not self.walls[wanted // NOTCHES, CURSOR]:
            self.place = wanted
        speed = self.level.speed
        self._steps += 1
        self.walls[:, :-speed] = self.walls[:, speed:]
        self.walls[:, -speed:] = 0
        if self._steps % self.level.interval == 0:
            self._add_ring(EDGE)
        if self.np_random.random() < 0.01:
            self._direction = -self._direction
        self._angle = (self._angle + self._direction * self.level.spin) % FIELD_TURNS
        hit = bool(self.walls[self.place // NOTCHES, CURSOR])
        return self._observe(), (not hit) / STEPS_PER_SECOND, hit, False, {}

    def _observe(self) -> dict[str, np.ndarray]:
        cursor_up = (FIELD_TURNS // 4 - 3 * self.place - 1) % FIELD_TURNS
        angles = {"field": self._angle, "centre": cursor_up}
        return {name: self._draw(reach, SIDE, angles[name]) for name, reach in VIEW_REACH.items()}

    def _draw(self, reach: int, side: int, angle: int) -> np.ndarray:
        cells = self.walls.copy()
        cells[:, :CURSOR] = 0  # a wall that has passed would hide the cursor
        cells[:, HUB - 2 : HUB] = 1
        frame = cells.take(_cell_of_each_pixel(reach, side, angle))
        bearing = 2 * np.pi * ((self.place + 0.5) / NOTCHES / SECTORS + angle / FIELD_TURNS)
        scale = side / 2 / reach
        size = max(round(3.5 * scale), 1)
        radius = (CURSOR - 1.5) * scale
        top = round(side / 2 - radius * np.sin(bearing) - size / 2)
        left = round(side / 2 + radius * np.cos(bearing) - size / 2)
        frame[top : top + size, left : left + size] = 1
        return frame

    def render(self) -> Any:
        lit = self._draw(VIEW_REACH["field"], 4 * SIDE, self._angle)[..., None]
        return np.where(lit, (255, 200, 60), (25, 20, 50)).astype(np.uint8)


@cache
def _cell_of_each_pixel(reach: int, side: int, angle: int) -> np.ndarray:
    """Flat indices into the walls."""
    x = (np.arange(side) + 0.5 - side / 2) * (2 * reach / side)
    points = (x - 1j * x[:, None]) * np.exp(-2j * np.pi * angle / FIELD_TURNS)
    around = np.angle(points) / (2 * np.pi) * SECTORS % SECTORS
    # Measured square to the sector's wall, which makes rings hexagons.
    distance = np.abs(points) * np.cos((around % 1 - 0.5) * 2 * np.pi / SECTORS)
    width = EDGE + THICKNESS + 1
    cells = around.astype(int) % SECTORS * width + np.minimum(distance.astype(int), width - 1)
    return cells.astype(np.int16)
