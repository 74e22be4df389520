"""Arrays with rows and columns, in whatever order of axes an environment gives them."""

import cv2
import numpy as np

LEAST_SIDE = 5  # a narrower array is a list of numbers


def channels_last(array: np.ndarray) -> np.ndarray:
    """As `[height, width, channels]`. The frames of a stack give their channels in turn."""
    if array.ndim == 4:
        return np.concatenate([channels_last(frame) for frame in array], -1)
    if array.ndim == 2:
        return array[..., None]
    return np.moveaxis(array, 0, -1) if _channels_first(array.shape) else array


def _channels_first(shape: tuple[int, ...]) -> bool:
    """Two equal sides are the grid's. Failing that, the channels are at the shorter end."""
    first, middle, last = shape
    if min(first, last) >= LEAST_SIDE and middle in (first, last):
        return first != middle
    return first < last


def layout(shape: tuple[int, ...] | None) -> tuple[int, ...] | None:
    """The shape that `channels_last` gives, or None for what is no grid."""
    if shape is None or len(shape) not in (2, 3, 4) or 0 in shape:
        return None
    found = channels_last(np.broadcast_to(False, shape)).shape
    return found if min(found[:2]) >= LEAST_SIDE else None


def newest_frame(array: np.ndarray) -> np.ndarray:
    """One picture `[height, width, 1 or 3]` from a frame or a stack of them, with no alpha."""
    frame = array[-1] if array.ndim == 4 else array
    planes = channels_last(frame)
    if frame.shape[2:] == (4,) and planes.shape == frame.shape:
        return planes[..., :3]
    return planes[..., -1:] if planes.shape[2] % 3 else planes[..., -3:]


def is_colour_stack(shape: tuple[int, ...] | None) -> bool:
    grid = layout(shape)
    return grid is not None and grid[2] > 3 and not grid[2] % 3


def resized(planes: np.ndarray, height: int, width: int) -> np.ndarray:
    """OpenCV averages at most four channels at a time."""
    if planes.shape[:2] == (height, width):
        return planes
    each = np.ascontiguousarray(np.moveaxis(planes, -1, 0))
    return np.dstack([cv2.resize(x, (width, height), interpolation=cv2.INTER_AREA) for x in each])
