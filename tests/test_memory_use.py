"""Peak memory must not follow the size of the data."""

import os

import numpy as np

from tests.toy import TOY, start
from worldmodels.episode import Episode
from worldmodels.store.writer import EpisodeWriter


def write(path, episodes, shape, dtype, latent=False):
    states = np.ones((500, *shape), dtype)
    with EpisodeWriter(path, latent=latent) as writer:
        for _ in range(episodes // 4):
            writer.add([Episode(states, np.arange(500)[:, None] % 4, np.zeros(500))] * 4)


def peak(*arguments):
    process = start(*arguments, "-c", TOY, "--set", "general.state_shape=[64,64,3]")
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, process.stderr.read()
    return usage.ru_maxrss


def test_ten_times_the_data_takes_about_the_same_memory():
    """The larger files would take 490 MB and 200 MB if they were loaded whole."""
    peaks = {}
    for size in (8, 80):
        write(f"{size}.h5", size, (64, 64, 3), np.uint8)
        write(f"z{size}.h5", 5 * size, (2, 128), np.float32, latent=True)
        peaks[size] = np.array([
            peak("train-vae", f"{size}.h5", "-d", size),
            peak("convert", f"{size}.h5", "-d", size),
            peak("train-mem", f"z{size}.h5", "-d", f"m{size}"),
        ])  # fmt: skip
    assert (peaks[80] < 1.15 * peaks[8]).all(), peaks
