"""`wm eval` with no simulator, against plants whose true answer is known."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import stats

import worldmodels
from tests.toy import QUICK, printed_by
from worldmodels import intervals
from worldmodels.agents.trial import Played
from worldmodels.episode import Ending, Episode
from worldmodels.errors import WorldModelsError
from worldmodels.replay.history import History
from worldmodels.replay.stretches import Stretches
from worldmodels.reporting.estimate import judged, return_figures
from worldmodels.store import weights
from worldmodels.task import ActionSpace, Task
from worldmodels.training import stand_ins
from worldmodels.training.control import KIND
from worldmodels.training.experience import best_last

STEPS = 20
BRIEF = {
    "rnn_training.epochs": 1,
    "rnn_training.steps_per_epoch": 80,
    "rnn_training.sequence_len": 1,
    "rnn_training.kind_kwargs": {"context": 1},
    "ac_training.updates": 1,
    "run.report": False,
}


def following(room, heater, outside=0.0):
    return 0.7 * room + 0.5 * heater + 0.3 * outside


def write_logs(path, *, rewarded):
    """30 trials of a room that starts at 0. A step pays the temperature that it leads to."""
    rng = np.random.default_rng(0)
    rows = []
    for trial in range(30):
        room = 0.0
        for heater in rng.uniform(0, 1, STEPS // 4).repeat(4):
            after = following(room, heater)
            rows.append([trial, room, heater, after * rewarded])
            room = after
    np.savetxt(path, rows, delimiter=",", header="trial,room,heater,reward", comments="")
    return np.array(rows)


def trained(folder, *, rewarded, **settings):
    rows = write_logs(folder / "room.csv", rewarded=rewarded)
    keys = {"observation": "room", "action": "heater"}
    worldmodels.run(
        folder / "room.csv", folder / "run", keys=keys, overrides=BRIEF | settings, **QUICK
    )
    return folder / "run", rows


@pytest.fixture(scope="module")
def room(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("room"), rewarded=True)


def true_return(run):
    agent = worldmodels.load_agent(run)
    agent.reset()
    room = total = 0.0
    for _ in range(STEPS):
        room = following(room, agent.act(np.float32([room]))[0])
        total += room
    return total


def test_the_estimate_is_near_the_true_return_and_beside_the_logs_own(room):
    run, rows = room
    found = worldmodels.evaluate(None, run, episodes=10, **QUICK)
    truth = true_return(run)
    assert found["steps"] == STEPS
    assert found["estimate"] == pytest.approx(truth, rel=0.05)
    assert found["interval"][0] < found["estimate"] < found["interval"][1]
    logged = rows[:, 3].reshape(30, STEPS).sum(1)
    assert found["logs"]["mean"] == pytest.approx(logged.mean())
    assert found["logs"]["best_tenth"] == pytest.approx(np.sort(logged)[-3:].mean())
    assert (found["outside"], found["trust"]) == (0, "fair")

    judges, memory = (weights.load(run / f"{x}.safetensors", x) for x in ("judges", "memory"))
    assert not np.allclose(judges.arrays["0.dynamics.first"], memory.arrays["dynamics.first"])
    stamp = (run / "judges.safetensors").stat().st_mtime_ns
    options = "eval", "-d", run, "-n", 10, "--workers", 1
    assert json.loads(printed_by(*options, "--json")) == found
    assert (run / "judges.safetensors").stat().st_mtime_ns == stamp
    assert "Trust: fair." in printed_by(*options)


def test_an_explorer_is_estimated_too_and_nothing_is_filmed(room):
    run, _ = room
    found = worldmodels.evaluate(None, run, agent="random", **QUICK)
    at_half_power = sum(0.25 * (1 - 0.7**t) / 0.3 for t in range(1, STEPS + 1))
    assert found["estimate"] == pytest.approx(at_half_power, rel=0.1)
    assert found["promised"] is None
    with pytest.raises(WorldModelsError, match="no simulator to show"):
        worldmodels.evaluate(None, run, video="a.gif", **QUICK)


@pytest.mark.slow
def test_the_report_shows_the_last_check(room):
    shutil.copytree(room[0], "run", ignore=shutil.ignore_patterns("estimate.json"))
    assert "has not been checked" in worldmodels.report(None, "run", **QUICK).read_text()
    worldmodels.evaluate(None, "run", episodes=5, **QUICK)
    assert "Estimated return" in worldmodels.report(None, "run", **QUICK).read_text()


def test_with_no_rewards_it_checks_set_points_and_limits():
    run, _ = trained(Path(), rewarded=False)
    with pytest.raises(WorldModelsError, match=r"no rewards.*\[control\]"):
        worldmodels.evaluate(None, run, **QUICK)

    # The heater is pinned, so the room's course is known: it passes 1, and stays under 1.4.
    limits = {"heater": {"min": 0.8, "max": 0.8}, "room": {"min": -1}}
    course = 0.4 * (1 - 0.7 ** np.arange(1, STEPS + 1)) / 0.3
    for most, broken in (1.0, 1), (1.4, 0):
        limits["room"]["max"] = most
        aims = {"control.track": {"room": 1.2}, "control.limits": limits, "plan.horizon": 2}
        found = worldmodels.evaluate(None, run, episodes=5, overrides=aims, **QUICK)
        error = np.sqrt(np.mean((course - 1.2) ** 2))
        assert found["tracking"]["room"]["error"] == pytest.approx(error, rel=0.02)
        assert found["broken"] == {"room": broken} and "estimate" not in found


def history_of(lengths, ending):
    task = Task(env_id="", action_space=ActionSpace.of(spaces.Discrete(2)), state_shape=(1,))
    episodes = [
        Episode(np.zeros((n, 2, 1)), np.zeros((n, 1)), np.arange(n, dtype=float), ending=ending)
        for n in lengths
    ]
    return History.of(task, "", episodes)


@pytest.mark.parametrize(
    ("lengths", "ending", "steps", "count"),
    [
        ([3, 5, 7, 9, 11, 13, 15, 40], Ending.TERMINATED, 40, 8),
        ([20] * 8 + [7], Ending.TRUNCATED, 20, 8),
        ([100], Ending.CUT_SHORT, 12, 8),
        ([2500] * 4, Ending.TRUNCATED, 1000, 8),
        ([3], Ending.CUT_SHORT, 1, 3),
    ],
)
def test_logs_are_cut_into_stretches_whose_returns_are_known(lengths, ending, steps, count):
    found = Stretches.of(history_of(lengths, ending))
    assert (found.steps, len(found.returns)) == (steps, count)
    each = zip(*found.places, strict=True)
    assert found.returns.tolist() == [sum(range(t, min(t + steps, lengths[e]))) for e, t in each]


def test_the_interval_holds_one_more_value_95_times_in_100():
    draws = stats.norm.rvs(3, 2, (2000, 6), random_state=0)
    ends = np.array([intervals.of_another(row[:5]) for row in draws])
    inside = (ends[:, 0] < draws[:, 5]) & (draws[:, 5] < ends[:, 1])
    assert inside.mean() == pytest.approx(0.95, abs=0.015)


@pytest.mark.parametrize(
    ("outside", "promised", "trust", "words"),
    [
        (0, 20.0, "fair", "better than the logs"),
        (0, 25.0, "low", "It may exploit the model"),
        (2, 20.0, "low", "better than the logs"),
        (7, 20.0, "none", "cannot tell how"),
    ],
)
def test_steps_outside_the_logs_and_broken_promises_cost_trust(outside, promised, trust, words):
    running = (torch.arange(12) < 10).expand(3, 1, 12)
    played = Played(None, None, torch.full((3, 1, 12), 5.0), running)
    beyond = (torch.arange(12) < outside).expand(3, 1, 12)
    figures = return_figures(played, beyond, np.array([-1.0, 2.0]), np.array([1.0, 1.1, 0.9]))
    assert figures["estimate"] == 20  # 10 steps, at the highest logged reward
    assert figures["interval"] == [20 - 3 * outside, 20]
    found = judged(figures | {"outside": outside / 10, "promised": promised})
    assert found["trust"] == trust and words in " ".join(found["verdict"])


def test_judges_that_disagree_widely_do_not_hide_a_broken_promise():
    figures = {"estimate": 0, "interval": [-90, 90], "by_judge": [-20, 0, 20], "promised": 40}
    assert "It may exploit" in " ".join(judged(figures | {"outside": 0.6})["verdict"])


def test_episodes_are_put_in_order_of_their_worth():
    history = history_of([3, 1, 2], Ending.TERMINATED)
    history = replace(history, rewards=np.float32([1, 1, 1, 0, 2, 0, -1, -3, 0]))
    history.z[:, 0] = np.arange(9)
    assert best_last(history).z[:, 0].tolist() == [6, 7, 8, 4, 5, 0, 1, 2, 3]
    cut = best_last(replace(history, endings=np.full(3, Ending.TRUNCATED)))
    assert cut.lengths.tolist() == [2, 3, 1]
    assert cut.rewards.tolist() == [-1, -3, 0, 1, 1, 1, 0, 2, 0]


@pytest.mark.slow
def test_on_long_logs_c_learns_in_an_lstm_and_others_judge_it(monkeypatch):
    for name, value in {"LONG_LOGS": 600, "EPOCH_STEPS": 200, "EPOCH_UPDATES": 50}.items():
        monkeypatch.setattr(stand_ins, name, value)
    settings = {"ac_training.updates": 60, "ac_training.dreams": 32, "ac_training.caution": 0.1}
    run, _ = trained(Path(), rewarded=True, **settings)
    found = worldmodels.evaluate(None, run, episodes=9, **QUICK)
    truth = true_return(run)
    assert truth > 1.3 * found["logs"]["mean"]
    assert [found["estimate"], found["promised"]] == pytest.approx([truth] * 2, rel=0.15)

    world = stand_ins.world_in(weights.load(run / "resume/actor_critic.safetensors", KIND))
    judges = weights.load(run / "judges.safetensors", "judges")
    heads = [world.arrays["latent_head.weight"]]
    heads += [judges.arrays[f"{number}.latent_head.weight"] for number in range(found["judges"])]
    assert len({head.tobytes() for head in heads}) == 4
