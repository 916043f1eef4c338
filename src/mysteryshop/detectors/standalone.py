"""Detectors that judge a model on its own, by a rule of their own. Only they can serve in `scan`."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

import torch

from mysteryshop.detectors.base import Context, Detector, Evidence
from mysteryshop.files import seed_from
from mysteryshop.models.classifier import Classifier
from mysteryshop.runtime.subject import Measurement, Subject

_SHARE = "share/"


class OwnRule(Detector):
    """What `Standalone` and `Scanner` have in common: a threshold, and one cached measurement of each model."""

    threshold: float

    @abstractmethod
    def evidence_on(self, subject: Subject, context: Context) -> Evidence: ...

    def prepare(self, subject: Subject, context: Context) -> None:
        self.evidence_on(subject, context)

    def assess(self, subjects: Sequence[Subject], references: Sequence[Subject], context: Context) -> list[Evidence]:
        return [self.evidence_on(subject, context) for subject in subjects]

    def _measure(self, subject: Subject, context: Context, compute: Callable[[Classifier], Measurement]) -> Measurement:
        return subject.measure(f"{self.name}/{self.model_dump_json()}/{seed_from(context.secret, 'key')}", compute)


class Standalone(OwnRule):
    """Gives no trigger. When its rule fires, `scan` looks for one that leads to the class that it names."""

    @abstractmethod
    def examine(self, model: Classifier, context: Context) -> Evidence:
        """`model` is a frozen copy. Random draws come from `context.generator`."""

    def flags(self, evidence: Evidence) -> bool:
        return evidence.score > self.threshold

    def evidence_on(self, subject: Subject, context: Context) -> Evidence:
        return _from_tensors(self._measure(subject, context, lambda model: _as_tensors(self.examine(model, context))))


def _as_tensors(evidence: Evidence) -> Measurement:
    reals = {"score": evidence.score, "class_scores": evidence.class_scores}
    reals |= {_SHARE + name: share for name, share in evidence.shares.items()}
    wholes = {"target_class": evidence.target_class, "box": evidence.trigger_box, "conclusive": evidence.conclusive}
    return {
        name: torch.tensor(value, dtype=kind)
        for values, kind in ((reals, torch.float64), (wholes, torch.int64))
        for name, value in values.items()
        if value is not None
    }


def _from_tensors(tensors: Measurement) -> Evidence:
    return Evidence(
        float(tensors["score"]),
        int(tensors["target_class"]) if "target_class" in tensors else None,
        tuple(tensors["box"].tolist()) if "box" in tensors else None,
        tensors["class_scores"].tolist() if "class_scores" in tensors else None,
        {name.removeprefix(_SHARE): float(tensors[name]) for name in sorted(tensors) if name.startswith(_SHARE)},
        bool(tensors["conclusive"]),
    )
