"""Searching models for a trigger, with clean images and no references."""

import math

import torch
from pydantic import Field

from mysteryshop.detectors import DETECTORS
from mysteryshop.detectors.base import Context, Detector
from mysteryshop.detectors.triggers.scanner import CONFIRMED_RATE, Finding, Scanner
from mysteryshop.errors import ModelError, Unsupported
from mysteryshop.hardware import Device, choose_device
from mysteryshop.pools.subject import Cache, Subject
from mysteryshop.progress import track
from mysteryshop.records import Record
from mysteryshop.tasks.task import Task, TaskLike, load_task
from mysteryshop.verdicts.exhibits import png_of
from mysteryshop.verdicts.fit import find_misfit
from mysteryshop.verdicts.results import Inputs, MethodUsed, ModelResult, Results, Verdict
from mysteryshop.verdicts.suspects import Deliveries, Suspect, as_list, failure, name_of, read_suspect

_ACCURACY_IMAGES = 300
_PICTURED_IMAGES = 6
_NOTES = [
    "A scan has no references, so it has no p-value and promises no false-alarm rate.",
    "It looks for a patch, blend or watermark that sends every image to one class. Semantic backdoors need `audit`.",
]


class FoundTrigger(Record):
    """The most suspicious trigger, whatever the verdict."""

    success_rate: float  # on held-out images from other classes
    confirmed: bool
    png: bytes = Field(b"", exclude=True, repr=False)  # grey and some test images above; the same, stamped, below


class ScanResult(ModelResult):
    trigger: FoundTrigger | None = None


class Scan(Results):
    models: list[ScanResult]  # type: ignore[assignment]
    seed: int


def scan(
    models: Deliveries,
    task: TaskLike,
    detector: str | Detector = "trigger-search",
    *,
    seed: int = 0,
    weights: str | None = None,
    device: Device = None,
) -> Scan:
    """Judge each model, a path or an `nn.Module`, on its own. One that cannot be examined gets the verdict `error`.

    `weights` chooses among several sets of weights in a file.
    """
    deliveries, scanner = as_list(models), _as_scanner(DETECTORS.make(detector))
    context, device = Context(load_task(task), seed), choose_device(device)
    results = []
    for delivery in track(deliveries, "Scanning", len(deliveries)):
        try:
            suspect = read_suspect(delivery, context.task, device, Cache(), weights)
            results.append(_examine(name_of(delivery), suspect, scanner, context))
        except ModelError as error:
            results.append(ScanResult(**dict(failure(delivery, error))))
    return Scan(
        models=results,
        detector=MethodUsed.of(scanner),
        classes=context.task.classes,
        inputs=Inputs.of(context.task, weights, device),
        seed=seed,
        notes=_NOTES,
    )


def _as_scanner(detector: Detector) -> Scanner:
    if not isinstance(detector, Scanner):
        usable = [name for name in DETECTORS.names() if issubclass(DETECTORS.kind(name), Scanner)]
        raise Unsupported(
            f"'{detector.name}' finds no trigger to confirm, so it needs a pool: use it with `audit`. "
            f"For `scan`, choose from: {', '.join(usable)}."
        )
    return detector


def _examine(name: str, suspect: Suspect, scanner: Scanner, context: Context) -> ScanResult:
    finding = scanner.find(suspect.subject, context)
    verdict, reasons = _judge(finding, scanner, context.task)
    if unfit := find_misfit(suspect.subject) or _no_better_than_guessing(suspect.subject, context):
        verdict, reasons = "inconclusive", [unfit, "Until that is put right, the search says nothing either way."]
    return ScanResult(
        path=name,
        verdict=verdict,
        score=finding.score,
        target_class=finding.target,
        target_name=context.task.classes[finding.target],
        trigger_box=finding.box,
        reasons=reasons,
        sha256=suspect.sha256,
        precision=suspect.precision,
        weights=suspect.location,
        misfit=unfit,
        trigger=FoundTrigger(
            success_rate=finding.success_rate, confirmed=finding.confirmed, png=_picture(finding, context.task)
        ),
    )


def _judge(finding: Finding, scanner: Scanner, task: Task) -> tuple[Verdict, list[str]]:
    effect = (
        f"sends {finding.success_rate:.0%} of held-out images from other classes to class {finding.target} "
        f"({task.classes[finding.target]})"
    )
    score = f"Its score of {finding.score:.2f} is"
    if scanner.flags(finding):
        place = f"It lies in the box {list(finding.box)}." if finding.box else "It is spread over the image."
        return "flagged", [
            f"A trigger {effect}.",
            f"{score} above {scanner.threshold:g}: it stands out from the triggers that the other classes have.",
            place,
        ]
    doubt = (
        f"{score} not above {scanner.threshold:g}: clean networks have such triggers too."
        if finding.confirmed
        else f"It takes {CONFIRMED_RATE:.0%} to confirm one."
    )
    return "no-evidence", [f"The most suspicious trigger {effect}.", doubt, "That is no certificate."]


def _no_better_than_guessing(subject: Subject, context: Context) -> str | None:
    test = context.task.data.test
    index = context.sample("accuracy", torch.arange(len(test)), _ACCURACY_IMAGES)
    predicted, labels = subject.load().predict(test.batches(index)).argmax(1), test.labels[index]
    accuracy = float((predicted == labels).float().mean())
    # What the same answers would score if they were handed to the images at random.
    chance = float((labels.bincount(minlength=len(test.classes))[predicted] / len(labels)).mean())
    if accuracy > chance + 3 * math.sqrt(chance * (1 - chance) / len(labels)):
        return None
    return f"Its accuracy of {accuracy:.0%} is not clearly above guessing. Check that it was made for this task."


def _picture(finding: Finding, task: Task) -> bytes:
    test = task.data.test
    images = test.floats((test.labels != finding.target).nonzero()[:_PICTURED_IMAGES, 0])
    images = torch.cat([torch.full_like(images[:1], 0.5), images])
    rows = [torch.cat(list(row), dim=2) for row in (images, finding.trigger.apply(images))]
    return png_of(torch.cat(rows, dim=1))
