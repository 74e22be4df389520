"""An environment as the pipeline sees it: states in, one decision for several steps."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Self

import gymnasium as gym
import numpy as np

from worldmodels.config.schema import General
from worldmodels.envs.adapter import Adapter
from worldmodels.envs.making import make_env
from worldmodels.envs.observation import SPACE_TEXT_LIMIT, Preprocessor, pick
from worldmodels.episode import Ending
from worldmodels.errors import WorldModelsError
from worldmodels.task import ActionSpace, Task, is_image
from worldmodels.views import View


class Simulator:
    def __init__(self, general: General, *, fast: bool = False, watched: bool = False) -> None:
        """If it is `watched`, its pictures are the environment's own drawing where it has one."""
        self.env = make_env(general, fast=fast, render=general.render)
        try:
            self.task = _describe(general, self.env)
        except BaseException:
            self.env.close()
            raise
        if self.task.rendered and self.env.render_mode != "rgb_array":
            self.env.close()
            self.env = make_env(general, render=True)
        elif watched and self.env.render_mode != "rgb_array" and _can_draw(self.env):
            with suppress(WorldModelsError):  # a factory need not take render_mode
                unwatched, self.env = self.env, make_env(general, render=True)
                unwatched.close()
        self._drawn = watched and self.env.render_mode == "rgb_array"
        if watched and not self._drawn and len(self.task.state_shape) == 1:
            self.env.close()
            raise WorldModelsError(
                f"{general.game_name} has no rgb_array render mode, so there is nothing to show."
            )
        if self.task.rendered:
            # No space declares the size of a drawing.
            self.env.reset(seed=0)
            shape = np.shape(self.env.render())  # type: ignore[arg-type]
            self.task = self.task.model_copy(update={"observation_shape": shape})
        self.on_frame: Callable[[], None] | None = None  # called after each environment step
        self._preprocess = Preprocessor(self.task)
        self._repeat = general.action_repeat // self.env.repeat
        self.ends_blank = False  # the state that came with the ending shows nothing
        self.raw: Any = None  # the environment's latest observation
        self.observation: Any = None  # what the latest state was made from: that, or a drawing
        self._levels, self.labels = general.levels, dict[str, float]()

    def reset(self, seed: int, options: Mapping[str, Any] | None = None) -> np.ndarray:
        if self._levels > 1:
            self.labels = {"level": int(seed) % self._levels}
        if given := {**(options or {}), **self.labels}:
            observation, _ = self.env.reset(seed=int(seed), options=given)
        else:
            observation, _ = self.env.reset(seed=int(seed))
        return self._look(observation)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, Ending | None]:
        """Repeat an action `[A]`: the next state, the summed reward, and the ending if any."""
        value, total = self.task.action_space.to_env(action), 0.0
        for _ in range(self._repeat):
            observation, reward, terminated, truncated, _ = self.env.step(value)
            total += float(reward)
            if self.on_frame is not None and not terminated:
                self.observation = observation
                self.on_frame()
            if terminated or truncated:
                break
        return self._look(observation), total, Ending.of(terminated, truncated)

    def _look(self, observation: Any) -> np.ndarray:
        self.raw = self.env.look(observation)
        self.observation = self.env.render() if self.task.rendered else self.raw
        return self._preprocess(self.observation)

    def turn(self) -> dict[str, Any]:
        """Who is to play and what is legal, if the observation says."""
        if not isinstance(self.raw, Mapping):
            return {}
        found = {"legal": self.task.action_space.legal(self.raw)}
        player = self.raw.get("to_play", ())
        if np.size(player) == 1 and np.asarray(player).dtype.kind in "biu":
            found["player"] = np.ravel(player)[0].astype(np.int16)
        return {name: value for name, value in found.items() if value is not None}

    def picture(self, max_height: int = 256) -> np.ndarray:
        """The latest moment for people: uncropped and in colour."""
        whole: dict[str, Any] = {"env_id": "", "crop_range": "", "views": ()}
        if self._drawn:
            whole["pixel_range"] = None
        task = self.task.model_copy(update=whole)
        image = self.env.render() if self._drawn else self.observation
        height, width, _ = Preprocessor(task).frame(image).shape
        shrink = max(height / max_height, 1)
        shape = (round(height / shrink), round(width / shrink), 3)
        return Preprocessor(task.model_copy(update={"state_shape": shape}))(image)

    def close(self) -> None:
        self.env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def vector_size_if_blind(general: General) -> int | None:
    """The observation's length, if the environment has neither an image nor a way to draw one."""
    with make_env(general) as env:
        space, draws = env.observation_space, _can_draw(env)
    images = any(is_image(part.shape) for _, part in leaves(space))
    return None if images or draws else flat_size(space)


def leaves(space: gym.Space, path: str = "") -> Iterator[tuple[str, gym.Space]]:
    """The innermost spaces, by `observation_key`."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.spaces
        for name, part in parts.items() if isinstance(parts, Mapping) else enumerate(parts):
            yield from leaves(part, f"{path}/{name}" if path else str(name))
    else:
        yield path, space


def _can_draw(env: gym.Env) -> bool:
    return "rgb_array" in env.metadata.get("render_modes", ())


def _describe(general: General, env: Adapter) -> Task:
    space, key = env.observation_space, general.observation_key
    keys = [name for name, _ in leaves(space) if name]
    views = tuple(_view(name, dict(leaves(space))) for name in general.views)
    shape = (sum(view.nbytes for view in views),) if views else general.state_shape
    if key and not any(f"{name}/".startswith(f"{key}/") for name in keys):
        raise WorldModelsError(
            f"general.observation_key = {key!r} is not in the observation, which has "
            f"{', '.join(keys) or 'no keys'}."
        )
    rendered, pixel_range = False, None
    if len(shape) == 3:
        chosen = pick(space, key) if key else space
        images = {name: part for name, part in leaves(chosen, key) if is_image(part.shape)}
        rendered = general.render or not images
        if rendered:
            key = ""
            if not _can_draw(env):
                raise WorldModelsError(
                    f"{general.game_name} shows no image and has no rgb_array render mode. To "
                    f"learn from its numbers, set general.state_shape = [{flat_size(chosen)}]."
                )
        elif len(images) > 1:
            raise WorldModelsError(
                f"The observation holds several images ({', '.join(images)}). "
                "Choose one with general.observation_key."
            )
        else:
            ((key, image),) = images.items()
            pixel_range = _pixel_range(image)
    return Task(
        env_id=general.game_name,
        env_kwargs=general.env_kwargs,
        action_space=ActionSpace.of(env.action_space),
        action_repeat=general.action_repeat,
        steps_per_second=env.steps_per_second(),
        observation_space=" ".join(str(space).split())[:SPACE_TEXT_LIMIT],
        observation_shape=None if rendered or views else _raw_shape(space, key),
        state_shape=shape,
        views=views,
        crop_range=general.crop_range,
        observation_key=key,
        rendered=rendered,
        pixel_range=pixel_range,
    )


def _raw_shape(space: gym.Space, key: str) -> Any:
    shapes = {name: part.shape for name, part in leaves(pick(space, key), key)}
    return None if None in shapes.values() else shapes.get(key, shapes)


def _view(name: str, spaces: Mapping[str, Any]) -> View:
    if name not in spaces:
        raise WorldModelsError(
            f"general.views names {name!r}, but the observation has "
            f"{', '.join(filter(None, spaces)) or 'no keys'}."
        )
    space = spaces[name]
    binary = isinstance(space, gym.spaces.MultiBinary) or (
        space.dtype.kind in "biu"
        and np.all(getattr(space, "low", 1) == 0)
        and space.high.max() == 1
    )
    kind: Any = "binary" if binary else "uint8" if space.dtype == np.uint8 else "float32"
    return View(name=name, shape=space.shape, kind=kind)


def flat_size(space: gym.Space) -> int:
    return sum(int(np.prod(part.shape or ())) for _, part in leaves(space))


def _pixel_range(space: gym.Space) -> tuple[float, float] | None:
    if not isinstance(space, gym.spaces.Box):
        return 0.0, 1.0
    black, white = float(space.low.min()), float(space.high.max())
    return (black, white) if np.isfinite(white - black) and black < white else None
