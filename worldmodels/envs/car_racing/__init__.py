"""CarRacing's adapter. This much loads without Box2D, so that its agents and dreams work."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec

from worldmodels import seeding
from worldmodels.config.schema import General
from worldmodels.envs.adapter import Adapter
from worldmodels.envs.car_racing.frames import clean_frame
from worldmodels.errors import WorldModelsError
from worldmodels.task import ActionMap, ActionSpace

# One pedal in [-1, 1] stands for gas and brake. At rest it gives a little gas, so a car with no
# skill still moves; the brake stops short of locking the wheels.
PEDAL_IDLE = 0.2
PEDAL_BRAKE = 0.8
KEYS = {"left": [-1, 0, 0], "right": [1, 0, 0], "up": [0, 1, 0], "down": [0, 0, PEDAL_BRAKE]}


class CarRacing(Adapter):
    ids = "CarRacing-v3"
    package = __name__  # the stock simulator needs no wrapper
    keys = KEYS
    clean_frame = staticmethod(clean_frame)

    @staticmethod
    def fast_spec(spec: EnvSpec, general: General) -> EnvSpec:
        # Drawing at the final size saves a resize, but a crop counts in stock pixels.
        direct = general.state_shape[:2] == (64, 64) and not general.crop_range
        kwargs = spec.kwargs | {"side": 64 if direct else 96}
        entry_point = f"{__name__}.fast:FastCarRacing"
        return replace(spec, entry_point=entry_point, kwargs=kwargs, disable_env_checker=True)

    def look(self, observation: Any) -> np.ndarray:
        return self.inner.frame()


def pedal_map(space: ActionSpace) -> ActionMap:
    if not (space.continuous and space.dim == 3):
        raise WorldModelsError(
            f'es_training.action_map = "pedal" needs (steer, gas, brake), not {space}. '
            'Set it to "direct".'
        )
    return ActionMap(2, _pedal)


def _pedal(outputs: torch.Tensor) -> torch.Tensor:
    steer, pedal = outputs.unbind(-1)
    brake = (-pedal - PEDAL_IDLE).clamp(max=PEDAL_BRAKE)
    return torch.stack([steer, pedal + PEDAL_IDLE, brake], -1)


def wander(rng: np.random.Generator, scale: float) -> Iterator[tuple[float, float, float]]:
    """The explorer's steering, gas and brake, before they are clipped."""
    for noise in seeding.correlated_noise(rng, (2,)):
        steer, pedal = scale * noise + (0, 0.1)
        yield steer, pedal + PEDAL_IDLE, min(-pedal - PEDAL_IDLE, PEDAL_BRAKE)
