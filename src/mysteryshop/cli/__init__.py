"""The command line. Each command is a thin call to a public function, which it imports only when it runs."""

import gc
import os
import sys
import traceback
from typing import Annotated, NoReturn

import typer

from mysteryshop.cli import audit, challenge, confirm, demo, evaluate, orders, pool, scan, study
from mysteryshop.errors import MysteryshopError
from mysteryshop.streams import survive_closed_pipes
from mysteryshop.text import printable
from mysteryshop.threads import waiting_settings

_ERROR = 2
# Typer imports pydantic to check a group's `--help` when that is None, which doubles the time of a subcommand's help.
_GROUP = {"default_map": {"help": False}}

app = typer.Typer(
    name="mysteryshop",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings=_GROUP,
)
app.command()(demo.demo)
app.command()(orders.init)
app.command()(orders.order)
app.add_typer(pool.app, name="pool", context_settings=_GROUP)
app.command()(audit.audit)
app.command()(confirm.confirm)
app.command()(scan.scan)
app.command()(evaluate.evaluate)
app.command()(study.study)
app.add_typer(challenge.app, name="challenge", context_settings=_GROUP)
app.command()(evaluate.detectors)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"mysteryshop {version('mysteryshop')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Did whoever trained this image classifier plant a backdoor?

    Exit codes: 0 success or no evidence, 1 flagged, 2 error, 3 inconclusive.
    """


def run(arguments: list[str]) -> int:
    """The exit code. Since 1 means "flagged" and 0 "no evidence", no failure may leave with either."""
    command = typer.main.get_command(app)
    try:
        with command.make_context("mysteryshop", list(arguments)) as context:
            code = command.invoke(context) or 0
        sys.stdout.flush()
        return int(code)
    except typer.Exit as finished:
        return finished.exit_code
    except (MysteryshopError, OSError) as error:
        _complain(f"Error: {error}")
    except KeyboardInterrupt:
        _complain("Interrupted.")
    except BaseException as error:  # the task's own code may even call sys.exit
        if hasattr(error, "show") and hasattr(error, "exit_code"):  # a mistake on the command line
            error.show()
        else:
            traceback.print_exc()
    return _ERROR


def _complain(message: str) -> None:
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def main() -> NoReturn:
    try:
        survive_closed_pipes()
        os.environ.update(waiting_settings())
        code = run(sys.argv[1:])
        sys.stdout.flush()
    except BaseException:
        os._exit(_ERROR)  # a stream is closed or on a full disk, and Python would leave with a code of its own
    gc.freeze()  # or Python spends a third of a second collecting PyTorch's modules on its way out
    sys.exit(code)
