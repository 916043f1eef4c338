"""`demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from mysteryshop.cli.audit import show_audit
from mysteryshop.cli.options import Device, Json
from mysteryshop.cli.output import present, working
from mysteryshop.cli.report import announce_report


def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where to keep the task, the pool and the deliveries.")] = Path(
        "demo"
    ),
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Run a whole audit on handwritten digits, in about a minute, and write its report."""
    with working():
        from mysteryshop.demo import REPORT, run_demo

        result = run_demo(out, device=device)
    present(result, as_json, show_audit)
    announce_report(out / REPORT)
