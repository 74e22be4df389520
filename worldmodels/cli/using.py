"""The commands that use what a run has learned."""

from typing import Any

import click

from worldmodels.cli.group import (
    DEBUG,
    JSON,
    LATEST,
    PRETRAINED,
    call,
    common,
    wm,
)
from worldmodels.cli.log_options import MAP, STEP


@wm.command()
@click.option("--second", is_flag=True, help="Let the agent move first.")
@common
def play(**options: Any) -> None:
    """Play a board game against a trained agent."""
    call("play_game", talks=True, **options)


@wm.command("eval")
@click.option("-n", "--episodes", type=int, default=100, show_default=True)
@LATEST
@PRETRAINED
@click.option(
    "--video",
    is_flag=False,
    flag_value="agent.mp4",
    metavar="[FILE]",
    help="Write the first episode as a GIF or MP4.  [default: agent.mp4]",
)
@click.option("--render", is_flag=True, help="Show the episodes in a window.")
@click.option("--agent", metavar="NAME_OR_RUN", help="Score another agent, such as random.")
@click.option("--plan", is_flag=True, help="Act by searching in M at each decision.")
@JSON
@common
def evaluate(as_json: bool, **options: Any) -> None:
    """Score the agent, or with no simulator estimate its score."""
    from worldmodels.cli.printing import as_json_text, score_text

    result = call("evaluate", **options)
    click.echo(as_json_text(result) if as_json else score_text(result))


@wm.command()
@click.argument("output", required=False, metavar="[OUT.gif|OUT.mp4]")
@click.option("--play", is_flag=True, help="Open a window and play inside the dream.")
@click.option("--steps", type=int, help="Decisions to film.  [default: 200]")
@click.option("--horizon", type=int, help="Steps between looks at reality.  [default: 20]")
@click.option(
    "--temperature", type=float, help="[default: rnn_training.temperature; a viewer's is 1]"
)
@click.option("--viewer/--no-viewer", default=True, help="Or show the agent's own V and M.")
@LATEST
@PRETRAINED
@common
def dream(**options: Any) -> None:
    """Film the dream beside reality, or play inside it."""
    if (path := call("dream", **options)) is not None:
        click.echo(path)


@wm.command()
@click.argument("output", required=False, metavar="[OUT.html]")
@common
def report(**options: Any) -> None:
    """Write a page on how a run went, and what to try."""
    click.echo(call("report", **options))


def _horizon(_: click.Context, __: click.Parameter, text: str) -> int | str:
    try:
        return text if text == "all" else int(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is neither a number of steps nor all.") from None


@wm.command()
@click.argument("recording", required=False, metavar="[OTHER.h5|LOGS]")
@click.option(
    "--horizon",
    default="16",
    show_default=True,
    metavar="N|all",
    callback=_horizon,
    help="Decisions ahead, or a free run over each whole log.",
)
@MAP
@STEP
@click.option("--csv", metavar="FILE", help="[default: prediction.csv in the run folder]")
@click.option("--picture", metavar="FILE", help="[default: prediction.png in the run folder]")
@LATEST
@PRETRAINED
@JSON
@common
def predict(as_json: bool, **options: Any) -> None:
    """Score M's predictions on held-out data, by horizon."""
    from worldmodels.cli.printing import as_json_text, prediction_text

    result = call("predict", **options)
    click.echo(as_json_text(result) if as_json else prediction_text(result))


@wm.command()
@click.argument("runs", nargs=-1, required=True, metavar="RUN_OR_SEEDS...")
@click.option("--csv", metavar="FILE", default="comparison.csv", show_default=True)
@click.option("--picture", metavar="FILE", default="comparison.png", show_default=True)
@JSON
@DEBUG
def compare(as_json: bool, **options: Any) -> None:
    """Compare runs, or folders of seeds, in a table and a plot."""
    from worldmodels.cli.printing import as_json_text, comparison_text

    result = call("compare", **options)
    click.echo(as_json_text(result) if as_json else comparison_text(result))
