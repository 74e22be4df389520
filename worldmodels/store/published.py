"""Reads a DINOv2 from a folder or the model hub. Of its files, only two are ever opened, and
neither can hold code."""

import json
import re
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors
from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from worldmodels.errors import WorldModelsError, missing_extra

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Dinov2Config(BaseModel):
    """What counts of a `config.json`, with the defaults of that format."""

    model_type: Literal["dinov2"]
    hidden_size: PositiveInt = 768
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    mlp_ratio: PositiveFloat = 4
    patch_size: PositiveInt = 14
    layer_norm_eps: PositiveFloat = 1e-6
    hidden_act: Literal["gelu"] = "gelu"
    num_channels: Literal[3] = 3
    qkv_bias: Literal[True] = True
    use_swiglu_ffn: Literal[False] = False


def read_config(source: str) -> Dinov2Config:
    path = _file(source, CONFIG_FILE)
    try:
        return Dinov2Config.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        raise WorldModelsError(
            f"{source} is not a DINOv2 of the small, base or large design. In its {CONFIG_FILE}, "
            f"{cause}."
        ) from error
    except (OSError, ValueError) as error:
        raise WorldModelsError(f"Cannot read {path}: {error}") from error


def read_arrays(source: str) -> dict[str, np.ndarray]:
    """As float32, whatever they are stored in."""
    path = _file(source, WEIGHTS_FILE)
    try:
        file: Any
        with safetensors.safe_open(path, "pt") as file:
            arrays = {name: file.get_tensor(name).float().numpy() for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError) as error:
        raise WorldModelsError(f"{path} is damaged: {error}") from error
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise WorldModelsError(f"{path} is damaged: {name} holds inf or NaN.")
    # One that was saved with a classifier has this before each name.
    return {name.removeprefix("dinov2."): array for name, array in arrays.items()}


def _file(source: str, name: str) -> Path:
    folder = Path(source).expanduser()
    if folder.is_dir():
        if not (folder / name).is_file():
            raise WorldModelsError(
                f"{folder} has no {name}. An encoder's folder needs {CONFIG_FILE} and "
                f"{WEIGHTS_FILE}; pickled weights are never read."
            )
        return folder / name
    if not HUB_NAME.fullmatch(source) or folder.exists():
        raise WorldModelsError(
            f"The encoder {source!r} is neither a folder nor a name on the model hub, such as "
            "facebook/dinov2-small."
        )
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise missing_extra("hub", f"Downloading {source}") from error
    try:
        return Path(hf_hub_download(source, name))
    except Exception as error:  # the client's own, and those of whichever HTTP library it has
        cause = str(error).partition("\n")[0]
        raise WorldModelsError(
            f"{source} is no folder, and the model hub did not give its {name}: {cause}\n"
            f"With no network, name a folder that holds {CONFIG_FILE} and {WEIGHTS_FILE}."
        ) from error
