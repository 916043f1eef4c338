"""The mystery shopping paper's detector: how far a model's outputs lie from those of the clean references."""

from collections.abc import Sequence
from statistics import median, median_low
from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from mysteryshop.detectors.base import Context, Detector, Evidence
from mysteryshop.detectors.distances import Aggregate, Comparison, Distance, aggregates_of
from mysteryshop.detectors.inversion import Inversion
from mysteryshop.detectors.probes import (
    adversarial_pixels,
    inverted_pixels,
    probes_made_from,
    random_probes,
    task_probes,
)
from mysteryshop.models.access import Access
from mysteryshop.runtime.subject import Measurement, Probes, Subject

ProbeSet = Literal["train", "test", "random", "adversarial", "inverted"]

_RANDOM_IMAGES, _ADVERSARIAL_IMAGES = 1000, 500
_ODD_OFFSET = 4  # times that of the other models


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
    images: PositiveInt | None = Field(
        None, description="how many probes; by default a whole split, 1,000 random or 500 adversarial"
    )
    inversion: Inversion = Field("full", description="for inverted probes: the full method, or an ablation")

    @model_validator(mode="after")
    def _check_label(self) -> Self:
        if self.aggregate not in aggregates_of(self.distance):
            raise ValueError("distance=label needs aggregate=mean.")
        return self

    @property
    def version(self) -> str:
        return super().version + ("-gaussian" if self.probes == "random" else "")

    @property
    def access(self) -> Access:
        return {"adversarial": Access.GRADIENTS, "inverted": Access.WEIGHTS}.get(self.probes, Access.OUTPUTS)

    def measurements(self, context: Context) -> list[Measurement]:
        source = self._source(context)
        return [source.logits if isinstance(source, Probes) else source]

    def assess(self, subjects: Sequence[Subject], references: Sequence[Subject], context: Context) -> list[Evidence]:
        comparison = self._comparison(context)
        shifted = _shifted(comparison, subjects, references) if self.distance == "cosl" else set()

        def between(own: Subject, other: Subject) -> float:
            return comparison.between(own, other, self.distance, own in shifted or other in shifted)[self.aggregate]

        rows = ([between(own, other) for other in references if other is not own] for own in subjects)
        return [Evidence(median_low(row)) for row in rows]

    def _comparison(self, context: Context) -> Comparison:
        """Shared by all the settings that differ only in their distance and aggregate."""

        def make() -> Comparison:
            source = self._source(context)
            if isinstance(source, Probes):
                return Comparison(lambda _: source, shared=True)
            return Comparison(lambda subject: probes_made_from(subject, source), shared=False)

        return context.remember((self.name, self.probes, self.images, self.inversion), make)

    def _source(self, context: Context) -> Probes | Measurement:
        """The probes for all models, or how each model's own are made."""
        if self.probes == "random":
            return random_probes(context, self.images or _RANDOM_IMAGES)
        if self.probes == "adversarial":
            return adversarial_pixels(context, self.images or _ADVERSARIAL_IMAGES)
        if self.probes == "inverted":
            return inverted_pixels(context, self.inversion)
        return task_probes(context, self.probes, self.images)


def _shifted(comparison: Comparison, subjects: Sequence[Subject], references: Sequence[Subject]) -> set[Subject]:
    usual = median(map(comparison.offset, references))
    return {model for model in (*subjects, *references) if comparison.offset(model) > _ODD_OFFSET * usual}
