"""OpenSpiel's two-player board games: their rules for a search, and as an environment."""

from array import array
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from worldmodels.errors import WorldModelsError, missing_extra
from worldmodels.task import Task

GAME = "worldmodels/Game-v0"
DEFAULT_GAME = "tic_tac_toe"
OPPONENTS = ("", "random", "rollouts", "perfect")
PERFECT_MOVES = 12  # longer games have too many positions to solve


def is_self_play(env_id: str, kwargs: Mapping[str, Any]) -> bool:
    return env_id == GAME and not kwargs.get("opponent")


class Rules:
    def __init__(self, name: str) -> None:
        try:
            import pyspiel
        except ImportError as error:
            raise missing_extra("games", GAME) from error
        if not isinstance(name, str) or name.partition("(")[0] not in pyspiel.registered_names():
            raise WorldModelsError(
                f"OpenSpiel has no game {name!r}. Try tic_tac_toe, connect_four."
            )
        self.game = game = pyspiel.load_game(name)
        kind = game.get_type()
        kinds = pyspiel.GameType
        needs = {
            "two players": game.num_players() == 2,
            "turns": kind.dynamics == kinds.Dynamics.SEQUENTIAL,
            "no chance": kind.chance_mode == kinds.ChanceMode.DETERMINISTIC,
            "nothing hidden": kind.information == kinds.Information.PERFECT_INFORMATION,
            "a zero sum": kind.utility == kinds.Utility.ZERO_SUM,
            "an observation tensor": kind.provides_observation_tensor,
        }
        if missing := [need for need, met in needs.items() if not met]:
            raise WorldModelsError(f"{GAME} needs a game with {missing[0]}, which {name} is not.")
        self.choices = game.num_distinct_actions()
        self.shape = game.observation_tensor_shape()
        self._win = game.max_utility()
        self._solved: dict[tuple[str, int], float] = {}

    @staticmethod
    def of(task: Task) -> "Rules":
        if task.env_id != GAME:
            raise WorldModelsError(
                f"This needs the rules of a game of {GAME}, which {task.env_id} is not. "
                "MuZero needs no rules."
            )
        return _rules(task.env_kwargs.get("game", DEFAULT_GAME))

    def replay(self, history: np.ndarray) -> Any:
        """The state after some moves, which are padded with -1."""
        state = self.game.new_initial_state()
        for move in np.asarray(history)[np.asarray(history) >= 0].tolist():
            state.apply_action(move)
        return state

    def look(self, states: Sequence[Any]) -> dict[str, np.ndarray]:
        """Each state as its mover sees it. After the last move, the other player looks."""
        # An array takes lists of numbers several times as fast as NumPy does.
        boards = array("f")
        movers = []
        moves: list[int] = []
        counts = []
        for state in states:
            mover = state.current_player()
            if mover < 0:
                mover = 1 - state.full_history()[-1].player
            boards.fromlist(state.observation_tensor(mover))
            movers.append(mover)
            moves += (allowed := state.legal_actions())
            counts.append(len(allowed))
        legal = np.zeros((len(states), self.choices), np.int8)
        legal[np.arange(len(states)).repeat(counts), moves] = 1
        shaped = np.frombuffer(boards, np.float32).reshape(-1, *self.shape)
        return {
            "board": shaped,
            "to_play": np.array(movers, np.int8)[:, None],
            "action_mask": legal,
        }

    def after(self, state: Any, move: int) -> tuple[Any, float, int]:
        """A new state, the mover's reward, and -1 if the turn has passed or else 1."""
        if (mover := state.current_player()) < 0:
            return state, 0.0, 1
        following = state.child(move)
        if (player := following.current_player()) < 0:
            return following, following.returns()[mover] / self._win, -1
        return following, 0.0, 1 if player == mover else -1

    def worths(self, state: Any) -> dict[int, float]:
        """The outcome of each legal move for the mover, if both play perfectly from then on."""
        found = {}
        for move in state.legal_actions():
            following, reward, turn = self.after(state, move)
            key = str(following), following.current_player()
            if key not in self._solved:
                self._solved[key] = max(self.worths(following).values(), default=0.0)
            found[move] = reward + turn * self._solved[key]
        return found


_rules = cache(Rules)


class Game(gym.Env):
    """With no `opponent`, each step is a move of whoever is to play, and its reward is theirs.
    With one, the agent moves first on even seeds. An illegal move loses."""

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["ansi"], "render_fps": 1}  # type: ignore[misc]

    def __init__(
        self,
        game: str = DEFAULT_GAME,
        opponent: str = "",
        simulations: int = 100,
        render_mode: str | None = None,
    ) -> None:
        self.rules = _rules(game)
        self.render_mode = render_mode
        longest = self.rules.game.max_game_length()
        choices = self.rules.choices
        if opponent not in OPPONENTS or not isinstance(simulations, int) or simulations < 2:
            raise WorldModelsError(
                f"The opponent must be one of {OPPONENTS}, with at least 2 simulations."
            )
        if opponent == "perfect" and longest > PERFECT_MOVES:
            raise WorldModelsError(f'{game} is too large for perfect play. Try "rollouts".')
        self._opponent = opponent
        self._simulations = simulations
        self._longest = longest
        self.action_space = gym.spaces.Discrete(choices)
        largest = np.finfo(np.float32).max
        self.observation_space = gym.spaces.Dict(
            board=gym.spaces.Box(-largest, largest, tuple(self.rules.shape), np.float32),
            to_play=gym.spaces.MultiBinary(1),
            action_mask=gym.spaces.MultiBinary(choices),
            history=gym.spaces.Box(-1, choices - 1, (longest,), np.int32),
        )
        self.state = self.rules.game.new_initial_state()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = self.rules.game.new_initial_state()
        if self._opponent and (self.np_random.integers(2) if seed is None else seed % 2):
            self._answer(1 - self.state.current_player())
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        mover = self.state.current_player()
        if int(action) not in self.state.legal_actions():
            return self._observation(), -1.0, True, False, {"illegal": True}
        self.state, reward, _ = self.rules.after(self.state, int(action))
        if self._opponent:
            reward -= self._answer(mover)
        return self._observation(), reward, self.state.is_terminal(), False, {}

    def _answer(self, agent: int) -> float:
        """The opponent moves until it is the agent's turn. Returns what it has won."""
        reward = 0.0
        while self.state.current_player() == 1 - agent:
            self.state, reward, _ = self.rules.after(self.state, self._opponents_move())
        return reward

    def _opponents_move(self) -> int:
        moves = self.state.legal_actions()
        if self._opponent == "perfect":
            worths = self.rules.worths(self.state)
            moves = [move for move in moves if worths[move] == max(worths.values())]
        elif self._opponent == "rollouts":
            import pyspiel

            seed = int(self.np_random.integers(2**31))
            judge = pyspiel.RandomRolloutEvaluator(1, seed)
            bot = pyspiel.MCTSBot(
                self.rules.game, judge, 2**0.5, self._simulations, 1000, True, seed, False
            )
            return int(bot.step(self.state))
        return int(self.np_random.choice(moves))

    def _observation(self) -> dict[str, np.ndarray]:
        history = np.full(self._longest, -1, np.int32)
        moves = self.state.history()
        history[: len(moves)] = moves
        seen = {name: rows[0] for name, rows in self.rules.look([self.state]).items()}
        return seen | {"history": history}

    def render(self) -> Any:
        return str(self.state)
