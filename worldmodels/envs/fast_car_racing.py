"""Gymnasium's CarRacing, with its own physics, tracks and rewards, drawn only on request."""

from typing import Any

import numpy as np
from gymnasium.envs.box2d.car_racing import CarRacing

from worldmodels.envs.car_renderer import CarRenderer


class FastCarRacing(CarRacing):
    """`reset` and `step` return no observation: call `frame` for the ones that are needed."""

    def __init__(self, side: int = 96, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._renderer = CarRenderer(side)

    def reset(self, **kwargs: Any) -> Any:
        result = super().reset(**kwargs)
        self._renderer.paint_track(self)
        return result

    def frame(self) -> np.ndarray:
        return self._renderer.draw(self)

    def _render(self, mode: str) -> None:
        return None
