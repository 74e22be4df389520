"""Reads presets, users' files and overrides into a `Config`."""

import difflib
import json
import os
import tomllib
from collections.abc import Collection, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import InstanceOf, ValidationError

from worldmodels.config.arguments import checked
from worldmodels.config.defaults import FOLLOW_MEMORY_KIND
from worldmodels.config.kinds import FROZEN_KINDS
from worldmodels.config.methods import DEFAULT_PRESET
from worldmodels.config.schema import Config, UnfitPatches
from worldmodels.config.section import Section
from worldmodels.config.unused import RETIRED_PRESETS, moved_keys, refuse_retired, refuse_unread
from worldmodels.errors import WorldModelsError
from worldmodels.progress import log
from worldmodels.text import read_text

MAX_BYTES = 1 << 20
_PRESETS = Path(str(resources.files("worldmodels.presets")))
PATCHES = "vae_training.patch_size"
MEMORY_KIND = "rnn_training.kind"
LEARNER = "run.learner"
ConfigSource = InstanceOf[Config] | Mapping[str, Any] | str | os.PathLike[str]
SectionT = TypeVar("SectionT", bound=Section)


class _UnfitPatchesError(WorldModelsError):
    pass


def preset_names() -> list[str]:
    return sorted(file.stem for file in _PRESETS.glob("*.toml"))


class Loaded(NamedTuple):
    config: Config
    warnings: tuple[str, ...] = ()


class _Values(NamedTuple):
    sections: dict[str, Any]
    own: frozenset[str] = frozenset()  # the keys that are the user's, and not a preset's


@checked
def load_config(
    source: ConfigSource = DEFAULT_PRESET, overrides: Mapping[str, Any] | None = None
) -> Config:
    """A preset, a TOML or JSON file, a dict or a `Config`, with `{"section.key": value}` on top."""
    loaded = load(source, overrides or {})
    for warning in loaded.warnings:
        log.warning(warning)
    return loaded.config


def load(
    source: ConfigSource, overrides: Mapping[str, Any], kept: Mapping[str, Any] | None = None
) -> Loaded:
    """As `load_config`, but the caller shows the warnings. Values that are `kept` take the place
    of the defaults, unless they are of another method than the one that is now named."""
    values = _values(source)
    kept = kept or {}
    sections = values.sections
    stated = flattened(_overridden(sections, overrides))
    learner = stated.get(LEARNER, kept.get(LEARNER))
    if learner != kept.get(LEARNER, learner):
        kept = {}
    refuse_retired(stated, kept)
    kind = stated.get(MEMORY_KIND)
    if kind and kind != kept.get(MEMORY_KIND) and "ensemble" in (kind, kept.get(MEMORY_KIND)):
        kept = {key: x for key, x in kept.items() if not key.startswith(FOLLOW_MEMORY_KIND)}
    if learner == "paper":
        kept = {**flattened(_read("paper").sections), **kept}
    warnings: tuple[str, ...] = ()
    try:
        config = _validate(_overridden(sections, overrides), kept)
    except _UnfitPatchesError as error:
        if PATCHES in overrides:
            raise
        # Patches are only a saving, so they give way to an override that they do not suit. Those
        # that do not suit their own config are a mistake, which this raises.
        size = _validate(sections, kept).vae_training.patch_size
        config = _validate(_overridden(sections, {**overrides, PATCHES: 0}), kept)
        warnings = (f"{PATCHES} is 0 in place of {size}, because {error}",)
    config.note_chosen(moved_keys(config, values.own | _key_names(overrides), kept))
    refuse_unread(config)
    return Loaded(config, warnings)


def restored(values: Mapping[str, Any], stated: Collection[str]) -> Config:
    """A stored config, from all of its values and the names of those that were stated."""
    values = flattened(values)
    if unknown := values.keys() - Config.fields().keys():
        raise WorldModelsError(_unknown(min(unknown)))
    return _validate(_overridden({}, {key: values[key] for key in stated}), values)


def section_with(name: str, section: SectionT, changes: Mapping[str, Any]) -> SectionT:
    """With other values for some keys, given as keywords. None leaves a key as it is."""
    given = {key: value for key, value in changes.items() if value is not None}
    try:
        return section.model_validate({**vars(section), **given})
    except ValidationError as error:
        first = error.errors()[0]
        raise WorldModelsError(_explain({**first, "loc": (name, *first["loc"])})) from error


def kept_by(stored: Config) -> dict[str, Any]:
    """What a run that has begun keeps when its config is given again: its method, and the defaults
    that it began with. The kinds of V and C go on following the keys that imply them."""
    # A key that does nothing is kept too, so that a stored config is never refused for it.
    idle = stored.unread() | stored.ignored().keys()
    given_again = stored.stated().keys() - idle - {LEARNER}
    if stored.vae_training.kind in FROZEN_KINDS:
        given_again.discard("vae_training.kind")
    implied = {"es_training.kind"}
    has_images = "image" in stored.general.read.values() or not stored.general.read
    if has_images and stored.vae_training.kind in ("dense", "conv", "patches", "keypoints"):
        implied.add("vae_training.kind")
    return {key: x for key, x in stored.flat().items() if key not in given_again | implied}


def flattened(sections: Mapping[str, Any]) -> dict[str, Any]:
    """By `section.key` names, which some may have already."""
    values: dict[str, Any] = {}
    for name, section in sections.items():
        if "." not in name and isinstance(section, Mapping):
            values |= {f"{name}.{key}": value for key, value in section.items()}
        else:
            values[name] = section
    return values


def _key_names(values: Mapping[str, Any]) -> frozenset[str]:
    """An entry of a table counts as the table."""
    return frozenset(".".join(name.split(".")[:2]) for name in flattened(values))


def _values(source: ConfigSource) -> _Values:
    if isinstance(source, Config):
        stated = source.stated() | {LEARNER: source.run.learner}
        return _Values(_overridden({}, stated), source.chosen)
    if isinstance(source, Mapping):
        return _extended(source, Path(), ())
    return _read(os.fspath(source))


def _overridden(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(values)
    for name, value in overrides.items():
        *parents, key = name.split(".")
        if not parents:
            raise WorldModelsError(_unknown(name))
        table = values
        for parent in parents:
            if not isinstance(table.get(parent, {}), Mapping):
                raise WorldModelsError(_unknown(name))
            table[parent] = dict(table.get(parent, {}))  # it may be the caller's
            table = table[parent]
        table[key] = value
    return values


def _validate(sections: object, kept: Mapping[str, Any]) -> Config:
    try:
        return Config.model_validate(sections, context=kept)
    except ValidationError as error:
        first = error.errors()[0]
        if isinstance(first.get("ctx", {}).get("error"), UnfitPatches):
            raise _UnfitPatchesError(_explain(first)) from error
        raise WorldModelsError(_explain(first)) from error


def _read(source: str, folder: Path = Path(), children: tuple[Path, ...] = ()) -> _Values:
    """A preset, or a file relative to `folder`, on top of whatever it extends."""
    presets = preset_names()
    path = _PRESETS / f"{source}.toml" if source in presets else folder / Path(source).expanduser()
    if not path.is_file():
        if source in RETIRED_PRESETS:
            raise WorldModelsError(
                f"There is no longer a preset {source}. {RETIRED_PRESETS[source]}. A run that it "
                f"began opens with only its folder, as in -d data/runs/{source}."
            )
        named = f"{children[-1]} extends {source!r}, which" if children else repr(source)
        raise WorldModelsError(
            f"{named} is neither a config file nor a preset ({', '.join(presets)})."
        )
    chain = (*children, path)
    if any(map(path.samefile, children)):
        raise WorldModelsError(f"A config extends itself: {' extends '.join(map(str, chain))}.")
    sections = read_table(path)
    if _is_classic(path, sections):
        sections["extends"] = "paper"
    values = _extended(sections, path.parent, chain)
    return _Values(values.sections) if source in presets else values


def _is_classic(path: Path, sections: dict[str, Any]) -> bool:
    """The classic tool's configs are JSON, name their checkpoints, and have no other sections."""
    own = {"general", "vae_training", "rnn_training", "es_training"}
    names_files = any(key.endswith(".ckpt_path") for key in flattened(sections))
    return path.suffix.lower() != ".toml" and sections.keys() <= own and names_files


def _extended(table: Mapping[str, Any], folder: Path, chain: tuple[Path, ...]) -> _Values:
    """Sections, or `section.key` names, or both, on top of the config that `extends` names."""
    sections = {name: value for name, value in table.items() if "." not in name}
    keys = {name: value for name, value in table.items() if "." in name}
    for name in keys:
        section, _, key = name.partition(".")
        if isinstance(sections.get(section), Mapping) and key in sections[section]:
            raise WorldModelsError(f"{name} is given twice: by that name, and in its section.")
    base = _Values({})
    if "extends" in sections:
        parent = sections.pop("extends")
        if not isinstance(parent, str | os.PathLike):
            raise WorldModelsError(f"extends = {parent!r}: must name one preset or file.")
        base = _read(os.fspath(parent), folder, chain)
    merged = _overridden(_merged(base.sections, sections), keys)
    return _Values(merged, base.own | _key_names(sections | keys))


def _merged(base: dict[str, Any], sections: dict[str, Any]) -> dict[str, Any]:
    """Each key replaces the base's. A table is one value."""
    merged = dict(base)
    for name, section in sections.items():
        both = isinstance(section, Mapping) and isinstance(base.get(name), dict)
        merged[name] = {**base[name], **section} if both else section
    return merged


def read_table(path: Path) -> dict[str, Any]:
    """A TOML or JSON file."""
    if path.stat().st_size > MAX_BYTES:
        raise WorldModelsError(f"{path} is too large for a config: the limit is 1 MiB.")
    text = read_text(path)
    if not text.strip():
        raise WorldModelsError(f"{path} is empty. `wm init ENV_ID` writes a config to start from.")
    is_json = text.lstrip().startswith("{") or path.suffix.lower() == ".json"
    try:
        if is_json:
            values = json.loads(text, object_pairs_hook=_without_repeats)
        else:
            values = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        kind = "JSON" if is_json else "TOML"
        raise WorldModelsError(f"{path} is not valid {kind}: {error}.") from error
    if not isinstance(values, dict):
        raise WorldModelsError(f"{path} must hold sections of keys, such as general.game_name.")
    return values


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} is given twice")
        table[key] = value
    return table


def _unknown(name: str) -> str:
    if name.split(".")[-1] == "extends":
        return "extends belongs at the top of a config file, before its first section."
    keys = list(Config.fields())
    # A real key in the wrong section is a better guess than a similar key in this one.
    known = [key for key in keys if key.split(".")[1] == name.split(".")[-1]]
    known = known if "." in name else known[:1]
    known = known or (keys if "." in name else [*keys, *Config.model_fields, "extends"])
    nearest = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0)[0]
    return f"There is no setting {name}. Did you mean {nearest}?"


def _explain(error: Mapping[str, Any]) -> str:
    name = ".".join(str(part) for part in error["loc"][:2])
    if error["type"] == "extra_forbidden":
        return _unknown(name)
    problem = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if not name or (error["type"] == "value_error" and "." not in name):
        return f"{problem}."
    if error["type"] == "model_type":
        problem = "must be a section of keys"
    return f"{name} = {error['input']!r}: {problem[0].lower()}{problem[1:]}."
