"""Learners that measure each model once, and fit a classifier on what they measured."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mysteryshop.detectors.base import Context, Evidence
from mysteryshop.detectors.examples import Example
from mysteryshop.detectors.learner import Fitted, Learner
from mysteryshop.errors import ModelError
from mysteryshop.models.classifier import Classifier
from mysteryshop.runtime.cache import Tensors
from mysteryshop.runtime.subject import Measurement, Subject

Table = dict[str, Tensor]  # each part of a measurement, with a row per model
Predictor = Callable[[Table], Tensor]


class FeatureLearner(Learner):
    @abstractmethod
    def features(self, model: Classifier, context: Context) -> Tensors: ...

    @abstractmethod
    def train(self, table: Table, backdoored: Tensor, generator: torch.Generator, device: torch.device) -> Predictor:
        """All selection and scaling belongs here, where only the training models are in sight."""

    def measurements(self, context: Context) -> list[Measurement]:
        return [self.measurement(context, lambda model: self.features(model, context))]

    def fit(self, examples: Sequence[Example], context: Context) -> Fitted:
        table = self._table([example.subject for example in examples], context)
        labels = torch.tensor([example.backdoored for example in examples])
        scorer = self.train(table, labels, context.generator(self.name), examples[0].subject.device)

        def evidence(subjects: Sequence[Subject]) -> list[Evidence]:
            scores = scorer(self._table(subjects, context)) if subjects else torch.empty(0)
            if not scores.isfinite().all():
                raise ModelError("The model's weights are too extreme to score.")
            return [Evidence(score) for score in scores.tolist()]

        return evidence

    def _table(self, subjects: Sequence[Subject], context: Context) -> Table:
        measured = [subject.measure(self.measurements(context)[0]) for subject in subjects]
        return {name: torch.stack([one[name] for one in measured]).double() for name in sorted(measured[0])}


def joined(table: Table) -> Tensor:
    return torch.cat([part.flatten(1) for part in table.values()], 1)


def standardiser(rows: Tensor) -> Callable[[Tensor], Tensor]:
    """By the mean and deviation of these rows. What is constant among them becomes 0."""
    deviation, mean = torch.std_mean(rows, 0)
    factor = torch.where(deviation > 1e-7 * mean.abs() + 1e-12, 1 / deviation, 0)
    return lambda other: (other - mean) * factor


def quantiles(values: Tensor, levels: Tensor) -> Tensor:
    """Along the last dimension. `torch.quantile` refuses large tensors."""
    ordered, places = values.sort().values, levels.to(values) * (values.shape[-1] - 1)
    return ordered[..., places.floor().long()].lerp(ordered[..., places.ceil().long()], places.frac())


def parameters_of(model: Classifier) -> dict[str, Tensor]:
    """In double precision on the CPU. Buffers are left out: a step counter among them would give the labels away."""
    return {name: value.detach().cpu().double() for name, value in model.network.named_parameters() if value.numel()}


def seed_of(generator: torch.Generator) -> int:
    """For scikit-learn."""
    return int(torch.randint(2**31, (), generator=generator))
