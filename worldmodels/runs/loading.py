"""What a run has learned, for a user's own code."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from worldmodels.agents.agent import Agent
from worldmodels.agents.mind import Mind
from worldmodels.config.arguments import checked
from worldmodels.config.trust import naming
from worldmodels.dreams.model import WorldModel
from worldmodels.errors import WorldModelsError
from worldmodels.runs.lookup import find_agent, find_run
from worldmodels.runs.trained import TrainedRun
from worldmodels.store.recording import PathLike


@checked
def load_agent(run_dir: PathLike, *, trust: str | Sequence[str] = ()) -> Agent:
    """A run folder's best agent, or a pretrained one, with `reset()` and `act(observation)`.

    `trust` names the "module:Class" kinds that its file may import.
    """
    with _loading(trust):
        return Agent(find_agent(run_dir))


@checked
def load_model(
    run_dir: PathLike, *, latest: bool = False, trust: str | Sequence[str] = ()
) -> WorldModel:
    """V and M of what `load_agent` would load, or a run's `latest`. It needs no controller."""
    with _loading(trust):
        if not Path(run_dir).expanduser().is_file():
            run = TrainedRun(find_run(run_dir), latest=latest)
            return WorldModel(run.vae, run.memory, run.task, run.run.config.es_training.sampling)
        if latest:
            raise WorldModelsError(f"{run_dir} is one agent. Only a run folder has a latest one.")
        agent = find_agent(run_dir)
        mind = Mind(agent)
        sampling = agent.meta["controller"].get("config", {}).get("sampling", "blend")
        return WorldModel(mind.vae, mind.memory, mind.task, sampling)


@contextmanager
def _loading(trust: str | Sequence[str]) -> Iterator[None]:
    # What is made in inference mode could never pass a gradient.
    with naming([trust] if isinstance(trust, str) else trust), torch.inference_mode(False):
        yield
