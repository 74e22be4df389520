"""The kinds of V, M and C. To add one, write its class and give it a row here.

`sizes` are the arguments that a checkpoint stores. A kind is given those that it asks for.
"""

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

from worldmodels.models.controller import Controller, LinearController
from worldmodels.models.keypoints import KeypointVae
from worldmodels.models.mdn_rnn import MdnLstm
from worldmodels.models.memory import Memory
from worldmodels.models.patches import PatchVae
from worldmodels.models.vae import ConvVae, DenseVae
from worldmodels.models.vision import Vision
from worldmodels.task import ActionSpace

Part = TypeVar("Part", Vision, Memory, Controller)
Sizes = Mapping[str, Any]

KINDS: dict[type, dict[str, Any]] = {
    Vision: {"dense": DenseVae, "conv": ConvVae, "patches": PatchVae, "keypoints": KeypointVae},
    Memory: {"mdn_lstm": MdnLstm},
    Controller: {"linear": LinearController},
}


def new_vae(sizes: Sizes) -> Vision:
    usual = "conv" if len(sizes["state_shape"]) == 3 else "dense"
    if sizes.get("patch_size"):
        usual = "patches"
    elif sizes.get("keypoints"):
        usual = "keypoints"
    return _new(Vision, usual, sizes)


def new_memory(sizes: Sizes) -> Memory:
    space = ActionSpace.model_validate(sizes["action_space"])
    return _new(Memory, "mdn_lstm", {**sizes, "action_space": space})


def new_controller(sizes: Sizes) -> Controller:
    return _new(Controller, "linear", sizes)


def _new(interface: type[Part], usual: str, sizes: Sizes) -> Part:
    kind = KINDS[interface][sizes.get("kind", usual)]
    asked = inspect.signature(kind).parameters
    return kind(**{name: sizes[name] for name in sizes if name in asked})
