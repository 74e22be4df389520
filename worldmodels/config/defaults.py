"""The defaults that follow from other settings. They depend on the budget and on what V sees,
never on an environment's name."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from worldmodels.config.kinds import PROJECTED_KINDS, implied_kind

if TYPE_CHECKING:
    from worldmodels.config.schema import Config

STEPS = 100_000
ROUNDS = 48
FIRST_STEPS = 7000
ROUND_STEPS = (250, 2000)  # the least and the most
# For each step that is played. Updates, not steps, are what takes the time.
MEMORY_UPDATES = 0.13
CONTROL_UPDATES = 0.14
FIRST_MEMORY_UPDATES = 600
LEAST_WORK = 800  # a round of fewer steps still trains as if it had so many
RECORDING_STEPS = 50_000  # a recording with no simulator trains as long as this budget would

# Where V has to learn what it sees. A drawing is slow to make, so it gets fewer steps.
PIXEL_STEPS = 400_000
DRAWN_STEPS = 50_000
PIXEL_FIRST_DECISIONS = 2500
PIXEL_ROUND_STEPS = 10_000  # the most
# In the whole run, for so many decisions. They grow as the root of the budget.
PIXEL_UPDATES = 24_000
PIXEL_DECISIONS = 100_000
ROUND_UPDATES = 580  # the most
LEARNED_LATENTS = 32  # for each view that V compresses
FEATURE_LATENTS = 128
VAE_STEPS = 1600

Values = dict[str, Any]  # by `section.key`

ENSEMBLE: Values = {
    "rnn_training.kind": "ensemble",
    "rnn_training.hidden_units": 4,
    "rnn_training.input_layers": [],  # from the data
    "rnn_training.batch_size": 16,
    "rnn_training.learning_rate": 4e-3,
    "rnn_training.validation_fraction": 0.2,
}
LOG_EPOCHS = 20  # at most: the held-out loss stops it
LOG_CONTROL_UPDATES = 1500
# Where the defaults depend on M's kind.
FOLLOW_MEMORY_KIND = (
    "rnn_training.",
    "ac_training.updates",
    "ac_training.entropy_gap",
    "run.rounds",
)


def derived_defaults(config: "Config", kept: Mapping[str, Any]) -> Values:
    """`kept` are the values of a run that has begun."""
    vision = _vision_kind(config, kept)
    controller = implied_kind("controller", config.es_training.sizes())
    values: Values = {"vae_training.kind": vision, "es_training.kind": controller}
    if config.run.learner != "general":
        return values

    general = config.general
    from_pixels = vision != "numbers" and len(general.state_shape) == 3
    if not general.game_name:
        usual_steps = RECORDING_STEPS
    elif from_pixels:
        usual_steps = DRAWN_STEPS if general.render else PIXEL_STEPS
    else:
        usual_steps = STEPS
    steps = config.run.steps or usual_steps

    values |= _for_vision(vision, general.state_shape) | _for_vectors(steps)
    if from_pixels and vision != "features":
        values["rnn_training.kind"] = "motion_lstm"
    is_ensemble = _is_ensemble(config, vision, kept)
    if is_ensemble:
        values |= ENSEMBLE
    if not general.game_name:
        # A file's last episodes need not be its best.
        values["rnn_training.recent"] = 0.0
        values |= {"recording.steps": None, "run.rounds": steps // _round_steps(steps)}
        return values | _for_logs(config) if is_ensemble else values
    if from_pixels:
        values |= _for_pixels(steps, general.action_repeat, vision)
    stated = config.recording.model_fields_set
    if "episodes" in stated and "steps" not in stated:
        return values | {"recording.steps": None}
    return values | {"run.rounds": 0, "run.steps": steps}


def latents_for(vision: str) -> int:
    """The size of z for one view that this kind of V compresses."""
    return FEATURE_LATENTS if vision == "features" else LEARNED_LATENTS


def _vision_kind(config: "Config", kept: Mapping[str, Any]) -> str:
    """The general method keeps numbers as they are, unless it is told how to train V."""
    settings = config.vae_training
    if settings.kind:
        return settings.kind
    general = config.general
    is_vector = len(general.state_shape) == 1
    has_grids = bool({"image", "planes"} & set(general.read.values()))
    only_numbers = is_vector or (general.read and not has_grids)
    trains_v = "epochs" in settings.model_fields_set and any(settings.epochs)
    if config.run.learner == "general" and only_numbers and not trains_v:
        return "numbers"
    implied = implied_kind("vae", settings.sizes() | {"state_shape": general.state_shape})
    is_online = config.run.learner == "general" and general.game_name
    # A run that has begun with a VAE keeps its epochs, and so its kind, even given a simulator.
    has_epochs = "epochs" in settings.model_fields_set or "vae_training.epochs" in kept
    is_plain = implied == "conv" and settings.decoder == "light" and not has_epochs
    memory = config.rnn_training
    may_train_together = is_online and memory.carry_on and not memory.is_ensemble
    return "features" if may_train_together and general.sees_image and is_plain else implied


def _is_ensemble(config: "Config", vision: str, kept: Mapping[str, Any]) -> bool:
    settings = config.rnn_training
    is_named = "kind" in settings.model_fields_set or "rnn_training.kind" in kept
    if is_named and settings.kind:
        return settings.is_ensemble
    return (
        vision in ("numbers", *PROJECTED_KINDS)
        and settings.carry_on
        and not config.general.game_name
    )


def _for_logs(config: "Config") -> Values:
    """M is trained to the end, and then C. Nothing changes that would call for more rounds."""
    rounds = config.run.rounds if "rounds" in config.run.model_fields_set else 1
    return {
        "run.rounds": 1,
        "rnn_training.epochs": [LOG_EPOCHS, 0],
        "rnn_training.steps_per_epoch": None,
        "rnn_training.sequence_len": 0,
        "ac_training.updates": LOG_CONTROL_UPDATES // max(rounds, 1),
        "ac_training.entropy_gap": [1.0, 1.0],
    }


def _for_vision(kind: str, state_shape: tuple[int, ...]) -> Values:
    size = state_shape[0] if len(state_shape) == 1 else latents_for(kind)
    values: Values = {"latent_space_dim": size, "epochs": [4, 0], "steps_per_epoch": 400}
    if kind == "numbers":
        values |= {"epochs": 0, "steps_per_epoch": None}
    elif kind == "features":
        values |= {"epochs": [1, 0], "steps_per_epoch": 20, "channels": 32, "learning_rate": 5e-4}
    elif kind in PROJECTED_KINDS:
        values |= {"steps_per_epoch": 250, "learning_rate": 3e-3}
    return {f"vae_training.{key}": value for key, value in values.items()}


def _round_steps(steps: int) -> int:
    least, most = ROUND_STEPS
    return min(max(steps // ROUNDS, least), most)


def _for_vectors(steps: int) -> Values:
    round_steps = _round_steps(steps)
    work = max(round_steps, LEAST_WORK)
    first_epochs = max(round(FIRST_MEMORY_UPDATES / (MEMORY_UPDATES * work)), 1)
    return {
        "general.generating_agent": "varied",
        "recording.steps": [max(min(FIRST_STEPS, steps // 4), 1), round_steps],
        "recording.noise": [1.0, 1.0],
        "recording.hold": 32,
        "rnn_training.epochs": [first_epochs, 1],
        "rnn_training.steps_per_epoch": round(MEMORY_UPDATES * work),
        "ac_training.updates": round(CONTROL_UPDATES * work),
        "run.eval_episodes": 10,
    }


def _for_pixels(steps: int, repeat: int, vision: str) -> Values:
    """What differs where z is learned."""
    round_steps = min(max(steps // ROUNDS, ROUND_STEPS[0]), PIXEL_ROUND_STEPS)
    first_steps = max(min(PIXEL_FIRST_DECISIONS * repeat, steps // 4), 1)
    decisions = steps / repeat
    updates = min(PIXEL_UPDATES * (decisions / PIXEL_DECISIONS) ** 0.5, decisions / 2)
    values: Values = {
        "recording.steps": [first_steps, round_steps],
        "recording.side_by_side": 4,
        "recording.hold": 4,
        "recording.stall_factor": 3.0,
        "rnn_training.epochs": [3, 1],
        "rnn_training.steps_per_epoch": 100,
        "rnn_training.temperature": 1.0,
        "ac_training.updates": min(max(round(updates * round_steps / steps), 1), ROUND_UPDATES),
        "ac_training.horizon": 0,  # a dream of a VAE's z is too rough to value one action
        "ac_training.recency": 0.3,
        "ac_training.discount": 0.975,
        "ac_training.entropy_gap": [0.6, 1.8],
        "ac_training.critic_learning_rate": 1e-3,
        "es_training.horizon": 16,
        "es_training.validation_episodes": 24,
    }
    if vision == "features":
        values |= {
            "rnn_training.input_layers": [256],
            "rnn_training.learning_rate": 5e-4,
            "rnn_training.termination_weight": 1.0,
            "rnn_training.temperature": 0.0,
            "ac_training.dreams": 64,
            "ac_training.horizon": 2,
            "ac_training.look_ahead": 1,
            "ac_training.discount": 0.99,
            "ac_training.learning_rate": 5e-4,
            "ac_training.critic_layers": [256, 256],
            "ac_training.critic_learning_rate": 5e-4,
        }
    return values
