"""Chooses the config of a run that is given only an environment or a recording."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from worldmodels.config.general import DEFAULT_STEPS, general_settings
from worldmodels.config.loading import load_config
from worldmodels.config.schema import Config, General
from worldmodels.envs.simulator import Simulator
from worldmodels.envs.survey import Part, Survey, survey
from worldmodels.errors import WorldModelsError
from worldmodels.progress import log
from worldmodels.store.recording import open_all

Observe = Literal["pixels", "vector"]
SMALL = 512  # numbers: so few are a table or a grid, whatever their shape
MAX_VECTOR = 16384


def config_for_env(
    env_id: str, overrides: Mapping[str, Any], observe: Observe | None, *, rather_draw: bool = False
) -> Config:
    """On its own observation, unless told what to `observe`, or to `rather_draw` if it can."""
    chosen = {"general.game_name": env_id, **overrides}
    general = _general(chosen)
    found = survey(general)
    if "general.state_shape" in chosen:
        if observe and (observe == "vector") != (len(general.state_shape) == 1):
            raise WorldModelsError(f"general.state_shape does not fit --observe {observe}.")
    else:
        images = any(part.image and (rather_draw or _is_picture(part)) for part in found.parts)
        pixels = images or general.render or (rather_draw and found.draws)
        if observe == "vector" or (observe is None and not pixels):
            chosen["general.state_shape"] = [_vector_size(env_id, found)]
        general = _general(chosen)
    _try(general, found)
    steps = load_config({"recording.steps": 1}, _only(chosen, "run.steps")).run.steps
    kind = chosen.get("vae_training.kind")
    settings = general_settings(general.state_shape, steps or DEFAULT_STEPS, kind, played=True)
    if not steps and found.threshold is not None:
        settings["run.stop_at"] = found.threshold
    return load_config(Config(), settings | chosen)


def config_for_recording(path: Path, overrides: Mapping[str, Any]) -> Config:
    kind = overrides.get("vae_training.kind")
    with open_all([path], latent=False) as (file,):
        settings = general_settings(file.input_shape, DEFAULT_STEPS // 2, kind, played=False)
    return load_config(Config(), settings | {"general.game_name": "", **overrides})


def file_name(env_id: str) -> str:
    return re.sub(r"\W+", "-", env_id).strip("-").lower()


def _only(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key.startswith(prefix)}


def _general(chosen: Mapping[str, Any]) -> General:
    return load_config(Config(), _only(chosen, "general.")).general


def _is_picture(part: Part) -> bool:
    """With no bounds there is no black or white, and reading it as one would clip it."""
    return part.size > SMALL and part.bounded


def _vector_size(env_id: str, found: Survey) -> int:
    for part in found.parts:
        if not part.size:
            raise WorldModelsError(
                f"{env_id} shows {part.text}, which is not an array of numbers. Choose a part "
                "that is with general.observation_key, or wrap the environment to give one."
            )
    size = sum(part.size for part in found.parts)
    if not 0 < size <= MAX_VECTOR:
        raise WorldModelsError(
            f"{env_id} shows {size:,} numbers, and a vector can have 1 to {MAX_VECTOR:,}. Choose "
            "a part with general.observation_key, or use --observe pixels."
        )
    return size


def _try(general: General, found: Survey) -> None:
    """Refuse what the method cannot learn, and say how the observation will be read."""
    with Simulator(general) as simulator:
        task = simulator.task
        simulator.reset(0)
        if simulator.turn():
            raise WorldModelsError(
                f"{general.game_name} has turns or illegal actions, which a world model does not "
                "know of. `wm train-alphazero`, `wm train-muzero` and `wm train-c51` do."
            )
    if not np.isfinite(task.action_space.bounds).all():
        log.warning(
            "Actions with no bounds are explored at a size of about 1. If useful ones are far "
            "larger or smaller, give the action space its bounds."
        )
    if len(task.state_shape) == 1:
        log.info(f"{general.game_name}: {task.state_shape[0]} numbers, {task.action_space}")
        for part in found.parts:
            if part.category:
                log.warning(
                    f"{part.text} is read as a quantity, which categories are not. If they have "
                    "no order, wrap the environment in gymnasium.wrappers.FlattenObservation."
                )
        return
    source = "its drawing" if task.rendered else "its image"
    log.info(f"{general.game_name}: {source} as {list(task.state_shape)}, {task.action_space}")
    unseen = [part.name for part in found.parts if part.name != task.observation_key]
    if unseen and not task.rendered:
        log.warning(f"V sees one image, so it leaves out the observation's {', '.join(unseen)}.")
