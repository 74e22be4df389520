"""Configs that extend one another, and run folders that remember their preset."""

import json
import shutil
from pathlib import Path

import pytest

import worldmodels
from tests.toy import FIXTURES, QUICK, ROOT
from worldmodels import Config, WorldModelsError, load_config, seeding
from worldmodels.runs.folder import RunFolder

CONFIGS = ROOT / "configs"
RUN = Path("run")
# A preset's scores are published, and a change to one reaches those that extend it. The values of
# earlier/ never change. A released preset that is tuned again gets a copy there.
PINNED = {
    "boxing": "e4de4c8476da31ed",
    "carracing": "2df2aea9c7c09a95",
    "carracing-best": "f61c40c968cda838",
    "carracing-c51": "8047830871e0dd22",
    "carracing-paper": "ea62dfc6a573d6a8",
    "cartpole-c51": "e4b3c0d6350f3a87",
    "cartpole-muzero": "c26d030074cc8a49",
    "connect4-alphazero": "cecd391dd49f0e1b",
    "earlier/carracing-best.1": "b2313adfde92334e",
    "earlier/carracing-best.2": "6ea1605e7ff179c0",
    "earlier/carracing-best.3": "9a0448040b215b6a",
    "earlier/carracing-c51.1": "5c030c6fb9b9af79",
    "earlier/carracing.1": "400190f91ccff6b2",
    "earlier/carracing.2": "88090b84809de5e3",
    "earlier/cartpole-c51.1": "f865d65f108e9b29",
    "earlier/cartpole-muzero.1": "2658fdbfa96e9dea",
    "earlier/connect4-alphazero.1": "9ed612d38b3b191e",
    "earlier/pendulum.1": "3de85e8c398fa603",
    "earlier/takecover.1": "2d8bef13ba9fd755",
    "earlier/takecover.2": "10bf57b182d34848",
    "hexagon-c51": "91a36a92c5b4d76d",
    "pendulum": "3bc49196a0491dfd",
    "sokoban": "b39636948116b502",
    "takecover": "1a9e352c8b3007f3",
    "takecover-dream": "3357735746c19aa9",
    "tictactoe-alphazero": "8a5fd6b442636372",
    "tictactoe-muzero": "f8abf518dfbb7c36",
    "tiny": "abcdcc0e7980d96d",
}


def test_each_preset_resolves_to_its_pinned_values():
    found = {}
    for file in CONFIGS.rglob("*.toml"):
        values = load_config(file).model_dump(mode="json", exclude_defaults=True)
        found[file.relative_to(CONFIGS).with_suffix("").as_posix()] = seeding.fingerprint(values)
    assert found == PINNED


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
    """These changes bring the preset nearer to an earlier version than to its own."""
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


def test_naming_a_strangers_preset_does_not_trust_their_code():
    planted = Config(general={"game_name": "os:mkdir", "env_kwargs": {"path": "planted"}})
    RunFolder(RUN, planted, preset="tiny").save()
    with pytest.raises(WorldModelsError, match="asks to run the code 'os:mkdir'"):
        worldmodels.record("tiny", RUN, **QUICK)
    assert not Path("planted").exists()


def store_unnamed(config):
    RUN.mkdir(exist_ok=True)
    content = {"format_version": 1, "round": 1, "evolved": False}
    (RUN / "run.json").write_text(json.dumps(content | {"config": config.model_dump()}))


@pytest.mark.parametrize("version", PINNED)
def test_an_older_folder_keeps_the_version_that_it_began_with(version):
    name = version.removeprefix("earlier/").partition(".")[0]
    store_unnamed(load_config(CONFIGS / f"{version}.toml", {"general.seed": 3}))
    RunFolder.read(RUN, None).save()
    run = RunFolder.read(RUN, name, {"run.eval_episodes": 7})
    assert (list(run.changes), run.preset) == (["run.eval_episodes"], name)


@pytest.mark.parametrize("first", ["carracing", Config()])
def test_an_older_folder_that_moves_to_another_preset_gets_todays_version(first):
    store_unnamed(load_config(first))
    for name in "carracing-best", "carracing-paper":
        assert RunFolder.read(RUN, name).config == load_config(name)
