from dataclasses import replace

import h5py
import numpy as np
import pytest

import worldmodels
from worldmodels import WorldModelsError
from worldmodels.episode import Episode
from worldmodels.store.recording import Recording
from worldmodels.store.writer import EpisodeWriter

PLAIN = Episode(np.zeros((3, 2), np.float32), np.zeros((3, 1), int), np.arange(3.0))
SEARCHED = replace(
    PLAIN, per_step={"policy": np.eye(3), "value": np.arange(3.0)}, per_episode={"agent": 4}
)


def write(path, *batches):
    with EpisodeWriter(path) as writer:
        for batch in batches:
            writer.add(batch)


def test_episodes_with_and_without_columns_share_a_file():
    write("a.h5", [PLAIN])
    assert "replay" not in worldmodels.info("a.h5")
    write("a.h5", [PLAIN, SEARCHED], [PLAIN])
    write("a.h5", [PLAIN], [SEARCHED])
    with Recording("a.h5") as file:
        file.check_finite()
        episodes = [file.episode(index) for index in range(6)]
    assert [e.label("agent") for e in episodes] == [-1, -1, 4, -1, -1, 4]
    for episode in episodes:
        expected = np.eye(3) if episode.label("agent") == 4 else np.full((3, 3), np.nan)
        np.testing.assert_array_equal(episode.per_step["policy"], expected)


def test_columns_that_do_not_fit_are_refused():
    write("a.h5", [SEARCHED])
    with pytest.raises(WorldModelsError, match=r"policy rows of shape \(3,\), not \(5,\)"):
        write("a.h5", [replace(PLAIN, per_step={"policy": np.zeros((3, 5))})])
    with h5py.File("a.h5", "r+") as file:
        file["per_step/value"].resize(2, axis=0)
    with pytest.raises(WorldModelsError, match="'per_step/value' has 2 rows, not 3"):
        worldmodels.info("a.h5")
