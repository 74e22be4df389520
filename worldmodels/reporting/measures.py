"""How far a guess is from what was seen. Each takes `[B, ...]` twice, and gives a row for each."""

import cv2
import numpy as np

SSIM_SIDE = 11
SSIM_SIGMA = 1.5
SSIM_STABILISERS = (0.01 * 255) ** 2, (0.03 * 255) ** 2


def squared_errors(guess: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """`[B, numbers]`"""
    return np.square(guess.astype(float) - seen).reshape(len(seen), -1)


def psnr(mean_squared_error: np.ndarray) -> np.ndarray:
    """In decibels, for frames from 0 to 255."""
    with np.errstate(divide="ignore"):
        return 10 * np.log10(255**2 / mean_squared_error)


def ssim(guess: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """The structural similarity of Wang et al. 2004, averaged over places and channels. Its
    Gaussian window shrinks to fit a frame under 11 pixels."""
    side = min(SSIM_SIDE, (min(seen.shape[1:3]) - 1) // 2 * 2 + 1)
    inner = slice(side // 2, -(side // 2))

    def mean(frame: np.ndarray) -> np.ndarray:
        return cv2.GaussianBlur(frame, (side, side), SSIM_SIGMA)[inner, inner]

    def one(x: np.ndarray, y: np.ndarray) -> float:
        first, second = SSIM_STABILISERS
        mean_x = mean(x)
        mean_y = mean(y)
        product = mean_x * mean_y
        squares = mean_x**2 + mean_y**2
        luminance = (2 * product + first) / (squares + first)
        structure = (2 * (mean(x * y) - product) + second) / (
            mean(x * x + y * y) - squares + second
        )
        return float((luminance * structure).mean())

    return np.array(list(map(one, guess.astype(float), seen.astype(float))))
