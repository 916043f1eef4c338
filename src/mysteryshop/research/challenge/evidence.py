"""A detector's evidence on one source's unlabelled networks, alone or fused."""

import math

import numpy as np

from mysteryshop.detectors import DETECTORS
from mysteryshop.detectors.base import Detector, Evidence
from mysteryshop.detectors.learner import Learner
from mysteryshop.errors import ModelError, PoolError
from mysteryshop.research.challenge.examining import prepare
from mysteryshop.research.challenge.fusion import Numbers, fit_fusion
from mysteryshop.research.challenge.layout import Network
from mysteryshop.research.challenge.lineup import Lineup, learns
from mysteryshop.research.evaluation.folds import cross_fitted, fit_without
from mysteryshop.runtime.workers import Workers
from mysteryshop.verdicts.examiner import FEWEST_REFERENCES

FUSED_WITH = "weight-statistics"


def examine(detector: Detector, source: Lineup, workers: Workers) -> list[Evidence]:
    """Evidence on the unlabelled networks."""
    networks, context = list(source.unlabelled.values()), source.context
    prepare(detector, [*networks, *(source.labelled if learns(detector) else ())], context, workers)
    if not isinstance(detector, Learner):
        return _assess(detector, networks, source)
    try:
        fitted = fit_without(detector, source.examples, (), context)
    except PoolError as error:
        raise PoolError(f"{source.name}: {error}") from None
    return _finite(fitted([network.subject for network in networks]), networks)


def _examine_labelled(detector: Detector, source: Lineup, workers: Workers) -> list[Evidence]:
    """Evidence on the training networks, none of it from a fit that saw the network or a sibling."""
    prepare(detector, source.labelled, source.context, workers)
    if not isinstance(detector, Learner):
        return _assess(detector, source.labelled, source)
    families = [network.parent or network.subject.digest for network in source.labelled]
    try:
        return _finite(cross_fitted(detector, source.examples, families, source.context), source.labelled)
    except PoolError as error:
        raise PoolError(f"{source.name}: In each fold, {error} Add training networks, or use --no-fusion.") from None


def _assess(detector: Detector, networks: list[Network], source: Lineup) -> list[Evidence]:
    references = [example.subject for example in source.examples if learns(detector) and not example.backdoored]
    if learns(detector) and len(references) < FEWEST_REFERENCES:
        raise PoolError(f"{source.name}: '{detector.name}' needs {FEWEST_REFERENCES} clean training networks.")
    return _finite(detector.assess([network.subject for network in networks], references, source.context), networks)


def _finite(evidence: list[Evidence], networks: list[Network]) -> list[Evidence]:
    for found, network in zip(evidence, networks, strict=True):
        if not math.isfinite(found.score):
            raise ModelError(f"{network.name}: Its score is NaN or infinite.")
    return evidence


def fuse(detector: Detector, source: Lineup, workers: Workers) -> tuple[list[Evidence], dict[str, float]]:
    parts = [DETECTORS.make(FUSED_WITH), detector]  # the quick one first, as it may find the labelled ones too few

    def scores(evidence: list[list[Evidence]]) -> Numbers:
        return np.array([[found.score for found in column] for column in evidence]).T

    known = scores([_examine_labelled(part, source, workers) for part in parts])
    fusion = fit_fusion(known, np.array([example.backdoored for example in source.examples]))
    fused = fusion(scores([examine(part, source, workers) for part in parts]))
    weights = {part.label: float(weight) for part, weight in zip(parts, fusion.weights, strict=True)}
    return [Evidence(float(score)) for score in fused], weights
