"""ViZDoom, faster and without the files that its engine drops in the working directory."""

from contextlib import chdir
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym

from worldmodels.envs.adapter import Adapter
from worldmodels.errors import missing_extra


class Doom(Adapter):
    """The engine is a child process that starts at the first reset, in a folder of its own.

    It can `repeat` each action itself, which spares it drawing the frames between.
    """

    ids = "Vizdoom.*"
    package = "vizdoom"

    def __init__(self, env: gym.Env, limit: int, repeat: int) -> None:
        inner: Any = env.unwrapped
        # Their buffers hold one step's worth, and would miss the rest.
        self.repeat = 1 if inner.audio or inner.notifications else repeat
        inner.frame_skip *= self.repeat
        super().__init__(env, limit, repeat)
        self._home: TemporaryDirectory[str] | None = None

    @staticmethod
    def register(name: str) -> None:
        try:
            import vizdoom.gymnasium_wrapper  # noqa: F401
        except ImportError as error:
            raise missing_extra("doom", name) from error

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        if self._home is not None:
            return super().reset(**kwargs)
        self._home = TemporaryDirectory(prefix="worldmodels-doom-", ignore_cleanup_errors=True)
        with chdir(self._home.name):
            return super().reset(**kwargs)

    def close(self) -> None:
        self.env.close()
        if self._home is not None:
            self._home.cleanup()
            self._home = None
