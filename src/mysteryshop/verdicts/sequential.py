"""A rank test that stops as soon as a model is plainly typical (after Besag and Clifford, 1991).

Each look scores the suspect and the first references anew, all alike, and holds back a bounded number of them. An
honest suspect is as likely to be held back as any other, however much the scores change from one look to the next.
"""

from collections.abc import Callable
from dataclasses import replace

from mysteryshop.runtime.subject import Subject
from mysteryshop.verdicts.examiner import Examiner, Judgement
from mysteryshop.verdicts.ranks import references_needed
from mysteryshop.verdicts.recipe_check import most_stopped

FIRST_LOOK = 5  # references
_AHEAD, _AHEAD_IN_SCORE = 3, 2
_DOUBTFUL = 2.5  # standard deviations: less than the recipe check asks, since a few references blur a departure


def full_size(alpha: float) -> int:
    return max(FIRST_LOOK, references_needed(alpha))


def stop_early(
    examiner: Examiner, subject: Subject, provide: Callable[[int], None] = lambda count: None
) -> Judgement | None:
    """The judgement at the first look that settles it, if one does before the pool is full or runs out.

    `provide` is asked for each look's references, in case the examiner lacks them. No look ever flags.
    """
    chance_of_getting_here = 1.0  # at most, for an honest model
    for count in range(FIRST_LOOK, full_size(examiner.alpha)):
        provide(count)
        references = examiner.references_for(subject)[:count]
        if len(references) < count:
            break
        look = examiner.among(references).rank(subject)
        ahead = _ahead_of_typical(look)
        # Wiring is slow to check, and more references would not mend it.
        if (ahead or count == FIRST_LOOK) and (miswired := examiner.miswired(subject, look)):
            return replace(miswired, p_value=chance_of_getting_here, stopped_early=True)
        if ahead:
            p_value = (1 + ahead) / (count + 1) if count == FIRST_LOOK else chance_of_getting_here
            reason = (
                f"It was cleared early, as plainly typical: {_as_high(look)} of the first {count} clean references "
                f"score at least as high, and it shows no sign of leaving the recipe (sequential p = {p_value:.3g})."
            )
            return replace(look, verdict="no-evidence", reasons=[reason], p_value=p_value, stopped_early=True)
        most_held = max(_AHEAD, _AHEAD_IN_SCORE + most_stopped(count + 1))
        chance_of_getting_here = min(chance_of_getting_here, most_held / (count + 1))
    return None


def _ahead_of_typical(look: Judgement) -> int | None:
    """For a plainly typical suspect, how many references are more suspicious, by their score or by their recipe."""
    oddness = look.recipe.oddness
    limit = most_stopped(len(oddness))
    own, *doubtful = (odd >= _DOUBTFUL and sum(other >= odd for other in oddness) <= limit for odd in oddness)
    others = zip(look.reference_scores, doubtful, strict=True)
    ahead = sum(score >= look.evidence.score or in_doubt for score, in_doubt in others)
    return ahead if not own and ahead >= _AHEAD and _as_high(look) >= _AHEAD_IN_SCORE else None


def _as_high(look: Judgement) -> int:
    return sum(score >= look.evidence.score for score in look.reference_scores)
