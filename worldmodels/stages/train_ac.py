"""Trains C and a critic for one round, together with V and M if V learns features."""

from dataclasses import replace
from pathlib import Path

from worldmodels.config.model_sections import Training
from worldmodels.errors import WorldModelsError
from worldmodels.models import checkpoints
from worldmodels.progress import log
from worldmodels.replay.history import History
from worldmodels.runs.folder import RunFolder
from worldmodels.store import weights
from worldmodels.training.control import KIND, ControlRound
from worldmodels.training.spec import end_epoch, for_epochs
from worldmodels.weights import Weights, check_pair


def require_critic(run: RunFolder) -> None:
    if not run.config.has_critic_stage:
        raise WorldModelsError(
            'train-ac is a stage of the general method, which run.learner = "general" chooses.'
        )


def train_ac(run: RunFolder, history: History) -> Path:
    state = plan_control(run)(history)
    save_control(run, history, state)
    figures = ", ".join(f"{name} {x:.3g}" for name, x in state.meta["figures"].items())
    log.info(f"controller and critic: {figures.replace('_', ' ')}")
    return run.controller


def plan_control(run: RunFolder) -> ControlRound:
    model = run.load("vae")
    if not run.config.learns_features:
        vae, model = model, run.load("memory")
        check_pair(model.origin, model.meta.get("vae"), vae, "wm train-mem")
    state = weights.load_if_present(run.control_state, KIND)
    if state is None and run.controller.exists():
        who = "M and C start" if run.config.learns_features else "C starts"
        log.warning(f"{who} again, since there is no {run.control_state} to carry on from.")
    return ControlRound(run.config, run.round, run.compute.device, model, state)


def save_control(run: RunFolder, history: History, state: Weights) -> None:
    """The state goes first. All else is made from it, so a resumed run only writes that again."""
    settings = run.config.es_training
    weights.save(run.control_state, state)
    if run.config.learns_features:
        _save_world_model(run, state)
    vae, memory = run.load("vae"), run.load("memory")
    meta = {"vae": vae.identity, "memory": memory.identity, "round": state.meta["round"]}
    meta |= {"task": history.task.model_dump(mode="json"), "action_map": "direct", "samples": True}
    meta |= {
        "config": settings.model_dump(mode="json"),
        "model": settings.sizes(),
        "seed": run.seed,
    }
    controller = Weights(
        "controller", checkpoints.average_in(state, "controller"), meta, str(run.controller)
    )
    weights.save(run.controller, controller)
    if history.has_signal():  # until then C knows nothing, and the explorer goes on playing
        agent = checkpoints.bundle(vae, memory, controller, checkpoints.critic_in(state))
        # The next round has been played while C trained.
        weights.save(run.player_file(run.round + 2), agent)
    figures = dict(sorted(state.meta["figures"].items()))  # as they come back from the file
    row = {"round": run.round, "env_steps": history.env_steps, **figures}
    run.logs.add("actor_critic", [row], key=["round"])


def _save_world_model(run: RunFolder, state: Weights) -> None:
    def described(kind: str, settings: Training) -> Weights:
        meta = {"model": state.meta[f"{kind}_model"], "config": settings.model_dump(mode="json")}
        return Weights(kind, checkpoints.average_in(state, kind), meta | {"round": run.round})

    vae = described("vae", run.config.vae_training)
    memory = described("memory", run.config.rnn_training)
    pairing = {"vae": vae.identity, "latents": [run.latents.name]}
    weights.save(run.vae, vae)
    weights.save(run.memory, replace(memory, meta=memory.meta | pairing))
    if callbacks := for_epochs(run.callbacks):
        end_epoch(callbacks, checkpoints.memory_from(memory), run.round, 1)
