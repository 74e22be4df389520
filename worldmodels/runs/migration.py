"""Reads a run folder of an earlier format. Nothing else knows of those."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from worldmodels.config.loading import flattened, load_config, read_table, restored
from worldmodels.config.schema import Config
from worldmodels.config.unused import RETIRED
from worldmodels.errors import WorldModelsError
from worldmodels.runs.given_episodes import identity_of_given
from worldmodels.runs.search_work import search_work
from worldmodels.store import weights
from worldmodels.store.metrics import column, read_rows
from worldmodels.store.recording import Recording

# Its other defaults are those of the preset `paper`. Its config file left out what equalled them.
_DEFAULTS: dict[str, Any] = {
    "ac_training.dreams": 128,
    "ac_training.horizon": 4,
    "ac_training.recency": 2.0,
    "ac_training.discount": 0.996,
    "ac_training.trace": 0.95,
    "ac_training.learning_rate": 1.5e-3,
    "ac_training.entropy_gap": [0.35, 1.45],
    "ac_training.critic_layers": [128, 128],
    "ac_training.critic_learning_rate": 3e-3,
    "ac_training.caution": 1.0,
    "plan.candidates": 128,
    "plan.iterations": 2,
}


def from_version_1(content: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Version 1 had the paper's defaults, implied its method, and kept its progress in a log."""
    config = _config(flattened(content["config"]))
    round_ = max(int(content["round"]), 1)
    rows = read_rows(folder / Path(config.es_training.logs_dir).expanduser() / "rounds.csv")
    # A finish follows its round's own row, and is the only other row of that round.
    in_last_round = [row for row in rows if row.get("round") == str(round_)]
    had_finish = len(in_last_round) > 1 and in_last_round[-1].get("world") == "real"
    return {
        "format_version": 1,
        "config": config.model_dump(mode="json"),
        "stated": list(config.stated()),
        "preset": content.get("preset"),
        "editable": bool(content.get("editable")),
        "round": round_,
        "round_done": bool(content["evolved"]),
        "validations": _validations(rows),
        "finish": config.finish.model_dump(mode="json") if had_finish else None,
        "search": _search(folder, config, round_),
        "logs": _given_episodes(folder, config),
    }


def config_file(path: Path) -> dict[str, Any]:
    """What the config file in a folder of version 1 means now."""
    values = _upgraded(flattened(read_table(path)))
    if isinstance(base := values.get("extends"), str) and (path.parent / base).is_file():
        values["extends"] = path.parent / base
    return values


def config_file_edits(path: Path) -> dict[str, Any]:
    """The changes that make it say so. None takes a key out."""
    return _edits(flattened(read_table(path)))


def _edits(values: Mapping[str, Any]) -> dict[str, Any]:
    edits: dict[str, Any] = dict.fromkeys(RETIRED.keys() & values.keys())
    if values.get("ac_training.world") == "real":
        edits["ac_training.horizon"] = 0
    return edits


def _upgraded(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: x for key, x in {**values, **_edits(values)}.items() if key not in RETIRED}


def _config(stored: dict[str, Any]) -> Config:
    stored = _upgraded(stored)
    paper = load_config("paper").flat() | _DEFAULTS
    # An empty kind went by the other keys, as one that is left out does now.
    implied: dict[str, Any] = {"vae_training.kind": "", "es_training.kind": ""}
    values = paper | implied | {key: value for key, value in stored.items() if value != ""}
    values["general.game_name"] = stored.get("general.game_name", paper["general.game_name"])
    if values["run.learner"] in ("world_model", "paper"):
        values["run.learner"] = "general" if np.any(values["ac_training.updates"]) else "paper"
    if values["run.learner"] == "general" and not np.any(values["vae_training.epochs"]):
        grids = {"image", "planes"} & set(values["general.read"].values())
        if values["general.read"] and not grids:
            values["vae_training.kind"] = "numbers"
    stated = [key for key, value in values.items() if value not in (paper[key], implied.get(key))]
    return restored(values, stated)


def _validations(rows: list[dict[str, str]]) -> list[dict[str, Any]]:
    rounds = column(rows, "round")
    steps = np.diff(np.nan_to_num(column(rows, "validation_steps")), prepend=0).clip(min=0)
    means = column(rows, "return_mean")
    bounds = column(rows, "holds")
    return [
        {
            "round": int(rounds[n]),
            "steps": int(steps[n]),
            "mean": means[n] if np.isfinite(means[n]) else None,
            "lower_bound": bounds[n] if np.isfinite(bounds[n]) else None,
        }
        for n in np.flatnonzero(np.isfinite(rounds) & ((steps > 0) | np.isfinite(means)))
    ]


def _search(folder: Path, config: Config, round_: int) -> dict[str, Any] | None:
    """The round's own, if it has begun. The log says which round a search was of."""
    settings = config.es_training
    rows = read_rows(folder / Path(settings.logs_dir).expanduser() / "controller.csv")
    jobs = {row.get("job") for row in rows if row.get("round") == str(round_)}
    with suppress(WorldModelsError):
        job = weights.load(folder / Path(settings.ckpt_path).expanduser(), "search").meta.get("job")
        memory = weights.load(folder / Path(config.rnn_training.ckpt_path).expanduser(), "memory")
        if job in jobs:
            return {"job": job, "work": search_work(config, round_, memory.identity)}
    return None


def _given_episodes(folder: Path, config: Config) -> str | None:
    """Its latents name the episodes that it has trained on."""
    with suppress(WorldModelsError), Recording(folder / "latents.h5") as file:
        return identity_of_given(file.columns["source"], file.columns["round"], config)
    return None
