"""A setting is applied, refused before any work, or named in a warning."""

from pathlib import Path

import pytest

import worldmodels
from tests.toy import QUICK, toy
from worldmodels import WorldModelsError, load_config


@pytest.mark.parametrize(
    ("preset", "overrides", "keys"),
    [
        ("takecover-dream", {"es_training.world": "real"}, "tail plans"),
        ("takecover-dream", {"es_training.action_noise": 1}, "action_noise"),
        ("takecover-dream", {"es_training.hard_starts": 1}, "hard_starts"),
        ("tiny", {"es_training.cap_window": 2}, "cap_window"),
        ("cartpole-c51", {"replay.beta": 1}, "beta"),
        ("hexagon-c51", {"replay.beta": 1}, ""),
        ("connect4-alphazero", {"search.kind": "puct", "search.noise": 1}, "value_scale"),
        ("tictactoe-muzero", {"muzero.reach": 3, "search.dirichlet": 1}, "dirichlet reach"),
    ],
)
def test_settings_with_no_effect_are_found(preset, overrides, keys):
    ignored = load_config(preset, overrides).ignored()
    assert [name.partition(".")[2] for name in ignored] == keys.split()


def test_a_command_warns_once_and_goes_on(finished, caplog):
    worldmodels.train_es(None, finished, world="real", overrides={"es_training.plans": 2}, **QUICK)
    assert caplog.text.count('plans has no effect, since es_training.world is "real"') == 1
    patched = toy(vae_training={"patch_size": 8})
    worldmodels.record(patched, "run", overrides={"general.state_shape": [12, 12, 3]}, **QUICK)
    assert caplog.text.count("patch_size is 0 in place of 8") == 1


@pytest.mark.parametrize("simulator", [True, False])
@pytest.mark.parametrize(("key", "value"), [("plans", 2), ("action_map", "pedal")])
def test_what_does_not_suit_the_actions_is_refused_before_training(key, value, simulator):
    config = toy(general={"env_kwargs": {"continuous": True}}, es_training={key: value})
    worldmodels.record(config, "run", episodes=2, **QUICK)
    overrides = {} if simulator else {"general.game_name": ""}
    with pytest.raises(WorldModelsError, match=f"es_training.{key}.* needs"):
        worldmodels.run(config, "run", overrides=overrides, **QUICK)
    assert not Path("run/vae.safetensors").exists()


def test_a_population_of_two_is_accepted():
    config = load_config("tiny", {"es_training.popsize": 2, "finish.popsize": 2})
    assert (config.es_training.popsize, config.finish.popsize) == (2, 2)
