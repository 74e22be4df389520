"""Peak memory must not follow the size of the data."""

import re
import sys
from pathlib import Path

import loky
import numpy as np
import pytest

import worldmodels
from tests.toy import QUICK, toy
from worldmodels.episode import Episode
from worldmodels.store.writer import EpisodeWriter


def write(path, episodes, shape, dtype, latent=False):
    states = np.ones((500, *shape), dtype)
    with EpisodeWriter(path, latent=latent) as writer:
        for _ in range(episodes // 4):
            writer.add([Episode(states, np.arange(500)[:, None] % 4, np.zeros(500))] * 4)


def peak_after_training(size):
    config = toy(general={"state_shape": [64, 64, 3]})
    worldmodels.train_vae(config, f"v{size}", recordings=[f"{size}.h5"], **QUICK)
    worldmodels.convert(config, f"v{size}", recording=f"{size}.h5", **QUICK)
    worldmodels.train_mem(config, f"m{size}", latents=[f"z{size}.h5"], **QUICK)
    # Not getrusage, whose peak in a new process starts from that of its parent.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ten_times_the_data_takes_about_the_same_memory():
    """The larger files would take 245 MB and 200 MB if they were loaded whole."""
    sizes = 4, 40
    for size in sizes:
        write(f"{size}.h5", size, (64, 64, 3), np.uint8)
        write(f"z{size}.h5", 10 * size, (2, 128), np.float32, latent=True)
    with loky.ProcessPoolExecutor(1) as process:
        small, large = process.map(peak_after_training, sizes)
    assert large < 1.15 * small
