"""The general method's settings. They depend on spaces and on the budget, never on a name."""

from collections.abc import Sequence
from typing import Any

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


def general_settings(
    state_shape: tuple[int, ...],
    readings: Sequence[Reading],
    steps: int,
    vision_kind: str | None,
    *,
    played: bool,
) -> dict[str, Any]:
    """For a budget of `steps` to be `played`, or else as long a training on a recording.
    `vision_kind` is the user's choice of V, if there is one."""
    each = min(max(steps // ROUNDS, ROUND_STEPS[0]), ROUND_STEPS[1])
    work = max(each, LEAST_WORK)
    sections: dict[str, dict[str, Any]] = {
        "general": {"state_shape": list(state_shape), "generating_agent": "varied"},
        "vae_training": _vision(state_shape, readings, vision_kind),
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
    return {f"{name}.{key}": x for name, keys in sections.items() for key, x in keys.items()}


def _vision(
    state_shape: tuple[int, ...], readings: Sequence[Reading], kind: str | None
) -> dict[str, Any]:
    trained = {"epochs": [4, 0], "steps_per_epoch": 400}
    if readings:
        size = sum(reading.exact_size or LEARNED_LATENTS for reading in readings)
        exact = all(reading.exact_size for reading in readings)
        return {"latent_space_dim": size} | ({"epochs": 0} if exact else trained)
    if len(state_shape) == 3:
        return {"latent_space_dim": LEARNED_LATENTS} | trained
    whole = {"kind": "numbers", "epochs": 0}
    return {"latent_space_dim": state_shape[0]} | (whole if kind in (None, "numbers") else trained)
