"""What the detectors that search for a trigger have in common."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

import torch

from mysteryshop.data.images import Box
from mysteryshop.detectors.base import Context, Evidence, Need
from mysteryshop.detectors.standalone import OwnRule
from mysteryshop.detectors.triggers.engine import Engine
from mysteryshop.detectors.triggers.stamps import Stamps
from mysteryshop.files import seed_from
from mysteryshop.models.classifier import Classifier
from mysteryshop.runtime.cache import Tensors
from mysteryshop.runtime.subject import Subject

CONFIRMED_RATE = 0.8  # of held-out images that a trigger must send to its target


@dataclass(frozen=True)
class Finding:
    """The most suspicious trigger in a model."""

    score: float
    trigger: Stamps  # a batch of one
    success_rate: float  # on held-out images
    box: Box | None = None
    source: int | None = None  # the one class that the trigger is for and was confirmed on, if it is not for all

    @property
    def target(self) -> int:
        return int(self.trigger.targets)

    @property
    def confirmed(self) -> bool:
        return self.success_rate >= CONFIRMED_RATE

    def as_tensors(self) -> Tensors:
        numbers = torch.tensor([self.score, self.success_rate], dtype=torch.float64)
        box = torch.tensor(self.box or (), dtype=torch.int64)
        source = {} if self.source is None else {"source": torch.tensor(self.source)}
        return {"numbers": numbers, "box": box, **source, **vars(self.trigger)}

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Self:
        score, success_rate = tensors["numbers"].tolist()
        trigger = Stamps(tensors["targets"], tensors["cover"], tensors["add"])
        source = int(tensors["source"]) if "source" in tensors else None
        return cls(score, trigger, success_rate, tuple(tensors["box"].tolist()) or None, source)


class Scanner(OwnRule):
    """Judges a model on its own: it flags a confirmed trigger whose score is above `threshold`."""

    needs: ClassVar[tuple[Need, ...]] = ("gradients",)
    # What a score above the threshold says about the trigger, in the reasons for a verdict.
    meaning: ClassVar[str] = "it stands out from the triggers that the other classes have"

    @abstractmethod
    def search(self, engine: Engine) -> Finding: ...

    def flags(self, finding: Finding) -> bool:
        return finding.confirmed and finding.score > self.threshold

    def compute(self, model: Classifier, context: Context) -> Tensors:
        return self.search(engine_for(model, context)).as_tensors()

    def find(self, subject: Subject, context: Context) -> Finding:
        return Finding.from_tensors(subject.measure(self.measurements(context)[0]))

    def evidence_on(self, subject: Subject, context: Context) -> Evidence:
        found = self.find(subject, context)
        return Evidence(found.score, found.target, found.box, conclusive=self.flags(found), kind="trigger")


def engine_for(model: Classifier, context: Context) -> Engine:
    """On the task's test images, for a model that is known to pass gradients back."""
    engine = Engine(model, context.task.data.test, seed_from(context.secret, "triggers"))
    engine.check_gradients()
    return engine
