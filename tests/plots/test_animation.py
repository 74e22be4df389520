"""`save_animation` knows a finished MP4 by the index, `moov`, at its start."""

import subprocess
import sys
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest

from worldmodels.plots.animation import save_animation

FILM = Path("film.mp4")
# Only ffmpeg writes a file that is over the limit. It gets every frame before it writes any.
CUT_SHORT = """
import resource, pathlib, numpy as np
from worldmodels.plots.animation import save_animation
frames = np.random.default_rng(0).integers(256, size=(2, 64, 64, 3), dtype=np.uint8)
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
save_animation(pathlib.Path("film.mp4"), frames, seconds=0.1)
"""


def test_a_finished_film_is_accepted_and_holds_every_frame():
    save_animation(FILM, np.zeros((5, 64, 64, 3), np.uint8), seconds=0.1)
    frames, _ = imageio_ffmpeg.count_frames_and_secs(FILM)
    assert frames == 5


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_film_that_ffmpeg_cannot_finish_leaves_the_old_one():
    FILM.write_bytes(b"the old film")
    result = subprocess.run([sys.executable, "-B", "-c", CUT_SHORT], capture_output=True, text=True)
    assert "WorldModelsError" in result.stderr
    assert "ffmpeg did not finish the file" in result.stderr
    assert FILM.read_bytes() == b"the old film"
