"""Gymnasium's CarRacing, with the same physics, tracks and rewards, drawn only on request."""

from typing import Any

import numpy as np
from gymnasium.envs.box2d.car_racing import CarRacing

from worldmodels.envs.car_racing.frames import dimming
from worldmodels.envs.car_racing.physics import Contacts, Tyres
from worldmodels.envs.car_racing.renderer import CarRenderer


class FastCarRacing(CarRacing):
    """`reset` and `step` return no observation: call `frame` for the ones that are needed.

    The reset option `mirrored` swaps left and right, in what is seen and in the steering.
    """

    def __init__(self, side: int = 96, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._renderer = CarRenderer(side)
        # The car touches only sensors, so the search for impacts between steps finds none.
        self.world.continuousPhysics = False

    def reset(self, **kwargs: Any) -> Any:
        result = super().reset(**kwargs)
        self.mirrored = bool((kwargs.get("options") or {}).get("mirrored"))
        self._renderer.paint_track(self)
        Tyres(self.car)
        self.world.contactListener = self._contacts = Contacts(self)
        return result

    def step(self, action: Any) -> Any:
        if action is not None and self.mirrored:
            left_for_right = {1: 2, 2: 1}
            if self.continuous:
                action = action * np.array([-1, 1, 1], action.dtype)
            else:
                action = left_for_right.get(action, action)
        return super().step(action)

    def frame(self) -> np.ndarray:
        """At 96x96 it stands for a raw observation; at any other size, for a cleaned one."""
        frame = self._renderer.draw(self)
        return frame - np.minimum(frame, dimming()) if len(frame) == 96 else frame

    def _render(self, mode: str) -> None:
        return None
