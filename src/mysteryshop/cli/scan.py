"""`scan`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import mysteryshop
from mysteryshop.cli.audit import show_verdict
from mysteryshop.cli.options import Device, Json, Models, Ray, Weights, Workers
from mysteryshop.cli.output import say, working
from mysteryshop.cli.report import Report, present_with_report
from mysteryshop.cli.supervisor import supervise_ray

if TYPE_CHECKING:
    from mysteryshop.verdicts.scan import Scan


def scan(
    models: Models,
    task: Annotated[Path, Option("--task", metavar="TASK", help="The task file. Only test images are needed.")],
    detector: Annotated[str, Option(metavar="NAME", help="NAME or NAME:key=value,...")] = "trigger-search",
    seed: Annotated[int, Option(metavar="N", help="The same seed repeats the same search.")] = 0,
    pictures: Annotated[
        Path | None, Option(metavar="DIR", help="Draw the first model's trigger in DIR/trigger-1.png, and so on.")
    ] = None,
    weights: Weights = None,
    device: Device = None,
    workers: Workers = None,
    ray: Ray = None,
    as_json: Json = False,
    report: Report = None,
) -> int:
    """Search models for a trigger, without a pool."""
    supervise_ray()
    if pictures:
        pictures.mkdir(parents=True, exist_ok=True)  # before the work, in case it fails
    with working():
        result = mysteryshop.scan(
            models, task, detector, seed=seed, weights=weights, device=device, workers=workers, ray=ray
        )
    try:
        present_with_report(result, as_json, show_scan, report)
    finally:
        if pictures:
            _save_pictures(result, pictures)
    return result.exit_code


def _save_pictures(result: "Scan", folder: Path) -> None:
    for number, model in enumerate(result.models, 1):
        path = folder / f"trigger-{number}.png"
        if model.trigger:
            path.write_bytes(model.trigger.png)
        else:
            path.unlink(missing_ok=True)  # an earlier scan's picture would pass for this model's


def show_scan(result: "Scan") -> None:
    for model in result.models:
        show_verdict(model.path, model.verdict, model.reasons)
    for line in (f"{result.detector.name}, seed {result.seed}", *result.notes):
        say(line, "dim")
