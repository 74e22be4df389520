"""The command that runs a benchmark suite."""

from typing import Any

import click

from worldmodels.cli.group import CLUSTER, DEBUG, DEVICE, JSON, QUIET, SET, call, wm
from worldmodels.cli.training import parse_seeds


@wm.command()
@click.argument("suite", metavar="atari100k|dmc|dmc-pixels|gym")
@click.option("--seeds", metavar="0-4", callback=parse_seeds, help="[default: 0]")
@click.option("--tasks", metavar="A,B", help="Only these, such as Pong,Boxing or walker-run.")
@click.option("--steps", type=int, help="Real steps for each run.  [default: 100000]")
@click.option("-n", "--episodes", type=int, help="Of each run's final score.  [default: 10]")
@click.option("-d", "--dir", "run_dir", metavar="FOLDER", help="[default: data/runs/<suite>]")
@SET
@click.option("--workers", type=int, help="Runs side by side.  [default: a core each, if they fit]")
@CLUSTER
@DEVICE
@JSON
@QUIET
@DEBUG
def bench(tasks: str | None, as_json: bool, **options: Any) -> None:
    """Run a benchmark suite, and compare with published scores."""
    from worldmodels.cli.printing import as_json_text, suite_text

    names = None if tasks is None else [name.strip() for name in tasks.split(",")]
    result = call("bench", tasks=names, **options)
    click.echo(as_json_text(result) if as_json else suite_text(result))
