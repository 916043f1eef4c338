"""A detector's evidence on one source's unlabelled networks, alone or fused."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

from mysteryshop.detectors import DETECTORS
from mysteryshop.detectors.base import Context, Detector, Evidence
from mysteryshop.detectors.examples import Example, named, subjects_of
from mysteryshop.errors import ModelError, PoolError
from mysteryshop.research.evaluation.folds import cross_fitted, scaled_fit
from mysteryshop.runtime.measure import measure
from mysteryshop.runtime.workers import Workers
from mysteryshop.verdicts.ranks import FEWEST_REFERENCES

FUSED_WITH = "weight-statistics"

Numbers = NDArray[np.float64]

_PENALTY = 1.0  # on the squared weights, against the summed loss
_LEAST_WEIGHT = 1e-3


def uses_labels(detector: Detector) -> bool:
    return bool(detector.fewest_examples) or "references" in detector.needs


@dataclass(frozen=True)
class SourceModels:
    """Nothing but the weights of the unlabelled ones has been read."""

    name: str
    context: Context
    workers: Workers
    unlabelled: dict[Path, Example]  # by folder
    labelled: list[Example]

    def examine(self, detector: Detector, *, labelled: bool = False) -> list[Evidence]:
        """On the unlabelled networks, or on the labelled ones, none of them by a fit that saw it or a sibling."""
        known = self.labelled if uses_labels(detector) else []
        models = self.labelled if labelled else list(self.unlabelled.values())
        measure(named(models + known), detector.measurements(self.context), self.workers, detector.label)
        if detector.fewest_examples:
            try:
                if labelled:
                    evidence = cross_fitted(detector, known, self.context)
                else:
                    evidence = scaled_fit(detector, known, self.context)(subjects_of(models), [])
            except PoolError as error:
                remedy = " Add training networks, or use --no-fusion." if labelled else ""
                raise PoolError(f"{self.name}: {error}{remedy}") from None
        else:
            references = [one.subject for one in known if not one.backdoored]
            if uses_labels(detector) and len(references) < FEWEST_REFERENCES:
                raise PoolError(f"{self.name}: '{detector.name}' needs {FEWEST_REFERENCES} clean training networks.")
            evidence = detector.assess(subjects_of(models), references, self.context)
        for model, found in zip(models, evidence, strict=True):
            if not math.isfinite(found.score):
                raise ModelError(f"{model.name}: Its score is NaN or infinite.")
        return evidence

    def fuse(self, detector: Detector) -> tuple[list[Evidence], dict[str, float]]:
        parts = [DETECTORS.make(FUSED_WITH), detector]  # the quick one first, as it may find the labelled ones too few

        def scores(*, labelled: bool) -> Numbers:
            return np.array([[found.score for found in self.examine(part, labelled=labelled)] for part in parts]).T

        fusion = fit_fusion(scores(labelled=True), np.array([example.backdoored for example in self.labelled]))
        weights = {part.label: float(weight) for part, weight in zip(parts, fusion.weights, strict=True)}
        return [Evidence(float(score)) for score in fusion(scores(labelled=False))], weights


@dataclass(frozen=True)
class Fusion:
    """Several detectors' scores as one: the log-odds of a trojan, which mean the same for every source."""

    weights: Numbers  # per standard deviation of each detector's scores
    spread: Numbers
    offset: float

    def __call__(self, scores: Numbers) -> Numbers:
        return scores / self.spread @ self.weights + self.offset


def fit_fusion(scores: Numbers, backdoored: NDArray[np.bool_]) -> Fusion:
    """Logistic regression on scores [networks, detectors], with both kinds of network weighted equally.

    Weights stay positive: out of fold, a learner that has found nothing looks worse than chance, but is not.
    """
    spread = np.where(scores.std(0) > 0, scores.std(0), 1.0)
    centre = (scores / spread).mean(0)
    signs = np.where(backdoored, 1.0, -1.0)
    importance = 0.5 / np.where(backdoored, backdoored.mean(), 1 - backdoored.mean())

    def loss(fitted: Numbers) -> float:
        margins = signs * ((scores / spread - centre) @ fitted[1:] + fitted[0])
        return float(_PENALTY / 2 * fitted[1:] @ fitted[1:] - importance @ special.log_expit(margins))

    bounds = [(-np.inf, np.inf)] + [(_LEAST_WEIGHT, np.inf)] * len(spread)
    fitted = optimize.minimize(loss, np.ones(len(bounds)), method="L-BFGS-B", bounds=bounds).x
    return Fusion(fitted[1:], spread, float(fitted[0] - centre @ fitted[1:]))
