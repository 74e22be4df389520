"""The `wm` command: parsing and printing only. Heavy imports wait until a command runs."""

import json
import os
import re
import signal
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any, NoReturn

import click

import worldmodels
from worldmodels.config.methods import METHODS
from worldmodels.errors import WorldModelsError

Command = Callable[..., Any]
_DEBUG = click.option("--debug", is_flag=True, help="Show the traceback of an error.")
_JSON = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
_VAE = click.option("--vae-path", "vae", metavar="FILE", help="Use this V, not the run's own.")
_PRETRAINED = click.option(
    "--pretrained", metavar="NAME", help="Use a shipped agent: carracing or takecover."
)
_LATEST = click.option("--latest", is_flag=True, help="Use the newest V, M and C, not the best.")
_INGEST = click.option("--ingest", metavar="PIPE", help="Also take episodes from a named pipe.")
_OBSERVE = click.option(
    "--observe", type=click.Choice(["pixels", "vector"]), help="Learn from images, or from numbers."
)
_SET = click.option(
    "--set", "assignments", multiple=True, metavar="SECTION.KEY=VALUE", help="Change a setting."
)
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
    _SET,
    click.option("--seed", type=int, help="The run's seed; for eval and dream, an episode's."),
    click.option("--workers", type=int, help="Worker processes.  [default: a core each, to 8]"),
    click.option("--cluster", metavar="ADDRESS", help="Use a Dask scheduler's workers instead."),
    click.option("--device", metavar="NAME", help="Where networks train.  [default: cpu]"),
    click.option("--quiet", is_flag=True, help="Show only warnings and the result."),
    _DEBUG,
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


def _seeds(_: click.Context, __: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    spans = [re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", part) for part in text.split(",")]
    ranges = [range(int(x[1]), int(x[2] or x[1]) + 1) if x else range(0) for x in spans]
    if not all(0 < len(seeds) <= 1000 for seeds in ranges):
        raise click.BadParameter(f"{text!r} is not like 0-4 or 0,3,7.")
    return [seed for seeds in ranges for seed in seeds]


@wm.command()
@click.argument("subject", required=False, metavar="[ENV_ID|RECORDING.h5]")
@click.option(
    "--steps", type=int, help="Real steps to learn from.  [default: 100000, or until it is solved]"
)
@_OBSERVE
@click.option("--seeds", metavar="0-4", callback=_seeds, help="A run folder for each seed.")
@_INGEST
@common
def run(subject: str | None, **options: Any) -> None:
    """Run every stage for every round, then evaluate.

    An ENV_ID or a recording gets the general method, which needs no config.
    """
    if subject is not None and options["config"] is not None:
        raise click.UsageError("Give an ENV_ID or -c, not both. --set changes a setting.")
    options["config"] = subject or options["config"]
    whole = _call("run", **options)
    for result in whole.get("runs", [whole]):
        if "seed" in result:
            click.echo(f"--- Seed {result['seed']}")
        if "mean" in result:
            click.echo(_score(result))
        if "mean" in result and "env_steps" in result:
            click.echo(
                f"It learned from {result['env_steps']:,} steps, and validation took "
                f"{result['validation_steps']:,} more."
            )
        if result.get("stopped_early"):
            click.echo("It stopped early, at run.stop_at. --steps carries it on.")
        click.echo(f"The agent and its pictures are in {result['run_dir']}")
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
    click.echo(_call("record", **options))


@wm.command("train-vae")
@click.argument("recordings", nargs=-1, metavar="[IN.h5]...")
@common
def train_vae(**options: Any) -> None:
    """Train V, which compresses frames."""
    click.echo(_call("train_vae", **options))


@wm.command()
@click.argument("recording", required=False, metavar="[IN.h5]")
@click.argument("output", required=False, metavar="[OUT.h5]")
@_VAE
@common
def convert(**options: Any) -> None:
    """Encode a recording's frames as latents."""
    click.echo(_call("convert", **options))


@wm.command("train-mem")
@click.argument("latents", nargs=-1, metavar="[LATENTS.h5]...")
@_VAE
@common
def train_mem(**options: Any) -> None:
    """Train M, which predicts what comes next."""
    click.echo(_call("train_mem", **options))


@wm.command("train-ac")
@click.argument("latents", nargs=-1, metavar="[LATENTS.h5]...")
@common
def train_ac(**options: Any) -> None:
    """Train C's hidden layers and a critic, in the dream."""
    click.echo(_call("train_ac", **options))


@wm.command("train-es")
@click.argument("latents", nargs=-1, metavar="[LATENTS.h5]...")
@click.option("--in", "world", type=click.Choice(["dream", "real"]), help="Where to evolve.")
@_VAE
@click.option("--mdn-path", "memory", metavar="FILE", help="Use this M, not the run's own.")
@common
def train_es(**options: Any) -> None:
    """Evolve C, the controller, with CMA-ES."""
    click.echo(_call("train_es", **options))


def _add_learner(name: str, summary: str) -> None:
    text = f"Train {summary}.\n\nThe config is {METHODS[name].preset} unless one is named."

    @wm.command(f"train-{name}", help=text)
    @click.option(
        "--warm-start", multiple=True, metavar="RECORDING", help="Learn from these episodes first."
    )
    @_INGEST
    @common
    def train(**options: Any) -> None:
        click.echo(_call(f"train_{name}", **options))


_add_learner("c51", "C51, a model-free learner")
_add_learner("muzero", "MuZero, which searches a learned model")
_add_learner("alphazero", "AlphaZero, which searches a game's rules")


@wm.command()
@click.argument("recording")
@click.option("-n", "--episodes", type=int, help="Only this many, the stalest.  [default: all]")
@common
def reanalyse(**options: Any) -> None:
    """Search a recording again with the latest MuZero agent."""
    click.echo(_call("reanalyse", **options))


@wm.command()
@click.option("--second", is_flag=True, help="Let the agent move first.")
@common
def play(**options: Any) -> None:
    """Play a board game against a trained agent."""
    _call("play_game", talks=True, **options)


@wm.command("eval")
@click.option("-n", "--episodes", type=int, default=100, show_default=True)
@_LATEST
@_PRETRAINED
@click.option(
    "--video",
    is_flag=False,
    flag_value="agent.mp4",
    metavar="[FILE]",
    help="Write the first episode as a GIF or MP4.  [default: agent.mp4]",
)
@click.option("--render", is_flag=True, help="Show the episodes in a window.")
@click.option("--agent", metavar="NAME_OR_RUN", help="Score another agent, such as random.")
@_JSON
@common
def evaluate(as_json: bool, **options: Any) -> None:
    """Score the agent on the stock environment."""
    result = _call("evaluate", **options)
    click.echo(_as_json(result) if as_json else _score(result))


@wm.command()
@click.argument("output", required=False, metavar="[OUT.gif|OUT.mp4]")
@click.option("--play", is_flag=True, help="Open a window and play inside the dream.")
@click.option("--steps", type=int, help="Decisions to film.  [default: 200]")
@click.option("--horizon", type=int, help="Steps between looks at reality.  [default: 20]")
@click.option("--temperature", type=float, help="[default: rnn_training.temperature]")
@_LATEST
@_PRETRAINED
@common
def dream(**options: Any) -> None:
    """Film the dream beside reality, or play inside it."""
    if (path := _call("dream", **options)) is not None:
        click.echo(path)


@wm.command()
@click.argument("output", required=False, metavar="[OUT.html]")
@common
def report(**options: Any) -> None:
    """Write a page on how a run went, and what to try."""
    click.echo(_call("report", **options))


@wm.command()
@click.argument("path", metavar="FILE")
@_JSON
@_DEBUG
def info(as_json: bool, **options: Any) -> None:
    """Describe and check a recording or latent file."""
    result = _call("info", **options)
    for warning in result["warnings"]:
        click.echo(f"Warning: {warning}", err=True)
    if as_json:
        click.echo(_as_json(result))
        return
    replay = result.pop("replay", {})
    for name, value in result.items():
        if isinstance(value, dict):
            value = ", ".join(f"{count} {key}" for key, count in value.items() if count)
        if name != "warnings" and value is not None:
            click.echo(
                f"{name:<17} {value:.6g}" if isinstance(value, float) else f"{name:<17} {value}"
            )
    if replay:
        click.echo(f"{'games_ever':<17} {replay['games_ever']}")
        click.echo(f"{'mean_length':<17} {replay['mean_length'] or 0:.6g}")
        if (times := replay["sampled_before_eviction"]) is not None:
            click.echo(f"{'times_sampled':<17} {times:.3g}, for a step before its eviction")
        for kind in "agent", "version":
            named = [pair for pair in replay[f"{kind}s"].items() if pair[0] >= 0]
            for name, figures in named[-10:]:
                games, mean = figures["games"], figures["mean_return"]
                click.echo(f"{f'{kind} {name}':<17} {games} games, mean return {mean:.6g}")


@wm.command()
@click.argument("recording")
@click.argument("episodes", nargs=-1, type=int, metavar="[EPISODE]...")
@click.option("--quiet", is_flag=True, help="Show only warnings and the result.")
@_DEBUG
def drop(**options: Any) -> None:
    """Set aside a recording's numbered episodes, or all that are damaged or hold NaN."""
    result = _call("drop", **options)
    click.echo(f"{len(result['dropped'])} dropped, {result['kept']} kept")


@wm.command()
@click.argument("env_id")
@click.argument("output", required=False, metavar="[OUT.toml]")
@_OBSERVE
@_SET
@_DEBUG
def init(**options: Any) -> None:
    """Write a config for an environment, and show what V will see."""
    click.echo(_call("init", **options))


@wm.command("import")
@click.argument("source")
@click.argument("output", required=False, metavar="[OUT.h5]")
@common
def import_data(**options: Any) -> None:
    """Add a Minari dataset or a folder of .npz files to a recording."""
    click.echo(_call("import_data", **options))


@wm.command()
@click.argument("paths", nargs=-1, metavar="[IN.h5] FOLDER")
@click.option("--keras", is_flag=True, help="Write V as Keras models; FOLDER is optional.")
@_VAE
@common
def export(paths: tuple[str, ...], keras: bool, vae: str | None, **options: Any) -> None:
    """Write a recording as a Minari dataset, or V for Keras."""
    if keras and len(paths) <= 1:
        click.echo(_call("export_keras", output=paths[0] if paths else None, vae=vae, **options))
    elif not keras and vae is None and len(paths) in (1, 2):
        recording = paths[0] if len(paths) == 2 else None
        click.echo(_call("export_minari", recording=recording, output=paths[-1], **options))
    else:
        raise click.UsageError("Use `wm export [IN.h5] FOLDER` or `wm export --keras [FOLDER]`.")


def _as_json(result: dict[str, Any]) -> str:
    """JSON has no NaN or Infinity, so those are null."""
    return json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None))


def _score(result: dict[str, Any]) -> str:
    score = f"{result['env_id']}: {result['mean']:.1f} ± {result['std']:.1f}"
    lines = [f"{score} over {result['episodes']} episodes"]
    if limit := result["max_episode_steps"]:
        lines[0] += f" of at most {limit} steps"
    elif result["truncated"]:
        lines[0] += f", {result['truncated']} of them cut at {result['step_limit']} steps"
    if result["env_kwargs"]:
        lines[0] += f", with {json.dumps(result['env_kwargs'], ensure_ascii=False)}"
    lines += [f"level {level}: {mean:.1f}" for level, mean in result.get("levels", {}).items()]
    lines.append(", ".join(f"{name} {version}" for name, version in result["versions"].items()))
    return "\n".join(lines)


def _call(
    name: str,
    *,
    debug: bool,
    assignments: tuple[str, ...] = (),
    talks: bool = False,
    **options: Any,
) -> Any:
    """Call a public function, and turn whatever goes wrong into a short message."""
    signal.signal(signal.SIGTERM, lambda *_: _stop("Terminated.", 143))
    try:
        # Whatever an environment prints must not mix with the result.
        with redirect_stdout(sys.stdout if talks else sys.stderr):
            from worldmodels.config.loading import parse_assignments
            from worldmodels.workers.jobs import keep_freed_memory

            keep_freed_memory()
            if assignments:
                options["overrides"] = parse_assignments(assignments)
            return getattr(worldmodels, name)(**options)
    except KeyboardInterrupt:
        _stop("Interrupted.", 130)
    except Exception as error:
        if debug:
            raise
        if isinstance(error, WorldModelsError):
            raise click.ClickException(str(error)) from error
        unexpected = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise click.ClickException(f"{unexpected}\nAdd --debug to see where.") from error


def _stop(reason: str, status: int) -> NoReturn:
    click.echo(f"\n{reason} Repeat the command to resume.", err=True)
    sys.exit(status)


def main() -> None:
    # By default torch's threads spin while they wait for one another, which makes training up to
    # 100 times slower when another program wants a core. It must be set before torch loads.
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    try:
        wm.main(prog_name="wm", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        click.echo(f"Error: {error.format_message()}", err=True)
        sys.exit(error.exit_code)
    except click.Abort:
        _stop("Interrupted.", 130)
