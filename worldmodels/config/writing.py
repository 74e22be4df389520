"""Writes configs as TOML for people to edit."""

from collections.abc import Mapping
from typing import Any

import tomlkit

from worldmodels.config.schema import Config
from worldmodels.errors import WorldModelsError

_HEADING = "Keys that are left out keep their defaults."
# These are written even at their defaults.
_COMMENTS = {
    "general.game_name": 'A Gymnasium id, "module:Id" or "module:factory".',
    "general.env_kwargs": "Keyword arguments for it.",
    "general.state_shape": "What V sees: [height, width, 1 or 3], or [length] for a vector.",
    "general.read": "Each part of the observation: image, planes, numbers, categories or ignore.",
    "general.crop_range": 'Cut away scores and borders before resizing: "[30:183, 28:131, :]".',
    "general.action_repeat": "Steps for each decision. Raise it if one step changes very little.",
    "recording.steps": "Environment steps to play in each round; the last value repeats.",
    "recording.noise": "The range of a factor on the controller's own exploration.",
    "vae_training.latent_space_dim": "The size of z.",
    "vae_training.epochs": "For each round. With 0, V stays as it is.",
    "rnn_training.steps_per_epoch": "Updates of M in an epoch. Raise it if dreams drift.",
    "rnn_training.temperature": "Raise it if the controller exploits the dream.",
    "ac_training.updates": "Of C and the critic, in each round. More learn more, in more time.",
    "ac_training.discount": "Raise it if actions pay off only hundreds of decisions later.",
    "es_training.hidden_layers": "C's layers under its linear read-out.",
    "es_training.epochs": "Generations of CMA-ES on the read-out, before each validation.",
    "es_training.validation_share": "The most steps for validation, as a share of the others.",
    "run.rounds": "0 is as many as run.steps needs.",
    "run.steps": "The budget of environment steps. Raise it to carry a run on.",
    "run.stop_at": "Stop once the agent is shown to score this.",
}


def as_toml(config: Config) -> str:
    document = tomlkit.document()
    document.add(tomlkit.comment(_HEADING))
    defaults = Config().flat()
    for name, value in config.flat().items():
        if value is not None and (name in _COMMENTS or value != defaults[name]):
            _put(document, name, value)
    return tomlkit.dumps(document)


def edited(text: str, changes: Mapping[str, Any]) -> str:
    """The text with new values, and with its own comments."""
    document = tomlkit.parse(text)
    for name, value in changes.items():
        _put(document, name, value)
    return tomlkit.dumps(document)


def _put(document: tomlkit.TOMLDocument, name: str, value: Any) -> None:
    section, key = name.split(".")
    table = document.setdefault(section, tomlkit.table())
    if value is None:
        table.pop(key, None)
        return
    if name in _COMMENTS and key not in table and isinstance(table, tomlkit.items.Table):
        table.add(tomlkit.comment(_COMMENTS[name]))
    try:
        # Inline, or a dict would become a section and leave its comment behind.
        table[key] = tomlkit.inline_table().add(key, _spaced(value)).item(key)
    except tomlkit.exceptions.ConvertError:
        raise WorldModelsError(f"TOML has no null. Leave it out of {name}.") from None


def _spaced(value: Any) -> Any:
    """Only a table that is filled key by key gets spaces after its commas."""
    if not isinstance(value, Mapping):
        return value
    table = tomlkit.inline_table()
    table.update(value)
    return table
