"""The mystery shopping paper's detector: how far a model's outputs lie from those of the clean references."""

from collections.abc import Callable, Sequence
from statistics import median_low
from typing import Literal, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor
from torch.nn import functional as F

from mysteryshop.detectors.base import Context, Detector, Evidence
from mysteryshop.detectors.inversion import Inversion, invert
from mysteryshop.detectors.probes import adversarial_probes, own_probes, random_probes, task_probes
from mysteryshop.pools.subject import Probes, Subject

ProbeSet = Literal["train", "test", "random", "adversarial", "inverted"]
Distance = Literal["ce", "kl", "cos", "cosl", "cosl-centred", "label"]
Aggregate = Literal["mean", "median", "std", "max"]

_RANDOM_IMAGES, _ADVERSARIAL_IMAGES = 2000, 500
_COSINES: tuple[Distance, ...] = ("cos", "cosl", "cosl-centred")

# Each distance is a view of one model's logits, and a product of two such views per image.
_VIEWS: dict[Distance, Callable[[Tensor], Tensor]] = {
    "ce": lambda logits: logits.log_softmax(-1),
    "kl": lambda logits: logits.log_softmax(-1),
    "cos": lambda logits: F.normalize(logits.softmax(-1), dim=-1),
    "cosl": lambda logits: F.normalize(logits, dim=-1),
    "cosl-centred": lambda logits: F.normalize(logits - logits.mean(-1, keepdim=True), dim=-1),
    "label": lambda logits: logits.argmax(-1),
}
_PRODUCTS: dict[Distance, Callable[[Tensor, Tensor], Tensor]] = {
    "ce": lambda own, other: -(own.exp() * other).sum(-1),
    "kl": lambda own, other: (own.exp() * (own - other)).sum(-1),
    **dict.fromkeys(_COSINES, lambda own, other: 1 - (own * other).sum(-1)),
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
    A constant added to all logits changes no prediction but moves the paper's CosL; `cosl-centred` ignores it.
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
        known: dict[tuple[str, str], float] = context.remember(self, dict)

        def view(model: Subject, images: Probes) -> Tensor:
            key = (self.distance, model.digest, images.key)
            return context.remember(key, lambda: _VIEWS[self.distance](model.logits(images)))

        def between(own: Subject, other: Subject) -> float:
            if (own.digest, other.digest) not in known:
                sets = {probes[model].key: probes[model] for model in (own, other)}
                parts = [_PRODUCTS[self.distance](view(own, images), view(other, images)) for images in sets.values()]
                known[own.digest, other.digest] = float(_AGGREGATES[self.aggregate](torch.cat(parts)))
            return known[own.digest, other.digest]

        rows = ([between(own, other) for other in references if other is not own] for own in subjects)
        return [Evidence(median_low(row)) for row in rows]

    def _probes_of(self, subject: Subject, context: Context) -> Probes:
        if self.probes == "random":
            return random_probes(context, self.images or _RANDOM_IMAGES)
        if self.probes == "adversarial":
            return adversarial_probes(subject, context, self.images or _ADVERSARIAL_IMAGES)
        if self.probes == "inverted":
            train, key = context.task.training()[0], f"inverted/{self.inversion}"
            return own_probes(subject, key, lambda model: invert(model, train, self.inversion, context.generator(key)))
        return task_probes(context, self.probes, self.images)
