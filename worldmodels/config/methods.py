"""The methods that `run.learner` can name. Their classes lie in higher layers, so they are given
as entry points, and are imported only when they are used."""

from typing import NamedTuple

DEFAULT_PRESET = "carracing"


class Method(NamedTuple):
    sections: tuple[str, ...]  # beside those that every method has
    preset: str  # for a new run folder that names no config
    player: str  # a stored agent at play
    learner: str = ""  # on the replay buffer; without one, it trains in the five stages
    value_range: str = ""  # the key that bounds the values that it can predict
    learns_dynamics: bool = False


METHODS = {
    "world_model": Method(
        ("vae_training", "rnn_training", "ac_training", "es_training", "finish", "plan", "play"),
        DEFAULT_PRESET,
        "worldmodels.agents.mind:Mind",
    ),
    "c51": Method(
        ("replay", "learning", "c51"),
        "cartpole-c51",
        "worldmodels.learners.c51.player:C51Player",
        "worldmodels.learners.c51.learner:C51Learner",
        value_range="c51.support",
    ),
    "muzero": Method(
        ("replay", "learning", "search", "muzero"),
        "cartpole-muzero",
        "worldmodels.learners.muzero.player:MuZeroPlayer",
        "worldmodels.learners.muzero.learner:MuZeroLearner",
        value_range="muzero.reach",
        learns_dynamics=True,
    ),
    "alphazero": Method(
        ("replay", "learning", "search"),
        "tictactoe-alphazero",
        "worldmodels.learners.alphazero.player:AlphaZeroPlayer",
        "worldmodels.learners.alphazero.learner:AlphaZeroLearner",
    ),
}
