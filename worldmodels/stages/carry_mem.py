"""Trains M for one round, on from where the last one left it."""

from collections.abc import Sequence
from pathlib import Path

from worldmodels.progress import log
from worldmodels.replay.history import History
from worldmodels.runs.folder import RunFolder
from worldmodels.runs.latents import relative
from worldmodels.store import weights
from worldmodels.training.dynamics import KIND, MemoryRound
from worldmodels.training.trainee import average_in
from worldmodels.weights import Weights


def carry_mem(run: RunFolder, history: History, latents: Sequence[Path] = ()) -> Path:
    state = plan_memory(run, run.round)(history)
    save_memory(run, state, latents)
    log.info(f"memory: trained on {history.steps:,} steps")
    return run.memory


def plan_memory(run: RunFolder, round_: int) -> MemoryRound:
    state = weights.load_if_present(run.memory_state, KIND)
    if state is None and run.memory.exists():
        log.warning(f"M starts afresh, since there is no {run.memory_state} to carry on from.")
    return MemoryRound(run.config.rnn_training, run.seed, round_, run.compute.device, state)


def save_memory(run: RunFolder, state: Weights, latents: Sequence[Path] = ()) -> None:
    weights.save(run.memory_state, state)
    meta = {name: state.meta[name] for name in ("model", "vae", "job", "round")}
    meta["latents"] = [relative(path, run.path) for path in latents or [run.latents]]
    meta |= {"config": run.config.rnn_training.model_dump(mode="json"), "seed": run.seed}
    weights.save(run.memory, Weights("memory", average_in(state, "memory"), meta))
    row = {"round": run.round, "job": state.meta["job"], "epoch": 1, **state.meta["figures"]}
    run.logs.add("memory", [row], key=("job", "epoch"))
