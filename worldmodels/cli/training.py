"""The commands that record and train."""

import re
import shlex
from typing import Any

import click

from worldmodels.cli.group import (
    INGEST,
    OBSERVE,
    VAE,
    call,
    common,
    wm,
)
from worldmodels.cli.log_options import ENCODER, import_options, with_encoder
from worldmodels.config.methods import METHODS


def parse_seeds(_: click.Context, __: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    spans = [re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", part) for part in text.split(",")]
    ranges = [range(int(x[1]), int(x[2] or x[1]) + 1) if x else range(0) for x in spans]
    if not all(0 < len(seeds) <= 1000 for seeds in ranges):
        raise click.BadParameter(f"{text!r} is not like 0-4 or 0,3,7.")
    return [seed for seeds in ranges for seed in seeds]


@wm.command()
@click.argument("subject", required=False, metavar="[ENV_ID|LOGS]")
@click.option(
    "--steps", type=int, help="Real steps to learn from.  [default: 100000; from images, 400000]"
)
@OBSERVE
@click.option("--seeds", metavar="0-4", callback=parse_seeds, help="A run folder for each seed.")
@click.option("--from", "from_run", metavar="RUN_DIR", help="Fine-tune that run's V and M on LOGS.")
@ENCODER
@import_options
@INGEST
@common
def run(subject: str | None, encoder: str | None, **options: Any) -> None:
    """Run every stage for every round, then evaluate.

    An ENV_ID, a recording or logs get the general method, which needs no config.
    """
    from worldmodels.cli.printing import forecast_text, score_text

    if subject is not None and options["config"] is not None:
        raise click.UsageError("Give an ENV_ID or logs, or -c, not both. --set changes a setting.")
    options["config"] = subject or options["config"]
    options["assignments"] = with_encoder(options["assignments"], encoder)
    whole = call("run", **options)
    for result in whole.get("runs", [whole]):
        if "seed" in result:
            click.echo(f"--- Seed {result['seed']}")
        if "mean" in result:
            click.echo(score_text(result))
        if "mean" in result and "env_steps" in result:
            click.echo(
                f"It learned from {result['env_steps']:,} steps, and validation took "
                f"{result['validation_steps']:,} more."
            )
        if "forecast" in result:
            click.echo(forecast_text(result["forecast"]))
            if "controller" not in result:
                folder = shlex.quote(result["run_dir"])
                click.echo(f"`wm eval -d {folder}` estimates how good the controller is.")
        if result.get("stopped_early"):
            click.echo("It stopped early, at run.stop_at. --steps carries it on.")
        made = "V, M and their" if "controller" in result else "The agent and its"
        click.echo(f"{made} pictures are in {result['run_dir']}")
        if "report" in result:
            click.echo(f"The report is {result['report']}")


@wm.command()
@click.argument("output", required=False, metavar="[OUT.h5]")
@click.option("-n", "--episodes", "--n-games", type=int, help="How many to add.")
@click.option("--agent", metavar="NAME_OR_RUN", help="random, car_racing, or a run folder.")
@click.option("--pipe", metavar="PIPE", help="Send the episodes to a learner's --ingest instead.")
@click.option("--chunk-size", metavar="N", help="Sets recording.chunk_size.")
@click.option("--state-dtype", metavar="TYPE", help="Sets recording.state_dtype.")
@common
def record(**options: Any) -> None:
    """Record episodes, or add to a recording."""
    for key in ("chunk_size", "state_dtype"):
        if (value := options.pop(key)) is not None:
            options["assignments"] += (f"recording.{key}={value}",)
    click.echo(call("record", **options))


@wm.command("train-vae")
@click.argument("recordings", nargs=-1, metavar="[IN.h5]...")
@common
def train_vae(**options: Any) -> None:
    """Train V, which compresses frames."""
    click.echo(call("train_vae", **options))


@wm.command()
@click.argument("recording", required=False, metavar="[IN.h5]")
@click.argument("output", required=False, metavar="[OUT.h5]")
@VAE
@common
def convert(**options: Any) -> None:
    """Encode a recording's frames as latents."""
    click.echo(call("convert", **options))


@wm.command("train-mem")
@click.argument("latents", nargs=-1, metavar="[LATENTS.h5]...")
@VAE
@common
def train_mem(**options: Any) -> None:
    """Train M, which predicts what comes next."""
    click.echo(call("train_mem", **options))


@wm.command("train-ac")
@click.argument("latents", nargs=-1, metavar="[LATENTS.h5]...")
@common
def train_ac(**options: Any) -> None:
    """Train C and a critic, and from images V and M too."""
    click.echo(call("train_ac", **options))


@wm.command("train-es")
@click.argument("latents", nargs=-1, metavar="[LATENTS.h5]...")
@click.option("--in", "world", type=click.Choice(["dream", "real"]), help="Where to evolve.")
@VAE
@click.option("--mdn-path", "memory", metavar="FILE", help="Use this M, not the run's own.")
@common
def train_es(**options: Any) -> None:
    """Validate C, which the paper's method first evolves with CMA-ES."""
    click.echo(call("train_es", **options))


def _add_learner(name: str, summary: str) -> None:
    text = f"Train {summary}.\n\nThe config is {METHODS[name].preset} unless one is named."

    @wm.command(f"train-{name}", help=text)
    @click.option(
        "--warm-start", multiple=True, metavar="RECORDING", help="Learn from these episodes first."
    )
    @INGEST
    @common
    def train(**options: Any) -> None:
        click.echo(call(f"train_{name}", **options))


_add_learner("c51", "C51, a model-free learner")
_add_learner("muzero", "MuZero, which searches a learned model")
_add_learner("alphazero", "AlphaZero, which searches a game's rules")


@wm.command()
@click.argument("recording")
@click.option("-n", "--episodes", type=int, help="Only this many, the stalest.  [default: all]")
@common
def reanalyse(**options: Any) -> None:
    """Search a recording again with the latest MuZero agent."""
    click.echo(call("reanalyse", **options))
