"""Refuses a key that the user has set, and that would do nothing."""

from collections.abc import Mapping
from typing import Any

from worldmodels.config.kinds import FROZEN_KINDS
from worldmodels.config.schema import Config
from worldmodels.errors import WorldModelsError

# Keys that earlier releases had, each with its upgrade step.
RETIRED = {
    "ac_training.world": 'Leave it out, and in place of "real" set ac_training.horizon = 0',
    "ac_training.afresh": "Leave it out: the last round trains on as the others do",
    "ac_training.critic": "Leave it out: there is always a critic",
}
RETIRED_PRESETS = {
    "boxing": "Use `wm run ALE/Boxing-v5`",
    "carracing-c51": "Use carracing, or set c51.world_model in a config of your own",
    "carracing-paper": "Use carracing, or the file of the paper's sizes in docs/method.md",
    "sokoban": "For its dream, use -c benchmarks/sokoban_dream.toml",
}


def refuse_retired(stated: Mapping[str, Any], kept: Mapping[str, Any]) -> None:
    """A kind of V that is no longer trained serves only the run that has `kept` it."""
    kind = stated.get("vae_training.kind")
    if kind in FROZEN_KINDS and kind != kept.get("vae_training.kind"):
        raise WorldModelsError(
            f"vae_training.kind = {kind!r} is no longer trained, so only a run that has such a V "
            'can name it. Leave it out with V\'s other keys, to get "features", or "conv" on logs. '
            "`wm init` writes a new config."
        )
    for key, step in RETIRED.items():
        if key in stated:
            raise WorldModelsError(f"There is no longer a setting {key}. {step}.")


def moved_keys(config: Config, keys: frozenset[str], kept: Mapping[str, Any]) -> frozenset[str]:
    """Those of the `keys` whose value is neither the usual one nor the one that is `kept`."""
    values = config.flat()
    defaults = {
        f"{name}.{key}": value
        for name, section in Config.model_fields.items()
        for key, value in section.default.model_dump(mode="json").items()
    }
    return frozenset(
        key for key in keys if values[key] not in (defaults[key], kept.get(key, defaults[key]))
    )


def refuse_ignored(config: Config) -> None:
    for key, reason in config.ignored().items():
        if key in config.chosen:
            raise WorldModelsError(f"{key} has no effect, since {reason}. Leave it out.")


def refuse_unread(config: Config) -> None:
    if not (unread := config.chosen & config.unread()):
        return
    key = min(unread)
    learner = config.run.learner
    name = "--steps or run.steps" if key == "run.steps" else key
    remedy = "Leave it out"
    if learner == "general" and key.startswith("es_training."):
        remedy += ', or put extends = "paper" first in the config for the paper\'s method'
    elif learner == "paper" and key.startswith(("ac_training.", "es_training.", "run.")):
        remedy += ', or set run.learner = "general"'
    raise WorldModelsError(f"The method {learner} does not use {name}. {remedy}.")
