import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import worldmodels
from worldmodels import WorldModelsError
from worldmodels.envs.hexagon import CURSOR, NOTCHES, SECTORS, Hexagon
from worldmodels.envs.simulator import Simulator


def towards_the_nearest_gap(env):
    """Reads the walls themselves, which no agent may."""
    ahead = env.walls[:, CURSOR:].T
    ring = next(row for row in ahead if row.any())
    places = SECTORS * NOTCHES
    moves = sorted(range(-places // 2, places // 2), key=abs)
    move = next(m for m in moves if not ring[(env.place + m) % places // NOTCHES])
    return 0 if not move else 1 if move > 0 else 2


def test_it_is_a_gymnasium_environment():
    check_env(gym.make("worldmodels/Hexagon-v0", render_mode="rgb_array").unwrapped)


@pytest.mark.parametrize("level", range(6))
def test_every_level_can_be_survived_but_not_by_standing_still(level):
    env = gym.make("worldmodels/Hexagon-v0")
    for policy, survives in (towards_the_nearest_gap, True), (lambda env: 0, False):
        env.reset(seed=7, options={"level": level})
        total, ends = 0, [False]
        while not any(ends):
            _, reward, *ends, _ = env.step(policy(env.unwrapped))
            total += reward
        assert total == pytest.approx(90) if survives else total < 15


def test_both_views_show_the_cursor_and_the_walls_closing():
    env = Hexagon()
    env.reset(seed=0)
    env.walls[:] = 0
    bare = env.step(0)[0]
    for _ in range(3):
        moved = env.step(1)[0]
    env.walls[:, 22:26] = 1
    walled, closer = env.step(0)[0], env.step(0)[0]
    assert (bare["field"] != moved["field"]).any()
    for frame in bare["centre"], moved["centre"]:
        assert frame[20:23, 29:31].all() and not frame[37:].any()
    for name in "field", "centre":
        radii = [np.hypot(*(np.argwhere(x[name] > moved[name]) - 29.5).T) for x in (walled, closer)]
        assert radii[0].mean() > radii[1].mean()


def test_a_state_is_900_bytes_and_a_seed_sets_the_level():
    with Simulator(worldmodels.load_config("hexagon-c51").general) as simulator:
        state = simulator.reset(16)
        assert (state.dtype, state.shape, simulator.labels) == (np.uint8, (900,), {"level": 4})
        assert np.array_equal(np.unpackbits(state[450:]).reshape(60, 60), simulator.raw["centre"])
    with pytest.raises(WorldModelsError, match="names 'middle', but the observation has"):
        Simulator(worldmodels.load_config("hexagon-c51", {"general.views": ["middle"]}).general)
