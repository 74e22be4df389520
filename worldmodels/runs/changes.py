"""Refuses a change to a run's settings that could not be applied. Keys declare what they affect."""

import inspect
from pathlib import Path
from typing import Any

from worldmodels.config import trust
from worldmodels.config.model_sections import VaeTraining
from worldmodels.config.roles import Affects, Incidental, Recorded, Shapes
from worldmodels.config.schema import Config, General
from worldmodels.errors import WorldModelsError
from worldmodels.models import kinds
from worldmodels.models.controller import Controller
from worldmodels.models.memory import Memory
from worldmodels.models.vision import Vision
from worldmodels.runs.folder import RunFolder
from worldmodels.store import parts
from worldmodels.store.recording import Recording

INTERFACES: dict[str, Any] = {
    "vae_training": Vision,
    "rnn_training": Memory,
    "es_training": Controller,
}


def check_changes(run: RunFolder) -> None:
    """Against what the folder holds, for any command that writes to it."""
    for section, file in _networks(run).items():
        for key in getattr(run.config, section).keys_with(Shapes):
            if f"{section}.{key}" in run.changes and file.exists():
                raise _refusal(run, f"{section}.{key}", f"{file} was made with it")
    if "run.learner" in run.changes and (run.best.exists() or run.latest.exists()):
        raise _refusal(run, "run.learner", "this folder holds that learner's agent")
    _check_recording(run)
    if "general.generating_agent" in run.changes and (run.state.round_done or run.round > 1):
        raise _refusal(run, "general.generating_agent", "it plays only round 1", ", use --agent")
    _check_vae_training(run)


def _check_vae_training(run: RunFolder) -> None:
    epochs = run.config.vae_training.epochs
    # A key with no other role only says how to train.
    others = {*VaeTraining.keys_with(Incidental), *VaeTraining.keys_with(Affects)}
    if run.config.learns_features and run.control_state.exists():
        others.add("learning_rate")
        explanation = "only train-ac trains V now, and it does not read that", ""
    elif run.vae.exists() and not any(epochs[run.round - 1 :] or epochs[-1:]):
        explanation = "V has no epochs left", ", raise vae_training.epochs"
    else:
        return
    for key in VaeTraining.model_fields:
        if (name := f"vae_training.{key}") in run.changes and key not in others:
            raise _refusal(run, name, *explanation)


def _networks(run: RunFolder) -> dict[str, Path]:
    return {
        "vae_training": run.vae,
        "rnn_training": run.memory,
        "es_training": run.controller,
        "ac_training": run.control_state,
    }


def _check_recording(run: RunFolder) -> None:
    pieces = [run.rollouts] if run.rollouts.exists() else parts.pending(run.rollouts)
    for key, role in General.keys_with(Recorded).items():
        if (name := f"general.{key}") in run.changes and pieces:
            with Recording(pieces[0]) as recording:
                stated = recording.header.env | {"state_shape": list(recording.input_shape)}
                stated["read"] = {view.name: view.read_as for view in recording.header.readings}
            new = run.config.flat()[name]
            dropped = key == "game_name" and not new  # a recording can outlive its simulator
            if stated.get(role.stored_as or key, new) != new and not dropped:
                raise _refusal(run, name, f"{run.rollouts} was made with another value")


def check_remaining_work(run: RunFolder, more_to_learn: bool = False) -> None:
    """For a command that trains to the end of the run."""
    config = run.config
    replays = not config.method.is_world_model
    begun = run.learning_state is not None if replays else run.rollouts.exists()
    fixed = Config.keys_for(Affects.START | Affects.LEARNER_START if replays else Affects.START)
    for key in run.changes:
        if key in ("run.rounds", "run.steps") and config.rounds < run.round:
            raise _refusal(run, key, f"this run has reached round {run.round}")
        if begun and key in fixed:
            raise _refusal(run, key, "this run has begun")
        if run.finished and not more_to_learn and key not in Config.keys_for(Affects.CLOSING):
            limit = "run.steps" if config.run.steps else "run.rounds"
            remedy = ", raise its limit" if replays else f", raise {limit}"
            raise _refusal(run, key, "this run is finished", remedy)


def require_world_model(folder: RunFolder) -> None:
    if not folder.config.method.is_world_model:
        raise WorldModelsError(
            f"This config is for {folder.config.run.learner}, which has no V, M or C. Name a world "
            "model's with -c, and a run folder of its own."
        )


def _refusal(run: RunFolder, key: str, reason: str, remedy: str = "") -> WorldModelsError:
    return WorldModelsError(
        f"Cannot change {key} from {run.changes[key]!r} to {run.config.flat()[key]!r}: "
        f"{reason}.\nKeep the old value{remedy}, or start a new run folder with -d."
    )


def check_loss_term(run: RunFolder) -> None:
    """A mistake in naming it should not wait until the first round is played."""
    settings = run.config.rnn_training
    if not (name := settings.loss_term):
        return
    if ":" not in name:
        raise WorldModelsError(f'rnn_training.loss_term must be "module:function", not {name!r}.')
    run.require_trust("rnn_training.loss_term")
    try:
        inspect.signature(trust.find(name)).bind("memory", "batch", **settings.loss_term_kwargs)
    except Exception as error:
        raise WorldModelsError(
            f"Cannot call {name!r} with (memory, batch, **rnn_training.loss_term_kwargs): "
            f"{type(error).__name__}: {error}"
        ) from error


def check_kinds(run: RunFolder) -> None:
    """A mistake in naming C's class should not wait until V and M are trained."""
    if not run.config.method.is_world_model:
        return
    if run.config.learns_features and not run.config.general.game_name:
        raise WorldModelsError(
            'vae_training.kind = "features" needs a simulator to train with. For logs alone, '
            "leave the kind out, in a run folder of their own."
        )
    for section, interface in INTERFACES.items():
        settings = getattr(run.config, section)
        run.require_trust(f"{section}.kind")
        asked = inspect.signature(kinds.find(interface, settings.kind)).parameters
        if _networks(run)[section].exists():
            continue
        for key, role in settings.keys_with(Shapes).items():
            is_argument = key not in ("kind", "kind_kwargs", "latent_space_dim")
            is_taken = (role.stored_as or key) in asked or run.config.general.read
            is_asked_for = f"{section}.{key}" in run.config.chosen and getattr(settings, key)
            if is_asked_for and is_argument and not is_taken:
                raise WorldModelsError(
                    f"{section}.{key} has no effect, since the kind {settings.kind} does not take "
                    "it. Leave it out."
                )
