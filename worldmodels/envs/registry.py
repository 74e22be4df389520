"""Registers our environments with Gymnasium, whichever of the two packages is imported first.

Importing Gymnasium here would make `wm --help` several times as slow.
"""

from types import ModuleType

import wrapt


def register_environments() -> None:
    wrapt.register_post_import_hook(_register, "gymnasium")


def _register(gym: ModuleType) -> None:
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
