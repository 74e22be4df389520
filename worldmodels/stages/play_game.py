"""`wm play`: a person against an agent, in the terminal."""

import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from worldmodels.agents.players import load_player
from worldmodels.agents.rollout import PolicyOptions
from worldmodels.envs.games import GAME, Game, is_self_play
from worldmodels.envs.observation import Preprocessor
from worldmodels.errors import WorldModelsError
from worldmodels.learners.acting import ActionSetPolicy
from worldmodels.weights import Weights

OUTCOMES = {1: "You win.", 0: "A draw.", -1: "The agent wins."}


def play_game(weights: Weights, *, second: bool) -> float | None:
    """The person's reward, or None if they leave."""
    task = weights.meta.get("task", {})
    if task.get("env_id") != GAME:
        raise WorldModelsError(
            f"{weights.origin} does not play a board game of {GAME}. To watch it, use "
            "`wm eval --render`; to play in a world model, `wm dream --play`."
        )
    player, game = load_player(weights), Game(**task["env_kwargs"] | {"opponent": ""})
    world, look = SimpleNamespace(task=player.task, raw=game.reset()[0]), Preprocessor(player.task)
    policy = player.policy(PolicyOptions([0], [world]))
    first = game.state.current_player()
    person = 1 - first if second else first
    over = False
    while not over:
        mover = game.state.current_player()
        # It may stack what it sees, so it looks at the turns that it looked at in training.
        looks = mover != person or is_self_play(GAME, player.task.env_kwargs)
        move = int(policy.act(look(world.raw)[None], np.arange(1))[0, 0]) if looks else None
        if mover != person:
            print(f"The agent plays {move}.")
        elif (move := _ask(game.state)) is None:
            return None
        if looks and isinstance(policy, ActionSetPolicy):
            policy.history.chosen[0] = move
        world.raw, reward, over, _, _ = game.step(move)
        outcome = reward if mover == person else -reward
    print(f"\n{game.render().rstrip()}\n{OUTCOMES[int(np.sign(outcome))]}")
    return outcome + 0.0  # a draw is not -0.0


def _ask(state: Any) -> int | None:
    names = {move: state.action_to_string(move) for move in state.legal_actions()}
    print(f"\n{str(state).rstrip()}\n\n" + "  ".join(f"{k}: {name}" for k, name in names.items()))
    answers = {text.lower(): k for k, name in names.items() for text in (name, str(k))}
    while True:
        print("Your move (q to quit): ", end="", flush=True)
        line = sys.stdin.readline()
        if not line or (answer := line.strip().lower()) in ("q", "quit"):
            return None
        if answer in answers:
            return int(answers[answer])
        print(f"Choose from {', '.join(map(str, names))}.")
