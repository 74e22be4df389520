"""From what a user types to a run folder or an agent."""

import os
from importlib import resources
from pathlib import Path

from worldmodels.agents.explorers import EXPLORERS
from worldmodels.errors import WorldModelsError
from worldmodels.runs.folder import AGENT_FILE, RUN_FILE, RunFolder
from worldmodels.store import weights
from worldmodels.weights import Weights

# Each is a run folder with the agent and a few episodes of latents for dreams to start from.
_PRETRAINED = Path(str(resources.files("worldmodels.pretrained")))


def pretrained_names() -> list[str]:
    return sorted(file.parent.name for file in _PRETRAINED.glob(f"*/{AGENT_FILE}"))


def pretrained_folder(name: str) -> Path:
    if name not in pretrained_names():
        raise WorldModelsError(
            f"There is no pretrained agent {name!r}. Choose from {', '.join(pretrained_names())}."
        )
    return _PRETRAINED / name


def find_run(name: str | os.PathLike[str]) -> RunFolder:
    """A run folder, or failing that a pretrained agent's."""
    path = Path(name).expanduser()
    if not (path / RUN_FILE).exists() and not (path / AGENT_FILE).exists():
        if name not in pretrained_names():
            raise WorldModelsError(
                f"{path} is neither a run folder nor a pretrained agent "
                f"({', '.join(pretrained_names())})."
            )
        path = pretrained_folder(str(name))
    return RunFolder.read(path, None)


def find_agent(name: str | os.PathLike[str]) -> Weights:
    """An agent file, or the best agent of what `find_run` finds."""
    path = Path(name).expanduser()
    return weights.load(path, "agent") if path.is_file() else find_run(name).best_agent()


def find_player(name: str | os.PathLike[str]) -> str | Weights:
    """An explorer's name as it is, or else a trained agent."""
    name = os.fspath(name)
    if name in EXPLORERS:
        return name
    if name not in pretrained_names() and not Path(name).expanduser().exists():
        known = ", ".join([*EXPLORERS, *pretrained_names()])
        raise WorldModelsError(
            f"There is no agent {name!r}. Choose from {known}, or name a run folder."
        )
    return find_agent(name)
