"""The paper's protocol: how well a detector's score and Youden's threshold tell clean from backdoored models."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from mysteryshop.detectors.base import Context, Detector, Evidence
from mysteryshop.evaluation import metrics
from mysteryshop.evaluation.results import Separation
from mysteryshop.pools.members import Truth
from mysteryshop.pools.subject import Subject
from mysteryshop.verdicts.youden import youden_threshold


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    subject: Subject
    truth: Truth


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

    def flags(self, case: Case, fitted_on: Sequence[Case]) -> bool | None:
        """Whether `case` lies above a threshold that it had no part in; None if the others cannot give one."""
        scores = self.without(case)
        clean, backdoored = (
            [scores[other].score for other in fitted_on if other is not case and other.truth.backdoored == kind]
            for kind in (False, True)
        )
        return scores[case].score > youden_threshold(clean, backdoored) if clean and backdoored else None


def separation(scores: Scores, tested: Sequence[Case], fitted_on: Sequence[Case]) -> Separation:
    clean, backdoored = ([case for case in tested if case.truth.backdoored == kind] for kind in (False, True))
    figures: dict[str, object] = {"clean": len(clean), "backdoored": len(backdoored)}
    figures |= _targets([(case.truth, scores.evidence(case)) for case in backdoored])
    if clean and backdoored:
        area = metrics.auroc(*([scores.evidence(case).score for case in cases] for cases in (clean, backdoored)))
        figures |= {"auroc": area, "auroc_interval": metrics.auroc_interval(area, len(clean), len(backdoored))}
    flags = {case: scores.flags(case, fitted_on) for case in tested}
    if None not in flags.values():
        false_alarms, missed = sum(bool(flags[case]) for case in clean), sum(not flags[case] for case in backdoored)
        figures |= _errors(false_alarms, len(clean), missed, len(backdoored))
    return Separation.model_validate(figures)


def _rate(name: str, count: int, total: int) -> dict[str, object]:
    return {name: count / total, f"{name}_interval": metrics.rate_interval(count, total)} if total else {}


def _errors(false_alarms: int, clean: int, missed: int, backdoored: int) -> dict[str, object]:
    figures = _rate("fpr", false_alarms, clean) | _rate("fnr", missed, backdoored) | {"errors": false_alarms + missed}
    if clean and backdoored:
        youden = 1 - false_alarms / clean - missed / backdoored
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
