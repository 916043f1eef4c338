"""The paper's protocol: how well a detector's score and Youden's threshold tell clean from backdoored models."""

from collections.abc import Sequence
from functools import cache, partial
from statistics import fmean
from typing import NamedTuple

from mysteryshop.detectors.base import Context, Detector, Evidence
from mysteryshop.detectors.examples import Example, Truth, subjects_of
from mysteryshop.research.evaluation import metrics
from mysteryshop.research.evaluation.folds import cross_fitted
from mysteryshop.research.evaluation.results import Separation
from mysteryshop.verdicts.ranks import youden_threshold


class Mistakes(NamedTuple):
    false_alarms: int
    clean: int
    missed: int
    backdoored: int

    @property
    def youden(self) -> float:
        return 1 - self.false_alarms / self.clean - self.missed / self.backdoored


class Scores:
    """Every model scored against the references, and again with each reference left out."""

    def __init__(
        self, detector: Detector, models: Sequence[Example], references: Sequence[Example], context: Context
    ) -> None:
        self._detector, self._models, self._references, self._context = detector, models, references, context
        self._without: dict[Example | None, dict[Example, Evidence]] = {}

    def without(self, held_out: Example | None) -> dict[Example, Evidence]:
        left_out = held_out if held_out in self._references else None
        if left_out not in self._without:
            references = [model.subject for model in self._references if model is not left_out]
            evidence = self._detector.assess(subjects_of(self._models), references, self._context)
            self._without[left_out] = dict(zip(self._models, evidence, strict=True))
        return self._without[left_out]

    def evidence(self, model: Example) -> Evidence:
        return self.without(model)[model]

    def mistakes(self, tested: Sequence[Example], fitted_on: Sequence[Example]) -> Mistakes | None:
        """Each model is judged by a threshold that it had no part in. None if the others cannot give one."""
        involved = {model.family for model in (*fitted_on, *self._references)}
        threshold_without = cache(partial(self._threshold, fitted_on=fitted_on))
        wrong = []
        for model in tested:
            threshold = threshold_without(model if model.family in involved else None)
            if threshold is None:
                return None
            if (self.evidence(model).score > threshold) != model.backdoored:
                wrong.append(model)
        missed, backdoored = (sum(model.backdoored for model in models) for models in (wrong, tested))
        return Mistakes(len(wrong) - missed, len(tested) - backdoored, missed, backdoored)

    def _threshold(self, held_out: Example | None, fitted_on: Sequence[Example]) -> float | None:
        scores = self.without(held_out)
        others = [model for model in fitted_on if held_out is None or self._apart(model, held_out)]
        clean, backdoored = ([scores[one].score for one in others if one.backdoored == kind] for kind in (False, True))
        return youden_threshold(clean, backdoored) if clean and backdoored else None

    def _apart(self, model: Example, held_out: Example) -> bool:
        return model is not held_out


class LearnedScores(Scores):
    """Every model scored by a fit that saw neither it nor a relative. So is each score that a threshold comes from."""

    def __init__(
        self, learner: Detector, models: Sequence[Example], examples: Sequence[Example], context: Context
    ) -> None:
        super().__init__(learner, models, [], context)
        self._without[None] = dict(zip(models, cross_fitted(learner, examples, context, models), strict=True))

    def _apart(self, model: Example, held_out: Example) -> bool:
        return model.family != held_out.family


def scores_of(
    detector: Detector,
    models: Sequence[Example],
    references: Sequence[Example],
    examples: Sequence[Example],
    context: Context,
) -> Scores:
    """A learner is fitted on `examples`. Any other detector compares with `references`."""
    if detector.fewest_examples:
        return LearnedScores(detector, models, examples, context)
    return Scores(detector, models, references, context)


def separation(scores: Scores, tested: Sequence[Example], fitted_on: Sequence[Example]) -> Separation:
    clean, backdoored = ([model for model in tested if model.truth.backdoored == kind] for kind in (False, True))
    figures: dict[str, object] = {"clean": len(clean), "backdoored": len(backdoored)}
    figures |= _targets([(model.truth, scores.evidence(model)) for model in backdoored])
    if clean and backdoored:
        area = metrics.auroc(*([scores.evidence(model).score for model in models] for models in (clean, backdoored)))
        figures |= {"auroc": area, "auroc_interval": metrics.auroc_interval(area, len(clean), len(backdoored))}
    if mistakes := scores.mistakes(tested, fitted_on):
        figures |= _errors(mistakes)
    return Separation.model_validate(figures)


def _rate(name: str, count: int, total: int) -> dict[str, object]:
    return {name: count / total, f"{name}_interval": metrics.rate_interval(count, total)} if total else {}


@cache  # exact intervals are slow, and a study meets the same counts many times
def _errors(mistakes: Mistakes) -> dict[str, object]:
    false_alarms, clean, missed, backdoored = mistakes
    figures = _rate("fpr", false_alarms, clean) | _rate("fnr", missed, backdoored) | {"errors": false_alarms + missed}
    if clean and backdoored:
        youden = mistakes.youden
        # With unequal counts, always naming the larger kind beats a coin. So count as if both were the smaller one.
        each = min(clean, backdoored)
        p_value, bound = metrics.significance(int(each * (1 + youden) + 1e-9), 2 * each)
        interval = metrics.youden_interval(false_alarms, clean, missed, backdoored)
        figures |= {"j": youden, "j_interval": interval, "binomial_p": p_value, "j_lower_bound": bound}
    return figures


def _targets(found: Sequence[tuple[Truth, Evidence]]) -> dict[str, object]:
    figures: dict[str, object] = {}
    if any(one.target_class is not None for _, one in found):
        right = [one.target_class == truth.target_class for truth, one in found if truth.target_class is not None]
        figures |= _rate("target_accuracy", sum(right), len(right))
    if any(one.trigger_box for _, one in found):
        ious = [metrics.box_iou(one.trigger_box, truth.trigger_box) for truth, one in found if truth.trigger_box]
        figures["iou"] = fmean(ious) if ious else None
    return figures
