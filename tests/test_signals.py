"""Names, units, steps and disturbances, on a heated room whose weather matters."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import worldmodels
from tests.general.tasks import SMALL
from tests.toy import QUICK, printed_by
from worldmodels import WorldModelsError
from worldmodels.envs.named import actions_by_name, observation_by_name
from worldmodels.episode import Ending, Episode
from worldmodels.models.disturbances import disturbance_entries
from worldmodels.models.multi_view import MultiView
from worldmodels.models.vae import Numbers
from worldmodels.models.vision import Vision
from worldmodels.reporting import assessment
from worldmodels.reporting.matching import MatchedRecording
from worldmodels.signals import Signal
from worldmodels.store.recording import Recording
from worldmodels.store.writer import EpisodeWriter
from worldmodels.task import ActionSpace, Task
from worldmodels.views import Reading, pack

AIR = Signal(name="air", role="observation", unit="°C")
WALL = Signal(name="wall $<b>$", role="observation", unit="°C")
OUTSIDE = Signal(name="outside", role="disturbance", unit="°C")
HEATER = Signal(name="heater", role="action", unit="kW")
FAN = Signal(name="fan", role="action")
SIGNALS = AIR, WALL, OUTSIDE, HEATER, FAN
SPACE = ActionSpace.spanning(np.zeros(2), np.ones(2))


def room(seed, steps):
    """The weather is drawn anew at each step, so that no model could foresee it."""
    rng = np.random.default_rng(seed)
    outside, (heater, fan) = rng.uniform(0, 20, steps), rng.random((2, steps))
    air, wall = np.full((2, steps), 12.0)
    for t in range(steps - 1):
        air[t + 1] = 0.5 * air[t] + 0.5 * outside[t] + 3 * heater[t] - fan[t]
        wall[t + 1] = 0.7 * wall[t] + 0.3 * air[t]
    return dict(zip((x.name for x in SIGNALS), (air, wall, outside, heater, fan), strict=True))


def write(path, logs, signals=SIGNALS, columns=None, **env):
    """`columns` are the names in the logs, if the `signals` have others."""
    pairs = list(zip(signals, columns or [x.name for x in signals], strict=True))
    env = {"signals": [x.model_dump() for x in signals], "step_seconds": 30.0} | env
    with EpisodeWriter(path, {"env": env}) as writer:
        for log in logs:
            states = np.stack([log[name] for x, name in pairs if x.role != "action"], 1)
            actions = np.stack([log[name] for x, name in pairs if x.role == "action"], 1)
            rewards = -abs(log["air"] - 12)
            writer.add(
                [Episode(states.astype("f"), actions.astype("f"), rewards, Ending.TRUNCATED)]
            )
    return path


def changed(signal, **fields):
    return signal.model_copy(update=fields)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("room")
    log = write(folder / "log.h5", [room(0, 1500)], action_space=SPACE.model_dump())
    overrides = SMALL | {"run.rounds": 1, "run.report": True, "ac_training.updates": 2}
    overrides |= {"rnn_training.epochs": 1, "rnn_training.steps_per_epoch": 400}
    worldmodels.run(log, folder / "run", overrides=overrides, **QUICK)
    return folder / "run"


@pytest.fixture(autouse=True)
def few_moments(monkeypatch):
    monkeypatch.setattr(assessment, "CALIBRATED_MOMENTS", 32)


def predicted(run, recording=None):
    return worldmodels.predict(None, run, recording=recording, horizon=4, **QUICK)


def test_predict_is_given_the_weather_and_scores_the_rest_by_name(trained):
    result = predicted(trained, write("other.h5", [room(1, 100)]))
    assert {row["name"] for row in result["rows"]} == {None, "air", WALL.name}
    whole, air, wall = (row for row in result["rows"][:12] if row["horizon"] == 4)
    assert (air["number"], air["name"], air["unit"], air["seconds"]) == (0, "air", "°C", 120)
    assert whole["model"] ** 2 == pytest.approx((air["model"] ** 2 + wall["model"] ** 2) / 2)
    # Three unknown draws of the weather would alone make an error of 3.3.
    assert air["model"] < 1

    signals = WALL, AIR, OUTSIDE, FAN, HEATER
    assert predicted(trained, write("swapped.h5", [room(1, 100)], signals)) == result


def test_predict_with_no_file_prints_names_and_seconds_of_the_held_out_steps(trained, caplog):
    text = printed_by("predict", "-d", trained, "--horizon", 2, "--workers", 1)
    assert "air (°C)" in text and "2 (60 s)" in text and "observation[" not in text
    assert "not held out" not in caplog.text


def test_the_report_lists_the_signals_as_text(trained):
    page = (trained / "report.html").read_text()
    assert "wall $&lt;b&gt;$" in page and "One step is 30 s" in page and "Not shown" not in page


def test_a_model_takes_names_as_it_takes_arrays(trained):
    model, log = worldmodels.load_model(trained), room(2, 12)
    assert (model.signals, model.step_seconds) == (SIGNALS, 30)
    table = np.stack(list(log.values()), 1)[None]

    def rows(start, stop):
        return {name: log[name][start:stop] for name in reversed(log)}

    state = model.observe(rows(0, 6), rows(0, 5))
    assert state.state.equal(model.observe(table[:, :6, :3], table[:, :5, 3:]).state)
    future = model.imagine(state, rows(5, 11), disturbances={"outside": log["outside"][6:]})
    assert future.z.equal(
        model.imagine(state, table[:, 5:11, 3:], disturbances=table[:, 6:, 2:3]).z
    )
    found = model.decode_signals(future.z)
    np.testing.assert_allclose(found["outside"][0], log["outside"][6:], atol=1e-4)
    np.testing.assert_allclose(found["air"][0], log["air"][6:], atol=1.5)

    for options, cause in [
        ({"actions": {"heater": 1}}, "no value for 'fan'"),
        ({"actions": {"heater": [1, 1], "fan": [0, 0, 0]}}, "one B and T"),
        ({"disturbances": {"air": 3}}, "'air' is not among the disturbances"),
        ({"disturbances": {"outside": [1, 2]}}, r"after each of the \[1, 6\] actions"),
        ({"disturbances": {"outside": np.nan}}, "holds NaN"),
        ({"disturbances": {"outside": "warm"}}, "must be numbers"),
        ({"disturbances": np.zeros((1, 6, 2))}, r"\[B, T, 1\]"),
    ]:
        with pytest.raises(WorldModelsError, match=cause):
            model.imagine(state, **{"actions": rows(5, 11)} | options)


def test_no_action_moves_the_weather_in_a_dream(trained):
    model = worldmodels.load_model(trained)
    state = model.observe({"air": 12, WALL.name: 12, "outside": 17})
    heater = torch.rand(3, 5, requires_grad=True)
    future = model.imagine(state, {"heater": heater, "fan": 0}, temperature=1.0)
    found = model.decode_signals(future.z)
    np.testing.assert_allclose(found["outside"].detach(), 17, atol=1e-4)
    found["air"].sum().backward()
    assert (heater.grad > 0).all()


def test_an_agent_acts_on_names(trained):
    by_name, by_place = (worldmodels.load_agent(trained) for _ in range(2))
    assert by_name.signals == SIGNALS
    for air in 9, 14:
        action = by_name.act({"outside": 3, "air": air, WALL.name: [11], "time": "noon"})
        np.testing.assert_array_equal(action, by_place.act(np.float32([air, 11, 3])))
    assert by_name.act(np.zeros(3), lambda _: {"fan": 0.25, "heater": 1}).tolist() == [1, 0.25]
    with pytest.raises(WorldModelsError, match="no value for 'outside'"):
        by_name.act({"air": 3, WALL.name: 3})


@pytest.mark.slow
def test_the_onnx_file_says_what_each_number_is(trained, caplog):
    path = worldmodels.export_onnx(None, trained, workers=1)
    metadata = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
    outside = {"name": "outside", "role": "disturbance", "unit": "°C"}
    found = json.loads(metadata["worldmodels.signals"])
    assert found[2] == outside | {"tensor": "observation", "index": 2}
    assert (found[4]["tensor"], found[4]["index"]) == ("action", 1)
    assert json.loads(metadata["worldmodels.step_seconds"]) == 30
    assert "action[0] is the action heater (kW)" in caplog.text and "every 30 s" in caplog.text


TASK = Task(env_id="", action_space=SPACE, state_shape=(3,), signals=SIGNALS, step_seconds=30)
LOG = room(3, 5)
TABLE = np.stack(list(LOG.values()), 1).astype("f")


def matched(task=TASK, **options):
    with Recording(write("file.h5", [LOG], **options)) as file:
        data = MatchedRecording(file, task)
        return data.states(file.states(0, 5)), data.actions(0, 5), data.renamed


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"signals": (AIR, OUTSIDE, HEATER, FAN)}, "no observation 'wall"),
        ({"signals": (changed(AIR, unit="K"), *SIGNALS[1:])}, "'air' in K, but .* in °C"),
        ({"step_seconds": 60}, "step of 60 s, but the model's is 30 s.*--step 30"),
        (
            {"signals": (AIR, WALL, changed(HEATER, role="disturbance"), FAN)},
            "no disturbance 'outside'",
        ),
        (
            {"signals": (*SIGNALS[:4], changed(FAN, name="blower")), "columns": list(LOG)},
            "no action 'fan'",
        ),
    ],
)
def test_a_file_of_other_signals_is_refused(options, cause):
    with pytest.raises(WorldModelsError, match=cause):
        matched(**options)


def test_the_only_number_of_a_role_may_have_another_name(caplog):
    signals = AIR, WALL, changed(OUTSIDE, name="weather"), HEATER, FAN
    states, _, renamed = matched(signals=signals, columns=list(LOG))
    assert np.array_equal(states, TABLE[:, :3]) and renamed == {"outside": "weather"}
    assert "'weather' is taken for the model's 'outside'" in caplog.text


def test_an_array_with_no_names_of_its_own_may_have_another_key():
    def numbered(key):
        return (*SIGNALS[:3], *(Signal(name=f"{key}[{n}]", role="action") for n in range(2)))

    task = changed(TASK, signals=numbered("u"))
    _, actions, renamed = matched(task, signals=numbered("command"), columns=list(LOG))
    assert np.array_equal(actions, TABLE[:, 3:]) and renamed["u[1]"] == "command[1]"


def test_a_further_signal_is_left_out_and_said(caplog):
    signals = changed(AIR, name="attic"), *SIGNALS
    states, actions, _ = matched(signals=signals, columns=["fan", *LOG])
    assert np.array_equal(np.hstack([states, actions]), TABLE)
    assert "does not take 'attic'" in caplog.text


def view(name, shape, read_as="numbers", **fields):
    kind = "float32" if read_as == "numbers" else "uint8"
    return Reading(name=name, shape=shape, raw_shape=shape, kind=kind, read_as=read_as, **fields)


def test_signals_are_found_beside_a_camera():
    views = view("camera", (16, 16, 3), "image", low=(0,), high=(255,)), view("room", (3,))
    signals = (*(changed(x, view="room") for x in SIGNALS[:3]), HEATER, FAN)
    task = changed(TASK, views=views, signals=signals, state_shape=(16 * 16 * 3 + 12,))
    frames = np.random.default_rng(0).integers(255, size=(5, 16, 16, 3), dtype="u1")
    swapped = [signals[place].model_dump() for place in (1, 0, 2, 3, 4)]
    with EpisodeWriter(
        Path("file.h5"), {"env": task.model_dump() | {"signals": swapped}}
    ) as writer:
        stored = pack(views, {"camera": frames, "room": TABLE[:, [1, 0, 2]]})
        writer.add([Episode(stored, TABLE[:, 3:], np.zeros(5))])
    with Recording("file.h5") as file:
        found = MatchedRecording(file, task).states(stored)
    assert np.array_equal(found, pack(views, {"camera": frames, "room": TABLE[:, :3]}))

    given = observation_by_name(task, {"camera": frames[0]} | {x: LOG[x][0] for x in LOG})
    assert np.array_equal(pack(views, given), found[0])
    vision = MultiView(views, [Vision((16, 16, 3), 4), Numbers((3,), 3)])
    assert disturbance_entries(vision, signals) == [4 + 2]


class Series:
    """As much of a pandas row as counts: it has labels, and is an array but no `Mapping`."""

    def __init__(self, values):
        self._values = values
        self.keys = values.keys

    def __getitem__(self, label):
        return self._values[label]

    def __array__(self, *_, **__):
        return np.array(list(self._values.values()))


def test_a_pandas_row_is_read_by_its_labels_and_not_in_its_order():
    row = Series({name: LOG[name][0] for name in reversed(LOG)})
    assert np.allclose(observation_by_name(TASK, row), TABLE[0, :3])
    assert np.allclose(actions_by_name(TASK, row).numpy(), TABLE[0, 3:])
    with pytest.raises(WorldModelsError, match="no value for"):
        observation_by_name(TASK, Series({"air": 1, "x": 2, "y": 3}))
    unlabelled = Series(dict(enumerate(TABLE[0, :3])))
    assert observation_by_name(TASK, unlabelled) is unlabelled


def test_a_v_that_would_compress_a_disturbance_is_refused():
    vision = Vision((3,), 2)
    with pytest.raises(WorldModelsError, match="'outside' must reach M as it is"):
        disturbance_entries(vision, SIGNALS)
