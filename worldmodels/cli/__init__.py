"""The `wm` command: parsing and printing only. Heavy imports wait until a command runs."""

import os
import sys

import click

# Importing them adds their commands, in the order in which `wm --help` lists them.
from worldmodels.cli import training, using, suites, files  # isort: skip  # noqa: F401
from worldmodels.cli.group import stop, wm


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
        stop("Interrupted.", 130)
