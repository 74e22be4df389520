"""Data in and out: Minari, .npz folders, Keras and the classic tool."""

import json
import shutil
import zipfile
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
import torch

import worldmodels
from tests.toy import FIXTURES, QUICK, contents, printed_by, toy
from tests.toy_envs import Counting, Shapes
from worldmodels import WorldModelsError
from worldmodels.config.kinds import implied_kind
from worldmodels.models import checkpoints, kinds
from worldmodels.models.patches import from_patches
from worldmodels.stages.export import to_keras
from worldmodels.store import weights
from worldmodels.store.metrics import read_rows
from worldmodels.store.recording import Recording
from worldmodels.views import unpack

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
COLUMNS = (
    "states",
    "actions",
    "rewards",
    "episodes",
    "per_episode/final_state",
    "per_episode/seed",
)


@pytest.fixture(autouse=True)
def _private_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setenv("KERAS_HOME", str(tmp_path / "keras-home"))
    monkeypatch.setenv("KERAS_BACKEND", "tensorflow")


def collect(env, name, **options):
    env = minari.DataCollector(env, **options)
    env.action_space.seed(0)
    for seed in range(3):
        env.reset(seed=seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass
    return env.create_dataset(name)


@pytest.mark.parametrize("takes", ["discrete", "box", "multi_discrete", "multi_binary"])
def test_minari_reads_our_export_and_it_comes_back_whole(takes):
    config = toy("Shapes", general={"env_kwargs": {"takes": takes}, "state_shape": [32, 32, 3]})
    path = worldmodels.record(config, "run", episodes=3, **QUICK)
    worldmodels.export_minari(None, "run", output="minari/ours/shapes-v0", **QUICK)
    dataset, data = minari.load_dataset("ours/shapes-v0"), contents(path)
    assert dataset.action_space == Shapes(takes=takes).action_space
    assert (dataset.total_episodes, dataset.total_steps) == (3, 15)
    episode = dataset[1]
    assert np.array_equal(episode.observations[:-1], data["states"][5:10])
    assert np.array_equal(episode.actions.reshape(5, -1), data["actions"][5:10])
    assert episode.terminations.tolist() == [False] * 4 + [True]
    back = worldmodels.import_data(source="ours/shapes-v0", output="back.h5", **QUICK)
    assert all(np.array_equal(contents(back)[name], data[name]) for name in COLUMNS)
    with Recording(path) as ours, Recording(back) as theirs:
        assert ours.action_space() == theirs.action_space()
    with pytest.raises(WorldModelsError, match="exists already"):
        worldmodels.export_minari(None, "run", output="minari/ours/shapes-v0", **QUICK)


@pytest.mark.parametrize("make", [lambda: Counting(side=48), lambda: gym.make("CartPole-v1")])
def test_we_read_what_minari_wrote(make):
    dataset = collect(make(), "theirs-v0")
    for _ in range(2):
        path = worldmodels.import_data(source="minari/theirs-v0", output="a.h5", **QUICK)
    with Recording(path) as file:
        assert len(file) == 3
        for index, expected in enumerate(dataset):
            episode = file.episode(index)
            assert np.array_equal([*episode.states, episode.final_state], expected.observations)
            assert np.array_equal(episode.actions.ravel(), expected.actions.ravel())
            assert np.array_equal(episode.rewards, expected.rewards)
            assert episode.seed == index


def test_a_minari_dataset_keeps_its_numbers_beside_its_camera_under_the_general_method():
    theirs = collect(Shapes("dict", "box"), "theirs-v0")[1].observations
    with Recording(worldmodels.import_data(source="theirs-v0", **QUICK)) as file:
        episode = file.episode(1)
        views = unpack(file.header.readings, np.vstack([episode.states, episode.final_state]))
    assert np.array_equal(views["speed"], theirs["speed"])
    assert views["eyes/front"].mean() == pytest.approx(theirs["eyes"]["front"].mean(), abs=1)
    config = worldmodels.load_config("data/runs/theirs-v0/config.toml")
    assert config.general.read == {"eyes/front": "image", "speed": "numbers"}


def test_a_minari_dataset_that_links_elsewhere_is_refused():
    collect(Counting(), "theirs-v0")
    with h5py.File("minari/theirs-v0/data/main_data.hdf5", "r+") as file:
        del file["episode_1"]
        file["episode_1"] = h5py.ExternalLink("other.h5", "x")
    with pytest.raises(WorldModelsError, match="as a link"):
        worldmodels.import_data(source="theirs-v0", output="a.h5", **QUICK)


def frames(count, side=20):
    return np.arange(count, dtype=np.uint8)[:, None, None, None] + np.zeros(
        (side, side, 3), np.uint8
    )


def test_npz_with_obs_and_action_in_natural_order():
    Path("in").mkdir()
    for number in (10, 2):
        np.savez_compressed(
            f"in/{number}.npz", obs=frames(number), action=np.full((number, 3), -0.7, "f2")
        )
    data = contents(worldmodels.import_data(toy(), "run", source="in", **QUICK))
    assert data["episodes"].tolist() == [0, 2, 12]
    assert data["states"].shape == (12, 16, 16, 3)
    assert data["states"][2:, 0, 0, 0].tolist() == list(range(10))
    assert (data["actions"] == np.float16(-0.7)).all()


@pytest.mark.parametrize("observations", [4, 5])
def test_npz_whose_observations_follow_their_actions_is_realigned(observations):
    """Action t leads to the frame t + 1 and the reward t. Frame 0 is often not stored."""
    Path("in/thread_0").mkdir(parents=True)
    steps = {
        "actions": np.arange(9.0)[:, None],
        "rewards": np.arange(4),
        "terminals": np.arange(4) == 3,
    }
    np.savez("in/thread_0/rollout_0.npz", observations=frames(5)[-observations:], **steps)
    printed_by("import", "in", "a.h5")
    data, expected = contents("a.h5"), list(range(5 - observations, 4))
    assert data["states"][:, 0, 0, 0].tolist() == expected
    assert data["actions"][:, 0].tolist() == data["rewards"].tolist() == expected
    assert (data["per_episode/final_state"][0, 0, 0, 0], data["per_episode/ending"][0]) == (4, 1)


def test_bad_npz_files_are_named():
    np.savez("pickled.npz", obs=np.array([{}], object), action=[1])
    np.savez("keys.npz", frames=[1])
    np.savez("uneven.npz", obs=frames(9), action=[1, 2])
    Path("text.npz").write_text("hello")
    with zipfile.ZipFile("huge.npz", "w") as archive:
        for name in ("obs", "action"):
            with archive.open(f"{name}.npy", "w") as stream:
                header = {"descr": "|u1", "fortran_order": False, "shape": (10**12,)}
                np.lib.format.write_array_header_1_0(stream, header)
    causes = {"pickled": "pickles", "keys": "not obs/action", "uneven": "one row", "text": "zip"}
    for name, cause in (causes | {"huge": "limit"}).items():
        with pytest.raises(WorldModelsError, match=f"{name}.npz.*{cause}"):
            worldmodels.import_data(source=f"{name}.npz", output="a.h5", **QUICK)


def test_a_run_folder_with_only_imported_data_trains_an_agent():
    collect(Counting(), "theirs-v0")
    worldmodels.import_data(toy(general={"game_name": ""}), "run", source="theirs-v0", **QUICK)
    repeat = {"general.action_repeat": 2}  # imported data does not state its own
    assert worldmodels.run(None, "run", overrides=repeat, **QUICK) == {"run_dir": "run"}
    assert worldmodels.load_agent("run").act(frames(1, side=16)[0]) in range(4)


@pytest.mark.parametrize(
    ("shape", "decoder"),
    [
        ((64, 64, 3), "light"),
        ((64, 64, 3), "paper"),
        ((21, 30, 1), "light"),
        ((5,), "light"),
        ((21, 30, 1), 2),
        ((16, 16, 3), 3),
        ((16, 24, 3), "patches"),
        ((16, 16, 3), "mean frame"),
    ],
)
def test_keras_models_match_torch(tmp_path, shape, decoder):
    import keras

    torch.manual_seed(0)
    sizes = {"state_shape": shape, "latent_dim": 6, "channels": 4, "decoder": decoder}
    if isinstance(decoder, int):
        sizes |= {"decoder": "light", "keypoints": decoder}
    if decoder == "mean frame":
        sizes |= {"decoder": "light"}
    if patches := decoder == "patches":
        sizes |= {"decoder": "light", "patch_size": 4}
    sizes["kind"] = implied_kind("vae", sizes)
    vae = kinds.new_vae(sizes).requires_grad_(False)
    for parameter in vae.parameters():
        parameter *= 2
        parameter += 0.01 * torch.randn_like(parameter)
    states = torch.randint(256, (3, *shape)) if vae.pixels else 3 + 2 * torch.randn(9, 5)
    if not vae.pixels:
        vae.standardise(states)
    if decoder == "mean frame":
        vae.offset, vae.scale = 100 + 50 * torch.rand(shape), torch.tensor(300.0)
    to_keras(weights.Weights("vae", checkpoints.arrays_of(vae), {"model": sizes}), tmp_path)
    encoder, decoder = (keras.saving.load_model(f"{name}.keras") for name in ("encoder", "decoder"))
    assert keras.backend.backend() == "tensorflow"
    mean, log_var = vae.encode(states)
    ours = encoder.predict_on_batch(states.numpy() / (255 if vae.pixels else 1))
    np.testing.assert_allclose(ours, [mean, log_var], atol=1e-4, rtol=0)
    expected = vae.decode_normalised(mean) if vae.pixels else vae.decode(mean)
    if vae.pixels:
        frames = from_patches(expected, shape) if patches else expected.permute(0, 2, 3, 1)
        expected = ((frames * vae.scale + vae.offset) / 255).clamp(0, 1)
    assert expected.std() > 0.01
    np.testing.assert_allclose(decoder.predict_on_batch(mean.numpy()), expected, atol=1e-4, rtol=0)


def test_a_keras_encoder_converts_a_recording(finished):
    import keras

    folder = worldmodels.export_keras(None, finished, **QUICK)
    encoder = keras.saving.load_model(folder / "encoder.keras")
    path = worldmodels.convert_data_with_vae(encoder, finished / "rollouts.h5", "z.h5")
    expected = contents(finished / "latents.h5")["states"]
    np.testing.assert_allclose(contents(path)["states"], expected, atol=1e-4)
    worldmodels.train_mem(None, finished, latents=path, **QUICK)
    encoder.set_weights([array + 1 for array in encoder.get_weights()])
    worldmodels.convert_data_with_vae(encoder, finished / "rollouts.h5", path)
    with pytest.raises(WorldModelsError, match="another VAE"):
        worldmodels.train_mem(None, finished, latents=path, **QUICK)


def test_a_classic_config_with_a_population_of_two_runs_every_stage():
    classic = json.loads((FIXTURES / "classic_config.json").read_text())
    classic["general"] = {"game_name": "tests.toy_envs:Counting", "state_shape": [16, 16, 3]}
    classic["es_training"]["popsize"] = 2
    Path("config.json").write_text(json.dumps(classic))
    options = {"overrides": {"es_training.validation_episodes": 1}, **QUICK}
    worldmodels.record("config.json", "run", episodes=4, **options)
    for stage in worldmodels.train_vae, worldmodels.convert, worldmodels.train_mem:
        stage("config.json", "run", **options)
    controller = worldmodels.train_es("config.json", "run", **options)
    search = weights.load(Path("run/ckpt/controller.ckpt"), "search")
    assert search.arrays["fitness"].shape == (2, 2)
    assert weights.load(controller, "controller").arrays["weights"].any()


@pytest.mark.slow
def test_the_classic_config_and_commands_run_through_all_five_stages():
    shutil.copy(FIXTURES / "classic_config.json", "config.json")
    short = ["-c", "config.json", "--set", "general.max_episode_steps=60"]
    short += ["--set", "es_training.validation_episodes=2", "--workers", 1]
    run = Path("data/runs/config")
    vae, memory = run / "ckpt/vision.ckpt", run / "ckpt/memory.ckpt"
    for command in [
        ["record_data", "a.h5", "--n-games", 24, "--chunk-size", 16, "--state-dtype", "u1"],
        ["train_vae", "a.h5"],
        ["convert_data", "a.h5", "z.h5", "--vae-path", vae],
        ["train_mem", "z.h5", "--vae-path", vae],
        ["train_ctrl", "--vae-path", vae, "--mdn-path", memory],
    ]:
        printed_by(*command, *short)

    found = json.loads(printed_by("info", "a.h5", "--json"))
    assert (found["env_id"], found["episodes"], found["chunk_size"]) == ("Boxing-v0", 24, 16)
    assert contents("a.h5")["states"][:, 0].std(1).max() < 40, "the crop must remove the border"
    assert contents("z.h5")["states"].shape == (24 * 60, 2, 8)
    sizes = weights.load(memory, "memory").meta["model"]
    assert (sizes["hidden_units"], sizes["n_gaussians"]) == (32, 3)
    assert weights.load(run / "ckpt/controller.ckpt", "search").arrays["fitness"].shape == (2, 6)
    assert weights.load(run / "ckpt/mind.ckpt", "controller").arrays["weights"].shape == (
        41,
        18,
    )
    assert [len(read_rows(run / f"logs/{name}.csv")) for name in ("vae", "memory")] == [2, 2]
    assert read_rows(run / "logs/rounds.csv")[0]["world"] == "real"


@pytest.mark.parametrize(
    "change",
    [
        {"vae_training.batch_size": 5},
        {"vae_training.learning_rate": 0.002},
        {"rnn_training.batch_size": 5},
        {"rnn_training.sequence_len": 4},
        {"rnn_training.terminal_prob": 0.25},
        {"rnn_training.dataset_fraction": 0.5},
        {"rnn_training.learning_rate": 0.001},
        {"rnn_training.temperature": 9},
        {"es_training.n_episodes": 1},
        {"es_training.l2_decay": 9},
    ],
    ids=str,
)
def test_classic_keys_change_the_agent(finished, change):
    worldmodels.run(toy(), "changed", overrides=change, **QUICK)
    first, second = (
        weights.load(Path(f, "agent.safetensors"), "agent") for f in (finished, "changed")
    )
    assert first.identity != second.identity


def test_only_car_racing_gets_its_frame_filter():
    np.savez("flat.npz", obs=np.full((2, 96, 96, 3), 200, np.uint8), action=np.zeros((2, 3)))
    options = {"source": "flat.npz", "overrides": {"general.state_shape": [48, 48, 3]}, **QUICK}
    other = worldmodels.import_data(output="other.h5", **options)
    assert (contents(other)["states"] == 200).all()
    own = worldmodels.import_data("carracing", "run", **options)
    assert (contents(own)["states"] != 200).any()
