import json
import subprocess
import sys

import pytest

import worldmodels
from tests.toy import FIXTURES, TOY, printed_by, wm


def test_help_loads_nothing_heavy():
    heavy = "{'torch', 'numpy', 'pydantic', 'gymnasium', 'h5py'} & set(sys.modules)"
    code = f"import sys, worldmodels.cli; print({heavy})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
    assert "train-es" in wm("--help").stdout


def test_every_public_name_exists():
    assert all(callable(getattr(worldmodels, name)) for name in worldmodels.__all__)


@pytest.mark.slow
def test_the_stages_by_hand_print_only_their_result():
    assert (
        wm("record", "-c", TOY, "-d", "run", "-n", 4, "--workers", 1).stdout == "run/rollouts.h5\n"
    )
    for arguments, file in [
        (["train-vae"], "vae.safetensors"),
        (["convert", "run/rollouts.h5", "run/z.h5"], "z.h5"),
        (["train-mem", "run/z.h5"], "memory.safetensors"),
        (["train-es", "--in", "real"], "controller.safetensors"),
    ]:
        result = wm(*arguments, "-d", "run", "--workers", 1, "--quiet")
        assert result.stdout == f"run/{file}\n", result.stderr
        assert all(line.startswith("Warning") for line in result.stderr.splitlines())
    score = json.loads(
        printed_by("eval", "-d", "run", "-n", 3, "--seed", 7, "--json", "--workers", 1)
    )
    assert (score["episodes"], score["seeds"]) == (3, [7, 8, 9])
    assert score["mean"] == pytest.approx(sum(score["returns"]) / 3)


def test_info():
    path = FIXTURES / "classic_discrete_interrupted.h5"
    found = json.loads(wm("info", path, "--json").stdout)
    assert (found["episodes"], found["transitions"], found["state_shape"]) == (5, 156, [64, 64, 3])
    assert "4 unknown, 1 cut_short" in wm("info", path).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "-c", "carracin"], "neither a config file nor a preset"),
        (["run", "--set", "run.round=2"], "Did you mean run.rounds"),
        (["run", "--device", "abacus"], "not available"),
        (["run", "--worker", "2"], "--workers"),
        (["record", "--set", "general.game_name=CarRaceing-v3"], "Did you mean: `CarRacing`"),
        (["record", "--agent", "expert"], "Choose from random"),
        (["train-vae"], "Run `wm record` first"),
        (["eval"], "Run `wm train-es` first"),
        (["info", "nothing.h5"], "does not exist"),
    ],
)
def test_a_mistake_is_two_lines_at_most(arguments, cause):
    result = wm(*arguments)
    assert (result.returncode != 0, result.stdout) == (True, "")
    assert cause in result.stderr
    assert len(result.stderr.splitlines()) <= 2


def test_debug_shows_the_traceback():
    assert "Traceback" in wm("info", "nothing.h5", "--debug").stderr
