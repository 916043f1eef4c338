"""The Trojan Detection Challenge's accuracy detector (Mazeika et al., 2023): a backdoor costs a little accuracy.

It departs in nothing. `two_sided` is an addition, against trojans that were made more accurate than clean models.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from pydantic import Field

from mysteryshop.detectors.base import Context, Detector, Evidence
from mysteryshop.detectors.probes import task_sample
from mysteryshop.errors import Unsupported
from mysteryshop.models.classifier import Classifier
from mysteryshop.runtime.cache import Tensors
from mysteryshop.runtime.subject import Measurement, Subject


class Statistic(Detector):
    """One number from a model's outputs, which an attacker may push to either side."""

    paper = "Mazeika et al., How Hard Is Trojan Detection in DNNs? Fooling Detectors with Evasive Trojans, 2023"
    needs = ("outputs",)

    two_sided: bool = Field(False, description="score the distance from the references' median")

    @abstractmethod
    def compute(self, model: Classifier, context: Context) -> Tensors:
        """Its `score`, and perhaps a `target`."""

    def measurements(self, context: Context) -> list[Measurement]:
        return [self.measurement(context, lambda model: self.compute(model, context))]

    def examine(self, subject: Subject, context: Context) -> Evidence:
        measured = subject.measure(self.measurements(context)[0])
        return Evidence(float(measured["score"]), int(measured["target"]) if "target" in measured else None)

    def assess(self, subjects: Sequence[Subject], references: Sequence[Subject], context: Context) -> list[Evidence]:
        found = [self.examine(subject, context) for subject in subjects]
        if not self.two_sided:
            return found
        usual = {reference.digest: self.examine(reference, context).score for reference in references}

        def middle(subject: Subject) -> float:
            if others := [score for digest, score in usual.items() if digest != subject.digest]:
                return median(others)
            raise Unsupported(f"'{self.label}' needs clean references.")

        return [replace(one, score=abs(one.score - middle(own))) for one, own in zip(found, subjects, strict=True)]


class Accuracy(Statistic):
    """Suspects a model for being less accurate on clean test images."""

    name = "accuracy"

    images: int = Field(10_000, ge=1, description="at most")

    def compute(self, model: Classifier, context: Context) -> Tensors:
        test, index = task_sample(context, "test", self.images)
        return {"score": -(model.predict(test.batches(index)).argmax(1) == test.labels[index]).double().mean()}
