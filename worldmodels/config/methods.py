"""The methods that `run.learner` can name. Their classes lie in higher layers, so they are given
as entry points, and are imported only when they are used."""

from typing import NamedTuple

DEFAULT_PRESET = "carracing"
WORLD_MODEL_PLAYER = "worldmodels.agents.networks:AgentNetworks"


class Method(NamedTuple):
    sections: tuple[str, ...]  # beside those that every method has
    unread: tuple[str, ...]  # keys of its sections that it does not read
    player: str = WORLD_MODEL_PLAYER  # a stored agent at play
    algorithm: str = ""  # on the replay buffer; a world model has none
    preset: str = DEFAULT_PRESET  # for a new run folder that names no config
    value_range: str = ""  # the key that bounds the values that it can predict
    learns_dynamics: bool = False

    @property
    def is_world_model(self) -> bool:
        return not self.algorithm


_WORLD_MODEL = ("vae_training", "rnn_training", "es_training", "finish", "plan", "control", "play")
_ROUNDS = ("run.rounds", "run.steps", "run.stop_at")
_BY_STEPS = ("recording.steps", "recording.side_by_side", "recording.stall_factor")
_SEARCH = (
    *("epochs", "popsize", "n_episodes", "sigma", "l2_decay", "components", "average", "ckpt_path"),
    *("world", "action_map", "plans", "carry_over", "skip_stalled"),
    *("tail", "hard_starts", "action_noise"),
)

METHODS = {
    "general": Method((*_WORLD_MODEL, "ac_training"), tuple(f"es_training.{x}" for x in _SEARCH)),
    "paper": Method(_WORLD_MODEL, ("run.stop_at", "es_training.validation_share")),
    "c51": Method(
        ("replay", "learning", "c51"),
        _ROUNDS + _BY_STEPS,
        "worldmodels.learners.c51.player:C51Player",
        "worldmodels.learners.c51.algorithm:C51Algorithm",
        "cartpole-c51",
        value_range="c51.support",
    ),
    "muzero": Method(
        ("replay", "learning", "search", "muzero"),
        _ROUNDS + _BY_STEPS,
        "worldmodels.learners.muzero.player:MuZeroPlayer",
        "worldmodels.learners.muzero.algorithm:MuZeroAlgorithm",
        "cartpole-muzero",
        value_range="muzero.reach",
        learns_dynamics=True,
    ),
    "alphazero": Method(
        ("replay", "learning", "search"),
        _ROUNDS + _BY_STEPS,
        "worldmodels.learners.alphazero.player:AlphaZeroPlayer",
        "worldmodels.learners.alphazero.algorithm:AlphaZeroAlgorithm",
        "tictactoe-alphazero",
    ),
}
