"""The paper's protocol: how well a detector's score and Youden's threshold tell clean from backdoored models."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import NamedTuple

from mysteryshop.detectors.base import Context, Detector, Evidence
from mysteryshop.detectors.learner import Example, Fitted, Learner
from mysteryshop.pools.members import Truth
from mysteryshop.research.evaluation import metrics
from mysteryshop.research.evaluation.folds import fit_without, fold_fits
from mysteryshop.research.evaluation.results import Separation
from mysteryshop.runtime.subject import Subject
from mysteryshop.verdicts.youden import youden_threshold


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    subject: Subject
    truth: Truth

    @property
    def family(self) -> str:
        return self.truth.family or self.name


class Mistakes(NamedTuple):
    false_alarms: int
    clean: int
    missed: int
    backdoored: int

    @property
    def youden(self) -> float:
        return 1 - self.false_alarms / self.clean - self.missed / self.backdoored


class Scores:
    """Every case scored against the references, and again with each reference left out."""

    def __init__(self, detector: Detector, cases: Sequence[Case], references: Sequence[Case], context: Context) -> None:
        self._detector, self._cases, self._references, self._context = detector, cases, references, context
        self._without: dict[Case | None, dict[Case, Evidence]] = {}

    def without(self, held_out: Case | None) -> dict[Case, Evidence]:
        left_out = held_out if held_out in self._references else None
        if left_out not in self._without:
            references = [case.subject for case in self._references if case is not left_out]
            evidence = self._detector.assess([case.subject for case in self._cases], references, self._context)
            self._without[left_out] = dict(zip(self._cases, evidence, strict=True))
        return self._without[left_out]

    def evidence(self, case: Case) -> Evidence:
        return self.without(case)[case]

    def mistakes(self, tested: Sequence[Case], fitted_on: Sequence[Case]) -> Mistakes | None:
        """Each case is judged by a threshold that it had no part in. None if the others cannot give one."""
        involved = {case.family for case in (*fitted_on, *self._references)}
        thresholds: dict[Case | None, float | None] = {}
        wrong = []
        for case in tested:
            held_out = case if case.family in involved else None
            if held_out not in thresholds:
                thresholds[held_out] = self._threshold(held_out, fitted_on)
            if (threshold := thresholds[held_out]) is None:
                return None
            if (self.evidence(case).score > threshold) != case.truth.backdoored:
                wrong.append(case)
        missed, backdoored = (sum(case.truth.backdoored for case in cases) for cases in (wrong, tested))
        return Mistakes(len(wrong) - missed, len(tested) - backdoored, missed, backdoored)

    def _threshold(self, held_out: Case | None, fitted_on: Sequence[Case]) -> float | None:
        scores = self.without(held_out)
        others = [case for case in fitted_on if held_out is None or self._apart(case, held_out)]
        clean, backdoored = (
            [scores[case].score for case in others if case.truth.backdoored == kind] for kind in (False, True)
        )
        return youden_threshold(clean, backdoored) if clean and backdoored else None

    def _apart(self, case: Case, held_out: Case) -> bool:
        return case is not held_out


class LearnedScores(Scores):
    """Every case scored by a fit that saw neither it nor a relative. So is each score that a threshold comes from."""

    def __init__(self, learner: Learner, cases: Sequence[Case], examples: Sequence[Case], context: Context) -> None:
        super().__init__(learner, cases, [], context)
        self._evidence: dict[Case, Evidence] = {}
        labelled = [Example.of(case.subject, case.truth) for case in examples]
        for held_out, fitted in fold_fits(learner, labelled, [case.family for case in examples], context):
            families = {examples[index].family for index in held_out}
            self._score([case for case in cases if case.family in families], fitted)
        if strangers := [case for case in cases if case not in self._evidence]:
            self._score(strangers, fit_without(learner, labelled, [], context))

    def without(self, held_out: Case | None) -> dict[Case, Evidence]:
        return self._evidence

    def _score(self, cases: Sequence[Case], fitted: Fitted) -> None:
        self._evidence.update(zip(cases, fitted([case.subject for case in cases]), strict=True))

    def _apart(self, case: Case, held_out: Case) -> bool:
        return case.family != held_out.family


def scores_of(
    detector: Detector, cases: Sequence[Case], references: Sequence[Case], examples: Sequence[Case], context: Context
) -> Scores:
    """A learner is fitted on `examples`. Any other detector compares with `references`."""
    if isinstance(detector, Learner):
        return LearnedScores(detector, cases, examples, context)
    return Scores(detector, cases, references, context)


def separation(scores: Scores, tested: Sequence[Case], fitted_on: Sequence[Case]) -> Separation:
    clean, backdoored = ([case for case in tested if case.truth.backdoored == kind] for kind in (False, True))
    figures: dict[str, object] = {"clean": len(clean), "backdoored": len(backdoored)}
    figures |= _targets([(case.truth, scores.evidence(case)) for case in backdoored])
    if clean and backdoored:
        area = metrics.auroc(*([scores.evidence(case).score for case in cases] for cases in (clean, backdoored)))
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
    if any(evidence.target_class is not None for _, evidence in found):
        right = [
            evidence.target_class == truth.target_class for truth, evidence in found if truth.target_class is not None
        ]
        figures |= _rate("target_accuracy", sum(right), len(right))
    if any(evidence.trigger_box for _, evidence in found):
        ious = [
            metrics.box_iou(evidence.trigger_box, truth.trigger_box) for truth, evidence in found if truth.trigger_box
        ]
        figures["iou"] = fmean(ious) if ious else None
    return figures
