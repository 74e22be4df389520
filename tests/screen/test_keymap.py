import pytest
from gymnasium import spaces

from worldmodels import WorldModelsError, load_config
from worldmodels.envs.simulator import Simulator
from worldmodels.screen.keymap import Keymap
from worldmodels.task import ActionSpace


def keymap(space, table=None, env_id=""):
    return Keymap(ActionSpace.of(space), table or {}, env_id)


def test_steering_and_pedals_work_together():
    car = keymap(spaces.Box(-1, 1, (3,)), env_id="CarRacing-v3")
    assert car.action({"left", "up", "x"}).tolist() == [-1, 1, 0]
    assert car.action({"left", "right"}).tolist() == car.action(set()).tolist() == [0, 0, 0]


def test_the_longest_chord_wins_and_without_idle_the_game_waits():
    keys = keymap(spaces.Discrete(5), {"up": [1], "space": [2], "Up + space": [4]})
    assert [keys.action(held)[0] for held in ({"up"}, {"up", "space"})] == [1, 4]
    assert keys.action({"down"}) is None


def test_any_space_gets_keys():
    assert keymap(spaces.Discrete(3, start=-1)).action({"2"}).tolist() == [1]
    assert keymap(spaces.Box(2, 5, (3,))).action({"right", "2"}).tolist() == [5, 2, 5]
    assert keymap(spaces.MultiBinary(2)).action({"up"}).tolist() == [0, 1]


@pytest.mark.parametrize("value", [[3], [0.5], [0, 1]])
def test_an_action_outside_the_space_is_refused(value):
    with pytest.raises(WorldModelsError, match=r"play\.keys\.up"):
        keymap(spaces.Discrete(3), {"up": value})


def test_the_presets_keys_mean_what_they_say():
    config = load_config("takecover")
    with Simulator(config.general) as doom:
        buttons = doom.env.unwrapped.game.get_available_buttons()
        for name in "left", "right":
            pressed = doom.env.unwrapped.button_map[int(config.play.keys[name][0])]
            assert buttons[list(pressed).index(1)].name == f"MOVE_{name.upper()}"
