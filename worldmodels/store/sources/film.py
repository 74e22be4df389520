"""Decodes video files."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import imageio_ffmpeg
import numpy as np

from worldmodels.errors import WorldModelsError
from worldmodels.store.rows import LazyRows
from worldmodels.store.sources.log import Stream

SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm")
# A playlist under a video's name must not make ffmpeg fetch anything.
_INPUT = ["-protocol_whitelist", "file", "-format_whitelist", "mov,avi,matroska,webm"]
# Every stored frame once. By default ffmpeg drops or repeats some, to keep a constant rate.
_OUTPUT = ["-fps_mode", "passthrough"]


class Film:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._stream = Stream(self._frames)
        with self._decoding() as frames:
            about = next(frames)
            self.count = sum(1 for _ in frames)
        self.rate = float(about["fps"])
        self._shape = (about["size"][1], about["size"][0], 3)

    def rows(self) -> LazyRows:
        return LazyRows((self.count, *self._shape), np.dtype(np.uint8), self._stream.read)

    def close(self) -> None:
        """It opens again when it is next read."""
        self._stream.close()

    def _frames(self) -> Generator[np.ndarray, None, None]:
        with self._decoding() as frames:
            next(frames)
            for frame in frames:
                yield np.frombuffer(frame, np.uint8).reshape(self._shape)

    @contextmanager
    def _decoding(self) -> Iterator[Iterator]:
        if not self.path.is_file():
            raise WorldModelsError(f"The video {self.path} is missing.")
        name = f"file:{self.path.absolute()}"
        try:
            frames = imageio_ffmpeg.read_frames(name, input_params=_INPUT, output_params=_OUTPUT)
            with closing(frames):
                yield frames
        except (OSError, RuntimeError) as error:
            reason = str(error).strip().splitlines()[-1]
            raise WorldModelsError(f"Cannot read the video {self.path}: {reason}") from error
