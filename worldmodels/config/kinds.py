"""Which V, M or C is meant where no kind is named."""

from collections.abc import Mapping
from typing import Any, Literal

# Kinds of V that stored runs have, and that nothing trains.
FROZEN_KINDS = ("sprites", "scene")
# Kinds of V whose encoder is fitted once, in closed form. Only their decoder trains.
PROJECTED_KINDS = ("colours", "pretrained")


def implied_kind(part: Literal["vae", "memory", "controller"], sizes: Mapping[str, Any]) -> str:
    """`sizes` are the network's arguments. V's hold its `state_shape`, or its `views`."""
    if part == "memory":
        return "mdn_lstm"
    if part == "controller":
        return "mlp" if sizes.get("hidden_layers") else "linear"
    if sizes.get("patch_size"):
        return "patches"
    if sizes.get("keypoints"):
        return "keypoints"
    # Among views, the kind is that of the images.
    for_images = bool(sizes.get("views")) or len(sizes["state_shape"]) == 3
    return "conv" if for_images else "dense"
