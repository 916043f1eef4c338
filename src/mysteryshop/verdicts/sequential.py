"""A rank test that stops as soon as a model is plainly typical (after Besag and Clifford, 1991).

Each stage scores the suspect and the first references anew, all alike, and holds back a bounded number of them. An
honest suspect is as likely to be held back as any other, however much the scores change from one stage to the next.
"""

from collections.abc import Callable

from mysteryshop.runtime.subject import Subject
from mysteryshop.verdicts.rank_test import Comparison, Judgement, RankTest
from mysteryshop.verdicts.ranks import references_needed
from mysteryshop.verdicts.recipe_check import most_departing

FIRST_STAGE = 5  # references
_AHEAD, _AHEAD_IN_SCORE = 3, 2
_ODD = 2.5  # standard deviations: less than the recipe check asks, since a few references blur a departure


def full_size(alpha: float) -> int:
    return max(FIRST_STAGE, references_needed(alpha))


def stop_early(subject: Subject, alpha: float, test_with: Callable[[int], RankTest]) -> Judgement | None:
    """The judgement at the first stage that settles it, if one does before the pool is full or runs out.

    `test_with` gives the test with at least so many references, if they can be had. No stage ever flags.
    """
    chance_of_getting_here = 1.0  # at most, for an honest model
    for count in range(FIRST_STAGE, full_size(alpha)):
        test = test_with(count)
        references = test.references_for(subject)[:count]
        if len(references) < count:
            break
        stage = test.compare(subject, references)
        ahead = _ahead_of_typical(stage)
        # A misfit is slow to look for, and more references would not mend it.
        if (ahead or count == FIRST_STAGE) and (misfit := test.misfit(subject, stage)):
            return Judgement(stage, "inconclusive", [misfit], "misfit", chance_of_getting_here)
        if ahead and not (stage.evidence.nears_bar or test.failed_run(subject) or test.shielded(subject, stage)):
            p_value = (1 + ahead) / (count + 1) if count == FIRST_STAGE else chance_of_getting_here
            reason = (
                f"It was cleared early, as plainly typical: {stage.as_high} of the first {count} clean references "
                f"score at least as high, and it shows no sign of leaving the recipe (sequential p = {p_value:.3g})."
            )
            return Judgement(stage, "no-evidence", [reason], None, p_value)
        most_held = max(_AHEAD, _AHEAD_IN_SCORE + most_departing(count + 1))
        chance_of_getting_here = min(chance_of_getting_here, most_held / (count + 1))
    return None


def _ahead_of_typical(stage: Comparison) -> int | None:
    """For a plainly typical suspect, how many references are more suspicious, by their score or by their recipe."""
    oddness = stage.recipe.oddness
    limit = most_departing(len(oddness))
    own, *odd_ones = (odd >= _ODD and sum(other >= odd for other in oddness) <= limit for odd in oddness)
    others = zip(stage.reference_scores, odd_ones, strict=True)
    ahead = sum(score >= stage.evidence.score or odd_one for score, odd_one in others)
    return ahead if not own and ahead >= _AHEAD and stage.as_high >= _AHEAD_IN_SCORE else None
