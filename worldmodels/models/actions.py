"""Between stored actions, the inputs of M, and the outputs of C."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldmodels.errors import WorldModelsError
from worldmodels.task import ActionMap, ActionSpace


class ActionCodec:
    def __init__(self, space: ActionSpace, action_map: ActionMap | None = None) -> None:
        self.space = space
        self._map = action_map
        self.choices = [] if space.continuous else space.choices
        self.n_features = sum(self.choices) or space.dim
        # A choice between two needs one output; any other, one for each option.
        self.widths = [1 if size == 2 else size for size in self.choices]
        self.n_outputs = action_map.n_outputs if action_map else sum(self.widths) or space.dim
        low, high = space.bounds
        bounded = np.isfinite(low) & np.isfinite(high)
        lowest, highest = np.where(bounded, low, -1), np.where(bounded, high, 1)
        self._constants = {
            "low": low,
            "high": high,
            "bounded": bounded,
            "centre": np.where(bounded, (lowest + highest) / 2, np.clip(0, low, high)),
            "reach": (highest - lowest) / 2,
            "options": [low[i] + n for i, size in enumerate(self.choices) for n in range(size)],
        }
        # The commonest space, and dreams take millions of steps in it.
        self._plain = (
            space.continuous and not action_map and (-low == 1).all() and (high == 1).all()
        )
        self._cache: dict[Any, list[Tensor]] = {}

    def _on(self, like: Tensor) -> list[Tensor]:
        if like.device not in self._cache:
            with torch.inference_mode(False):
                self._cache[like.device] = [
                    torch.tensor(value, dtype=torch.float32, device=like.device)
                    for value in self._constants.values()
                ]
        return self._cache[like.device]

    def checked(self, actions: Any, *batch: int) -> Tensor:
        """A user's actions as `[*batch, A]`. Gradients pass through."""
        space = self.space
        with suppress(TypeError, ValueError, RuntimeError):
            given = actions if isinstance(actions, Tensor) else torch.tensor(np.array(actions))
            rows = given.cpu().float().reshape(*batch, space.dim)
            low, high, *_ = self._on(rows)
            allowed = space.continuous or rows.equal(rows.round().clamp(low, high))
            if allowed and rows.isfinite().all():
                return rows
        each = f" for each of {list(batch)}" if math.prod(batch) > 1 else ""
        raise WorldModelsError(f"The model takes {space}{each}, not {actions!r:.200}.")

    def bounded(self, like: Tensor) -> Tensor:
        """1 for each number that has both bounds, and 0 for any other."""
        _, _, bounded, *_ = self._on(like)
        return bounded

    def clipped(self, actions: Tensor) -> Tensor:
        low, high, *_ = self._on(actions)
        return actions.clamp(low, high)

    def features(self, actions: Tensor) -> Tensor:
        """`[..., A]` as M takes it: one-hot choices, or numbers scaled to [-1, 1]."""
        if self._plain:
            return actions
        *_, centre, reach, options = self._on(actions)
        if self.space.continuous:
            return (actions - centre) / reach.clamp(min=1e-8)
        if len(self.choices) == 1:
            return (actions == options).float()
        parts = zip(actions.unbind(-1), options.split(self.choices), strict=True)
        return torch.cat([action[..., None] == own for action, own in parts], -1).float()

    def actions(self, outputs: Tensor, noise: Tensor | None = None) -> Tensor:
        """The actions `[..., A]` that C's outputs stand for. Noise is added after the tanh."""
        if self._plain and noise is None:
            return outputs.tanh()
        low, high, bounded, centre, reach, _ = self._on(outputs)
        if not self.space.continuous:
            noisy = outputs if noise is None else outputs + noise
            parts = noisy.detach().split_with_sizes(self.widths, -1)
            chosen = [
                (part[..., 0] > 0).long() if size == 2 else part.argmax(-1)
                for part, size in zip(parts, self.choices, strict=True)
            ]
            return torch.stack(chosen, -1) + low
        y = outputs.tanh() if self._map else torch.where(bounded > 0, outputs.tanh(), outputs)
        if noise is not None:
            y = y + noise
        if self._map:
            return self._map.actions(y).clamp(low, high)
        return (centre + reach * y).clamp(low, high)
