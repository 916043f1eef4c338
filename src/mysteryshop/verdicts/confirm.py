"""Trying images that the user suspects are the trigger, on a delivery and on the references."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from pydantic import Field, InstanceOf
from torch import Tensor

from mysteryshop.data.decoding import common_white, render
from mysteryshop.data.images import Images, with_margin
from mysteryshop.data.paths import IMAGE_SUFFIXES, files_under
from mysteryshop.data.splits import Encoded
from mysteryshop.detectors.base import Context, Detector, Evidence
from mysteryshop.errors import DataError
from mysteryshop.files import PathLike
from mysteryshop.hardware import Device
from mysteryshop.pools.integrity import check_pool
from mysteryshop.pools.pool import PoolLike, open_pool
from mysteryshop.records import Record
from mysteryshop.runtime.placement import local_workers
from mysteryshop.runtime.subject import Measurement, Probes, Subject
from mysteryshop.tasks.task import Task, TaskLike
from mysteryshop.text import class_name
from mysteryshop.verdicts.audit import check_size
from mysteryshop.verdicts.coverage import ROUNDING, coverage_for
from mysteryshop.verdicts.deliveries import Delivery, access_to, name_of, read_delivery
from mysteryshop.verdicts.exhibits import png_of
from mysteryshop.verdicts.rank_test import RankTest
from mysteryshop.verdicts.results import DetectorUsed, Inputs, ModelResult, PoolUsed, Results
from mysteryshop.verdicts.scorer import bind

_FEWEST_IMAGES, _MOST_IMAGES, _PICTURED, _CLASSES_SHOWN = 10, 10_000, 16, 10
_CLEAR_LEAD = 0.3  # in the share of the images, over every reference
_CHOICE = (
    "The p-value holds only if the images were chosen without asking this model about them. Any model can be made to "
    "look odd on images that were picked, or altered, for its answers."
)


class ClassShare(Record):
    """Of the images, how many go to one class."""

    name: str
    share: float
    reference_mean: float
    reference_high: float


class Confirmation(Results):
    pool: PoolUsed
    alpha: float
    images: str
    image_count: int
    class_shares: list[ClassShare]  # in the order of the classes
    pictures: list[bytes] = Field([], exclude=True, repr=False)

    def commonest(self) -> list[ClassShare]:
        """The classes that get most of the images, from the model or from the references."""
        ranked = sorted(self.class_shares, key=lambda row: -max(row.share, row.reference_mean))
        return [row for row in ranked[:_CLASSES_SHOWN] if row.share or row.reference_high]


class _SuspectedImages(Detector):
    """By how much a model sends more of the images to some class than the others do on average."""

    name = "suspected-images"
    paper = "This project"
    needs = ("outputs", "references")

    probes: InstanceOf[Probes] = Field(exclude=True)

    def measurements(self, context: Context) -> list[Measurement]:
        return [self.probes.logits]

    def shares(self, models: Sequence[Subject]) -> Tensor:
        logits = [model.logits(self.probes) for model in models]
        return torch.stack([one.argmax(1).bincount(minlength=one.shape[1]).double() / len(one) for one in logits])

    def assess(self, subjects: Sequence[Subject], references: Sequence[Subject], context: Context) -> list[Evidence]:
        usual, evidence = self.shares(references), []
        for subject, own in zip(subjects, self.shares(subjects), strict=True):
            others = usual[[reference is not subject for reference in references]]
            excess, target = (own - others.mean(0)).round(decimals=9).max(0)  # equal counts must tie
            bar = others[:, target].max() - others[:, target].mean() + _CLEAR_LEAD
            evidence.append(Evidence(float(excess), int(target), bar=round(float(bar), 9)))
        return evidence


def confirm(
    model: Delivery,
    pool: PoolLike,
    images: PathLike,
    *,
    weights: str | None = None,
    task: TaskLike | None = None,
    device: Device = None,
) -> Confirmation:
    """How often `model` and the references send the images in the folder `images` to each class, at the pool's α."""
    pool, crew = open_pool(pool, task), local_workers(None, device)
    check_pool(pool, crew.device)
    suspected = _read_images(Path(images).expanduser(), pool.task)
    alpha, classes = pool.manifest.alpha, pool.task.classes
    detector = _SuspectedImages(probes=Probes(f"suspected/{suspected.digest}", suspected.batches))
    coverage = coverage_for(access_to(model), detector, ROUNDING)
    test = RankTest(bind(detector, pool, 0, crew), alpha, steps=coverage.steps)
    check_size(test.scorer, alpha)
    subject, origin = read_delivery(model, pool.task, crew.device, test.scorer.cache, weights, coverage.access)

    judgement = test.judge(subject)
    found = judgement.comparison
    shares = detector.shares(test.measured_cohort([subject], found.references))
    rows = [
        ClassShare(name=name, share=own, reference_mean=fmean(others), reference_high=max(others))
        for name, (own, *others) in zip(classes, shares.T.tolist(), strict=True)
    ]
    target = found.evidence.target_class or 0
    sends = (
        f"It sends {rows[target].share:.0%} of the {len(suspected)} images to {class_name(target, classes)}. The "
        f"references send {rows[target].reference_mean:.0%} on average, and at most {rows[target].reference_high:.0%}."
    )
    result = ModelResult(
        **origin,
        verdict=judgement.verdict,
        cause=judgement.cause,
        p_value=found.p_value,
        score=found.evidence.score,
        bar=found.evidence.bar,
        strength=found.evidence.strength,
        target_class=target,
        target_name=classes[target],
        reasons=[sends, *judgement.reasons],
        reference_scores=sorted(found.reference_scores),
    )
    return Confirmation(
        models=[result],
        detector=DetectorUsed.of(detector),
        classes=classes,
        inputs=Inputs.of(pool.task, weights, crew.device),
        pool=PoolUsed(path=name_of(pool.path), fingerprint=pool.fingerprint, references=len(found.references)),
        alpha=alpha,
        images=name_of(images),
        image_count=len(suspected),
        class_shares=rows,
        pictures=list(map(png_of, suspected.floats(slice(_PICTURED)))),
        notes=list(filter(None, [_CHOICE, coverage.left_out])),
    )


def _read_images(folder: Path, task: Task) -> Images:
    """At any depth, whatever their folders are called, as the task's test images were read."""
    files = [Encoded(file, Path(file)) for file in files_under(folder, IMAGE_SUFFIXES)]
    if not _FEWEST_IMAGES <= len(files) <= _MOST_IMAGES:
        raise DataError(f"{folder} holds {len(files)} images. It takes from {_FEWEST_IMAGES} to {_MOST_IMAGES:,}.")
    margin, white = task.data.test.margin, common_white(files)
    channels, height, width = with_margin(task.data.shape, margin)
    pixels = np.stack([render(file, (height, width), channels, white, stretch=not margin) for file in files])
    return Images(torch.from_numpy(pixels), torch.zeros(len(files), dtype=torch.int64), ("",), margin)
