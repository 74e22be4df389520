import shutil

import gymnasium as gym
import h5py
import numpy as np
import pytest

import worldmodels
from tests.toy import FIXTURES, contents, write_numbered
from tests.toy_envs import Counting
from worldmodels import StoreTransitions, WorldModelsError
from worldmodels.episode import Ending, Episode
from worldmodels.store import parts
from worldmodels.store.recording import Recording
from worldmodels.store.writer import EpisodeWriter

FRAME = np.zeros((8, 8, 3), np.uint8)


@pytest.mark.parametrize(
    ("name", "lengths"),
    [
        ("classic_continuous", [40, 25, 33, 1, 50, 37]),
        ("classic_discrete_interrupted", [30, 45, 28, 36, 17]),
    ],
)
def test_classic_files_open_as_they_are(name, lengths):
    with Recording(FIXTURES / f"{name}.h5") as file:
        assert file.lengths.tolist() == lengths
        for index, length in enumerate(lengths):
            episode = file.episode(index)
            assert episode.states[:, 0, 0].tolist() == [[index, t, 0] for t in range(length)]
            assert episode.rewards.tolist() == [t / 2 for t in range(length)]
        assert (episode.ending == Ending.CUT_SHORT) == ("interrupted" in name)


def test_adding_to_a_classic_file_keeps_all_that_it_held(tmp_path):
    path = shutil.copy(FIXTURES / "classic_discrete_interrupted.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        file["notes"], file.attrs["OWNER"] = [1, 2], 7
    before = contents(path)
    with StoreTransitions(path) as store:
        store.on_step(np.ones((64, 64, 3), np.uint8), 2, 0.1, terminated=True)
    after = contents(path)
    for name in ("states", "actions", "rewards"):
        assert np.array_equal(after[name][:156], before[name][:156])
    assert after["episodes"].tolist() == [0, 30, 75, 103, 139, 156, 157]
    assert after["notes"].tolist() == [1, 2]
    with h5py.File(path) as file:
        assert [file.attrs[key] for key in ("OWNER", "N_GAMES", "N_TRANSITIONS")] == [7, 6, 157]
    assert worldmodels.info(path)["endings"]["cut_short"] == 1


def test_a_users_own_loop():
    env = gym.wrappers.TimeLimit(Counting(), 13)
    with StoreTransitions("own.h5", env) as store:
        for seed, limit in (0, 99), (2, 99), (1, 4):
            state, _ = env.reset(seed=seed)
            store.on_episode_start(seed)
            for t in range(limit):
                after, reward, terminated, truncated, _ = env.step(t % 4)
                store.on_step(state, t % 4, reward, after, terminated, truncated)
                state = after
                if terminated or truncated:
                    break
    data = contents("own.h5")
    assert data["episodes"].tolist() == [0, 12, 25, 29]
    assert data["per_episode/seed"].tolist() == [0, 2, 1]
    assert data["per_episode/ending"].tolist() == [1, 2, 3]
    assert data["per_episode/final_state"][:, 0, 0, 0].tolist() == [96, 104, 32]
    with Recording("own.h5") as file:
        assert file.action_space().choices == [4]


def test_values_come_back_exactly_and_a_reused_buffer_is_copied():
    frame = FRAME.copy()
    with StoreTransitions("a.h5") as store:
        store.on_step(frame, [-0.7, 0.4], 0.5)
        frame += 1
        store.on_step(frame, [1, 0], 0.1, terminated=True)
    data = contents("a.h5")
    assert data["actions"].tolist() == [[-0.7, 0.4], [1, 0]]
    assert data["rewards"].tolist() == [0.5, 0.1]
    assert data["states"][:, 0, 0, 0].tolist() == [0, 1]


@pytest.mark.parametrize(("state", "action"), [(FRAME + 0.5, 1), (FRAME + 256.0, 1), (FRAME, -0.7)])
def test_a_lossy_cast_is_refused_and_costs_no_earlier_step(state, action):
    with StoreTransitions("a.h5") as store:
        store.on_step(FRAME, 1, 0.0)
        with pytest.raises(WorldModelsError, match="would change their values"):
            store.on_step(state, action, 0.0)
    assert worldmodels.info("a.h5")["transitions"] == 1


def test_a_second_writer_is_turned_away():
    with StoreTransitions("a.h5") as first:
        first.on_step(FRAME, 0, 0.0, terminated=True)
        with pytest.raises(WorldModelsError, match="in use by another command"):
            StoreTransitions("a.h5")
        first.on_step(FRAME, 0, 0.0, terminated=True)
    assert worldmodels.info("a.h5")["episodes"] == 2


def test_outputs_that_hold_something_else_are_left_intact(tmp_path):
    (tmp_path / "thesis.h5").write_text("years of work")
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["x"] = [1]
    write_numbered(tmp_path / "latents.h5", [3], latent=True)
    write_numbered(tmp_path / "wide.h5", [3], shape=(8, 9, 3))
    for name, message in [
        ("thesis.h5", "not an HDF5 file"),
        ("other.h5", "not a recording"),
        ("latents.h5", "holds latents"),
        ("wide.h5", r"\(8, 9, 3\), not \(8, 8, 3\)"),
    ]:
        before = (tmp_path / name).read_bytes()
        with pytest.raises(WorldModelsError, match=message), StoreTransitions(name) as store:
            store.on_step(FRAME, 0, 0.0, terminated=True)
        assert (tmp_path / name).read_bytes() == before


def test_a_kill_between_join_and_clean_up_doubles_nothing(tmp_path):
    path = tmp_path / "a.h5"
    with EpisodeWriter(path) as writer:
        for value in range(3):
            writer.add([Episode(FRAME[None] + value, np.zeros((1, 1)), np.zeros(1))])
        assert worldmodels.info(path)["episodes"] == 3
        shutil.copytree(parts.folder(path), tmp_path / "kept")
    shutil.copytree(tmp_path / "kept", parts.folder(path))
    assert worldmodels.info(path)["episodes"] == 3
    with StoreTransitions(path) as store:
        store.on_step(FRAME + 3, 0, 0.0, terminated=True)
    assert contents(path)["states"][:, 0, 0, 0].tolist() == [0, 1, 2, 3]
    assert not parts.folder(path).exists()


def test_info_notices_an_edit(tmp_path):
    path = write_numbered(tmp_path / "a.h5", [3, 4])
    with h5py.File(path, "r+") as file:
        file["rewards"][5] = 9
    with pytest.raises(WorldModelsError, match="episode 1 is not what was recorded"):
        worldmodels.info(path)


def test_a_file_that_the_user_has_open_in_h5py_is_read_and_left_open(tmp_path):
    path = write_numbered(tmp_path / "a.h5", [5, 3])
    with h5py.File(path) as theirs:
        with worldmodels.HDF5DataGenerator(path, 8) as batches:
            assert len(next(iter(batches))) == 8
        assert theirs["rewards"][4] == 2
