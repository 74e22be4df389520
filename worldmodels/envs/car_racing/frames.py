"""Takes out of CarRacing's 96x96 frames what is not part of the scene."""

from functools import cache

import numpy as np


def clean_frame(frame: np.ndarray) -> np.ndarray:
    if frame.shape[:2] != (96, 96):
        return frame
    cleaned = _brightening()[frame]
    # The score is painted into this corner, and an agent could read its reward there.
    cleaned[84:, :12] = 0
    return cleaned


@cache
def dimming() -> int:
    """The levels of brightness that pygame's rounding loses when Gymnasium shrinks a frame.

    It is 2 of 255 with pygame's SSE code, which is enough to make some agents crash. It is
    measured, since pygame has other code for other processors.
    """
    import pygame

    surface = pygame.Surface((1000, 800))
    surface.fill((102, 102, 102))
    return 102 - pygame.transform.smoothscale(surface, (96, 96)).get_at((48, 48)).r


@cache
def _brightening() -> np.ndarray:
    levels = np.arange(256)
    return np.where(levels > 0, levels + dimming(), 0).clip(0, 255).astype(np.uint8)
