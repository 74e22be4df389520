"""Learn a model of an environment from pixels and evolve a controller inside it.

The names in `__all__` are the public interface. Everything else may change.
"""

import os
from importlib import import_module
from typing import Any

from worldmodels.envs.registry import register_environments

__version__ = "0.2.0"

# Imported on first use, so that `wm --help` does not wait for torch.
_HOMES = {
    "CarRacingAgent": "agents.explorers",
    "Config": "config.schema",
    "HDF5DataGenerator": "store.batches",
    "MemoryVisualization": "plots.memory",
    "MoveNPushAgent": "agents.explorers",
    "StoreTransitions": "store.transitions",
    "WorldModelsError": "errors",
    "convert": "api",
    "convert_data_with_vae": "runs.latents",
    "create_generating_agent": "agents.explorers",
    "dream": "api",
    "evaluate": "api",
    "export_keras": "api",
    "export_minari": "api",
    "import_data": "api",
    "info": "stages.info",
    "init": "api",
    "load_agent": "api",
    "load_config": "config.loading",
    "play_game": "api",
    "reanalyse": "api",
    "record": "api",
    "report": "api",
    "run": "api",
    "train_alphazero": "api",
    "train_c51": "api",
    "train_es": "api",
    "train_mem": "api",
    "train_muzero": "api",
    "train_vae": "api",
}
__all__ = list(_HOMES)

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
register_environments()


def __getattr__(name: str) -> Any:
    if name == "replay":
        return import_module(f"{__name__}.replay")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
