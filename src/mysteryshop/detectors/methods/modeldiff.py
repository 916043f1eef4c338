"""ModelDiff (Li et al., ISSTA 2021): two models are alike if the same changes of input move their outputs alike.

It was designed to recognise a reused model. The probes follow the authors' evaluation notebook, and the score follows
Berta et al. (2025): the median distance to the clean references. Departures:

- The radius is in [0, 1] pixels, not in the network's normalised input, where the authors' 0.06 is about 0.0135. As
  in their notebook, a step is a sixth of it.
- The probes are rounded to bytes, as real images are.
- A model whose outputs do not turn at all is at distance 1 from every other.
"""

from collections.abc import Sequence
from statistics import median

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from mysteryshop.data.images import to_pixels
from mysteryshop.detectors.base import Context, Detector, Evidence
from mysteryshop.detectors.probes import probes_made_from, task_probes
from mysteryshop.detectors.triggers.gradients import logits_and_gradients, require_gradients
from mysteryshop.errors import PoolError
from mysteryshop.models.classifier import Classifier
from mysteryshop.runtime.cache import Tensors
from mysteryshop.runtime.subject import Measurement, Subject

_STEPS_PER_RADIUS = 6
_PULL = 1000  # how far beyond the mean output lies the point that each output is driven away from
_OTHER_CLASSES = 0.1  # their weight together, beside that of the first class


class ModelDiff(Detector):
    """The median, over the references, of how differently two models answer the same pairs of inputs."""

    name = "modeldiff"
    paper = "Li et al., ModelDiff, ISSTA 2021"
    needs = ("gradients", "references")

    images: int = Field(100, ge=2, description="how many seeds")
    radius: float = Field(0.06, gt=0, le=1, description="the largest change of a pixel")
    steps: int = Field(50, ge=1)

    def measurements(self, context: Context) -> list[Measurement]:
        return [self.measurement(context, lambda model: self._adversarial_probes(model, context))]

    def assess(self, subjects: Sequence[Subject], references: Sequence[Subject], context: Context) -> list[Evidence]:
        rows = [[self.distance(own, other, context) for other in references if other is not own] for own in subjects]
        if not all(rows):
            raise PoolError("'modeldiff' compares a model with clean references, and has none.")
        return [Evidence(median(row)) for row in rows]

    def distance(self, subject: Subject, other: Subject, context: Context) -> float:
        """From 0 to 1. It is not symmetric, since the probes are made from `subject`."""

        def compute() -> float:
            seeds = task_probes(context, "test", self.images)
            moved = probes_made_from(subject, self.measurements(context)[0])
            own, others = (
                1 - F.cosine_similarity(model.logits(seeds).double(), model.logits(moved).double())
                for model in (subject, other)
            )
            return float(1 - F.cosine_similarity(own, others, dim=0))

        return context.remember((self, subject.digest, other.digest), compute)

    def _adversarial_probes(self, model: Classifier, context: Context) -> Tensors:
        """The seeds as bytes, each changed so that its logits lie further from the mean of all."""
        seeds, generator = task_probes(context, "test", self.images), context.generator(self.name)
        mean = model.predict(seeds.batches()).mean(0).to(model.device)
        weights = torch.full_like(mean, _OTHER_CLASSES / (len(mean) - 1))
        weights[0] = 1

        def squared_distance(logits: Tensor, away_from: Tensor) -> Tensor:
            return (logits - away_from).square() @ weights

        probes = []
        for batch in seeds.batches():
            images = batch.to(model.device)
            away_from = _PULL * (mean - model(images.clone()))
            low, high = (images - self.radius).clamp_min(0), (images + self.radius).clamp_max(1)
            start = self.radius * (2 * torch.rand(batch.shape, generator=generator) - 1)
            images = (images + start.to(model.device)).clamp(low, high)
            for _ in range(self.steps):
                _, gradients = logits_and_gradients(model, images, away_from, squared_distance)
                images = (images + self.radius / _STEPS_PER_RADIUS * gradients.sign()).clamp(low, high)
            require_gradients(gradients)
            probes.append(to_pixels(images).cpu())
        return {"pixels": torch.cat(probes)}
