import json
import shutil

import numpy as np
import pytest

import worldmodels
from worldmodels import WorldModelsError

ROW = {"time": 0, "air": 10.0, "wall": 10.0, "outside": 5.0}
OFF = {"heater": 0.3, "fan": 0.5}


def controlled(agent, outside, *, told=True):
    """The room's air and wall, and the inputs, at each step."""
    air = wall = 10.0
    steps = []
    for t, now in enumerate(outside[:-1]):
        row = {"air": air, "wall": wall, "outside": now}
        forecast = {"outside": outside[t + 1 :]} if told else None
        heater, fan = agent.act(row, disturbances=forecast, applied=None if t else OFF)
        assert agent.decision.inputs == {"heater": heater, "fan": fan}
        loss = (0.05 + 0.3 * fan) * (air - now)
        air, wall = air + 3 * heater**2 - loss + 0.1 * (wall - air), 0.8 * wall + 0.2 * air
        steps.append([air, wall, heater, fan])
    return np.transpose(steps).astype(float)


def test_a_model_of_logs_tracks_a_schedule_within_limits(trained):
    limits = {"wall": {"max": 13}, "heater": {"max": 0.9, "rate": 0.1 / 30}}
    agent = worldmodels.load_agent(trained, track={"air": [(0, 11), (900, 16)]}, limits=limits)
    air, wall, heater, _ = controlled(agent, np.full(61, 5.0))
    assert air[10:20] == pytest.approx(11, abs=0.25)
    assert 12 < wall.max() < 13
    assert heater.max() <= 0.9 and abs(np.diff(heater, prepend=0.3)).max() <= 0.1 + 1e-7


def test_a_forecast_lets_it_act_before_the_weather_turns(trained):
    outside = np.repeat([8.0, 2.0], [14, 8])
    slow = {"heater": {"rate": 0.03 / 30}, "fan": {"min": 0.5, "max": 0.5}}
    errors = []
    for told, forecast in (True, {}), (False, {"outside": [(0, 8), (420, 2)]}), (False, {}):
        agent = worldmodels.load_agent(trained, track={"air": 11}, limits=slow, forecast=forecast)
        errors.append(abs(controlled(agent, outside, told=told)[0] - 11)[10:].max())
    assert errors[0] == pytest.approx(errors[1], abs=1e-4) and errors[0] < 0.75 * errors[2]


def test_what_was_really_applied_is_what_the_model_remembers(trained, caplog):
    agent = worldmodels.load_agent(trained, track={"air": 12}, limits={"fan": {"rate": 1e-3}})
    agent.act(ROW)
    assert "No rate limits the first action" in caplog.text
    agent.act(ROW, applied={"heater": 0.3, "fan": 0.9})
    assert agent.decision.inputs["fan"] == pytest.approx(0.9, abs=0.031)
    plain = worldmodels.load_agent(trained, plan=True, goal=ROW)
    for inputs in {"heater": 0.3, "fan": 0.9}, agent.decision.inputs:
        plain.act(ROW, policy=lambda _, inputs=inputs: inputs)
    assert agent.features(ROW) == pytest.approx(plain.features(ROW), abs=1e-5)
    with pytest.raises(WorldModelsError, match="would pass over"):
        agent.act(ROW, policy=lambda _: OFF)


def test_aims_come_from_the_config_and_change_in_the_loop(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    with (folder / "config.toml").open("a") as file:
        file.write("\n[control]\ntrack = { air = 14 }\nlimits = { heater = { max = 0.6 } }\n")
    agent = worldmodels.load_agent(folder)
    assert agent.decision is None and agent.act(ROW)[0] == pytest.approx(0.6)
    agent.aim(track={"air": 6})
    with pytest.raises(WorldModelsError, match="'Air' is not among"):
        agent.aim(track={"Air": 20})
    assert agent.act(ROW)[0] < 0.3
    assert worldmodels.load_agent(folder, limits={}).act(ROW)[0] > 0.7


def test_limits_in_a_file_that_the_run_does_not_read_are_refused(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    state = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(state | {"editable": False}))
    worldmodels.load_agent(folder, track={"air": 14})
    with (folder / "config.toml").open("a") as file:
        file.write("\n[control]\nlimits = { heater = { max = 0.6 } }\n")
    with pytest.raises(WorldModelsError, match=r"has not read \[control\]"):
        worldmodels.load_agent(folder, track={"air": 14})


@pytest.mark.parametrize("wild", [-9999, 3276.7, 65535, 1e6])
def test_it_goes_on_acting_when_a_limit_is_far_out_of_reach(trained, wild):
    limits = {"wall": {"min": 2, "max": 20}, "heater": {"rate": 0.003}}
    agent = worldmodels.load_agent(trained, track={"air": 12}, limits=limits)
    readings = [10, wild, *np.linspace(10, 10.3, 31)]
    heater = [agent.act(ROW | {"wall": 13, "air": air})[0] for air in readings]
    assert abs(np.diff(heater)).max() <= 0.09 + 1e-7


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"track": {"outside": 3}}, "not among the observations and actions.*'air', 'wall'"),
        ({"track": {"air": [10, 11]}}, r"\[time, value\] pairs"),
        ({"track": {"air": [(5, 10)]}}, "begin at 0"),
        ({"track": {"air": float("nan")}}, "finite"),
        ({"limits": {"air": 60}}, "min, max and rate"),
        ({"limits": {"air": {"min": 2, "max": 1}}}, "min must not be over max"),
        ({"limits": {"air": {"rate": 1}}}, "no input"),
        ({"limits": {"heater": {"min": 5}}}, "none of the values that the model knows"),
        ({"track": {"air": 1}, "weights": {"wall": 2}}, "has no set point"),
        ({"track": {"air": 1}, "forecast": {"wall": 2}}, "not among the disturbances"),
        ({"track": {"air": 1}, "plan": True, "goal": ROW}, "not two of them"),
        ({"milliseconds": 5}, "need set points"),
    ],
)
def test_aims_that_cannot_be_meant_are_refused(trained, keywords, cause):
    with pytest.raises(WorldModelsError, match=cause):
        worldmodels.load_agent(trained, **keywords)


def test_a_refused_call_leaves_the_agent_as_it_was(trained):
    agent, other = (worldmodels.load_agent(trained, track={"air": 12}) for _ in range(2))
    assert (agent.act(ROW) == other.act(ROW)).all()
    for wrong in {"wall": 3}, {"outside": []}, {"outside": [1, np.nan]}, [1, 2]:
        with pytest.raises(WorldModelsError):
            agent.act(ROW, disturbances=wrong, applied=OFF)
    assert (agent.act(ROW) == other.act(ROW)).all()
