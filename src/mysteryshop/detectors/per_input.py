"""Detectors that were designed to catch a triggered input, and how their scores are made into one for a model."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from mysteryshop.data.images import batch_size_for, to_floats
from mysteryshop.detectors.base import Context, Detector, Evidence
from mysteryshop.detectors.distances import Aggregate
from mysteryshop.detectors.probes import inverted_pixels, task_probes
from mysteryshop.errors import DataError
from mysteryshop.models.access import Access
from mysteryshop.models.classifier import Classifier
from mysteryshop.runtime.cache import Tensors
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

    @property
    def access(self) -> Access:
        return Access.WEIGHTS if self.probes == "inverted" else super().access

    def measurements(self, context: Context) -> list[Measurement]:
        def compute(model: Classifier) -> Tensors:
            if self.probes == "inverted":
                pixels = inverted_pixels(context).compute(model)["pixels"]
                batches: Iterator[Tensor] = map(to_floats, pixels.split(batch_size_for(context.task.data.shape)))
            else:
                batches = task_probes(context, self.probes, self.images).batches()
            return {"scores": torch.cat([self._score(model, batch, context) for batch in batches])}

        return [Measurement(context.key(self.name, self.model_dump_json(exclude={"aggregate"})), compute)]

    def assess(self, subjects: Sequence[Subject], references: Sequence[Subject], context: Context) -> list[Evidence]:
        (scores,), summary = self.measurements(context), getattr(torch, self.aggregate)
        return [Evidence(float(summary(subject.measure(scores)["scores"]))) for subject in subjects]
