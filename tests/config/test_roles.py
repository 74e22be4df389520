"""What follows from the roles that keys declare."""

import shutil

import pytest

import worldmodels
from tests.toy import FIXTURES, QUICK
from worldmodels import Config, WorldModelsError
from worldmodels.config.roles import Affects
from worldmodels.runs.folder import RunFolder
from worldmodels.runs.open import opened
from worldmodels.store import weights

ANYWHERE = ("_path", ".processes", "training.kind", ".kind_kwargs", ".step_timeout")
DREAMS = ("general.", "rnn_training.temperature", "es_training.sampling")
TAKEN = {
    Affects.SCORE: ("general.", "run.eval_kwargs", "search.", "plan.", "control."),
    Affects.DREAM: (*DREAMS, "es_training.warm_up"),
    Affects.PLAYED_DREAM: (*DREAMS, "play."),
    Affects.REPORT: ("general.game_name",),
    Affects.GAME: ("search.",),
    Affects.PRODUCER: ("general.", "recording.", "learning.episodes"),
    Affects.REANALYSIS: ("search.", "replay.n_step", "replay.discount"),
}


@pytest.mark.parametrize("command", TAKEN)
def test_the_keys_that_a_command_takes(command):
    keys = Config().flat()
    expected = {key for key in keys if key.startswith(TAKEN[command]) or key.endswith(ANYWHERE)}
    assert Config.keys_for(command) == expected


@pytest.mark.parametrize("key", ["vae_training.kind", "rnn_training.kind", "es_training.kind"])
def test_a_kind_may_be_named_to_a_reader_but_not_changed_by_a_writer(finished, key):
    options = {"overrides": {key: "mine:Part"}, **QUICK}
    with opened(None, finished, options, only=Affects.REPORT) as run:
        run.require_trust(key)
    with pytest.raises(WorldModelsError, match=f"Cannot change {key}.*was made with it"):
        worldmodels.record(None, finished, **options)


def test_the_step_timeout_changes_on_a_finished_run(finished):
    learner = shutil.copytree(FIXTURES / "v2" / "c51", "c51")
    for folder in finished, finished.parent / learner:
        before = weights.load(folder / "agent.safetensors", "agent").identity
        worldmodels.run(None, folder, overrides={"general.step_timeout": 7}, **QUICK)
        run = RunFolder.read(folder, None)
        assert (run.config.general.step_timeout, run.best_agent().identity) == (7, before)
