"""train-vae, convert and train-mem."""

import shutil

import h5py
import numpy as np
import pytest
import torch

import worldmodels
from tests.toy import FIXTURES, QUICK, contents, same_contents, toy, write_numbered
from worldmodels import HDF5DataGenerator, WorldModelsError
from worldmodels.models import checkpoints
from worldmodels.store import metrics, weights
from worldmodels.training import fit

STAGES = [worldmodels.train_vae, worldmodels.convert, worldmodels.train_mem, worldmodels.train_es]


def through(last, config, folder, episodes=None):
    worldmodels.record(config, folder, episodes=episodes, **QUICK)
    for stage in STAGES[: STAGES.index(last) + 1]:
        result = stage(None, folder, **QUICK)
    return result


@pytest.mark.parametrize("episodes", [0, 1])
def test_too_few_episodes_state_the_minimum(finished, episodes):
    short = toy(general={"max_episode_steps": 12})
    few = worldmodels.record(short, output="few.h5", episodes=episodes, **QUICK)
    assert worldmodels.info(few)["episodes"] == episodes
    with pytest.raises(WorldModelsError, match="at least 2 episodes, or one of at least 16 steps"):
        worldmodels.train_vae(None, finished, recordings=few, **QUICK)
    if not episodes:
        with pytest.raises(WorldModelsError, match="at least 1 episode"):
            worldmodels.convert(None, finished, recording=few, output="z.h5", **QUICK)
        return
    worldmodels.convert(None, finished, recording=few, output="z.h5", **QUICK)
    with pytest.raises(WorldModelsError, match="at least 2 episodes"):
        worldmodels.train_mem(None, finished, latents="z.h5", **QUICK)
    assert worldmodels.train_es(None, finished, latents="z.h5", **QUICK).exists()


@pytest.mark.parametrize(("episodes", "steps"), [(2, 1), (2, 12), (5, 3)])
def test_few_and_short_episodes_work(episodes, steps):
    pictures = {"pictures": True, "epochs": 1, "steps_per_epoch": None}
    config = toy(general={"max_episode_steps": steps}, vae_training=pictures, rnn_training=pictures)
    through(worldmodels.train_es, config, "run", episodes)
    assert len(worldmodels.evaluate(None, "run", episodes=2, **QUICK)["returns"]) == 2


def test_rows_line_up_after_convert_and_in_a_batch(finished):
    frames, latents = contents(finished / "rollouts.h5"), contents(finished / "latents.h5")
    for name in ("actions", "rewards", "episodes", "per_episode/seed", "per_episode/ending"):
        assert np.array_equal(frames[name], latents[name])
    vae = checkpoints.vae_from(weights.load(finished / "vae.safetensors", "vae"))
    for name in ("states", "per_episode/final_state"):
        with torch.no_grad():
            expected = torch.stack(vae.encode(torch.from_numpy(frames[name])), 1)
        np.testing.assert_allclose(latents[name], expected, atol=1e-5)
    with HDF5DataGenerator(finished / "latents.h5", sequence_len=5) as generator:
        batch = next(iter(generator))
    for row, t in zip(*np.nonzero(batch.next_mask), strict=True):
        now, after = (
            frames["states"][abs(latents["states"][:, 0] - z).sum(1).argmin(), 0, 0]
            for z in batch.mean[row, t : t + 2]
        )
        assert (after[0] - now[0], after[1] // 60) == (8, batch.actions[row, t, 0])
        assert batch.rewards[row, t] == now[0] // 8 + batch.actions[row, t, 0] / 4


def test_convert_adds_only_what_is_new_and_redoes_all_for_a_new_vae(finished, caplog):
    worldmodels.record(None, finished, episodes=3, **QUICK)
    worldmodels.train_mem(None, finished, **QUICK)
    assert "is stale: it has 10 of the 13" in caplog.text
    files = finished / "vae.safetensors", finished / "rollouts.h5"
    for name in ("same.h5", "retrained.h5"):
        grown = worldmodels.convert(None, finished, **QUICK)
        assert same_contents(grown, worldmodels.convert_data_with_vae(*files, name))
        worldmodels.train_vae(None, finished, **QUICK)
    assert not same_contents("same.h5", "retrained.h5")


def test_convert_never_overwrites_other_data(finished):
    other = worldmodels.record(toy(), output="other.h5", episodes=2, seed=5, **QUICK)
    classic = shutil.copy(FIXTURES / "classic_latents.h5", finished)
    for output in other, finished / "latents.h5", classic:
        before = contents(output)
        with pytest.raises(WorldModelsError, match="unchanged"):
            worldmodels.convert(None, finished, recording=other, output=output, **QUICK)
        assert np.array_equal(contents(output)["states"], before["states"])


@pytest.mark.slow
def test_the_squares_position_is_linear_in_z_and_m_beats_its_baselines(caplog):
    long = {"epochs": 2, "steps_per_epoch": 300, "learning_rate": 3e-3}
    vae = long | {"latent_space_dim": 12, "channels": 8}
    config = toy(
        "Square", vae_training=vae, rnn_training=long | {"hidden_units": 48, "batch_size": 32}
    )
    through(worldmodels.train_mem, config, "run", 80)
    frames, z = contents("run/rollouts.h5")["states"], contents("run/latents.h5")["states"][:, 0]
    place = np.stack([frames[..., 0].any(axis).argmax(1) for axis in (2, 1)], 1)
    inputs = np.c_[z, np.ones(len(z))]
    fit = np.linalg.lstsq(inputs[:800], place[:800])[0]
    assert ((inputs[800:] @ fit - place[800:]).var(0) < 0.1 * place.var(0)).all()

    last = metrics.read_rows(
        worldmodels.train_mem(None, "run", **QUICK).parent / "logs/memory.csv"
    )[-1]
    baselines = float(last["nll_repeat_last"]), float(last["nll_shuffled_actions"])
    assert float(last["val_nll"]) < min(baselines) - 0.05
    assert not caplog.text


def test_a_collapsed_vae_gets_a_warning(caplog):
    config = toy("Square", vae_training={"kl_weight": 1000, "steps_per_epoch": 50})
    through(worldmodels.train_vae, config, "run")
    assert "collapsed" in caplog.text


@pytest.mark.parametrize(
    ("stage", "section", "file"),
    [
        (worldmodels.train_vae, "vae_training", "vae"),
        (worldmodels.train_mem, "rnn_training", "memory"),
    ],
)
def test_a_learning_rate_of_10_names_the_divergence(finished, stage, section, file):
    before = (finished / f"{file}.safetensors").read_bytes()
    with pytest.raises(WorldModelsError, match=f"(?s)diverged.*Lower {section}.learning_rate"):
        stage(None, finished, overrides={f"{section}.learning_rate": 10}, **QUICK)
    assert (finished / f"{file}.safetensors").read_bytes() == before


def test_one_inf_is_named_before_training_starts(finished):
    with h5py.File(finished / "latents.h5", "r+") as file:
        file["states"][file["episodes"][7] + 2, 1, 0] = np.inf
    with pytest.raises(WorldModelsError, match="episode 7 has inf or NaN in its states, at step 2"):
        worldmodels.train_mem(None, finished, **QUICK)


def test_early_stopping_keeps_the_best_epoch(monkeypatch):
    real_epoch, scripted = fit.Trainer.epoch, iter([5.0, 3.0, 4.0, 3.5, 1.0])

    def epoch(self, on_step):
        figures = real_epoch(self, on_step)
        figures["val_loss"] = next(scripted)
        return figures

    two = through(worldmodels.train_vae, toy(vae_training={"epochs": 2}), "two")
    monkeypatch.setattr(fit.Trainer, "epoch", epoch)
    nine = through(worldmodels.train_vae, toy(vae_training={"epochs": 9, "patience": 2}), "nine")
    assert len(metrics.read_rows(nine.parent / "logs" / "vae.csv")) == 4
    assert weights.load(nine, "vae").identity == weights.load(two, "vae").identity


@pytest.mark.parametrize(
    ("stage", "section", "kind", "world"),
    [
        (worldmodels.train_vae, "vae_training", "vae", "dream"),
        (worldmodels.train_mem, "rnn_training", "memory", "dream"),
        (worldmodels.train_es, "es_training", "controller", "dream"),
        (worldmodels.train_es, "es_training", "controller", "real"),
    ],
)
def test_four_equal_two_and_two_more(stage, section, kind, world):
    def config(epochs):
        return worldmodels.load_config(
            toy(es_training={"world": world}), {f"{section}.epochs": epochs}
        )

    whole = through(stage, config(4), "whole")
    halfway = weights.load(through(stage, config(2), "halves"), kind).identity
    halves = stage(config(4), "halves", **QUICK)
    assert weights.load(halves, kind).identity == weights.load(whole, kind).identity != halfway
    logs = [(path.parent / "logs" / f"{kind}.csv").read_text() for path in (whole, halves)]
    assert logs[0] == logs[1]
    with pytest.raises(WorldModelsError, match="cannot be 3"):
        stage(config(3), "halves", **QUICK)


def test_files_paired_with_another_vae_are_refused_by_name(finished):
    other = through(worldmodels.train_vae, toy(general={"seed": 1}), "other")
    shutil.copy(other, finished / "vae.safetensors")
    for stage, file in (worldmodels.train_mem, "latents.h5"), (worldmodels.train_es, "memory.safe"):
        with pytest.raises(WorldModelsError, match=f"{file}.* another VAE"):
            stage(None, finished, **QUICK)
    worldmodels.convert(None, finished, **QUICK)
    worldmodels.train_mem(None, finished, **QUICK)
    with pytest.raises(WorldModelsError, match=r"controller\.safetensors .* another VAE"):
        worldmodels.evaluate(None, finished, latest=True, **QUICK)


def test_another_frame_size_is_one_error_with_both_shapes(finished, tmp_path):
    large = write_numbered(tmp_path / "large.h5", [2, 2], shape=(96, 96, 3))
    both = r"\(96, 96, 3\).*\(16, 16, 3\)"
    with pytest.raises(WorldModelsError, match=both):
        worldmodels.train_vae(None, finished, recordings=large, **QUICK)
    with pytest.raises(WorldModelsError, match=both):
        worldmodels.convert(None, finished, recording=large, output="z.h5", **QUICK)


@pytest.mark.parametrize("gaussians", [0, 2])
def test_classic_latents_train_m_with_no_vae(gaussians):
    config = toy(rnn_training={"n_gaussians": gaussians, "pictures": True})
    path = worldmodels.train_mem(config, "run", latents=FIXTURES / "classic_latents.h5", **QUICK)
    sizes = weights.load(path, "memory").meta["model"]
    assert (sizes["latent_dim"], sizes["action_space"]["shape"]) == (8, [3])


@pytest.mark.parametrize("name", ["classic_continuous", "classic_discrete_interrupted"])
def test_a_recording_alone_trains_v_m_and_c(name):
    config, path = (
        toy(general={"game_name": "", "state_shape": [64, 64, 3]}),
        FIXTURES / f"{name}.h5",
    )
    worldmodels.train_vae(config, "run", recordings=path, **QUICK)
    worldmodels.convert(None, "run", recording=path, **QUICK)
    worldmodels.train_mem(None, "run", **QUICK)
    worldmodels.train_es(None, "run", **QUICK)
    action = worldmodels.load_agent("run").act(np.zeros((100, 80, 3), np.uint8))
    assert action in range(4) if "discrete" in name else action[0] == pytest.approx(-0.7)
    with pytest.raises(WorldModelsError, match="no simulator to show"):
        worldmodels.evaluate(None, "run", render=True, **QUICK)
