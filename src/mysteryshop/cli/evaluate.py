"""`evaluate` and `detectors`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import mysteryshop
from mysteryshop.cli.options import Device, Json, MovedTask, PoolFolder, Ray, Weights, Workers
from mysteryshop.cli.output import figure, present, say, table, working
from mysteryshop.cli.report import Report, present_with_report
from mysteryshop.cli.supervisor import supervise_ray

if TYPE_CHECKING:
    from mysteryshop.detectors.listing import DetectorList
    from mysteryshop.research.evaluation.results import Evaluation


def evaluate(
    pool: PoolFolder,
    detector: Annotated[
        list[str] | None, Option(metavar="NAME", help="NAME or NAME:key=value,...; repeatable. Default: the pool's.")
    ] = None,
    test: Annotated[Path | None, Option(metavar="LABELS.csv", help="Test on these models, not the members.")] = None,
    min_asr: Annotated[float, Option(min=0, max=1, help="Leave out backdoors with a lower ASR.")] = 0.0,
    weights: Weights = None,
    task: MovedTask = None,
    device: Device = None,
    workers: Workers = None,
    ray: Ray = None,
    as_json: Json = False,
    report: Report = None,
) -> None:
    """Compare detectors on labelled models."""
    supervise_ray()
    with working():
        result = mysteryshop.evaluate(
            pool,
            detector or (),
            test=test,
            min_asr=min_asr,
            weights=weights,
            task=task,
            device=device,
            workers=workers,
            ray=ray,
        )
    present_with_report(result, as_json, show_evaluation, report)


def detectors(as_json: Json = False) -> None:
    """List the detectors, what each needs, and its settings."""
    with working():
        listing = mysteryshop.list_detectors()
    present(listing, as_json, _show_detectors)


def show_evaluation(result: "Evaluation") -> None:
    rows = (
        [
            row.label,
            figure(row.auroc, row.auroc_interval),
            figure(row.j, row.j_interval),
            figure(row.fpr),
            figure(row.fnr),
            figure(row.target_accuracy),
            figure(row.iou),
            figure(row.seconds, style=".2f"),
        ]
        for row in result.detectors
    )
    table(["Detector", "AUROC", "J", "FPR", "FNR", "Target", "IoU", "s/model"], rows)
    for row in result.detectors:
        say()
        say(f"{row.label}: verdicts at α = {result.alpha:g}, and each attack alone against the clean models", "bold")
        kinds = (
            [
                kind.attack,
                kind.models,
                figure(kind.mean_asr, style=".2f"),
                figure(kind.flagged, kind.flagged_interval, "d"),
                kind.flagged_with_target,
                kind.inconclusive,
                figure(kind.auroc),
                figure(kind.j),
            ]
            for kind in row.attacks
        )
        table(["Attack", "Models", "ASR", "Flagged (rate)", "Right class", "Inconclusive", "AUROC", "J"], kinds)
    say()
    fitted = ", ".join(row.label for row in result.detectors if row.protocol == "cross-fitted")
    protocol = f"{result.protocol} (cross-fitted for {fitted})" if fitted else result.protocol
    say(f"Protocol: {protocol}. J is at Youden's threshold. In brackets: 95% intervals.", "dim")


def _show_detectors(listing: "DetectorList") -> None:
    for entry in listing.detectors:
        say(entry.name, "bold")
        say(f"  {entry.summary}")
        say(f"  Needs: {', '.join(entry.needs)}")
        say(f"  Paper: {entry.paper}")
        say(f"  Serves in: audit, evaluate{', scan' * entry.scan}")
        if entry.settings:
            say(f"  Settings: {', '.join(f'{key}={value}' for key, value in entry.settings.items())}")
        for key, explanation in entry.explanations.items():
            say(f"    {key}: {explanation}")
