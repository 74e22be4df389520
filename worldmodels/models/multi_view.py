"""A V for several views. Each has a V of its own, and z is theirs side by side."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from worldmodels.models.vision import Vision, previous_in
from worldmodels.views import Reading


class ViewBatch(NamedTuple):
    reading: Reading
    vision: Vision
    values: Tensor  # [B, *vision.state_shape]


class MultiView(Vision):
    """Its states are packed views, uint8 `[B, bytes]`."""

    def __init__(self, readings: Sequence[Reading], visions: Sequence[Vision]) -> None:
        super().__init__((1,), sum(vision.latent_dim for vision in visions))
        self.state_shape = (sum(reading.nbytes for reading in readings),)
        self.readings = tuple(readings)
        self.views = nn.ModuleList(visions)
        self._visions = tuple(visions)
        self._sizes = [vision.latent_dim for vision in visions]

    def split(self, states: Tensor) -> Iterator[ViewBatch]:
        parts = states.split([reading.nbytes for reading in self.readings], 1)
        for reading, vision, part in zip(self.readings, self._visions, parts, strict=True):
            if reading.holds_floats:
                # Only a copy is sure to start at a multiple of the size of a float.
                part = part.flatten().clone().view(getattr(torch, reading.kind))
            yield ViewBatch(reading, vision, part.reshape(len(states), *vision.state_shape))

    def standardise(self, vectors: Tensor) -> None:
        for reading, vision, values in self.split(vectors):
            if reading.read_as != "image":
                vision.standardise(values if reading.holds_floats else values.float())

    def initialise_from_data(self, frames: Tensor) -> None:
        for view in self.split(frames):
            if view.reading.read_as == "image":
                view.vision.initialise_from_data(view.values)

    def encode(self, states: Tensor, previous: Tensor | None = None) -> tuple[Tensor, Tensor]:
        pairs = self._pairs(states, states if previous is None else previous)
        each = [vision.encode(now, before) for vision, now, before in pairs]
        means, log_vars = zip(*each, strict=True)
        return torch.cat(means, 1), torch.cat(log_vars, 1)

    def encode_once(self, states: Tensor, previous: Tensor | None = None) -> Tensor:
        pairs = self._pairs(states, previous_in(states) if previous is None else previous)
        return torch.cat([vision.encode_once(now, before) for vision, now, before in pairs], 1)

    def learned_entries(self) -> Tensor:
        return torch.cat([vision.learned_entries() for vision in self._visions])

    def prepare(self, states: Tensor, previous: Tensor, shift: tuple[int, int]) -> list[Tensor]:
        pairs = self._pairs(states, previous)
        return [vision.prepare(now, before, shift)[0] for vision, now, before in pairs]

    def encode_prepared(self, *prepared: Tensor) -> Tensor:
        each = zip(self._visions, prepared, strict=True)
        return torch.cat([vision.encode_prepared(own) for vision, own in each], 1)

    def decoder_error(self, z: Tensor, states: Tensor) -> Tensor:
        each = zip(self.split(states), z.split(self._sizes, 1), strict=True)
        errors = [view.vision.decoder_error(own, view.values) for view, own in each]
        return torch.stack(errors).sum(0)

    def _pairs(self, states: Tensor, previous: Tensor) -> Iterator[tuple[Vision, Tensor, Tensor]]:
        for now, before in zip(self.split(states), self.split(previous), strict=True):
            yield now.vision, now.values, before.values

    def decode_views(self, z: Tensor) -> dict[str, Tensor]:
        """Floats `[B, *shape]` by name."""
        views = {}
        each = zip(self.readings, self._visions, z.split(self._sizes, 1), strict=True)
        for reading, vision, own in each:
            values = vision.denormalise(vision.decode_normalised(own)).reshape(
                len(z), *reading.shape
            )
            views[reading.name] = values.clamp(0, 255) if reading.read_as == "image" else values
        return views

    def decode(self, z: Tensor) -> Tensor:
        rows = []
        for reading, values in zip(self.readings, self.decode_views(z).values(), strict=True):
            flat = values.flatten()
            if not reading.holds_floats:
                flat = flat.round().clamp(0, 255)
            packed = flat.to(getattr(torch, reading.kind), copy=True).view(torch.uint8)
            rows.append(packed.reshape(len(z), -1))
        return torch.cat(rows, 1)

    def losses(
        self, states: Tensor, noise: Tensor, highlight_weight: float = 0
    ) -> tuple[Tensor, Tensor]:
        each = zip(self.split(states), noise.split(self._sizes, 1), strict=True)
        learned = [
            vision.losses(values, own, highlight_weight * (reading.read_as == "image"))
            for (reading, vision, values), own in each
            if not reading.exact_size
        ]
        errors, divergences = zip(*learned, strict=True)
        return torch.stack(errors).sum(0), torch.stack(divergences).sum(0)
