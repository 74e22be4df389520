"""ViZDoom, faster and without the files that its engine drops in the working directory."""

from contextlib import chdir
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym


class Doom(gym.Wrapper):
    """The engine is a child process that starts at the first reset, in a folder of its own.

    It can `repeat` each action itself, which spares it drawing the frames between.
    """

    def __init__(self, env: gym.Env, repeat: int) -> None:
        super().__init__(env)
        inner: Any = env.unwrapped
        # Their buffers hold one step's worth, and would miss the rest.
        self.repeat = 1 if inner.audio or inner.notifications else repeat
        inner.frame_skip *= self.repeat
        self._home: TemporaryDirectory[str] | None = None

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        if self._home is not None:
            return self.env.reset(**kwargs)
        self._home = TemporaryDirectory(prefix="worldmodels-doom-", ignore_cleanup_errors=True)
        with chdir(self._home.name):
            return self.env.reset(**kwargs)

    def close(self) -> None:
        self.env.close()
        if self._home is not None:
            self._home.cleanup()
            self._home = None
