"""Frames as a looping GIF or an MP4."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from worldmodels.errors import WorldModelsError
from worldmodels.store.atomic import replacing, write_bytes

MIN_SIDE = 256
LABEL_HEIGHT, GAP = 26, 8
Frames = Sequence[np.ndarray] | np.ndarray  # uint8 [T, height, width, 3]


def check_animation_path(path: Path) -> None:
    if path.suffix.lower() not in (".gif", ".mp4") or path.is_dir():
        raise WorldModelsError(f"An animation is a .gif or .mp4 file, which {path} is not.")


def save_animation(path: Path, frames: Frames, *, seconds: float) -> None:
    """Each frame is shown for `seconds`."""
    (_save_mp4 if path.suffix.lower() == ".mp4" else _save_gif)(path, frames, seconds)


def side_by_side(pictures: Frames, labels: Sequence[str]) -> np.ndarray:
    """One frame of equal pictures in a row, each under its label."""
    panels = [_enlarged(Image.fromarray(np.ascontiguousarray(picture))) for picture in pictures]
    width, height = panels[0].size
    step = max(width, MIN_SIDE) + GAP
    canvas = Image.new("RGB", (len(panels) * step - GAP, height + LABEL_HEIGHT), "white")
    font = ImageFont.load_default(18)
    for place, (panel, label) in enumerate(zip(panels, labels, strict=True)):
        middle = place * step + (step - GAP) // 2
        canvas.paste(panel, (middle - width // 2, LABEL_HEIGHT))
        ImageDraw.Draw(canvas).text((middle, LABEL_HEIGHT // 2), label, "black", font, anchor="mm")
    return np.asarray(canvas)


def _enlarged(image: Image.Image) -> Image.Image:
    zoom = -(-MIN_SIDE // max(image.size))
    return image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)


def _save_gif(path: Path, frames: Frames, seconds: float) -> None:
    # One palette for all frames: no flicker, and unchanged pixels cost nothing.
    sample = np.concatenate(frames[:: max(len(frames) // 32, 1)])
    # Half of it goes to the common colours, and half to the rare ones, such as a small red car.
    methods = Image.Quantize.MEDIANCUT, Image.Quantize.MAXCOVERAGE
    halves = [Image.fromarray(sample).quantize(127, method).getpalette() for method in methods]
    palette = Image.new("P", (1, 1))
    palette.putpalette([value for half in halves for value in (half or [])[: 3 * 127]])
    images = [
        _enlarged(Image.fromarray(frame).quantize(palette=palette, dither=Image.Dither.NONE))
        for frame in frames
    ]
    output = io.BytesIO()
    duration = max(round(seconds * 100), 2) * 10  # browsers slow anything faster right down
    images[0].save(
        output, "GIF", save_all=True, append_images=images[1:], duration=duration, loop=0
    )
    write_bytes(path, output.getvalue())


def _save_mp4(path: Path, frames: Frames, seconds: float) -> None:
    import imageio_ffmpeg

    size = _enlarged(Image.fromarray(frames[0])).size
    # H.264 needs even sides.
    options = ["-f", "mp4", "-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-movflags", "faststart"]
    with replacing(path) as temporary:
        temporary.touch()  # a folder that cannot be written is clearer here than from ffmpeg
        writer = imageio_ffmpeg.write_frames(
            str(temporary), size, fps=1 / seconds, quality=7, macro_block_size=1,
            output_params=options, ffmpeg_log_level="error",
        )  # fmt: skip
        writer.send(None)
        for frame in frames:
            writer.send(_enlarged(Image.fromarray(frame)).tobytes())
        writer.close()
        # The library ignores ffmpeg's exit status, and the index is what ffmpeg writes last.
        with temporary.open("rb") as written:
            if b"moov" not in written.read(256):
                raise OSError("ffmpeg did not finish the file")
