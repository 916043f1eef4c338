"""A detector's evidence on one source's unlabelled networks, alone or fused."""

import math
from collections.abc import Sequence

import numpy as np

from mysteryshop.detectors import DETECTORS
from mysteryshop.detectors.base import Detector, Evidence
from mysteryshop.detectors.examples import named
from mysteryshop.errors import ModelError, PoolError
from mysteryshop.research.challenge.fusion import Numbers, fit_fusion
from mysteryshop.research.challenge.layout import MODEL
from mysteryshop.research.challenge.source_models import SourceModels, uses_labels
from mysteryshop.research.evaluation.folds import cross_fitted, scaled_fit
from mysteryshop.runtime.measure import measure
from mysteryshop.runtime.subject import Subject
from mysteryshop.runtime.workers import Workers
from mysteryshop.verdicts.ranks import FEWEST_REFERENCES

FUSED_WITH = "weight-statistics"


def examine(detector: Detector, source: SourceModels, workers: Workers, *, labelled: bool = False) -> list[Evidence]:
    """On the unlabelled networks, or on the labelled ones, none of them by a fit that saw it or a sibling."""
    context, known = source.context, source.labelled if uses_labels(detector) else []
    unlabelled = [(str(folder / MODEL), subject) for folder, subject in source.unlabelled.items()]
    models = named(source.labelled) if labelled else unlabelled
    measure([*models, *named(known)], detector.measurements(context), workers, detector.label)
    subjects, references = [subject for _, subject in models], [one.subject for one in known if not one.backdoored]
    if not detector.fewest_examples:
        if uses_labels(detector) and len(references) < FEWEST_REFERENCES:
            raise PoolError(f"{source.name}: '{detector.name}' needs {FEWEST_REFERENCES} clean training networks.")
        return _finite(detector.assess(subjects, references, context), models)
    try:
        found = (
            cross_fitted(detector, known, context) if labelled else scaled_fit(detector, known, context)(subjects, [])
        )
    except PoolError as error:
        raise PoolError(f"{source.name}: {error}" + " Add training networks, or use --no-fusion." * labelled) from None
    return _finite(found, models)


def _finite(evidence: list[Evidence], models: Sequence[tuple[str, Subject]]) -> list[Evidence]:
    for found, (name, _) in zip(evidence, models, strict=True):
        if not math.isfinite(found.score):
            raise ModelError(f"{name}: Its score is NaN or infinite.")
    return evidence


def fuse(detector: Detector, source: SourceModels, workers: Workers) -> tuple[list[Evidence], dict[str, float]]:
    parts = [DETECTORS.make(FUSED_WITH), detector]  # the quick one first, as it may find the labelled ones too few

    def scores(evidence: list[list[Evidence]]) -> Numbers:
        return np.array([[found.score for found in column] for column in evidence]).T

    known = scores([examine(part, source, workers, labelled=True) for part in parts])
    fusion = fit_fusion(known, np.array([example.backdoored for example in source.labelled]))
    fused = fusion(scores([examine(part, source, workers) for part in parts]))
    weights = {part.label: float(weight) for part, weight in zip(parts, fusion.weights, strict=True)}
    return [Evidence(float(score)) for score in fused], weights
