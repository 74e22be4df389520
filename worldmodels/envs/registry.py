"""Registers our environments with Gymnasium, whichever of the two packages is imported first.

Importing Gymnasium here would make `wm --help` several times as slow.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def register_environments() -> None:
    if "gymnasium" in sys.modules:
        _register(sys.modules["gymnasium"])
    else:
        sys.meta_path.insert(0, _OnImport())


def _register(gym: Any) -> None:
    gym.register("worldmodels/Sokoban-v0", "worldmodels.envs.sokoban:Sokoban", max_episode_steps=60)
    gym.register(
        "worldmodels/Hexagon-v0", "worldmodels.envs.hexagon:Hexagon", max_episode_steps=1350
    )
    gym.register("worldmodels/Game-v0", "worldmodels.envs.games:Game")
    gym.register(
        "worldmodels/Dream-v0",
        "worldmodels.dream_env:DreamEnv",
        vector_entry_point="worldmodels.dream_env:DreamVectorEnv",
    )


class _OnImport:
    """Lets the usual finders find Gymnasium, and registers once it has loaded."""

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name != "gymnasium":
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _OnImport))
        spec: Any = next(filter(None, (finder.find_spec(name, *where) for finder in others)), None)
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_register(module: ModuleType) -> None:
                load(module)
                if module.__name__ == name:
                    _register(module)

            spec.loader.exec_module = load_and_register
        return spec
