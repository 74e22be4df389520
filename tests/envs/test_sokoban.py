from collections import deque

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from worldmodels.envs.sokoban import Sokoban, read_tiles


def solve(tiles):
    """Breadth-first search over what the picture shows, with its own copy of the rules."""

    def cells(*kinds):
        return frozenset(complex(*cell) for cell in np.argwhere(np.isin(tiles, kinds)))

    walls, targets, (player,) = cells(1), cells(2, 4, 6), cells(5, 6)
    queue, seen = deque([(player, cells(3, 4), [])]), set()
    while queue:
        player, boxes, path = queue.popleft()
        if boxes == targets:
            return path
        for action, step in enumerate((-1, 1, -1j, 1j)):
            moved = frozenset(box + step if box == player + step else box for box in boxes)
            legal = len(moved) == len(boxes) and not walls & {player + step, *moved}
            if legal and (player + step, moved) not in seen:
                seen.add((player + step, moved))
                queue.append((player + step, moved, [*path, action]))
    return None


@pytest.mark.parametrize("seed", range(60))
def test_every_level_can_be_solved_within_the_limit(seed):
    env = gym.make("worldmodels/Sokoban-v0")
    frame, _ = env.reset(seed=seed)
    path = solve(read_tiles(frame[None], 7)[0])
    steps = [env.step(action) for action in path]
    assert [step[2] for step in steps] == [False] * (len(path) - 1) + [True]
    assert not any(step[3] for step in steps[:-1])
    assert sum(step[1] for step in steps) == pytest.approx(12 - 0.1 * len(path))


def test_a_move_does_not_push():
    env = Sokoban()
    env.reset(seed=0)
    env.floor, env.player, env.boxes = {(1, 1), (1, 2), (1, 3), (1, 4)}, (1, 1), {(1, 2)}
    for action, player, box in (7, 1, 2), (3, 2, 3), (3, 3, 4), (3, 3, 4), (6, 2, 4), (0, 2, 4):
        env.step(action)
        assert (env.player, env.boxes) == ((1, player), {(1, box)})


def test_it_is_a_proper_environment_with_varied_levels():
    env = gym.make("worldmodels/Sokoban-v0").unwrapped
    check_env(env)
    assert len({env.reset(seed=seed)[0].tobytes() for seed in range(50)}) == 50
