"""`audit`."""

from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

import mysteryshop
from mysteryshop.cli.options import Device, Json, Models, Weights
from mysteryshop.cli.output import say, working
from mysteryshop.cli.report import Report, present_with_report

if TYPE_CHECKING:
    from mysteryshop.verdicts.results import Audit, ModelResult, Verdict

_STYLES = {"flagged": "bold red", "no-evidence": "bold green", "inconclusive": "bold yellow", "error": "bold magenta"}
_SOURCES_NAMED = 3


def audit(
    models: Models,
    pool: Annotated[Path, Option(metavar="POOL", help="The pool of references.")],
    detector: Annotated[
        str | None, Option(metavar="NAME", help="NAME or NAME:key=value,... Default: the pool's, class-evidence.")
    ] = None,
    alpha: Annotated[float | None, Option(help="The false-alarm rate. Default: the pool's, 0.05.")] = None,
    rule: Annotated[Literal["rank", "youden"], Option(help="youden is the paper's threshold.")] = "rank",
    same_provider: Annotated[
        bool, Option("--same-provider", help="Also give one verdict on the provider of all the models.")
    ] = False,
    grow: Annotated[
        bool, Option("--grow", help="Train references only until the verdict is settled. --task starts a new pool.")
    ] = False,
    workers: Annotated[
        int | None, Option(help="References to measure at a time, and with --grow to train. Some may then go unused.")
    ] = None,
    weights: Weights = None,
    task: Annotated[
        Path | None, Option("--task", metavar="TASK", help="The task file, if it has moved or the pool is new.")
    ] = None,
    device: Device = None,
    as_json: Json = False,
    report: Report = None,
) -> int:
    """Test delivered models against a pool."""
    with working():
        result = mysteryshop.audit(
            models,
            pool,
            detector=detector,
            alpha=alpha,
            rule=rule,
            same_provider=same_provider,
            grow=grow,
            workers=workers,
            weights=weights,
            task=task,
            device=device,
        )
    present_with_report(result, as_json, show_audit, report)
    return result.exit_code


def show_verdict(name: str, verdict: "Verdict", reasons: list[str]) -> None:
    say(f"{name}: {verdict}", _STYLES[verdict])
    for reason in reasons:
        say(f"  {reason}")
    say()


def show_audit(result: "Audit") -> None:
    for model in result.models:
        show_verdict(model.path, model.verdict, model.reasons + _evidence(model, result.detector.glossary))
    if result.provider:
        show_verdict("The provider", result.provider.verdict, result.provider.reasons)
    pool = result.pool
    say(
        f"{result.detector.name} at α = {result.alpha:g}, {pool.references} references, pool {pool.fingerprint[:16]}",
        "dim",
    )
    for note in result.notes:
        say(note, "dim")


def _evidence(model: "ModelResult", glossary: dict[str, str]) -> list[str]:
    lines = []
    if model.verdict == "flagged" and model.shares:
        largest = max(model.shares, key=model.shares.__getitem__)
        terms = "; ".join(f"{term}: {meaning}" for term, meaning in glossary.items() if term in largest)
        lines.append(f"Of its score, {model.shares[largest]:.0%} is {largest}" + f" ({terms})" * bool(terms) + ".")
    for source, exhibits in groupby(model.exhibits, lambda exhibit: exhibit.source):
        first = next(exhibits)
        lines.append(
            f"On one of the {source} images{f' (labelled {first.label})' * bool(first.label)}, it gives that class a "
            f"probability of {first.probability:.0%}, where the references give {first.reference_probability:.0%}."
        )
    return lines[: 1 + _SOURCES_NAMED]
