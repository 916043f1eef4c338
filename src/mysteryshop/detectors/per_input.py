"""Detectors that were designed to catch a triggered input, and how their scores are made into one for a model."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from mysteryshop.data.images import batch_size_for
from mysteryshop.detectors.base import Context, Detector, Evidence
from mysteryshop.detectors.distances import Aggregate
from mysteryshop.detectors.probes import inverted_probes, task_probes
from mysteryshop.errors import DataError
from mysteryshop.files import seed_from
from mysteryshop.models.classifier import Classifier
from mysteryshop.runtime.subject import Measurement, Subject


class InputDetector(Detector):
    """A model's score is an aggregate of its scores on probes, none of which is known to carry a trigger."""

    needs = ("outputs",)

    probes: Literal["test", "train", "inverted"] = "test"
    images: int = Field(1000, ge=2, description="how many test or training probes, at most")
    aggregate: Aggregate = "mean"

    def score_inputs(self, model: Classifier, images: Tensor, context: Context) -> Tensor:
        """A score for each of images [N, C, H, W] in [0, 1]. Higher means that it more likely carries a trigger."""
        shape = context.task.data.shape
        if (
            [*images.shape[1:]] != [*shape]
            or not images.is_floating_point()
            or not ((images >= 0) & (images <= 1)).all()
        ):
            raise DataError(f"Give images as floats in [0, 1], in a tensor [N, {', '.join(map(str, shape))}].")
        return torch.cat([self._score(model, part, context) for part in images.cpu().split(batch_size_for(shape))])

    @abstractmethod
    def flag_inputs(self, scores: Tensor, clean_scores: Tensor) -> Tensor:
        """The paper's verdict on each score, given the same model's scores on inputs that are known to be clean."""

    @abstractmethod
    def _score(self, model: Classifier, batch: Tensor, context: Context) -> Tensor: ...

    def prepare(self, subject: Subject, context: Context) -> None:
        self._scores(subject, context)

    def assess(self, subjects: Sequence[Subject], references: Sequence[Subject], context: Context) -> list[Evidence]:
        summary = getattr(torch, self.aggregate)
        return [Evidence(float(summary(self._scores(subject, context)))) for subject in subjects]

    def _scores(self, subject: Subject, context: Context) -> Tensor:
        if self.probes == "inverted":
            probes = inverted_probes(subject, context)
        else:
            probes = task_probes(context, self.probes, self.images)

        def compute(model: Classifier) -> Measurement:
            return {"scores": torch.cat([self._score(model, batch, context) for batch in probes.batches()])}

        settings = self.model_dump_json(exclude={"aggregate"})
        return subject.measure(f"{self.name}/{settings}/{seed_from(context.secret, 'key')}", compute)["scores"]
