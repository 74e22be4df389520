import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import worldmodels
from tests.toy import QUICK
from worldmodels import WorldModelsError
from worldmodels.envs.games import GAME, Game, Rules


@pytest.mark.parametrize("game", ["tic_tac_toe", "connect_four", "dots_and_boxes"])
def test_it_is_a_gymnasium_environment(game):
    check_env(gym.make(GAME, game=game, opponent="rollouts", simulations=5).unwrapped)


def test_rewards_are_the_movers_and_an_illegal_move_loses():
    env = Game()
    env.reset()
    steps = [env.step(move) for move in (0, 3, 1, 4, 8, 5)]
    assert [step[1:3] for step in steps] == [(0, False)] * 5 + [(1, True)]
    assert [step[0]["to_play"][0] for step in steps] == [1, 0, 1, 0, 1, 0]
    assert steps[1][0]["action_mask"].tolist() == [0, 1, 1, 0, 1, 1, 1, 1, 1]
    assert env.render() == "xx.\nooo\n..x"
    env.reset()
    env.step(4)
    assert env.step(4)[1:3] == (-1, True)


def test_turns_need_not_alternate():
    rules = Rules("dots_and_boxes")
    # The fourth side of the first box earns another move.
    assert [rules.after(rules.replay([0, 2, 6]), move)[2] for move in (7, 1)] == [1, -1]


def test_perfect_play_equals_open_spiels_alpha_beta():
    from open_spiel.python.algorithms.minimax import alpha_beta_search

    rules, rng, seen = Rules("tic_tac_toe"), np.random.default_rng(0), set()
    for _ in range(40):
        state = rules.replay(rng.permutation(9)[: rng.integers(2, 5)])
        theirs = alpha_beta_search(rules.game, state, maximizing_player_id=state.current_player())
        assert max(rules.worths(state).values()) == theirs[0]
        seen.add(theirs[0])
    assert seen == {-1, 0, 1}


def test_random_play_is_legal_and_fares_by_the_opponent():
    def scores(opponent):
        overrides = {"run.eval_kwargs": {"opponent": opponent}}
        options = {"agent": "random", "episodes": 60, "overrides": overrides}
        return worldmodels.evaluate("tictactoe-alphazero", **options, **QUICK)["returns"]

    even = scores("random")
    assert np.mean(even[::2]) > 0 > np.mean(even[1::2])
    assert set(scores("perfect")) == {-1, 0}
    assert np.mean(scores("rollouts")) < -0.6


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"game": "noughts"}, "no game 'noughts'"),
        ({"game": "kuhn_poker"}, "no chance"),
        ({"opponent": "grandmaster"}, "must be one of"),
        ({"game": "connect_four", "opponent": "perfect"}, "too large"),
    ],
)
def test_mistakes_are_named(kwargs, message):
    with pytest.raises(WorldModelsError, match=message):
        Game(**kwargs)
