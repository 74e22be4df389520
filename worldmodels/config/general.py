"""The general method's settings. They depend on spaces, on the budget and on how pictures move,
never on a name."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from worldmodels.views import Reading

DEFAULT_STEPS = 100_000
ROUNDS = 48
FIRST_STEPS = 7000
ROUND_STEPS = (250, 2000)  # the least and the most
# For each step that is played. Updates, not steps, are what takes the time.
MEMORY_UPDATES = 0.13
CONTROL_UPDATES = 0.14
GENERATIONS = 0.008
LEAST_WORK = 800  # a round of fewer steps still trains as if it had so many
LEARNED_LATENTS = 32  # for each view that V compresses

# Where V has to learn what it sees. A drawing is slow to make, so it gets fewer steps.
PIXEL_STEPS = 400_000
DRAWN_STEPS = 50_000
PIXEL_ROUNDS = 40
PIXEL_FIRST_DECISIONS = 6000
PIXEL_ROUND_STEPS = 10_000  # the most
# For each decision. A round of few trains as if it had twice as many, up to `PIXEL_LEAST_WORK`.
PIXEL_MEMORY_UPDATES = 0.02
PIXEL_CONTROL_UPDATES = 0.25
PIXEL_LEAST_WORK = 6000
PIXEL_LAST_UPDATES = 20_000  # of the last round, unless all the others together have fewer
SPRITE_LATENTS = 30

Sections = dict[str, dict[str, Any]]


class Sight(NamedTuple):
    """What V is to see."""

    state_shape: tuple[int, ...]
    readings: Sequence[Reading]
    kind: str | None  # of V for its images, or the user's choice

    @property
    def has_images(self) -> bool:
        if self.readings:
            return any(view.read_as == "image" for view in self.readings)
        return len(self.state_shape) == 3

    @property
    def is_learned(self) -> bool:
        """Some of it is a grid that V must compress."""
        return self.has_images or not all(view.exact_size for view in self.readings)


def general_settings(
    sight: Sight, steps: int, repeat: int = 1, *, played: bool, continuous: bool = False
) -> dict[str, Any]:
    """For a budget of `steps` to be `played`, or else as long a training on a recording."""
    sections = _for_vectors(sight, steps, played=played)
    if sight.is_learned:
        sections["rnn_training"]["kind"] = "motion_lstm"
    if sight.is_learned and played:
        for name, keys in _for_pixels(sight, steps, repeat, continuous=continuous).items():
            sections[name] |= keys
    return {f"{name}.{key}": x for name, keys in sections.items() for key, x in keys.items()}


def _for_vectors(sight: Sight, steps: int, *, played: bool) -> Sections:
    each = min(max(steps // ROUNDS, ROUND_STEPS[0]), ROUND_STEPS[1])
    work = max(each, LEAST_WORK)
    sections: Sections = {
        "general": {"state_shape": list(sight.state_shape), "generating_agent": "varied"},
        "vae_training": _vision(sight),
        "rnn_training": {
            "kind": "change_lstm",
            "input_layers": [128, 128],
            "hidden_units": 32,
            "n_gaussians": 1,
            "carry_on": True,
            "epochs": [max(round(600 / (MEMORY_UPDATES * work)), 1), 1],
            "steps_per_epoch": round(MEMORY_UPDATES * work),
            "sequence_len": 16,
            "learning_rate": 3e-3,
            "reward_weight": 1.0,
            "termination_weight": 5.0,
            "temperature": 1.44,
        },
        "ac_training": {"updates": round(CONTROL_UPDATES * work)},
        "es_training": {
            "kind": "mlp",
            "hidden_layers": [128, 128],
            "epochs": round(GENERATIONS * work),
            "n_episodes": 32,
            "horizon": 32,
            "sigma": 0.06,
            "l2_decay": 0.0,
            "components": 16,
            "average": 0.3,
            "validation_episodes": 10,
        },
        "run": {"rounds": max(steps // each, 1), "eval_episodes": 10},
    }
    if played:
        first = max(min(FIRST_STEPS, steps // 4), 1)
        sections["recording"] = {"steps": [first, each], "noise": [1.0, 1.0], "hold": 32}
        sections["run"] |= {"rounds": 0, "steps": steps}
    else:
        # A file's last episodes need not be its best.
        sections["rnn_training"]["recent"] = sections["ac_training"]["recency"] = 0.0
    return sections


def _for_pixels(sight: Sight, steps: int, repeat: int, *, continuous: bool) -> Sections:
    """What differs where C learns from real steps."""
    each = min(max(steps // PIXEL_ROUNDS, ROUND_STEPS[0]), PIXEL_ROUND_STEPS)
    decisions = max(each // repeat, 2)
    work = max(decisions, min(PIXEL_LEAST_WORK, 2 * decisions))
    first = max(min(PIXEL_FIRST_DECISIONS * repeat, steps // 4), 1)
    updates = round(PIXEL_CONTROL_UPDATES * work)
    afresh = min(round(PIXEL_LAST_UPDATES / updates), max(steps // each, 1))
    # A moving camera sees new things once the agent gets somewhere.
    again = {"epochs": [2, 0, 0, 2, 0, 0, 0, 2, 0, 0, 0, 0, 0, 2, 0]}
    return {
        "vae_training": again if sight.kind == "scene" else {},
        "recording": {"steps": [first, each], "side_by_side": 4, "hold": 4, "stall_factor": 3.0},
        "rnn_training": {
            "epochs": [3, 1],
            "steps_per_epoch": max(round(PIXEL_MEMORY_UPDATES * work), 50),
            "temperature": 1.0,
        },
        "ac_training": {
            "world": "real",
            "updates": updates,
            # Continuous agents vary too much from round to round for the last to be favoured.
            "afresh": 0 if continuous else afresh,
            "recency": 0.3,
            "discount": 0.975,
            "trace": 0.75,
            "entropy_gap": [0.6, 1.8],
            "critic_learning_rate": 1e-3,
        },
        "es_training": {"epochs": 24, "horizon": 16, "validation_episodes": 24},
    }


def _vision(sight: Sight) -> dict[str, Any]:
    own: dict[str | None, dict[str, Any]] = {
        "sprites": {"epochs": [2, 0], "batch_size": 16, "learning_rate": 1e-2},
        "scene": {"epochs": [10, 0], "channels": 24, "batch_size": 64, "learning_rate": 1.5e-3},
    }
    trained = {"epochs": [4, 0], "steps_per_epoch": 400}
    if sight.kind in own:
        trained |= own[sight.kind] | {"kind": sight.kind}
    latents = SPRITE_LATENTS if sight.kind == "sprites" else LEARNED_LATENTS
    if sight.readings:
        size = sum(view.exact_size or latents for view in sight.readings)
        return {"latent_space_dim": size} | (trained if sight.is_learned else {"epochs": 0})
    if sight.has_images:
        return {"latent_space_dim": latents} | trained
    whole = {"kind": "numbers", "epochs": 0} if sight.kind in (None, "numbers") else trained
    return {"latent_space_dim": sight.state_shape[0]} | whole
