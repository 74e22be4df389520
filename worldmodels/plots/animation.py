"""Frames as a looping GIF."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from worldmodels.store.atomic import write_bytes

MIN_HEIGHT = 256


def save_gif(path: Path, frames: np.ndarray, *, seconds: float) -> None:
    """`frames` is uint8 `[T, height, width, 3]`, each shown for `seconds`."""
    # One palette for all frames: no flicker, and unchanged pixels cost nothing.
    sample = np.concatenate(frames[:: max(len(frames) // 32, 1)])
    palette = Image.fromarray(sample).quantize(128, Image.Quantize.MAXCOVERAGE)
    zoom = -(-MIN_HEIGHT // frames.shape[1])
    images = [
        Image.fromarray(frame)
        .quantize(palette=palette, dither=Image.Dither.NONE)
        .resize((frame.shape[1] * zoom, frame.shape[0] * zoom), Image.Resampling.NEAREST)
        for frame in frames
    ]
    output = io.BytesIO()
    duration = max(round(seconds * 1000), 20)  # browsers slow anything faster right down
    images[0].save(
        output, "GIF", save_all=True, append_images=images[1:], duration=duration, loop=0
    )
    write_bytes(path, output.getvalue())
