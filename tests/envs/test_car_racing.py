import gc

import numpy as np
import psutil
import pytest

from worldmodels.config.schema import General
from worldmodels.envs.simulator import Simulator


def follow_the_road(state, road_colour):
    """Enough of a driver to keep road, kerbs and gauges in view."""
    side = len(state)
    row = state[side * 5 // 8].astype(int)
    road = np.flatnonzero(abs(row - road_colour).max(1) < 15)
    return np.float32([4 * (road.mean() / side - 0.5) if len(road) else 0.3, 0.08, 0])


@pytest.mark.parametrize(
    ("seed", "settings"),
    [(0, {}), (1, {"state_shape": (48, 48, 3), "env_kwargs": {"domain_randomize": True}})],
)
def test_the_fast_path_has_stock_physics_and_nearly_stock_pixels(seed, settings):
    general = General(max_episode_steps=260, **settings)
    with Simulator(general, fast=True) as fast, Simulator(general) as stock:
        assert type(stock.env.unwrapped).__module__.startswith("gymnasium.")
        assert type(fast.env.unwrapped).__module__.startswith("worldmodels.")
        fast.reset(99)  # an earlier track must leave no trace
        ours, theirs, errors, total, ending = fast.reset(seed), stock.reset(seed), [], 0, None
        gauges = []
        while ending is None:
            errors.append(np.abs(ours.astype(int) - theirs).mean())
            gauges.append(np.abs(ours.astype(int) - theirs)[len(ours) * 7 // 8 :].mean())
            assert np.median(ours.astype(int) - theirs) == 0, "flat colours must be the same"
            action = follow_the_road(theirs, stock.env.unwrapped.road_color)
            (ours, reward, ending), (theirs, *expected) = fast.step(action), stock.step(action)
            assert [reward, ending] == expected
            assert fast.env.unwrapped.car.hull.position == stock.env.unwrapped.car.hull.position
            total += reward
    assert total > 20
    assert np.mean(errors) < 2
    assert np.mean(gauges) < 0.1, "agents read their speed from the dashboard's blur"


def test_the_fast_physics_is_equal_under_skids_locked_wheels_and_wild_controls(monkeypatch):
    with Simulator(General(), fast=True) as fast, Simulator(General()) as stock:
        monkeypatch.setattr(stock.env.unwrapped, "_render", lambda mode: None)
        for seed in range(3):
            rng, envs = np.random.default_rng(seed), (fast.env.unwrapped, stock.env.unwrapped)
            for env in envs:
                env.reset(seed=seed)
            for step in range(400):
                if step % 10 == 0:
                    brake = rng.choice([0, 0, 0, 0.3, 0.95])
                    action = np.float32([rng.normal(0, 0.3), rng.uniform(-0.2, 1.3), brake])
                ours, theirs = (
                    (*env.step(action)[1:], *env.car.hull.position, env.car.wheels[3].omega)
                    for env in envs
                )
                assert ours == theirs


def test_frames_change_over_time_and_by_seed_with_no_display(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    for fast in (True, False):
        with Simulator(General(action_repeat=3), fast=fast) as simulator:
            other, first = simulator.reset(1), simulator.reset(0)
            later = simulator.step(np.float32([0, 1, 0]))[0]
        assert not np.array_equal(first, other)
        assert not np.array_equal(first, later)
        assert not later[56:, :8].any(), "the score must be hidden"


@pytest.mark.slow
def test_memory_is_flat_over_500_resets():
    sizes = []
    with Simulator(General(), fast=True) as simulator:
        for seed in range(520):
            simulator.reset(seed)
            if seed in (19, 519):
                gc.collect()
                sizes.append(psutil.Process().memory_info().rss)
    assert sizes[1] - sizes[0] < 20e6


def test_a_mirrored_track_swaps_left_and_right():
    with Simulator(General(action_repeat=10), fast=True) as simulator:

        def drive(steering, **options):
            simulator.reset(3, options)
            return [simulator.step(np.float32([steering, 0.3, 0])) for _ in range(6)]

        usual, mirrored, other_way = drive(0.2), drive(-0.2, mirrored=True), drive(-0.2)
    assert [step[1] for step in usual] == [step[1] for step in mirrored]
    frames = [steps[-1][0].astype(int) for steps in (usual, mirrored, other_way)]
    assert np.abs(frames[0][:56, ::-1] - frames[1][:56]).mean() < 0.2
    # Its gauges are those of a car that really steers that way.
    gauges = [frame[56:, 20:] for frame in frames]
    assert np.abs(gauges[1] - gauges[2]).sum() < np.abs(gauges[0] - gauges[2]).sum() / 5
