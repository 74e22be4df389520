import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import worldmodels
from tests.learners.small import shrunk
from tests.toy import FIXTURES, QUICK, contents, write_numbered
from worldmodels import WorldModelsError
from worldmodels.stages.drop import drop
from worldmodels.store.recording import Recording


def numbers(path):
    with Recording(path) as file:
        file.check_finite()
        return [int(file.episode(index).states.flat[0]) for index in range(len(file))]


def test_named_episodes_are_set_aside_and_earlier_ones_are_not_overwritten():
    path = write_numbered("a.h5", [3, 1, 4, 2, 5])
    first = drop(path, [3, 0, 3], quiet=True)
    second = drop(path, [1], quiet=True)
    assert (first["dropped"], first["kept"]) == ([0, 3], 3)
    assert [numbers(p) for p in (first["set_aside"], second["set_aside"])] == [[0, 3], [2]]
    assert numbers(path) == [1, 4]
    assert drop(path, quiet=True) == {"dropped": [], "kept": 2, "set_aside": None}
    for wrong in 2, -1, 0.5:
        with pytest.raises(WorldModelsError, match=f"no episode {wrong}"):
            drop(path, [wrong])
    assert drop(path, [0, 1], quiet=True)["kept"] == len(numbers(path)) == 0


def test_nan_in_a_classic_file_is_found():
    path = shutil.copy(FIXTURES / "classic_continuous.h5", "a.h5")
    with h5py.File(path, "r+") as file:
        file["rewards"][41] = np.nan
    assert "`wm drop a.h5`" in worldmodels.info(path)["warnings"][0]
    aside = drop(path, quiet=True)["set_aside"]
    assert numbers(path) == [0, 2, 3, 4, 5]
    assert np.flatnonzero(np.isnan(contents(aside)["rewards"])).tolist() == [1]


def test_an_unreadable_episode_is_found_and_the_file_is_kept_as_it_was():
    path = write_numbered(Path("a.h5"), [2, 2, 2], shape=(32, 32, 3))
    with h5py.File(path) as file:
        chunk = file["states"].id.get_chunk_info(2)
    damaged = bytearray(path.read_bytes())
    damaged[chunk.byte_offset + 2] ^= 1
    path.write_bytes(damaged)
    result = drop(path, quiet=True)
    assert (result["dropped"], numbers(path)) == ([1], [0, 2])
    assert Path(result["set_aside"]).read_bytes() == damaged


def test_a_run_carries_on_with_new_latents_and_new_seeds(finished):
    before = contents(finished / "rollouts.h5")["per_episode/seed"].tolist()
    drop(finished / "rollouts.h5", [0, 9], quiet=True)
    worldmodels.run(None, finished, overrides={"run.rounds": 2}, **QUICK)
    after = contents(finished / "rollouts.h5")
    assert after["per_episode/seed"].tolist() == before[1:9] + [before[9] + n for n in range(1, 10)]
    sources = contents(finished / "latents.h5")["per_episode/source"]
    assert np.array_equal(sources, after["per_episode/digest"])
    drop(finished / "latents.h5", [3], quiet=True)
    latents = worldmodels.convert(None, finished, **QUICK)
    assert np.array_equal(contents(latents)["per_episode/source"], sources)


def test_a_learner_carries_on_with_new_seeds():
    worldmodels.train_c51(shrunk("cartpole-c51", learning__frames=150), "run", **QUICK)
    before = contents("run/rollouts.h5")["per_episode/seed"].tolist()
    drop("run/rollouts.h5", [1], quiet=True)
    worldmodels.train_c51(None, "run", overrides={"learning.frames": 400}, **QUICK)
    after = contents("run/rollouts.h5")["per_episode/seed"].tolist()
    assert len(set(after)) == len(after) > len(before)
    assert before[1] not in after
