"""Chooses the config of a run that is given only an environment or a recording."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from worldmodels.config.general import (
    DEFAULT_STEPS,
    DRAWN_STEPS,
    PIXEL_STEPS,
    Sight,
    general_settings,
)
from worldmodels.config.loading import load_config
from worldmodels.config.model_sections import VaeTraining
from worldmodels.config.roles import Shapes
from worldmodels.config.schema import Config, General
from worldmodels.envs import motion
from worldmodels.envs.readings import MOST_NUMBERS, Way
from worldmodels.envs.simulator import Simulator
from worldmodels.envs.survey import Part, Survey, survey
from worldmodels.errors import WorldModelsError
from worldmodels.progress import log
from worldmodels.store.recording import Recording, open_all
from worldmodels.task import Task, is_image
from worldmodels.views import latent_sizes

Observe = Literal["pixels", "vector"]
VISUAL = ("image", "planes")
RECORDED = ("crop_range", "action_repeat")
CLIPS = 128
CLIP_BYTES = 16 << 20


def config_for_env(
    env_id: str, overrides: Mapping[str, Any], observe: Observe | None, *, rather_draw: bool = False
) -> Config:
    """On its own observation, unless told what to `observe`, or to `rather_draw` if it can."""
    chosen = {"general.game_name": env_id, **overrides}
    # Single parts go on top of the guesses.
    own_ways = _only(chosen, "general.read.")
    general = _general({key: chosen[key] for key in chosen if key not in own_ways})
    found = survey(general)
    vector = len(general.state_shape) == 1
    if observe and "general.state_shape" in chosen and (observe == "vector") != vector:
        raise WorldModelsError(f"general.state_shape does not fit --observe {observe}.")
    guessed: dict[str, Any] = {}
    if own_ways and not general.read:
        guessed = {"general.read": _ways(found.parts, observe)}
    elif not (vector or general.render or general.read):
        pixels = observe == "pixels" or "general.state_shape" in chosen
        guessed = _observation(env_id, found, observe, pixels=pixels, rather_draw=rather_draw)
    chosen = guessed | chosen
    general = _general(chosen)
    task = _try(general, found)
    steps = load_config({"recording.steps": 1}, _only(chosen, "run.steps")).run.steps
    sight = Sight(general.state_shape, task.readings, chosen.get("vae_training.kind"))
    repeat = general.action_repeat
    if sight.has_images:
        seen, suitable = motion.watch(general)
        sight = _with_kind(sight, seen, chosen)
        if "general.action_repeat" not in chosen and suitable > 1:
            repeat = chosen["general.action_repeat"] = suitable
            log.info(f"Each action is repeated for {repeat} steps, since the picture glides.")
    usual = (DRAWN_STEPS if task.rendered else PIXEL_STEPS) if sight.is_learned else DEFAULT_STEPS
    continuous = task.action_space.continuous
    settings = general_settings(sight, steps or usual, repeat, played=True, continuous=continuous)
    if not steps and found.threshold is not None:
        settings["run.stop_at"] = found.threshold
    config = load_config(Config(), settings | chosen)
    if task.readings:
        latent_sizes(task.readings, config.vae_training.latent_space_dim)  # or it is refused
    return config


def config_for_recording(path: Path, overrides: Mapping[str, Any]) -> Config:
    with open_all([path], latent=False) as (file,):
        shape, views = file.input_shape, file.header.readings
        if views:
            images = (view.shape for view in views if view.read_as == "image")
            shape = max(images, default=General().state_shape)
        stated = {f"general.{key}": file.header.env.get(key) for key in RECORDED}
        sight = Sight(shape, views, overrides.get("vae_training.kind"))
        if sight.has_images and len(file):
            sight = _with_kind(sight, motion.Motion.of(_clips(file), views), overrides)
    settings = general_settings(sight, DEFAULT_STEPS // 2, played=False)
    settings["general.read"] = {view.name: view.read_as for view in views}
    settings |= {key: value for key, value in stated.items() if value}
    return load_config(Config(), settings | {"general.game_name": "", **overrides})


def _clips(file: Recording) -> Iterator[np.ndarray]:
    """A few steps from all over it."""
    count = max(min(CLIPS, CLIP_BYTES // (3 * file.header.state_bytes)), 1)
    for row in np.linspace(0, file.transitions - 1, count).astype(int).tolist():
        yield file.as_inputs(file.states(row, min(row + 3, file.transitions)))


def _with_kind(sight: Sight, seen: motion.Motion, chosen: Mapping[str, Any]) -> Sight:
    """A user who has shaped V in any way gets the kind that those keys are for."""
    if any(f"vae_training.{key}" in chosen for key in VaeTraining.keys_with(Shapes)):
        return sight
    if seen.has_still_background:
        log.info("V will follow what moves over the still background.")
        return sight._replace(kind="sprites")
    log.info("V will learn the whole scene, since much of it changes.")
    return sight._replace(kind="scene")


def file_name(env_id: str) -> str:
    return re.sub(r"\W+", "-", env_id).strip("-").lower()


def _only(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key.startswith(prefix)}


def _general(chosen: Mapping[str, Any]) -> General:
    return load_config(Config(), _only(chosen, "general.")).general


def _ways(parts: list[Part], observe: Observe | None) -> dict[str, Way]:
    """The guesses, kept to what is to be observed."""
    visual = {part.name for part in parts if part.way in VISUAL}
    others = {part.name for part in parts if part.size} - visual
    ways = {part.name: part.way for part in parts}
    if observe == "vector":
        return ways | dict.fromkeys(visual, "ignore" if others else "numbers")
    return ways | dict.fromkeys(others if observe == "pixels" and visual else (), "ignore")


def _observation(
    env_id: str, found: Survey, observe: Observe | None, *, pixels: bool, rather_draw: bool
) -> dict[str, Any]:
    """The keys that say what V sees. One vector or one image needs no `general.read`."""
    grids = any(part.way in VISUAL or is_image(part.shape) for part in found.parts)
    if not grids and (pixels or (rather_draw and found.draws and not observe)):
        return {}
    if observe == "pixels" and found.draws and not any(p.way in VISUAL for p in found.parts):
        return {"general.render": True}
    ways = _ways(found.parts, observe)
    seen = [part for part in found.parts if ways[part.name] != "ignore"]
    if not seen:
        raise WorldModelsError(
            f"{env_id} shows {', '.join(part.text for part in found.parts) or 'nothing'}, which is "
            "not an array of numbers. Wrap the environment to give one, or use --observe pixels."
        )
    if set(ways.values()) == {"numbers"} and not pixels:
        if (size := sum(part.size for part in seen)) > MOST_NUMBERS:
            raise WorldModelsError(
                f"{env_id} shows {size:,} numbers, and a vector can have {MOST_NUMBERS:,}. Choose "
                "a part with general.observation_key, or use --observe pixels."
            )
        return {"general.state_shape": [size]}
    if list(ways.values()) == ["image"] and is_image(seen[0].shape):
        return {}
    return {"general.read": ways}


def _try(general: General, found: Survey) -> Task:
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
    if task.readings:
        log.info(f"{general.game_name}: {task.action_space}, and an observation of")
        _list_parts(task, found.parts)
    elif len(task.state_shape) == 1:
        log.info(f"{general.game_name}: {task.state_shape[0]} numbers, {task.action_space}")
        if any(part.way == "categories" for part in found.parts):
            log.warning("Categories are read as quantities, since general.state_shape is a vector.")
    else:
        source = "its drawing" if task.rendered else "its image"
        log.info(f"{general.game_name}: {source} as {list(task.state_shape)}, {task.action_space}")
    return task


def _list_parts(task: Task, parts: list[Part]) -> None:
    seen = {view.name: view for view in task.readings}
    for part in parts:
        reason = "" if part.size else ", since it is not an array of numbers"
        log.info(f"  {part.name}: {seen.get(part.name, f'left out{reason}')}")
    log.info("To read a part in another way, use --set general.read.NAME=WAY.")
