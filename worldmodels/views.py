"""Observations with several named views, held as one row of bytes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveInt

from worldmodels.errors import WorldModelsError


class View(BaseModel):
    """One array of an observation. `binary` takes a bit for each number."""

    model_config = ConfigDict(frozen=True)

    name: str
    shape: tuple[PositiveInt, ...]
    kind: Literal["binary", "uint8", "float32"]

    @property
    def nbytes(self) -> int:
        count = math.prod(self.shape)
        return {"binary": math.ceil(count / 8), "uint8": count, "float32": 4 * count}[self.kind]


def pack(views: Sequence[View], arrays: Mapping[str, Any]) -> np.ndarray:
    """Arrays `[..., *shape]` by name, as uint8 `[..., bytes]`."""
    parts = []
    for view in views:
        array = np.asarray(arrays.get(view.name, ()))
        lead = array.shape[: array.ndim - len(view.shape)]
        if array.shape != lead + view.shape:
            raise WorldModelsError(
                f"The view {view.name!r} must have the shape {view.shape}, not {array.shape}."
            )
        flat = array.reshape(*lead, math.prod(view.shape))
        with np.errstate(invalid="ignore"):
            typed = flat.astype(bool if view.kind == "binary" else view.kind)
        if view.kind != "float32" and (typed != flat).any():
            allowed = "0 and 1" if view.kind == "binary" else "whole numbers from 0 to 255"
            raise WorldModelsError(
                f"The view {view.name!r} is {view.kind}, so it takes only {allowed}, "
                f"not {flat[typed != flat][0]}."
            )
        parts.append(np.packbits(typed, -1) if view.kind == "binary" else typed.view(np.uint8))
    return np.concatenate(parts, -1)


def unpack(views: Sequence[View], rows: np.ndarray) -> dict[str, np.ndarray]:
    """The inverse of `pack`. Binary views come back as uint8."""
    arrays, end = {}, 0
    for view in views:
        part = rows[..., end : (end := end + view.nbytes)]
        if view.kind == "binary":
            part = np.unpackbits(part, -1, math.prod(view.shape))
        elif view.kind == "float32":
            part = np.ascontiguousarray(part).view(np.float32)
        arrays[view.name] = part.reshape(*rows.shape[:-1], *view.shape)
    return arrays
