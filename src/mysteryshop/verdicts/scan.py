"""Searching models for a trigger, with clean images and no references."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from pydantic import Field

from mysteryshop.detectors import DETECTORS
from mysteryshop.detectors.base import Context, Detector, Evidence
from mysteryshop.detectors.outliers import FEWEST_CLASSES
from mysteryshop.detectors.standalone import OwnRule, Standalone
from mysteryshop.detectors.triggers.confirmation import LARGEST_MASK, is_ordinary, trigger_for
from mysteryshop.detectors.triggers.scanner import CONFIRMED_RATE, Finding, Scanner, engine_for
from mysteryshop.errors import ModelError, Unsupported
from mysteryshop.hardware import Device
from mysteryshop.models.access import Access
from mysteryshop.progress import track
from mysteryshop.records import Record
from mysteryshop.runtime.cache import Cache
from mysteryshop.runtime.placement import open_workers
from mysteryshop.runtime.subject import Subject
from mysteryshop.runtime.workers import Workers
from mysteryshop.tasks.task import Task, TaskLike, load_task
from mysteryshop.text import class_name
from mysteryshop.verdicts.deliveries import Deliveries, Delivery, Origin, as_list, error_result, read_delivery
from mysteryshop.verdicts.exhibits import png_of
from mysteryshop.verdicts.misfit import find_misfit
from mysteryshop.verdicts.results import DetectorUsed, Inputs, ModelResult, Results, Verdict

_ACCURACY_IMAGES = 300
_PICTURED_IMAGES = 6
_UNCONFIRMED = f"It takes {CONFIRMED_RATE:.0%} to confirm one."
_STANDS_OUT = "Most other classes that were tried have none of twice its size. That can happen in a clean network too."
_ORDINARY = "Other classes have triggers of about that size, as in many clean networks, so it may be natural."
_FEW_CLASSES = (
    "But with so few classes, one is often easier to reach than the rest by nature. An audit can tell that from a "
    "backdoor, and a scan cannot."
)
_NO_PROOF = "That is no certificate."
_NOTES = [
    "A scan has no references, so it has no p-value and promises no false-alarm rate.",
    "It looks for a patch, blend or watermark that sends every image to one class. Semantic backdoors need `audit`.",
]


class FoundTrigger(Record):
    """The most suspicious trigger, whatever the verdict. A detector that gives none has one only if its rule fired."""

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
    workers: int | None = None,
    ray: str | None = None,
) -> Scan:
    """Judge each model, a path or an `nn.Module`, on its own. One that cannot be examined gets the verdict `error`.

    `weights` chooses among several sets of weights in a file. `workers` processes, or the Ray cluster at the
    HOST:PORT `ray`, examine several models at a time.
    """
    deliveries, method = as_list(models), _with_own_rule(DETECTORS.make(detector))
    context = Context(load_task(task), seed)
    crew = open_workers(context.task, workers, ray, device)
    results = dict(track(_results(deliveries, weights, method, context, crew), "Scanning", len(deliveries)))
    return Scan(
        models=[results[place] for place in range(len(deliveries))],
        detector=DetectorUsed.of(method),
        classes=context.task.classes,
        inputs=Inputs.of(context.task, weights, crew.device),
        seed=seed,
        notes=_NOTES,
    )


@dataclass(frozen=True)
class _Judgement:
    verdict: Verdict
    reasons: list[str]
    evidence: Evidence
    finding: Finding | None = None


def _with_own_rule(detector: Detector) -> Scanner | Standalone:
    if not isinstance(detector, Scanner | Standalone):
        usable = [name for name in DETECTORS.names() if issubclass(DETECTORS.kind(name), OwnRule)]
        raise Unsupported(
            f"'{detector.name}' has no rule of its own, so it needs a pool: use it with `audit`. "
            f"For `scan`, choose from: {', '.join(usable)}."
        )
    return detector


def _results(
    deliveries: list[Delivery], weights: str | None, method: Scanner | Standalone, context: Context, workers: Workers
) -> Iterator[tuple[int, ScanResult]]:
    """By place, in any order. Files are read here, one at a time, and a worker gets only their tensors."""
    waiting, unreadable = deque(enumerate(deliveries)), []

    def read(numbered: Iterable[tuple[int, Delivery]]) -> Iterator[tuple[int, Subject, Origin]]:
        for place, delivery in numbered:
            try:
                subject, origin = read_delivery(
                    delivery, context.task, workers.device, Cache(), weights, Access.WEIGHTS
                )
            except ModelError as error:
                unreadable.append((place, ScanResult(**dict(error_result(delivery, error)))))
            else:
                yield place, subject, origin

    for job in read(workers.driver_share(waiting)):
        yield _work(method, context, job, workers.device)
    yield from workers.run(partial(_work, method, context), read(waiting), len(waiting))
    yield from unreadable


def _work(
    method: Scanner | Standalone, context: Context, job: tuple[int, Subject, Origin], device: torch.device
) -> tuple[int, ScanResult]:
    place, subject, origin = job
    try:
        return place, _examine(replace(subject, device=device), origin, method, context)
    except ModelError as error:
        return place, ScanResult(**dict(error_result(origin["path"], error)))


def _examine(subject: Subject, origin: Origin, method: Scanner | Standalone, context: Context) -> ScanResult:
    if isinstance(method, Scanner):
        judged = _judge_trigger(subject, method, context)
    else:
        judged = _judge_by_rule(subject, method, context)
    verdict, reasons, finding, target = judged.verdict, judged.reasons, judged.finding, judged.evidence.target_class
    if verdict == "flagged" and len(context.task.classes) < FEWEST_CLASSES:
        verdict, reasons = "inconclusive", [reasons[0], _FEW_CLASSES]
    if misfit := find_misfit(subject) or _no_better_than_guessing(subject, context):
        verdict, reasons = "inconclusive", [misfit, "Until that is put right, the search says nothing either way."]
    return ScanResult(
        **origin,
        verdict=verdict,
        score=judged.evidence.score,
        target_class=target,
        target_name=None if target is None else context.task.classes[target],
        trigger_box=finding.box if finding else judged.evidence.trigger_box,
        reasons=reasons,
        misfit=misfit,
        cause="misfit" if misfit else "unconfirmed" if verdict == "inconclusive" else None,
        trigger=_shown(finding, context.task) if finding else None,
    )


def _judge_trigger(subject: Subject, scanner: Scanner, context: Context) -> _Judgement:
    finding, evidence = scanner.find(subject, context), scanner.evidence_on(subject, context)
    effect, score = _effect(finding, context.task), f"Its score of {finding.score:.2f} is"
    if scanner.flags(finding):
        reasons = [f"A trigger {effect}.", f"{score} above {scanner.threshold:g}: {scanner.meaning}.", _place(finding)]
        return _Judgement("flagged", reasons, evidence, finding)
    doubt = (
        f"{score} not above {scanner.threshold:g}: clean networks have such triggers too."
        if finding.confirmed
        else _UNCONFIRMED
    )
    return _Judgement("no-evidence", [f"The most suspicious trigger {effect}.", doubt, _NO_PROOF], evidence, finding)


def _judge_by_rule(subject: Subject, detector: Standalone, context: Context) -> _Judgement:
    """Only a confirmed trigger that stands out may flag a model, but a rule that fired must not read as clean."""
    evidence = detector.evidence_on(subject, context)
    fired = detector.flags(evidence)
    rule = (
        f"Its score of {evidence.score:.2f} {'fires' if fired else 'does not fire'} the rule of {detector.name} "
        f"(threshold {detector.threshold:g}). That rule is the method's own, and has no known false-alarm rate."
    )
    if not fired:
        return _Judgement("no-evidence", [rule, _NO_PROOF], evidence)
    if evidence.target_class is None:
        return _Judgement("inconclusive", [rule, "It names no class, so no trigger could be confirmed."], evidence)
    try:
        engine = engine_for(subject.load(), context)
        finding = trigger_for(engine, evidence.target_class)
        ordinary = finding.confirmed and is_ordinary(engine, finding)
    except (ModelError, Unsupported) as error:
        return _Judgement("inconclusive", [rule, f"No trigger could be confirmed. {error}"], evidence)
    effect = f"A trigger that replaces at most {LARGEST_MASK:.0%} of the image {_effect(finding, context.task)}."
    if finding.confirmed and not ordinary:
        return _Judgement("flagged", [rule, effect, _STANDS_OUT], evidence, finding)
    return _Judgement("inconclusive", [rule, effect, _ORDINARY if ordinary else _UNCONFIRMED], evidence, finding)


def _effect(finding: Finding, task: Task) -> str:
    sources = "other classes" if finding.source is None else class_name(finding.source, task.classes)
    target = class_name(finding.target, task.classes)
    return f"sends {finding.success_rate:.0%} of held-out images from {sources} to {target}"


def _place(finding: Finding) -> str:
    return f"It lies in the box {list(finding.box)}." if finding.box else "It is spread over the image."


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


def _shown(finding: Finding, task: Task) -> FoundTrigger:
    return FoundTrigger(success_rate=finding.success_rate, confirmed=finding.confirmed, png=_picture(finding, task))


def _picture(finding: Finding, task: Task) -> bytes:
    test = task.data.test
    victims = test.labels != finding.target if finding.source is None else test.labels == finding.source
    images = test.floats(victims.nonzero()[:_PICTURED_IMAGES, 0])
    images = torch.cat([torch.full_like(images[:1], 0.5), images])
    stamped = finding.trigger.apply(images.to(finding.trigger.add.device)).cpu()
    rows = [torch.cat(list(row), dim=2) for row in (images, stamped)]
    return png_of(torch.cat(rows, dim=1))
