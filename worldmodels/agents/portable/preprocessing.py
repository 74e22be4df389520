"""`Preprocessor`'s work, in torch. Its tables are read off the real thing, so the two agree."""

from collections.abc import Callable

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from worldmodels.config.crop import parse_crop
from worldmodels.envs import adapters, given
from worldmodels.task import Task

GREY = (9798, 19235, 3735)  # OpenCV's weights, in 32768ths


class Arrange(nn.Module):
    """Whatever a function does that only moves numbers about."""

    order: Tensor | None

    def __init__(
        self, shape: tuple[int, ...], arranged: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        super().__init__()
        places = np.arange(np.prod(shape), dtype=np.int32)
        order = arranged(places.reshape(shape))
        self.shape = order.shape
        moved = not np.array_equal(order.ravel(), places)
        self.register_buffer("order", torch.tensor(order.ravel()) if moved else None)

    def forward(self, x: Tensor) -> Tensor:
        flat = x.float().flatten()
        return (flat if self.order is None else flat.index_select(0, self.order)).view(self.shape)


class Resize(nn.Module):
    """OpenCV's averaging over areas, for `[height, width, channels]`."""

    rows: Tensor
    columns: Tensor

    def __init__(self, before: tuple[int, ...], after: tuple[int, ...], *, whole: bool) -> None:
        super().__init__()
        self._whole = whole
        # It rounds halves up only when it halves both sides.
        self._halves = before[:2] == (2 * after[0], 2 * after[1])
        self.register_buffer("rows", _weights(before[:2], after[:2]))
        self.register_buffer("columns", _weights(before[1::-1], after[1::-1]))

    def forward(self, x: Tensor) -> Tensor:
        resized = (self.rows @ x.permute(2, 0, 1) @ self.columns.T).permute(1, 2, 0)
        if not self._whole:
            return resized
        return (resized + 0.5).floor() if self._halves else resized.round()


class Frame(nn.Module):
    """From an arranged image of that `shape` to the state that a task's V sees."""

    levels: Tensor | None
    kept: Tensor

    def __init__(self, shape: tuple[int, ...], task: Task) -> None:
        super().__init__()
        self._range = task.pixel_range or (0, 255)
        self._crop = parse_crop(task.crop_range)
        self._channels = task.state_shape[2]
        levels = None
        if (clean := adapters.named(given.registered_id(task.env_id)).clean_frame) is not None:
            # A frame filter maps each level to another, and blanks some places.
            cleaned = [clean(np.full(shape, level, np.uint8)) for level in range(256)]
            levels = torch.tensor([float(frame.max()) for frame in cleaned])
            self.register_buffer("kept", torch.tensor(cleaned[-1] > 0).float())
        self.register_buffer("levels", levels)
        self.resize = Resize(np.empty(shape)[self._crop].shape, task.state_shape, whole=True)

    def forward(self, x: Tensor) -> Tensor:
        black, white = self._range
        if (black, white) != (0, 255):
            x = ((x - black) * (255 / (white - black))).round()
        x = x.clamp(0, 255)
        if self.levels is not None:
            x = self.levels[x.long()] * self.kept
        x = self.resize(x[self._crop])
        if x.shape[2] > self._channels:
            return ((x * x.new_tensor(GREY)).sum(2, keepdim=True) / 32768 + 0.5).floor()
        return x.expand(-1, -1, self._channels)


def _weights(before: tuple[int, ...], after: tuple[int, ...]) -> Tensor:
    """`[after[0], before[0]]`. OpenCV's method for one side depends on whether the other grows."""
    width, new_width = (1, 2) if after[1] > before[1] else (1, 1)
    lit = np.eye(before[0], dtype=np.float32)[:, :, None].repeat(width, 2)
    columns = [cv2.resize(x, (new_width, after[0]), interpolation=cv2.INTER_AREA) for x in lit]
    return torch.tensor(np.stack(columns)[:, :, 0].T)
