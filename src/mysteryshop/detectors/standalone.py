"""Detectors that judge a model on its own, by a rule of their own. Only they can serve in `scan`."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import get_args

import torch

from mysteryshop.detectors.base import Context, Detector, Evidence, EvidenceKind
from mysteryshop.models.classifier import Classifier
from mysteryshop.runtime.cache import Tensors
from mysteryshop.runtime.subject import Measurement, Subject

_SHARE = "share/"


class OwnRule(Detector):
    """What `Standalone` and `Scanner` have in common: a threshold, and one cached measurement of each model."""

    threshold: float

    @abstractmethod
    def compute(self, model: Classifier, context: Context) -> Tensors: ...

    @abstractmethod
    def evidence_on(self, subject: Subject, context: Context) -> Evidence: ...

    def measurements(self, context: Context) -> list[Measurement]:
        return [self.measurement(context, lambda model: self.compute(model, context))]

    def assess(self, subjects: Sequence[Subject], references: Sequence[Subject], context: Context) -> list[Evidence]:
        return [self.evidence_on(subject, context) for subject in subjects]


class Standalone(OwnRule):
    """Gives no trigger. When its rule fires, `scan` looks for one that leads to the class that it names."""

    @abstractmethod
    def examine(self, model: Classifier, context: Context) -> Evidence:
        """`model` is a frozen copy. Random draws come from `context.generator`."""

    def flags(self, evidence: Evidence) -> bool:
        return evidence.score > self.threshold

    def compute(self, model: Classifier, context: Context) -> Tensors:
        return _as_tensors(self.examine(model, context))

    def evidence_on(self, subject: Subject, context: Context) -> Evidence:
        return _from_tensors(subject.measure(self.measurements(context)[0]))


def _as_tensors(evidence: Evidence) -> Tensors:
    reals = {"score": evidence.score, "class_scores": evidence.class_scores, "bar": evidence.bar}
    reals |= {_SHARE + name: share for name, share in evidence.shares.items()}
    wholes = {"target_class": evidence.target_class, "box": evidence.trigger_box, "conclusive": evidence.conclusive}
    wholes["kind"] = get_args(EvidenceKind).index(evidence.kind)
    return {
        name: torch.tensor(value, dtype=kind)
        for values, kind in ((reals, torch.float64), (wholes, torch.int64))
        for name, value in values.items()
        if value is not None
    }


def _from_tensors(tensors: Tensors) -> Evidence:
    return Evidence(
        float(tensors["score"]),
        int(tensors["target_class"]) if "target_class" in tensors else None,
        tuple(tensors["box"].tolist()) if "box" in tensors else None,
        tensors["class_scores"].tolist() if "class_scores" in tensors else None,
        {name.removeprefix(_SHARE): float(tensors[name]) for name in sorted(tensors) if name.startswith(_SHARE)},
        bool(tensors["conclusive"]),
        get_args(EvidenceKind)[int(tensors["kind"])],
        float(tensors["bar"]) if "bar" in tensors else None,
    )
