import os
import shutil
import subprocess
import sys

import hypothesis
import pytest

import worldmodels
from tests.toy import QUICK, toy

# The test models are too small to gain from threads. Torch has not loaded yet.
os.environ["OMP_NUM_THREADS"] = "1"
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["MPLCONFIGDIR"] = str(tmp_path_factory.mktemp("matplotlib"))
    # Builds the font cache now, so that no command under test has to.
    subprocess.run([sys.executable, "-c", "import matplotlib.font_manager"], check=True)
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _scratch_cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _seeded_torch():
    import torch  # only after OMP_NUM_THREADS is set

    torch.manual_seed(0)


@pytest.fixture(scope="session")
def _finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    worldmodels.run(toy(), folder, **QUICK)
    return folder


@pytest.fixture
def finished(_finished, tmp_path):
    """A copy of a one-round run in the counting environment."""
    return shutil.copytree(_finished, tmp_path / "finished")
