"""One test, fixed in advance, that any number of models can be put to."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch

from mysteryshop.detectors.base import Context, Detector, Evidence
from mysteryshop.detectors.learner import Example, Fitted, Learner
from mysteryshop.detectors.methods.class_evidence import ClassEvidence
from mysteryshop.errors import ModelError, PoolError
from mysteryshop.pools.pool import Pool
from mysteryshop.progress import track
from mysteryshop.runtime.subject import Subject
from mysteryshop.verdicts.misfit import find_misfit
from mysteryshop.verdicts.ranks import rank_p_value, references_needed
from mysteryshop.verdicts.recipe_check import RecipeCheck, check_recipe
from mysteryshop.verdicts.results import Rule, Verdict
from mysteryshop.verdicts.roles import assign_roles
from mysteryshop.verdicts.rounding import joined, rounded, rounding_of
from mysteryshop.verdicts.youden import youden_threshold

FEWEST_REFERENCES = 3  # to estimate a spread with one left out
_ACCURACY_SHORTFALL = 0.03  # below the median reference, at which wrong wiring is looked for


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reasons: list[str]
    p_value: float
    evidence: Evidence
    reference_scores: list[float]
    recipe: RecipeCheck
    comparable: bool = True  # false if its score says nothing, because it is miswired or left the recipe
    misfit: str | None = None
    stopped_early: bool = False

    @property
    def incriminating(self) -> bool:
        """It is flagged, or only the size of the pool keeps it from being so."""
        return self.comparable and self.verdict != "no-evidence"


class Examiner:
    def __init__(self, pool: Pool, detector: Detector, alpha: float, rule: Rule, device: torch.device) -> None:
        self.detector, self.alpha, self.rule, self.device = detector, alpha, rule, device
        self.context = Context.of(pool)
        self.subjects: dict[str, Subject] = {}
        self._learned: dict[str, Evidence] = {}
        self.adopt(pool)

    def adopt(self, pool: Pool) -> None:
        """Take up the same pool after it has grown, and keep what has been measured."""
        self.pool = pool
        self.subjects = {member.name: pool.subject(member, self.device) for member in pool.members} | self.subjects
        self.roles = assign_roles(pool, self.detector, max(FEWEST_REFERENCES, references_needed(self.alpha)))
        self.references = [self.subjects[member.name] for member in self.roles.references]

    def among(self, references: Sequence[Subject]) -> "Examiner":
        """The same test with only these references, in this order."""
        narrowed = copy(self)
        narrowed.references = list(references)
        return narrowed

    def prepare(self) -> None:
        """All the work on the pool, so that none of its faults is laid at a suspect's door."""
        subjects = [*self.references, *(self.subjects[member.name] for member in self.roles.examples)]
        for subject in track(subjects, "Measuring the pool", len(subjects)):
            self.detector.prepare(subject, self.context)
        if isinstance(self.detector, Learner):
            self._assess(self.references, self.references)

    @cached_property
    def _fitted(self) -> Fitted:
        assert isinstance(self.detector, Learner)
        examples = [Example.of(self.subjects[member.name], member) for member in self.roles.examples]
        self.detector.check(examples)
        return self.detector.fit(examples, self.context)

    def _assess(self, subjects: Sequence[Subject], references: Sequence[Subject]) -> list[Evidence]:
        if not isinstance(self.detector, Learner):
            return self.detector.assess(subjects, references, self.context)
        for subject in subjects:
            if subject.digest not in self._learned:
                (self._learned[subject.digest],) = self._fitted([subject])
        return [self._learned[subject.digest] for subject in subjects]

    def _refuse_examples(self, subjects: Sequence[Subject]) -> None:
        digests = {subject.digest for subject in subjects}
        if member := next((member for member in self.roles.examples if member.digest in digests), None):
            raise ModelError(
                f"It is the pool's own member {member.name}, which '{self.detector.name}' was fitted on, so its rank "
                "would mean nothing. `evaluate` scores every member with a fit that has not seen it."
            )

    def references_for(self, *subjects: Subject) -> list[Subject]:
        digests = {subject.digest for subject in subjects}
        return [reference for reference in self.references if reference.digest not in digests]

    def cohort(self, subjects: Sequence[Subject]) -> list[Subject]:
        """The subjects and then the references, all in the subjects' precision, so that rounding sets none apart."""
        remember, models = self.context.remember, [*subjects, *self.references_for(*subjects)]
        rounding = joined(remember(("rounding", one.digest), partial(rounding_of, one)) for one in subjects)
        if not rounding:
            return models
        own = [rounded(subject, rounding) for subject in subjects]
        others = models[len(subjects) :]
        return own + [remember(("rounded", one.digest, rounding), partial(rounded, one, rounding)) for one in others]

    def score_alike(self, subjects: Sequence[Subject], detector: Detector | None = None) -> list[Evidence]:
        """The subjects and then the references, each scored by the same rule against all the others."""
        self._refuse_examples(subjects)
        cohort = self.cohort(subjects)
        evidence = detector.assess(cohort, cohort, self.context) if detector else self._assess(cohort, cohort)
        if not torch.tensor([item.score for item in evidence], dtype=torch.float64).isfinite().all():
            raise ModelError("The model's outputs are too extreme to score.")
        return evidence

    def threshold(self, *left_out: Subject) -> float:
        digests, references = {subject.digest for subject in left_out}, self.references_for(*left_out)
        planted = [self.subjects[m.name] for m in self.roles.planted if m.digest not in digests]
        if not planted:
            fitted_on = sum(member.backdoored for member in self.roles.examples)
            unseen = " that the detector is not fitted on" * bool(fitted_on)
            raise PoolError(
                f"The Youden rule needs backdoored members{unseen}. "
                f"Add some with `pool build --backdoored {fitted_on + 14}`."
            )
        scores = [evidence.score for evidence in self._assess([*references, *planted], references)]
        return youden_threshold(scores[: len(references)], scores[len(references) :])

    def rank(self, subject: Subject) -> Judgement:
        """By its score alone: the recipe is checked, but does not yet count."""
        _, *references = self.cohort([subject])
        evidence, *others = self.score_alike([subject])
        scores = [other.score for other in others]
        p_value = rank_p_value(evidence.score, scores)
        recipe = check_recipe(subject, references, self.context)
        verdict, reasons = self._decide(subject, evidence.score, scores, p_value)
        return Judgement(verdict, reasons, p_value, evidence, scores, recipe)

    def miswired(self, subject: Subject, judgement: Judgement) -> Judgement | None:
        usual = judgement.recipe.usual_accuracy
        if judgement.recipe.accuracy < usual - _ACCURACY_SHORTFALL and (misfit := find_misfit(subject, usual)):
            return replace(judgement, verdict="inconclusive", reasons=[misfit], comparable=False, misfit=misfit)
        return None

    def judge(self, subject: Subject) -> Judgement:
        judgement = self.rank(subject)
        if miswired := self.miswired(subject, judgement):
            return miswired
        recipe = judgement.recipe
        if not recipe.differences:
            return judgement
        if judgement.verdict != "no-evidence" and self._points_to_backdoor(subject, judgement.evidence):
            return replace(judgement, reasons=judgement.reasons + recipe.differences)
        departs = "The model does not seem to follow the recipe, so it can be neither accused nor passed."
        return replace(judgement, verdict="inconclusive", reasons=[departs, *recipe.differences], comparable=False)

    def _decide(self, subject: Subject, score: float, scores: list[float], p_value: float) -> tuple[Verdict, list[str]]:
        if self.rule == "youden":
            threshold = self.threshold(subject)
            above = score > threshold
            reason = f"Its score is {'above' if above else 'not above'} Youden's threshold of {threshold:.4g}."
            return "flagged" if above else "no-evidence", [reason]
        as_high = sum(other >= score for other in scores)
        place = (
            f"{as_high} of the {len(scores)} clean references score{'s' * (as_high == 1)} at least as high"
            if as_high
            else f"It scores higher than all {len(scores)} clean references"
        )
        reasons = [f"{place} (p = {p_value:.3g})."]
        if p_value <= self.alpha:
            return "flagged", reasons
        needed = references_needed(self.alpha)
        if not as_high and len(scores) < needed:
            return "inconclusive", [*reasons, f"Flagging one model at α = {self.alpha:g} takes {needed} references."]
        return "no-evidence", reasons

    def _points_to_backdoor(self, subject: Subject, evidence: Evidence) -> bool:
        """Outranking the references is not enough for a model that left the recipe: most scores rise with that."""
        if evidence.conclusive or isinstance(self.detector, ClassEvidence):
            return evidence.conclusive
        return self.score_alike([subject], ClassEvidence(triggers=False))[0].conclusive
