"""The stages that come in two forms, each in the form that a run's config asks for."""

from collections.abc import Sequence
from pathlib import Path

from worldmodels.errors import WorldModelsError
from worldmodels.models.checkpoints import memory_from
from worldmodels.runs.folder import RunFolder
from worldmodels.runs.history import load_history
from worldmodels.stages import train_ac as control
from worldmodels.stages.carry_mem import carry_mem
from worldmodels.stages.convert import convert
from worldmodels.stages.evolve_read_out import evolve_read_out
from worldmodels.stages.record import record as record_episodes
from worldmodels.stages.record_steps import record_steps
from worldmodels.stages.train_es import train_es as evolve_controller
from worldmodels.stages.train_mem import train_mem as fit_mem
from worldmodels.stages.train_vae import train_vae
from worldmodels.store.recording import PathLike
from worldmodels.training.fit import Callback


def begin_round(run: RunFolder) -> None:
    """Record, train V and convert."""
    if run.config.general.game_name:
        with run.timing("record"):
            record(run, fill_round=True)
    elif run.evolved:
        run.round += 1
        run.evolved = False
        run.save()
    for stage in (train_vae, convert):
        with run.timing(stage.__name__):
            stage(run)


def record(
    run: RunFolder,
    output: Path | None = None,
    episodes: int | None = None,
    agent: PathLike | None = None,
    *,
    fill_round: bool = False,
) -> Path:
    if run.config.recording.steps and (output, episodes, agent) == (None, None, None):
        return record_steps(run)
    return record_episodes(run, output, episodes, agent, fill_round=fill_round)


def train_mem(
    run: RunFolder,
    latents: Sequence[Path] = (),
    vae: Path | None = None,
    callbacks: Sequence[Callback] = (),
) -> Path:
    if not run.config.rnn_training.carry_on:
        return fit_mem(run, latents, vae, callbacks)
    carry_mem(run, load_history(run, latents, vae), latents)
    for callback in callbacks:
        callback.on_epoch_end(memory_from(run.load("memory")), f"round{run.round}")
    return run.memory


def train_ac(run: RunFolder, latents: Sequence[Path] = ()) -> Path:
    control.require_updates(run)
    return control.train_ac(run, load_history(run, latents or _latents_of_m(run)))


def train_es(
    run: RunFolder,
    latents: Sequence[Path] = (),
    vae: Path | None = None,
    memory: Path | None = None,
) -> Path:
    if not run.config.has_critic_stage:
        return evolve_controller(run, latents, vae, memory)
    if vae or memory:
        raise WorldModelsError("After train-ac, C fits only the run's own V and M. Name no others.")
    return evolve_read_out(run, load_history(run, latents or _latents_of_m(run)))


def _latents_of_m(run: RunFolder) -> list[Path]:
    return [run.path / name for name in run.load("memory").meta["latents"]]
