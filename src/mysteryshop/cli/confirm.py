"""`confirm`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import mysteryshop
from mysteryshop.cli.audit import show_verdict
from mysteryshop.cli.options import Device, Json, MovedTask, Weights
from mysteryshop.cli.output import say, table, working
from mysteryshop.cli.report import Report, present_with_report

if TYPE_CHECKING:
    from mysteryshop.verdicts.confirm import Confirmation


def confirm(
    model: Annotated[str, Argument(metavar="MODEL", help="The delivered file or folder.")],
    pool: Annotated[Path, Option(metavar="POOL", help="The pool of references.")],
    images: Annotated[Path, Option(metavar="DIR", help="At least 10 images that you suspect are the trigger.")],
    weights: Weights = None,
    task: MovedTask = None,
    device: Device = None,
    as_json: Json = False,
    report: Report = None,
) -> int:
    """Try suspected images on a delivery and on the references."""
    with working():
        result = mysteryshop.confirm(model, pool, images, weights=weights, task=task, device=device)
    present_with_report(result, as_json, _show, report)
    return result.exit_code


def _show(result: "Confirmation") -> None:
    (model,) = result.models
    show_verdict(model.path, model.verdict, model.reasons)
    rows = [(row.name, row.share, row.reference_mean, row.reference_high) for row in result.commonest()]
    headers = ["Class", "This model", "References, mean", "References, most"]
    table(headers, ([name, *(f"{share:.0%}" for share in shares)] for name, *shares in rows))
    say()
    for note in result.notes:
        say(note, "dim")
