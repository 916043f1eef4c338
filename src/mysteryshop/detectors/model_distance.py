"""The mystery shopping paper's detector: how far a model's outputs lie from those of the clean references."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import median, median_low
from typing import Literal, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor
from torch.nn import functional as F

from mysteryshop.detectors.base import Context, Detector, Evidence
from mysteryshop.detectors.inversion import Inversion, invert
from mysteryshop.detectors.probes import adversarial_probes, own_probes, random_probes, task_probes
from mysteryshop.detectors.residuals import centred
from mysteryshop.pools.subject import Probes, Subject

ProbeSet = Literal["train", "test", "random", "adversarial", "inverted"]
Distance = Literal["ce", "kl", "cos", "cosl", "label"]
Aggregate = Literal["mean", "median", "std", "max"]

_RANDOM_IMAGES, _ADVERSARIAL_IMAGES = 2000, 500
_ODD_OFFSET = 4  # times that of the other models

# Each distance is a view of one model's logits, and a product of two such views per image.
_VIEWS: dict[Distance, Callable[[Tensor], Tensor]] = {
    "ce": lambda logits: logits.log_softmax(-1),
    "kl": lambda logits: logits.log_softmax(-1),
    "cos": lambda logits: F.normalize(logits.softmax(-1), dim=-1),
    "cosl": lambda logits: F.normalize(logits, dim=-1),
    "label": lambda logits: logits.argmax(-1),
}
_PRODUCTS: dict[Distance, Callable[[Tensor, Tensor], Tensor]] = {
    "ce": lambda own, other: -(own.exp() * other).sum(-1),
    "kl": lambda own, other: (own.exp() * (own - other)).sum(-1),
    "cos": lambda own, other: 1 - (own * other).sum(-1),
    "cosl": lambda own, other: 1 - (own * other).sum(-1),
    "label": lambda own, other: (own != other).float(),
}
_AGGREGATES: dict[Aggregate, Callable[[Tensor], Tensor]] = {
    "mean": torch.mean,
    "median": torch.median,
    "std": torch.std,
    "max": torch.max,
}


class ModelDistance(Detector):
    """The median, over the references, of an aggregate of the per-image distances between two models' outputs.

    As in the authors' code, the median is the lower middle value, and probes made from a model are joined for a pair.
    Departures: adversarial probes use 500 test images unless `images` says otherwise, and those in `inversion.py`.
    A constant added to all logits changes no prediction but moves CosL. So where one model of a pair has a mean logit
    far from 0, by the references' standards, the pair's logits are centred first.
    """

    name = "model-distance"
    paper = "Berta, Danner, Hegedűs and Jelasity, Detecting Semantic Backdoors in a Mystery Shopping Scenario, 2025"
    needs = ("outputs", "references")

    probes: ProbeSet = "test"
    distance: Distance = "cosl"
    aggregate: Aggregate = "std"
    images: PositiveInt | None = Field(None, description="how many probes; by default a whole split")
    inversion: Inversion = Field("full", description="for inverted probes: the full method, or an ablation")

    @model_validator(mode="after")
    def _check_label(self) -> Self:
        if self.distance == "label" and self.aggregate != "mean":
            raise ValueError("distance=label needs aggregate=mean.")
        return self

    def prepare(self, subject: Subject, context: Context) -> None:
        subject.logits(self._probes_of(subject, context))

    def assess(self, subjects: Sequence[Subject], references: Sequence[Subject], context: Context) -> list[Evidence]:
        probes = {model: self._probes_of(model, context) for model in {*subjects, *references}}
        shifted = self._shifted(probes, references, context) if self.distance == "cosl" else set()
        known: dict[tuple[str, str, bool], float] = context.remember(self, dict)
        shared = self.probes not in ("adversarial", "inverted")

        def view(model: Subject, images: Probes, centre: bool) -> Tensor:
            def compute() -> Tensor:
                logits = model.logits(images, keep=shared)
                return _VIEWS[self.distance](centred(logits) if centre else logits)

            # Each model's view of every other's own probes would not fit in memory.
            return context.remember((self.distance, model.digest, images.key, centre), compute) if shared else compute()

        def between(own: Subject, other: Subject) -> float:
            centre = own in shifted or other in shifted
            pair = (own.digest, other.digest, centre)
            if pair not in known:
                sets = {probes[model].key: probes[model] for model in (own, other)}.values()
                parts = [_PRODUCTS[self.distance](view(own, one, centre), view(other, one, centre)) for one in sets]
                known[pair] = float(_AGGREGATES[self.aggregate](torch.cat(parts)))
            return known[pair]

        rows = ([between(own, other) for other in references if other is not own] for own in subjects)
        return [Evidence(median_low(row)) for row in rows]

    def _shifted(self, probes: dict[Subject, Probes], references: Sequence[Subject], context: Context) -> set[Subject]:
        def offset(model: Subject) -> float:
            return float(model.logits(probes[model]).mean(1).square().mean().sqrt())

        offsets = {model: context.remember((self, model.digest), partial(offset, model)) for model in probes}
        usual = median(offsets[model] for model in references)
        return {model for model in probes if offsets[model] > _ODD_OFFSET * usual}

    def _probes_of(self, subject: Subject, context: Context) -> Probes:
        if self.probes == "random":
            return random_probes(context, self.images or _RANDOM_IMAGES)
        if self.probes == "adversarial":
            return adversarial_probes(subject, context, self.images or _ADVERSARIAL_IMAGES)
        if self.probes == "inverted":
            train, key = context.task.training()[0], f"inverted/{self.inversion}"
            return own_probes(subject, key, lambda model: invert(model, train, self.inversion, context.generator(key)))
        return task_probes(context, self.probes, self.images)
