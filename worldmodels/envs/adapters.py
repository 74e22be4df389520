"""What single games need, so that the core need not know them."""

import torch
from torch import Tensor

from worldmodels.errors import WorldModelsError
from worldmodels.task import PEDAL_BRAKE, PEDAL_IDLE, ActionMap, ActionSpace


def action_map(name: str, space: ActionSpace) -> ActionMap | None:
    """What `es_training.action_map` names. "direct" needs none."""
    if name == "direct":
        return None
    if not (space.continuous and space.dim == 3):
        raise WorldModelsError(
            f'es_training.action_map = "pedal" needs (steer, gas, brake), not {space}. '
            'Set it to "direct".'
        )
    return ActionMap(2, _pedal)


def _pedal(outputs: Tensor) -> Tensor:
    steer, pedal = outputs.unbind(-1)
    brake = (-pedal - PEDAL_IDLE).clamp(max=PEDAL_BRAKE)
    return torch.stack([steer, pedal + PEDAL_IDLE, brake], -1)
