"""Configs that extend one another, and run folders that remember their preset."""

import json
import shutil
from pathlib import Path

import pytest

import worldmodels
from tests.toy import FIXTURES, QUICK
from worldmodels import Config, WorldModelsError, load_config
from worldmodels.runs.folder import RunFolder
from worldmodels.runs.state import RunState

RUN = Path("run")


def test_a_file_extends_a_file_beside_it_that_extends_a_preset():
    Path("mine").mkdir()
    Path("mine/base.toml").write_text('extends = "connect4-alphazero"\nsearch.opening = 1')
    top = {"extends": "base.toml", "run": {"eval_kwargs": {"opponent": "random"}}}
    Path("mine/top.json").write_text(json.dumps(top))
    changed = load_config("mine/top.json").differences(load_config("connect4-alphazero"))
    assert changed == {"search.opening": 1, "run.eval_kwargs": {"opponent": "random"}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extends = "b.toml"', "itself: a.toml extends b.toml extends a.toml"),
        ('extends = "a.toml"', "itself: a.toml extends a.toml"),
        ('extends = "carracin"', "a.toml extends 'carracin', which is neither .* carracing"),
        ('extend = "tiny"', "Did you mean extends"),
        ('extends = ["tiny"]', "must name one preset or file"),
        ('[general]\nextends = "tiny"', "belongs at the top"),
        ('extends = "tiny"\ngeneral = 3', "general = 3: must be a section"),
    ],
)
def test_a_bad_extends_is_named(text, message):
    Path("a.toml").write_text(text)
    Path("b.toml").write_text('extends = "./a.toml"')
    with pytest.raises(WorldModelsError, match=message):
        load_config("a.toml")


def test_the_same_name_resumes_the_stored_config_and_says_what_differs():
    own = {"finish.epochs": 20, "finish.components": 16, "es_training.validation_noise": 0}
    RunFolder.read(RUN, "carracing-best", own).save()
    again = RunFolder.read(RUN, "carracing-best", {"run.rounds": 12})
    assert again.config == load_config("carracing-best", own | {"run.rounds": 12})
    assert again.changes == {"run.rounds": 9}
    (warning,) = again.warnings
    assert all(key in warning for key in own) and "run.rounds" not in warning


def test_a_stored_name_is_believed_until_another_config_is_given():
    shutil.copytree(FIXTURES / "named-preset", RUN)
    RunFolder.read(RUN, None).save()
    run = RunFolder.read(RUN, "tiny")
    assert (run.config.general.game_name, run.seed, run.round) == ("CartPole-v1", 5, 2)
    RunFolder.read(RUN, load_config("tiny", {"general.seed": 5})).save()
    assert RunFolder.read(RUN, "tiny").changes == {"general.seed": 5}


def test_a_run_of_a_removed_preset_opens_with_its_folder_alone():
    shutil.copytree(FIXTURES / "v1", RUN)
    stored = json.loads((RUN / "run.json").read_text())
    (RUN / "run.json").write_text(json.dumps(stored | {"preset": "boxing"}))
    with pytest.raises(WorldModelsError, match=r"no longer a preset boxing.*-d data/runs/boxing"):
        RunFolder.read(RUN, "boxing")
    run = RunFolder.read(RUN, None)
    assert (run.config, run.changes) == (RunFolder.read(FIXTURES / "v1", None).config, {})
    assert run.state.preset == "boxing" and run.finished


def test_naming_a_strangers_preset_does_not_trust_their_code():
    planted = Config(general={"game_name": "os:mkdir", "env_kwargs": {"path": "planted"}})
    RunFolder(RUN, planted, RunState(preset="tiny")).save()
    with pytest.raises(WorldModelsError, match="asks to run the code 'os:mkdir'"):
        worldmodels.record("tiny", RUN, **QUICK)
    assert not Path("planted").exists()


@pytest.mark.parametrize(
    "planted",
    [
        {"game_name": "os:mkdir", "env_kwargs": {"path": "planted"}},
        {"env_kwargs": {"path": "planted"}},
    ],
)
def test_a_config_of_ones_own_does_not_trust_what_a_strangers_folder_adds(planted):
    mine = {"run.learner": "paper"} | (
        {} if "game_name" in planted else {"general.game_name": "os:mkdir"}
    )
    RunFolder(RUN, load_config("paper")).save()
    stored = json.loads((RUN / "run.json").read_text())
    stored["config"]["general"] |= planted
    (RUN / "run.json").write_text(json.dumps(stored))
    with pytest.raises(WorldModelsError, match="asks to run the code 'os:mkdir'"):
        worldmodels.record(mine, RUN, **QUICK)
    assert not Path("planted").exists()


@pytest.mark.parametrize(
    ("source", "surveyed"),
    [
        ({"run.learner": "paper"}, None),
        ({"general.read": {"observation": "categories"}}, {"vae_training.kind": "conv"}),
    ],
)
def test_a_config_that_is_given_again_changes_nothing(source, surveyed):
    RunFolder.read(RUN, source, None, surveyed).save()
    assert RunFolder.read(RUN, source).changes == RunFolder.read(RUN, None).changes == {}


def test_a_stored_key_that_never_had_an_effect_stops_nothing():
    shutil.copytree(FIXTURES / "general-run", RUN)
    idle = {"vae_training": ("kl_weight", 0.5), "es_training": ("carry_over", 0.1)}
    stored = json.loads((RUN / "run.json").read_text())
    text = (RUN / "config.toml").read_text()
    for section, (key, value) in idle.items():
        stored["config"][section][key] = value
        text = text.replace(f"[{section}]", f"[{section}]\n{key} = {value}")
    (RUN / "run.json").write_text(json.dumps(stored))
    (RUN / "config.toml").write_text(text)
    for _ in range(2):
        assert worldmodels.run(None, RUN, **QUICK)["env_steps"] == 300


def test_a_folder_that_names_no_preset_resumes_its_stored_config():
    shutil.copytree(FIXTURES / "v1", RUN)
    stored = RunFolder.read(RUN, None).config
    run = RunFolder.read(RUN, "carracing")
    assert (run.config, run.changes, run.state.preset) == (stored, {}, "carracing")


def test_a_file_that_is_given_again_keeps_the_round_size_and_drops_what_it_no_longer_says():
    mine = {"general.game_name": "", "general.state_shape": [3]}
    RunFolder.read(RUN, mine | {"ac_training.dreams": 7}).save()
    stored = json.loads((RUN / "run.json").read_text())
    stored["config"]["es_training"]["starts"] = 5  # as if that had been the default
    (RUN / "run.json").write_text(json.dumps(stored))
    again = RunFolder.read(RUN, mine)
    assert again.changes == {"ac_training.dreams": 7}
    assert again.config.es_training.starts == 5


def test_a_run_on_logs_of_images_keeps_its_vae_when_it_is_given_a_simulator():
    RunFolder.read(RUN, {"general.game_name": ""}).save()
    run = RunFolder.read(RUN, None, {"general.game_name": "CarRacing-v3"})
    assert (run.config.vae_training.kind, run.changes) == ("conv", {"general.game_name": ""})


def test_naming_the_papers_method_brings_its_preset():
    assert load_config({"run.learner": "paper"}) == load_config({"extends": "paper"})
    assert load_config("paper").rnn_training.kind == "mdn_lstm"
