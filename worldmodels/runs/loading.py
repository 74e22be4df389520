"""What a run has learned, for a user's own code."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from worldmodels.agents.agent import Agent
from worldmodels.agents.networks import AgentNetworks
from worldmodels.config.arguments import checked
from worldmodels.config.loading import flattened, read_table, section_with
from worldmodels.config.model_sections import Plan
from worldmodels.config.trust import naming
from worldmodels.dreams.model import WorldModel
from worldmodels.dreams.planner import Planning
from worldmodels.errors import WorldModelsError
from worldmodels.runs.folder import CONFIG_FILE, RunFolder
from worldmodels.runs.lookup import find_agent, find_run
from worldmodels.runs.planning import agent_to_plan_with, planning_of
from worldmodels.runs.trained import TrainedRun
from worldmodels.store.recording import PathLike


@checked
def load_agent(
    run_dir: PathLike,
    *,
    trust: str | Sequence[str] = (),
    plan: bool = False,
    cost: Callable[..., Any] | None = None,
    goal: Any = None,
    track: Mapping[str, Any] | None = None,
    limits: Mapping[str, Any] | None = None,
    forecast: Mapping[str, Any] | None = None,
    weights: Mapping[str, Any] | None = None,
    smoothing: float | None = None,
    margin: float | None = None,
    horizon: int | None = None,
    milliseconds: float | None = None,
) -> Agent:
    """A run folder's best agent, or a pretrained one, with `reset()` and `act(observation)`.

    `trust` names the "module:Class" kinds that its file may import. With `plan`, it searches in M
    at each decision: for reward, for the least `cost(future, actions)`, or to reach the
    observation `goal`. It also does so to `track` set points and to keep `limits`. Those and the
    later keywords replace the keys of the run's [control] and [plan].
    """
    aims = [aim for aim in (cost, goal) if aim is not None]
    if len(aims) > 1 or (aims and not plan):
        raise WorldModelsError("Give a cost or a goal, not both, and with plan=True.")
    of_control = {"track": track, "limits": limits, "forecast": forecast, "weights": weights}
    tuning = {"smoothing": smoothing, "margin": margin}
    of_plan = {"horizon": horizon, "milliseconds": milliseconds}
    with _loading(trust):
        run = None if Path(run_dir).expanduser().is_file() else find_run(run_dir)
        if run is not None:
            _refuse_unread_control(run)
        usual = Planning(Plan()) if run is None else planning_of(run)
        control = section_with("control", usual.control, of_control | tuning)
        settings = section_with("plan", usual.settings, of_plan)
        if not (plan or control.has_aims):
            if settings != usual.settings or forecast or (smoothing, margin) != (None, None):
                raise WorldModelsError("Those keywords need set points, limits or plan=True.")
            return Agent(find_agent(run_dir) if run is None else run.best_agent())
        agent = find_agent(run_dir) if run is None else agent_to_plan_with(run)
        return Agent(agent, Planning(settings, cost, control, usual.rewarded), goal)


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
        networks = AgentNetworks(agent)
        sampling = agent.meta["controller"].get("config", {}).get("sampling", "blend")
        return WorldModel(networks.vae, networks.memory, networks.task, sampling)


@contextmanager
def _loading(trust: str | Sequence[str]) -> Iterator[None]:
    # What is made in inference mode could never pass a gradient.
    with naming([trust] if isinstance(trust, str) else trust), torch.inference_mode(False):
        yield


def _refuse_unread_control(run: RunFolder) -> None:
    """A run that -c began reads no config file of its own, so limits there would not hold."""
    file = run.path / CONFIG_FILE
    if run.state.editable or not file.exists():
        return
    written = {
        key.removeprefix("control."): value
        for key, value in flattened(read_table(file)).items()
        if key.startswith("control.")
    }
    if section_with("control", run.config.control, written) != run.config.control:
        raise WorldModelsError(
            f"This run was begun with -c, so it has not read [control] in {file}. Add that to the "
            "config that began it and repeat `wm run`, or move its keys to the call of load_agent."
        )
