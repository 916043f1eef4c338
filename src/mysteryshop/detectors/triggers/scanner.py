"""What the detectors that search for a trigger have in common. Only they can serve in `scan`."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from mysteryshop.backdoors.base import Box
from mysteryshop.detectors.base import Context, Detector, Evidence
from mysteryshop.detectors.triggers.engine import Engine
from mysteryshop.detectors.triggers.stamps import Stamps
from mysteryshop.files import seed_from
from mysteryshop.models.classifier import Classifier
from mysteryshop.pools.subject import Measurement, Subject

CONFIRMED_RATE = 0.8  # of held-out images that a trigger must send to its target


@dataclass(frozen=True)
class Finding:
    """The most suspicious trigger in a model."""

    score: float
    trigger: Stamps  # a batch of one
    success_rate: float  # on held-out images
    box: Box | None = None

    @property
    def target(self) -> int:
        return int(self.trigger.targets)

    @property
    def confirmed(self) -> bool:
        return self.success_rate >= CONFIRMED_RATE

    def as_tensors(self) -> Measurement:
        numbers = torch.tensor([self.score, self.success_rate], dtype=torch.float64)
        return {"numbers": numbers, "box": torch.tensor(self.box or (), dtype=torch.int64), **vars(self.trigger)}

    @classmethod
    def from_tensors(cls, tensors: Measurement) -> Self:
        score, success_rate = tensors["numbers"].tolist()
        trigger = Stamps(tensors["targets"], tensors["cover"], tensors["add"])
        return cls(score, trigger, success_rate, tuple(tensors["box"].tolist()) or None)


class Scanner(Detector):
    """Judges a model on its own: it flags a confirmed trigger whose score is above `threshold`."""

    needs = ("gradients",)

    threshold: float

    @abstractmethod
    def search(self, engine: Engine) -> Finding: ...

    def flags(self, finding: Finding) -> bool:
        return finding.confirmed and finding.score > self.threshold

    def find(self, subject: Subject, context: Context) -> Finding:
        seed = seed_from(context.secret, "triggers")

        def run(model: Classifier) -> Measurement:
            engine = Engine(model, context.task.data.test, seed)
            engine.check_gradients()
            return self.search(engine).as_tensors()

        return Finding.from_tensors(subject.measure(f"triggers/{self.name}/{self.model_dump_json()}/{seed}", run))

    def prepare(self, subject: Subject, context: Context) -> None:
        self.find(subject, context)

    def assess(self, subjects: Sequence[Subject], references: Sequence[Subject], context: Context) -> list[Evidence]:
        findings = [self.find(subject, context) for subject in subjects]
        return [Evidence(found.score, found.target, found.box, conclusive=self.flags(found)) for found in findings]
