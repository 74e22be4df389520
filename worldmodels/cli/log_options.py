"""The options that say how to read logs."""

import json
import re

import click

from worldmodels.cli.group import Command

# Those of `store.sources.keys`, which `wm --help` should not have to wait for.
ROLES = (
    "observation", "action", "disturbance", "time", "reward", "done", "timeout", "start", "episode",
)  # fmt: skip


def _keys(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> dict[str, str] | None:
    """A comma begins a new role only before a role's name, so a column's name may hold one."""
    next_role = rf",(?=\s*(?:{'|'.join(ROLES)})s?\s*=)"
    keys: dict[str, str] = {}
    for pair in (pair for text in texts for pair in re.split(next_role, text)):
        role, equals, names = pair.partition("=")
        if not equals or role.strip() in keys:
            raise click.BadParameter(f"{pair!r}: give each role once, as ROLE=NAME or ROLE=A+B.")
        keys[role.strip()] = names
    return keys or None


MAP = click.option(
    "--map",
    "keys",
    multiple=True,
    metavar="ROLE=NAME,...",
    callback=_keys,
    help=f"Give arrays or columns their roles: {', '.join(ROLES)}. + joins names. "
    "A disturbance is an input that is measured but not chosen, such as the weather.",
)
STEP = click.option(
    "--step", metavar="TIME", help="Resample a table to this step: 0.5, 20ms, 5s, 15min or 1h."
)
_IMPORT_OPTIONS = [
    MAP,
    STEP,
    click.option(
        "--align",
        type=click.Choice(["before", "after", "reward-first"]),
        help="When a row's observation was seen, beside its action.",
    ),
    click.option(
        "--actions", type=click.Choice(["numbers", "choices", "one-hot"]), help="How to read them."
    ),
    click.option("--pixel-range", nargs=2, type=float, metavar="BLACK WHITE"),
]


ENCODER = click.option(
    "--encoder",
    metavar="NAME_OR_FOLDER",
    help="See images through a pretrained DINOv2, such as facebook/dinov2-small.",
)


def with_encoder(assignments: tuple[str, ...], encoder: str | None) -> tuple[str, ...]:
    """With the settings that `--encoder` stands for."""
    if encoder is None:
        return assignments
    own = {"vae_training.kind": "pretrained", "vae_training.kind_kwargs.model": encoder}
    if twice := own.keys() & {each.partition("=")[0].strip() for each in assignments}:
        raise click.UsageError(f"Give --encoder or --set {min(twice)}, not both.")
    return *assignments, *(f"{key}={json.dumps(value)}" for key, value in own.items())


def import_options(command: Command) -> Command:
    """Adds `keys`, `step`, `align`, `actions` and `pixel_range`, each None unless it is given."""
    for option in reversed(_IMPORT_OPTIONS):
        command = option(command)
    return command
