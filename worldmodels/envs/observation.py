"""Turns raw observations into the states that are recorded and encoded."""

from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np

from worldmodels.config.crop import parse_crop
from worldmodels.envs.car_frames import clean_frame
from worldmodels.errors import WorldModelsError
from worldmodels.task import CHANNELS, Task, is_image
from worldmodels.views import pack

CAR_RACING = "CarRacing-v3"


class Preprocessor:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._crop = parse_crop(task.crop_range)

    def __call__(self, observation: Any) -> np.ndarray:
        """uint8 `[height, width, channels]`, float32 `[length]` or packed views, in a new array."""
        if views := self._task.views:
            return pack(views, {view.name: pick(observation, view.name) for view in views})
        vector = len(self._task.state_shape) == 1
        return self._vector(observation) if vector else self._image(observation)

    def _chosen(self, observation: Any) -> Any:
        key = self._task.observation_key
        nested = isinstance(observation, Mapping | tuple)
        return pick(observation, key) if key and nested else observation

    def _vector(self, observation: Any) -> np.ndarray:
        state = flatten(self._chosen(observation))
        if state.shape != self._task.state_shape:
            raise WorldModelsError(
                f"The observation has {state.size} numbers, but general.state_shape is "
                f"{list(self._task.state_shape)}. Set it to [{state.size}]."
            )
        return state

    def frame(self, observation: Any) -> np.ndarray:
        """The whole image as uint8 `[height, width, 1 or 3]`."""
        task, observation = self._task, self._chosen(observation)
        image = np.asarray(None if isinstance(observation, Mapping | tuple) else observation)
        if not is_image(image.shape):
            hint = " This agent looks at the screen: pass it env.render()." if task.rendered else ""
            raise WorldModelsError(f"Expected an image but got shape {image.shape}.{hint}")
        if image.ndim == 2:
            image = image[..., None]
        elif image.shape[2] not in CHANNELS:
            # Four channels first are a stack of frames, not RGBA, and the newest comes last.
            image = image[-3:].transpose(1, 2, 0)
        return self._to_bytes(image[..., :3])

    def _image(self, observation: Any) -> np.ndarray:
        task, image = self._task, self.frame(observation)
        if task.env_id == CAR_RACING and image.shape[:2] == (96, 96):
            image = clean_frame(image)
        cropped = image[self._crop]
        if cropped.size == 0 or cropped.shape[2] == 2:
            raise WorldModelsError(
                f"general.crop_range = {task.crop_range!r} leaves {cropped.shape} of a "
                f"{image.shape} frame. Keep some rows and columns, and 1 or 3 channels."
            )
        height, width, channels = task.state_shape
        state = cv2.resize(
            np.ascontiguousarray(cropped), (width, height), interpolation=cv2.INTER_AREA
        )
        if cropped.shape[2] != channels:
            state = cv2.cvtColor(state, cv2.COLOR_RGB2GRAY if channels == 1 else cv2.COLOR_GRAY2RGB)
        return state.reshape(task.state_shape)

    def _to_bytes(self, image: np.ndarray) -> np.ndarray:
        black, white = self._task.pixel_range or (0, 255 if image.dtype.kind in "iu" else 1)
        if image.dtype == np.uint8 and (black, white) == (0, 255):
            return image
        scaled = (image.astype(np.float32) - black) * (255 / (white - black))
        return np.rint(scaled).clip(0, 255).astype(np.uint8)


def pick(nested: Any, key: str) -> Any:
    """The entry of a nested observation or space at a path such as "sensors/camera"."""
    for name in key.split("/") if key else ():
        nested = nested[name] if isinstance(nested, Mapping) else nested[int(name)]
    return nested


def flatten(observation: Any) -> np.ndarray:
    if isinstance(observation, Mapping):
        observation = tuple(observation[key] for key in sorted(observation))
    if isinstance(observation, tuple):
        return np.concatenate([flatten(part) for part in observation])
    return np.array(observation, np.float32).ravel()
