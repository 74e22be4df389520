"""What every command shares: its options, and how it calls a public function."""

import signal
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any, NoReturn

import click

import worldmodels
from worldmodels.errors import WorldModelsError

Command = Callable[..., Any]
DEBUG = click.option("--debug", is_flag=True, help="Show the traceback of an error.")
JSON = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
VAE = click.option("--vae-path", "vae", metavar="FILE", help="Use this V, not the run's own.")
PRETRAINED = click.option(
    "--pretrained", metavar="NAME", help="Use a shipped agent: carracing or takecover."
)
LATEST = click.option("--latest", is_flag=True, help="Use the newest V, M and C, not the best.")
INGEST = click.option("--ingest", metavar="PIPE", help="Also take episodes from a named pipe.")
OBSERVE = click.option(
    "--observe", type=click.Choice(["pixels", "vector"]), help="Learn from images, or from numbers."
)
SET = click.option(
    "--set", "assignments", multiple=True, metavar="SECTION.KEY=VALUE", help="Change a setting."
)
CLUSTER = click.option(
    "--cluster", metavar="ADDRESS", help="Use a Dask scheduler's workers instead."
)
DEVICE = click.option("--device", metavar="NAME", help="Where networks train.  [default: cpu]")
QUIET = click.option("--quiet", is_flag=True, help="Show only warnings and the result.")
_COMMON = [
    click.option(
        "-c",
        "--config",
        metavar="PRESET_OR_FILE",
        help="A preset, or a TOML or JSON file.  [default: the run folder's own, or carracing]",
    ),
    click.option(
        "-d", "--dir", "run_dir", metavar="RUN_DIR", help="[default: data/runs/<config name>]"
    ),
    SET,
    click.option("--seed", type=int, help="The run's seed; for eval and dream, an episode's."),
    click.option("--workers", type=int, help="Worker processes.  [default: a core each, to 8]"),
    CLUSTER,
    DEVICE,
    QUIET,
    DEBUG,
]


def common(command: Command) -> Command:
    for option in reversed(_COMMON):
        command = option(command)
    return command


# The commands of the classic tool, whose controller was always evolved for real.
_CLASSIC = {
    "record_data": ["record"],
    "train_vae": ["train-vae"],
    "convert_data": ["convert"],
    "train_mem": ["train-mem"],
    "train_ctrl": ["train-es", "--in", "real"],
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        return super().resolve_command(ctx, _CLASSIC.get(args[0], args[:1]) + args[1:])


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(worldmodels.__version__)
def wm() -> None:
    """Learn a model of an environment, and train a controller inside it.

    Try `wm run CartPole-v1` first. Repeat an interrupted command to resume it.
    """


def call(
    name: str,
    *,
    debug: bool,
    assignments: tuple[str, ...] = (),
    talks: bool = False,
    **options: Any,
) -> Any:
    """Call a public function, and turn whatever goes wrong into a short message."""
    signal.signal(signal.SIGTERM, lambda *_: stop("Terminated.", 143))
    try:
        # Whatever an environment prints must not mix with the result.
        with redirect_stdout(sys.stdout if talks else sys.stderr):
            from worldmodels.config.assignments import parse_assignments
            from worldmodels.workers.allocator import keep_freed_memory

            keep_freed_memory()
            if assignments:
                options["overrides"] = parse_assignments(assignments)
            return getattr(worldmodels, name)(**options)
    except KeyboardInterrupt:
        stop("Interrupted.", 130)
    except Exception as error:
        if debug:
            raise
        if isinstance(error, WorldModelsError):
            raise click.ClickException(str(error)) from error
        unexpected = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise click.ClickException(f"{unexpected}\nAdd --debug to see where.") from error


def stop(reason: str, status: int) -> NoReturn:
    click.echo(f"\n{reason} Repeat the command to resume.", err=True)
    sys.exit(status)
