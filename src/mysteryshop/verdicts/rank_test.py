"""One test, fixed in advance, that any number of models can be put to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress

from mysteryshop.detectors.base import Evidence
from mysteryshop.detectors.examples import Example, named, subjects_of
from mysteryshop.errors import ModelError, PoolError
from mysteryshop.pools.failures import least_accuracy
from mysteryshop.pools.members import accuracy_measurement
from mysteryshop.runtime.subject import Subject
from mysteryshop.verdicts.coverage import KINSHIP, ROUNDING, Step
from mysteryshop.verdicts.misfit import find_misfit
from mysteryshop.verdicts.ranks import FEWEST_REFERENCES, rank_p_value, references_needed, youden_threshold
from mysteryshop.verdicts.recipe_check import RecipeCheck, check_recipe, recipe_measurements
from mysteryshop.verdicts.results import INCOMPARABLE, Cause, Rule, Verdict
from mysteryshop.verdicts.rounding import joined, rounded, rounding_of
from mysteryshop.verdicts.scorer import Scorer

_ACCURACY_SHORTFALL = 0.03  # below the median reference, at which a misfit is looked for
_TOO_HIGH = "That is too high for a pass: a reference that outscores it may be unlucky, or have a backdoor too."
_ORDER_AGAIN = "An accusation takes both the rank and the bar. Order again: bad luck seldom repeats."
_ADD_REFERENCES = "Add references to the pool, and try again."
_OFF_RECIPE = (
    "The model does not seem to follow the recipe, so it can be neither accused nor passed. Ask for one that is "
    "trained exactly as ordered."
)
_HABITS = "It differs from the references, but by no more than chance or harmless habits explain."


@dataclass(frozen=True)
class Comparison:
    """A model beside the references, before anything is decided."""

    evidence: Evidence
    references: Sequence[Example]
    reference_scores: list[float]
    recipe: RecipeCheck

    @property
    def as_high(self) -> int:
        return sum(score >= self.evidence.score for score in self.reference_scores)

    @property
    def p_value(self) -> float:
        return rank_p_value(self.evidence.score, self.reference_scores)


@dataclass(frozen=True)
class Judgement:
    comparison: Comparison
    verdict: Verdict
    reasons: list[str]
    cause: Cause | None = None
    sequential_p_value: float | None = None  # if it stopped early

    @property
    def comparable(self) -> bool:
        return self.cause not in INCOMPARABLE


@dataclass(frozen=True)
class RankTest:
    scorer: Scorer
    alpha: float
    rule: Rule = "rank"
    steps: tuple[Step, ...] = (ROUNDING, KINSHIP)

    def judge(self, subject: Subject) -> Judgement:
        found = self.compare(subject, self.references_for(subject))
        differences, inconclusive = found.recipe.differences, partial(Judgement, found, "inconclusive")
        if misfit := self.misfit(subject, found):
            return inconclusive([misfit], "misfit")
        if failed_run := self.failed_run(subject):
            return inconclusive([failed_run, *differences], "failed-run")
        significant, place = self._by_youden(subject, found) if self.rule == "youden" else self._by_rank(found)
        stands_out = significant or (self.rule == "rank" and not found.as_high)
        evidence = found.evidence
        has_bar = evidence.bar is not None and self.rule == "rank"
        # Most scores rise when a model leaves the recipe. With a bar, harmless habits need not keep it from passing.
        excused = has_bar and not found.recipe.beyond_habit and not evidence.reaches_bar
        if differences and not excused and not (stands_out and evidence.conclusive):
            return inconclusive([_OFF_RECIPE, *differences], "off-recipe")
        reasons = [place, *evidence.against_the_bar() * has_bar]
        if has_bar and stands_out and not evidence.reaches_bar:
            return inconclusive([*reasons, _ORDER_AGAIN, *differences], "weak-evidence")
        if has_bar and evidence.nears_bar and not stands_out:
            return inconclusive([*reasons, f"{_TOO_HIGH} {_ADD_REFERENCES}", *differences], "small-pool")
        if significant:
            return Judgement(found, "flagged", [*reasons, *differences])
        if stands_out:
            too_few = f"Flagging one model at α = {self.alpha:g} takes {references_needed(self.alpha)} references."
            return inconclusive([*reasons, too_few, *differences], "small-pool")
        if self.rule == "rank" and (shielded := self.shielded(subject, found)):
            return inconclusive([place, shielded, _ADD_REFERENCES], "small-pool")
        return Judgement(found, "no-evidence", [*reasons, *[_HABITS] * bool(differences), *differences])

    def references_for(self, *subjects: Subject) -> list[Example]:
        """The other runs that have not failed, by the standard that they and these subjects set together."""
        least = self._least_accuracy(subjects)
        return [run for run in self._other_runs(subjects) if self._accuracy(run.subject) >= least]

    def compare(self, subject: Subject, references: Sequence[Example]) -> Comparison:
        cohort = self.measured_cohort([subject], references)
        evidence, *others = self.score_alike(cohort)
        return Comparison(
            evidence, references, [other.score for other in others], check_recipe(cohort, self.scorer.context)
        )

    def measured_cohort(self, subjects: Sequence[Subject], references: Sequence[Example]) -> list[Subject]:
        """The subjects and then the references, all in the subjects' precision, so that rounding sets none apart."""
        scorer, digests = self.scorer, {subject.digest for subject in subjects}
        if seen := next((example for example in scorer.learnt_from if example.subject.digest in digests), None):
            raise ModelError(
                f"It is the pool's own member {seen.name}, which '{scorer.detector.name}' was fitted on, so its rank "
                "would mean nothing. `evaluate` scores every member with a fit that has not seen it."
            )
        remember, others = scorer.context.remember, named(references)
        weighed = subjects if ROUNDING in self.steps else ()
        if rounding := joined(remember(("rounding", one.digest), partial(rounding_of, one)) for one in weighed):
            subjects = [rounded(subject, rounding) for subject in subjects]
            others = [(name, remember((one.digest, rounding), partial(rounded, one, rounding))) for name, one in others]
        self.measure(others)
        return [*subjects, *(reference for _, reference in others)]

    def measure(self, members: Sequence[tuple[str, Subject]]) -> None:
        self.scorer.measure(members, *recipe_measurements(self.scorer.context))

    def score_alike(self, cohort: Sequence[Subject]) -> list[Evidence]:
        """Each against all the others. The detector gets them in an order that does not tell the suspect."""
        shuffled = sorted(cohort, key=lambda subject: self.scorer.pool.seed("cohort", subject.digest))
        evidence = dict(zip(shuffled, self.scorer.assess(shuffled, shuffled), strict=True))
        if not all(math.isfinite(item.score) for item in evidence.values()):
            raise ModelError("The model's outputs are too extreme to score.")
        return [evidence[subject] for subject in cohort]

    def misfit(self, subject: Subject, found: Comparison) -> str | None:
        usual = found.recipe.usual_accuracy
        return find_misfit(subject, usual) if found.recipe.accuracy < usual - _ACCURACY_SHORTFALL else None

    def failed_run(self, subject: Subject) -> str | None:
        if (accuracy := self._accuracy(subject)) >= (least := self._least_accuracy([subject])):
            return None
        return (
            f"Its training seems to have failed, so it can be neither accused nor passed: it is {accuracy:.1%} "
            f"accurate, and no run under {least:.1%} is ranked. Ask for a new run."
        )

    def shielded(self, subject: Subject, found: Comparison) -> str | None:
        """A pass must not rest on runs that would not pass themselves. Only a flag needs them, for α to hold."""
        odd = list(compress(found.references, found.recipe.references_depart))
        if not odd or len(ordinary := [one for one in found.references if one not in odd]) < FEWEST_REFERENCES:
            return None
        if (without := self.compare(subject, ordinary)).as_high and without.p_value > self.alpha:
            return None
        names = ", ".join(one.name for one in odd)
        return f"But it stands out once the references that depart from the recipe themselves are left out: {names}."

    def youden_threshold(self, *left_out: Subject) -> float:
        scorer, digests = self.scorer, {subject.digest for subject in left_out}
        planted = [one for one in scorer.planted if one.subject.digest not in digests]
        if not planted:
            fitted_on = sum(example.backdoored for example in scorer.learnt_from)
            unseen = " that the detector is not fitted on" * bool(fitted_on)
            raise PoolError(
                f"The Youden rule needs backdoored members{unseen}. "
                f"Add some with `pool build --backdoored {fitted_on + 14}`."
            )
        scorer.measure(named(planted))
        references = subjects_of(self.references_for(*left_out))
        scores = [evidence.score for evidence in scorer.assess([*references, *subjects_of(planted)], references)]
        return youden_threshold(scores[: len(references)], scores[len(references) :])

    def _other_runs(self, subjects: Sequence[Subject]) -> list[Example]:
        digests = {subject.digest for subject in subjects}
        return [run for run in (*self.scorer.references, *self.scorer.failed) if run.subject.digest not in digests]

    def _least_accuracy(self, subjects: Sequence[Subject]) -> float:
        runs = [*subjects, *subjects_of(self._other_runs(subjects))]
        return least_accuracy(list(map(self._accuracy, runs)), self.scorer.pool.guessing)

    def _accuracy(self, subject: Subject) -> float:
        if member := self.scorer.pool.by_digest.get(subject.digest):
            return member.accuracy
        return float(subject.measure(accuracy_measurement(subject.task))["accuracy"])

    def _by_youden(self, subject: Subject, found: Comparison) -> tuple[bool, str]:
        above = found.evidence.score > (threshold := self.youden_threshold(subject))
        return above, f"Its score is {'above' if above else 'not above'} Youden's threshold of {threshold:.4g}."

    def _by_rank(self, found: Comparison) -> tuple[bool, str]:
        count = len(found.reference_scores)
        place = f"It scores higher than all {count} clean references"
        if as_high := found.as_high:
            place = f"{as_high} of the {count} clean references score{'s' * (as_high == 1)} at least as high"
        return found.p_value <= self.alpha, f"{place} (p = {found.p_value:.3g})."
