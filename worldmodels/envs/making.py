"""Makes the Gymnasium environment that a config names."""

import importlib
import os
import re
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym

from worldmodels.config.schema import General
from worldmodels.envs.doom import Doom
from worldmodels.envs.observation import CAR_RACING
from worldmodels.errors import WorldModelsError, missing_extra

DEFAULT_STEP_LIMIT = 10_000
DOOM = "Vizdoom"
_MAYBE_ATARI = re.compile(r"ALE/.*|[A-Z][-\w]+-v[04]")


def make_env(general: General, *, fast: bool = False, render: bool = False) -> gym.Env:
    """The environment, always with a step limit. CarRacing and Doom have a `fast` path."""
    name, kwargs = general.game_name, dict[str, Any](general.env_kwargs)
    if not name:
        raise WorldModelsError("This needs a simulator: set general.game_name.")
    if render:
        kwargs["render_mode"] = "rgb_array"
        if is_headless():
            os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    try:
        found = _find(name)
        if isinstance(found, gym.envs.registration.EnvSpec):
            if (
                fast
                and name == CAR_RACING
                and not (render or general.views)
                and len(general.state_shape) == 3
            ):
                found = replace(found, entry_point=_fast_car_racing, disable_env_checker=True)
                # Drawing at the final size saves a resize, but a crop counts in stock pixels.
                direct = general.state_shape[:2] == (64, 64) and not general.crop_range
                kwargs["side"] = 64 if direct else 96
            # -1 leaves the limit to the one wrapper below.
            env = gym.make(found, max_episode_steps=-1, **_without_limit(kwargs))
            own_limit = kwargs.get("max_episode_steps") or found.max_episode_steps
        else:
            env = found(**kwargs)
            if not isinstance(env, gym.Env):
                raise TypeError(f"it returned {type(env).__name__}, not a gymnasium.Env")
            own_limit = env.spec.max_episode_steps if env.spec else None
    except WorldModelsError:
        raise
    except Exception as error:
        raise WorldModelsError(
            f"Cannot make the environment {name!r}: {type(error).__name__}: {error}"
        ) from error
    limit = general.max_episode_steps or own_limit or DEFAULT_STEP_LIMIT
    if name.startswith(DOOM):
        whole_decisions = limit % general.action_repeat == 0
        env = Doom(env, general.action_repeat if fast and whole_decisions else 1)
        limit //= env.repeat
    return gym.wrappers.TimeLimit(env, limit)


def is_headless() -> bool:
    """There, SDL prints complaints of its own while it looks for a display."""
    names = "DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"
    return sys.platform == "linux" and not any(map(os.environ.get, names))


def registration(name: str) -> Any:
    """What this process has registered under a name, for `register` in a worker."""
    return gym.registry.get(name)


def register(spec: Any) -> None:
    if spec is not None:
        # Left until the environment is made, its package would warn that the name is taken.
        with suppress(WorldModelsError, gym.error.Error):
            _find(spec.id)
        gym.registry[spec.id] = spec


def _without_limit(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in kwargs.items() if key != "max_episode_steps"}


def _fast_car_racing(**kwargs: Any) -> gym.Env:
    from worldmodels.envs.fast_car_racing import FastCarRacing

    return FastCarRacing(**kwargs)


def _find(name: str) -> Any:
    """A registered spec, or the callable that "module:factory" names."""
    module_name, _, name = name.rpartition(":")
    if module_name:
        if (here := str(Path.cwd())) not in sys.path:
            sys.path.append(here)
        module = importlib.import_module(module_name)
        if callable(factory := getattr(module, name, None)):
            return factory
    if name not in gym.registry:
        (_register_doom if name.startswith(DOOM) else _register_atari)(name)
    return gym.spec(name)


def _register_doom(name: str) -> None:
    try:
        importlib.import_module("vizdoom.gymnasium_wrapper")
    except ImportError as error:
        raise missing_extra("doom", name) from error


def _register_atari(name: str) -> None:
    """Atari games appear once ale_py is imported."""
    try:
        ale_py = importlib.import_module("ale_py")
    except ImportError as error:
        known = {spec.name for spec in gym.registry.values()}
        if _MAYBE_ATARI.fullmatch(name) and name.rpartition("-")[0] not in known:
            raise WorldModelsError(
                f"{name} is not registered. If it is an Atari game, install the atari extra: "
                'pip install ".[atari]" in the project\'s folder.'
            ) from error
    else:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
