"""Scores the board-game runs that score.py has made, beside the same search with no training.

Tic-tac-toe agents also meet every line of play, and their bare policy every position.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from measuring import report, untrained

import worldmodels
from worldmodels.agents.players import load_player
from worldmodels.agents.rollout import PolicyOptions
from worldmodels.envs.games import Game
from worldmodels.envs.observation import Preprocessor
from worldmodels.runs.lookup import find_agent

GAMES = 200


def moves(player: Any, env: Game, states: list[Any]) -> list[int]:
    worlds, look = [], Preprocessor(player.task)
    for env.state in states:
        worlds.append(SimpleNamespace(task=player.task, raw=env._observation()))
    policy = player.policy(PolicyOptions(range(len(states)), worlds))
    seen = np.stack([look(world.raw) for world in worlds])
    return policy.act(seen, np.arange(len(states)))[:, 0].tolist()


def every_line(player: Any, env: Game) -> dict[str, int]:
    outcomes = []
    for seat in 0, 1:
        states = [env.rules.game.new_initial_state()]
        while states:
            if states[0].current_player() == seat:
                states = list(map(lambda s, m: s.child(m), states, moves(player, env, states)))
            else:
                states = [state.child(move) for state in states for move in state.legal_actions()]
            outcomes += [state.returns()[seat] for state in states if state.is_terminal()]
            states = [state for state in states if not state.is_terminal()]
    return {"lines": len(outcomes), "lines_lost": outcomes.count(-1)}


def positions(state: Any, seen: set[str]) -> Iterator[Any]:
    if not state.is_terminal() and str(state) not in seen:
        seen.add(str(state))
        yield state
        for move in state.legal_actions():
            yield from positions(state.child(move), seen)


def optimal_share(player: Any, env: Game) -> float:
    player.settings = player.settings.model_copy(update={"eval_simulations": 0})
    states = list(positions(env.rules.game.new_initial_state(), set()))
    pairs = zip(map(env.rules.worths, states), moves(player, env, states), strict=True)
    return float(np.mean([worths[move] == max(worths.values()) for worths, move in pairs]))


def figures(folder: Path) -> dict[str, object]:
    returns = worldmodels.evaluate(None, folder, episodes=GAMES, quiet=True)["returns"]
    row: dict[str, object] = {
        k: returns.count(v) for k, v in (("won", 1), ("drawn", 0), ("lost", -1))
    }
    player = load_player(find_agent(folder))
    if player.task.env_kwargs["game"] == "tic_tac_toe":
        row |= every_line(player, Game())
        row["bare_policy_optimal"] = round(optimal_share(player, Game()), 4)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    rows = [
        {"agent": f"seed {seed}"} | figures(Path(f"data/runs/{options.preset}-seed{seed}"))
        for seed in options.seeds
    ]
    with untrained(options.preset) as folder:
        rows.append({"agent": "untrained"} | figures(folder))
    report(f"{options.preset}_games", rows)


if __name__ == "__main__":
    main()
