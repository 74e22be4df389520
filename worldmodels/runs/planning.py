"""What a planner is given of a run, which may have no controller."""

from worldmodels.dreams.planner import Planning
from worldmodels.models import checkpoints, kinds
from worldmodels.runs.folder import RunFolder
from worldmodels.runs.trained import TrainedRun
from worldmodels.weights import Weights


def planning_of(run: RunFolder) -> Planning:
    rewarded = run.best.exists() or run.has_signal()
    return Planning(run.config.plan, None, run.config.control, rewarded)


def agent_to_plan_with(run: RunFolder, *, latest: bool = False) -> Weights:
    """With the critic, if one was trained with its C. With no C, one that does nothing."""
    if not run.config.method.is_world_model or (run.best.exists() and not latest):
        return run.best_agent()
    model = TrainedRun(run, latest=True)
    if model.agent is not None:
        return model.agent
    linear = {"kind": "linear"}
    sizes = checkpoints.controller_sizes(model.memory, model.memory.codec)
    idle = kinds.new_controller(sizes | linear)
    meta = {"task": model.task.model_dump(mode="json"), "action_map": "direct", "model": linear}
    controller = Weights("controller", checkpoints.arrays_of(idle), meta, str(run.path))
    return checkpoints.bundle(model.vae_weights, run.load("memory"), controller)
