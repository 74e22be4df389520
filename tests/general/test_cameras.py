"""A pretrained V, from a tiny DINOv2 with random weights, and the frozen parts of a user's V."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import cv2
import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import torch
from click.testing import CliRunner

import worldmodels
from tests.general.sights import Robot
from tests.toy import QUICK, printed_by, toy
from tests.toy_kinds import PartlyFrozen, WhollyFrozen
from worldmodels import WorldModelsError, cli
from worldmodels.models import kinds
from worldmodels.models.dinov2 import Dinov2
from worldmodels.store import weights
from worldmodels.training.frozen_encoder import architecture_for

WIDTH = 8
BRIEF = {"run.report": False, "vae_training.pictures": False, "vae_training.latent_space_dim": 8}
BRIEF |= {"vae_training.epochs": 2, "vae_training.steps_per_epoch": 3, "vae_training.channels": 4}
BRIEF |= {"rnn_training.epochs": 1, "rnn_training.steps_per_epoch": 2}
PRETRAINED = {"vae_training.kind": "pretrained", "vae_training.kind_kwargs": {"model": "tiny"}}


def write_dinov2(folder, **changes):
    """In the model hub's layout."""
    layers = {"layernorm": [], "embeddings.patch_embeddings.projection": [3, 14, 14]}
    shapes = {"embeddings.cls_token": [1, 1, WIDTH]}
    shapes["embeddings.position_embeddings"] = [1, 10, WIDTH]
    for block in "encoder.layer.0", "encoder.layer.1":
        layers |= {f"{block}.norm{n}": [] for n in (1, 2)}
        square = "attention.query", "attention.key", "attention.value", "output.dense"
        layers |= {f"{block}.attention.{name}": [WIDTH] for name in square}
        layers |= {f"{block}.mlp.fc{n}": [WIDTH] for n in (1, 2)}
        shapes |= {f"{block}.layer_scale{n}.lambda1": [WIDTH] for n in (1, 2)}
    for name, inputs in layers.items():
        shapes |= {f"{name}.weight": [WIDTH, *inputs], f"{name}.bias": [WIDTH]}
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(0, 0.2, shape).astype("f") for name, shape in shapes.items()}
    config = {"model_type": "dinov2", "hidden_size": WIDTH, "num_hidden_layers": 2}
    config |= {"num_attention_heads": 2, "mlp_ratio": 1}
    Path(folder).mkdir()
    Path(folder, "config.json").write_text(json.dumps(config | changes))
    safetensors.numpy.save_file(arrays, f"{folder}/model.safetensors")
    return arrays


def picture(place):
    frame = np.full((24, 32, 3), 200, np.uint8)
    centre = np.rint(16 * np.asarray(place)).astype(int).tolist()
    return cv2.circle(frame, centre, 40, (220, 40, 30), -1, cv2.LINE_AA, shift=4)


def write_logs(folder, episodes=12, seed=0):
    Path(folder).mkdir()
    rng = np.random.default_rng(seed)
    for number in range(episodes):
        places = rng.uniform([4, 4], [28, 20], (13, 2))
        for step in range(12):
            places[step + 1] = places[step] + (places[step + 1] - places[step]).clip(-3, 3)
        frames = [picture(place) for place in places]
        np.savez(f"{folder}/{number}.npz", obs=frames, action=np.diff(places, axis=0) / 3)


def train(folder, **settings):
    return worldmodels.run(Path("logs"), folder, overrides=BRIEF | PRETRAINED | settings, **QUICK)


def test_one_option_gives_a_frozen_v_that_plans_to_a_picture_without_its_source(monkeypatch):
    arrays = write_dinov2("tiny")
    write_logs("logs")
    encoded = []
    forward = Dinov2.forward
    monkeypatch.setattr(Dinov2, "forward", lambda *x: encoded.append(len(x[1])) or forward(*x))
    settings = BRIEF | {"vae_training.steps_per_epoch": 20, "vae_training.batch_size": 16}
    options = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
    printed_by("run", "logs", "--encoder", "tiny", "-d", "run", "--workers", 1, *options)
    # Once for the projection, once for the latent file, and the few held-out ones.
    assert sum(encoded) < 3 * 12 * 13
    stored = weights.load(Path("run/vae.safetensors"), "vae").arrays
    np.testing.assert_array_equal(stored["backbone.norm.weight"], arrays["layernorm.weight"])

    shutil.rmtree("tiny")
    printed_by("run", "logs", "--encoder", "tiny", "-d", "run", "--workers", 1, *options)
    write_logs("new", 2, seed=1)
    encoded.clear()
    scored = json.loads(printed_by("predict", "new", "-d", "run", "--horizon", 2, "--json"))
    assert scored["rows"][0]["measure"] == "PSNR" and scored["outside"] is None
    assert sum(encoded) <= 2 * 13  # though the moments overlap

    goal = np.array([22.0, 8.0])
    agent = worldmodels.load_agent("run", plan=True, goal=picture(goal), horizon=3)
    place = np.array([9.0, 16.0])
    for _ in range(10):
        place += 3 * agent.act(picture(place))
    assert np.linalg.norm(place - goal) < 1.5


@pytest.mark.slow
def test_films_forecasts_reports_dreams_exports_and_fine_tuning_take_it():
    write_dinov2("tiny")
    write_logs("logs")
    write_logs("new", 4, seed=1)
    result = train("run", **{"run.report": True, "vae_training.steps_per_epoch": 120})
    assert "Not shown" not in Path(result["report"]).read_text()
    shutil.rmtree("tiny")
    printed_by("dream", "dream.gif", "-d", "run", "--steps", 3, "--workers", 1)
    dream = gym.make("worldmodels/Dream-v0", run="run", observation="pixels")
    assert dream.reset(seed=0)[0].shape == (24, 32, 3)

    model = worldmodels.load_model("run")
    frame = picture([10, 15])
    state = model.observe(frame[None, None])
    error = (model.decode(state.z)[0].numpy() - frame) ** 2
    assert error.mean() < np.mean((200.0 - frame) ** 2) / 2
    session = onnxruntime.InferenceSession(worldmodels.export_onnx(None, "run", **QUICK))
    feed = {"observation": frame, "action": np.ones(2, "f")}
    feed["state"] = np.zeros(session.get_inputs()[-1].shape, "f")
    expected = model.decode(model.imagine(state, [[[1.0, 1.0]]]).z)[0, 0]
    assert np.abs(session.run(["next_observation"], feed)[0] - expected.numpy()).mean() < 0.5
    with pytest.raises(WorldModelsError, match="cannot go to Keras"):
        worldmodels.export_keras(None, "run", **QUICK)

    worldmodels.run(Path("new"), "tuned", from_run="run", overrides=BRIEF, **QUICK)
    assert worldmodels.load_model("tuned").encode(frame[None, None])[0].equal(state.z)


def test_a_resumed_decoder_equals_an_unbroken_one():
    write_dinov2("tiny")
    write_logs("logs", 4)
    worldmodels.import_data(source="logs", output="logs.h5", quiet=True)
    config = {"general.game_name": "", "general.state_shape": [24, 32, 3]} | PRETRAINED
    config |= {key: x for key, x in BRIEF.items() if key.startswith("vae")}
    for folder, epochs in ("whole", 2), ("parts", 1), ("parts", 2):
        settings = config | {"vae_training.epochs": epochs}
        worldmodels.train_vae(settings, folder, recordings=["logs.h5"], **QUICK)
    whole, parts = (weights.load(Path(x, "vae.safetensors"), "vae") for x in ("whole", "parts"))
    assert whole.identity == parts.identity and parts.meta["epoch"] == 2


@pytest.mark.slow
def test_it_sees_the_cameras_among_a_simulators_views():
    write_dinov2("tiny")
    settings = PRETRAINED | {"vae_training.epochs": [1, 0], "vae_training.steps_per_epoch": 2}
    settings |= {"run.steps": 300, "run.eval_episodes": 1, "run.report": False}
    settings |= {"rnn_training.steps_per_epoch": 2, "ac_training.updates": 2}
    assert np.isfinite(worldmodels.run(Robot, "run", overrides=settings, **QUICK)["mean"])
    assert worldmodels.predict(None, "run", recording="run/rollouts.h5", horizon=1, **QUICK)["rows"]
    stored = weights.load(Path("run/vae.safetensors"), "vae").arrays
    projections = [x for name, x in stored.items() if name.endswith(".projection")]
    assert projections and all(x[80:].any() for x in projections)


@pytest.mark.parametrize(
    ("changes", "kwargs", "cause"),
    [
        ({"model_type": "vit"}, {}, "not a DINOv2 .* model_type"),
        ({"use_swiglu_ffn": True}, {}, "use_swiglu_ffn"),
        ({}, {"layers": 3}, "has layers 1 to 2"),
        ({}, {"depth": 1}, "takes a model"),
        ({}, {"model": "./missing"}, "neither a folder nor a name"),
    ],
)
def test_an_unfit_encoder_is_refused(changes, kwargs, cause):
    write_dinov2("tiny", **changes)
    with pytest.raises(WorldModelsError, match=cause):
        architecture_for({"model": "tiny"} | kwargs)


def test_unfit_weights_are_refused_and_pickles_are_not_read():
    write_dinov2("tiny", num_hidden_layers=3)
    write_logs("logs", 2)
    with pytest.raises(WorldModelsError, match=r"do not fit .*encoder\.layer\.2.* is missing"):
        train("run")
    Path("tiny/model.safetensors").write_bytes(b"cut short")
    with pytest.raises(WorldModelsError, match="is damaged"):
        train("run")
    Path("tiny/model.safetensors").rename("tiny/pytorch_model.bin")
    with pytest.raises(WorldModelsError, match="pickled weights are never read"):
        train("run")


def test_numbers_alone_are_refused():
    Path("log.csv").write_text("obs,action\n" + "\n".join(f"{n % 7}.5,{n}.5" for n in range(40)))
    with pytest.raises(WorldModelsError, match="needs images"):
        worldmodels.run("log.csv", "run", overrides=PRETRAINED, **QUICK)


def test_the_option_does_not_overrule_a_setting():
    command = "run logs --encoder tiny --set vae_training.kind=colours"
    assert "--set vae_training.kind, not both" in CliRunner().invoke(cli.wm, command).stderr


def test_a_name_goes_to_the_hubs_client(monkeypatch):
    write_dinov2("tiny")

    def download(repository, name):
        if repository != "facebook/dinov2-small":
            raise OSError("404")
        return f"tiny/{name}"

    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(hf_hub_download=download))
    assert architecture_for({})["width"] == WIDTH
    with pytest.raises(WorldModelsError, match=r"did not give its config\.json: 404"):
        architecture_for({"model": "no/such"})
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(WorldModelsError, match="needs the hub extra"):
        architecture_for({})


@pytest.mark.parametrize("kind", [PartlyFrozen, WhollyFrozen])
def test_the_frozen_parts_of_a_users_v_stay_as_they_were(kind):
    name = f"tests.toy_kinds:{kind.__name__}"
    config = toy(vae_training={"kind": name})
    worldmodels.record(config, "run", **QUICK)
    for epochs in 1, 2:  # the second resumes
        path = worldmodels.train_vae(
            None, "run", overrides={"vae_training.epochs": epochs}, **QUICK
        )
    stored = weights.load(path, "vae")
    new = kinds.new_vae(stored.meta["model"])
    changed = {
        name.rpartition(".")[0]
        for name, tensor in new.state_dict().items()
        if not torch.equal(tensor, torch.from_numpy(stored.arrays[name]))
    }
    trained = {"encoder.3", "encoder.4", "decoder.0"}
    assert changed == (trained if kind is PartlyFrozen else set())
