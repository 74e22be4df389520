"""Reads presets, users' files and `--set` options into a `Config`."""

import difflib
import json
import os
import tomllib
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import InstanceOf, ValidationError

from worldmodels.config.arguments import checked
from worldmodels.config.methods import DEFAULT_PRESET
from worldmodels.config.schema import Config, UnfitPatches
from worldmodels.config.section import Entry
from worldmodels.errors import WorldModelsError
from worldmodels.progress import log

MAX_BYTES = 1 << 20
_PRESETS = Path(str(resources.files("worldmodels.presets")))
PATCHES = "vae_training.patch_size"
ConfigSource = InstanceOf[Config] | Mapping[str, Any] | str | os.PathLike[str]


class _UnfitPatchesError(WorldModelsError):
    pass


def preset_names() -> list[str]:
    return sorted(file.stem for file in _PRESETS.glob("*.toml"))


class Loaded(NamedTuple):
    config: Config
    warnings: tuple[str, ...] = ()


@checked
def load_config(
    source: ConfigSource = DEFAULT_PRESET, overrides: Mapping[str, Any] | None = None
) -> Config:
    """A preset, a TOML or JSON file, a dict or a `Config`, with `{"section.key": value}` on top."""
    loaded = load(source, overrides or {})
    for warning in loaded.warnings:
        log.warning(warning)
    return loaded.config


def load(source: ConfigSource, overrides: Mapping[str, Any]) -> Loaded:
    """As `load_config`, but the caller shows the warnings."""
    values = _values(source)
    try:
        return Loaded(validate(_overridden(values, overrides)))
    except _UnfitPatchesError as error:
        if PATCHES in overrides:
            raise
        # Patches are only a saving, so they give way to an override that they do not suit. Those
        # that do not suit their own config are a mistake, which this raises.
        size = validate(values).vae_training.patch_size
        config = validate(_overridden(values, {**overrides, PATCHES: 0}))
        return Loaded(config, (f"{PATCHES} is 0 in place of {size}, because {error}",))


def _values(source: ConfigSource) -> dict[str, Any]:
    """A dict holds sections, as a file does, or `section.key` names, or both."""
    if isinstance(source, Config):
        return source.model_dump()
    if not isinstance(source, Mapping):
        return _read(os.fspath(source))
    sections = {name: value for name, value in source.items() if "." not in name}
    keys = {name: value for name, value in source.items() if "." in name}
    for name in keys:
        section, _, key = name.partition(".")
        if isinstance(sections.get(section), Mapping) and key in sections[section]:
            raise WorldModelsError(f"{name} is given twice: by that name, and in its section.")
    return _overridden(_extended(sections, Path(), ()), keys)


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


def began_with(preset: str, stored: Config) -> bool:
    """A guess, for a run folder that does not name its preset: no other preset, in any release,
    differs from the stored config in fewer keys. Nor do the defaults, which files start from."""

    def nearest(name: str) -> int:
        files = [_PRESETS / f"{name}.toml", *_PRESETS.glob(f"earlier/{name}.*.toml")]
        return min(len(stored.differences(load_config(file))) for file in files)

    from_defaults = len(stored.differences(Config()))
    return nearest(preset) <= min(from_defaults, *map(nearest, preset_names()))


def validate(values: object) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        if isinstance(first.get("ctx", {}).get("error"), UnfitPatches):
            raise _UnfitPatchesError(_explain(first)) from error
        raise WorldModelsError(_explain(first)) from error


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """`section.key=value` options. A value is JSON or TOML if it parses as such, else text.
    For a key that takes text, what only looks like a number, a date or `true` stays as typed."""
    overrides = {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise WorldModelsError(f"--set takes section.key=value, not {assignment!r}.")
        value = _parse_value(text)
        as_typed = _takes_text(name) and not isinstance(value, str | list | None)
        overrides[name] = text if as_typed else value
    return overrides


def _takes_text(name: str) -> bool:
    field = Config.fields().get(name)
    return field is not None and field.annotation in (str, tuple[Entry, ...])


def _parse_value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        try:
            return tomllib.loads(f"value = {text}")["value"]
        except ValueError:
            return text


def _read(source: str, folder: Path = Path(), children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """A preset, or a file relative to `folder`, on top of whatever it extends."""
    presets = preset_names()
    path = _PRESETS / f"{source}.toml" if source in presets else folder / Path(source).expanduser()
    if not path.is_file():
        named = f"{children[-1]} extends {source!r}, which" if children else repr(source)
        raise WorldModelsError(
            f"{named} is neither a config file nor a preset ({', '.join(presets)})."
        )
    chain = (*children, path)
    if any(map(path.samefile, children)):
        raise WorldModelsError(f"A config extends itself: {' extends '.join(map(str, chain))}.")
    return _extended(read_table(path), path.parent, chain)


def _extended(values: dict[str, Any], folder: Path, chain: tuple[Path, ...]) -> dict[str, Any]:
    """Each key replaces that of the config that `extends` names. A table is one value."""
    if "extends" not in values:
        return values
    parent = values.pop("extends")
    if not isinstance(parent, str | os.PathLike):
        raise WorldModelsError(f"extends = {parent!r}: must name one preset or file.")
    base = _read(os.fspath(parent), folder, chain)
    for name, section in values.items():
        both = isinstance(section, Mapping) and isinstance(base.get(name), dict)
        base[name] = {**base[name], **section} if both else section
    return base


def read_text(path: Path) -> str:
    """A config file in any Unicode encoding, with any line endings."""
    if path.stat().st_size > MAX_BYTES:
        raise WorldModelsError(f"{path} is too large for a config: the limit is 1 MiB.")
    raw = path.read_bytes()
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise WorldModelsError(f"{path} is not Unicode text. Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_table(path: Path) -> dict[str, Any]:
    """A TOML or JSON file."""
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
    keys = list(Config().flat())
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
