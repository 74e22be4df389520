"""A small Sokoban in pixels, with a new solvable level for each seed."""

from typing import Any

import gymnasium as gym
import numpy as np

TILE = 8
DIRECTIONS = ((-1, 0), (1, 0), (0, -1), (0, 1))  # up, down, left, right
FLOOR, WALL, TARGET, BOX, BOX_ON_TARGET, PLAYER, PLAYER_ON_TARGET = range(7)
COLOURS = np.array(
    [(0, 0, 0), (0, 0, 1), (1, 0, 0), (0, 1, 0), (1, 1, 0), (0, 1, 1), (1, 1, 1)], np.uint8
) * np.uint8(255)
Cell = tuple[int, int]


class Sokoban(gym.Env):
    """Actions 0 to 3 push up, down, left and right; 4 to 7 move. A push with no box ahead is a
    move. Each step costs 0.1, a box pays 1 on reaching a target and costs 1 on leaving it, and
    solving the level pays 10 and ends the episode."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(
        self, size: int = 7, boxes: int = 2, walls: int = 3, render_mode: str | None = None
    ) -> None:
        """`size` counts the outer wall; `walls` stand inside it."""
        if size < 5 or boxes < 1 or walls < 0 or 3 * boxes + walls > (size - 2) ** 2 * 2 // 3:
            raise ValueError(f"a room of size {size} cannot hold {boxes} boxes and {walls} walls")
        self._size = size
        self._counts = (boxes, walls)
        self.render_mode = render_mode
        self.action_space = gym.spaces.Discrete(8)
        self.observation_space = gym.spaces.Box(0, 255, (size * TILE, size * TILE, 3), np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        while not self._generate():
            pass
        return self.render(), {}

    def _generate(self) -> bool:
        """Play backwards from the solved room, pulling boxes, so a solution always exists."""
        boxes, walls = self._counts
        inside = [(r, c) for r in range(1, self._size - 1) for c in range(1, self._size - 1)]
        cells = [inside[i] for i in self.np_random.permutation(len(inside))][walls:]
        self.floor = set(cells)
        self.targets = set(cells[:boxes])
        self.player = cells[boxes]
        self.boxes = set(self.targets)
        for direction in self.np_random.integers(4, size=self.np_random.integers(20, 120)):
            ahead, behind = (_step(self.player, direction, sign) for sign in (1, -1))
            if self._is_free(ahead):
                if behind in self.boxes:
                    self.boxes ^= {behind, self.player}
                self.player = ahead
        return not self.boxes & self.targets

    def _is_free(self, cell: Cell) -> bool:
        return cell in self.floor and cell not in self.boxes

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        placed = len(self.boxes & self.targets)
        ahead, beyond = (_step(self.player, action % 4, distance) for distance in (1, 2))
        if action < 4 and ahead in self.boxes and self._is_free(beyond):
            self.boxes ^= {ahead, beyond}
        if self._is_free(ahead):
            self.player = ahead
        solved = self.boxes == self.targets
        reward = len(self.boxes & self.targets) - placed + 10 * solved - 0.1
        return self.render(), reward, solved, False, {}

    def render(self) -> Any:
        tiles = np.full((self._size, self._size), WALL)
        for cell in self.floor:
            kind = PLAYER if cell == self.player else BOX if cell in self.boxes else FLOOR
            tiles[cell] = kind if cell not in self.targets else kind + 1 if kind else TARGET
        return COLOURS[tiles].repeat(TILE, 0).repeat(TILE, 1)


def read_tiles(frames: np.ndarray, size: int) -> np.ndarray:
    """The kind of each tile `[B, size, size]` in real or imagined frames, by nearest colour."""
    side = frames.shape[1] // size
    colours = frames.reshape(len(frames), size, side, size, side, 3).mean((2, 4))
    return np.square(colours[..., None, :] - COLOURS).sum(-1).argmin(-1)


def _step(cell: Cell, direction: int, distance: int) -> Cell:
    down, right = DIRECTIONS[direction]
    return cell[0] + down * distance, cell[1] + right * distance
