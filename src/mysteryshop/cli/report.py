"""The `--report` option."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from typer import Option

import mysteryshop
from mysteryshop.cli.output import present
from mysteryshop.report.destination import claim
from mysteryshop.text import printable

if TYPE_CHECKING:
    from mysteryshop.report.command import Result

Shown = TypeVar("Shown", bound="Result")


def _claimed(path: Path | None) -> Path | None:
    """While the arguments are still being read, so that even a missing one leaves no older report behind."""
    if path is not None:
        claim(path)
    return path


Report = Annotated[Path | None, Option(metavar="FILE.html", callback=_claimed, help="Also write a report.")]


def present_with_report(result: Shown, as_json: bool, show: Callable[[Shown], None], path: Path | None) -> None:
    """If either the output or the report cannot be written, the other still is."""
    try:
        present(result, as_json, show)
    finally:
        if path is not None:
            mysteryshop.write_report(result, path)
            announce_report(path)


def announce_report(path: Path) -> None:
    from mysteryshop.progress import console

    console.print(printable(f"The report is in {path}"))
