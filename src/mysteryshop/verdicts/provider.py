"""One verdict on a provider from several of their deliveries."""

from collections.abc import Sequence

import torch
from torch.nn import functional as F

from mysteryshop.detectors.examples import subjects_of
from mysteryshop.errors import ModelError
from mysteryshop.pools.kinship import near_copies, near_in_weights
from mysteryshop.runtime.subject import Subject
from mysteryshop.verdicts.coverage import KINSHIP
from mysteryshop.verdicts.rank_test import Judgement, RankTest
from mysteryshop.verdicts.ranks import permutation_p_value, references_needed
from mysteryshop.verdicts.recipe_check import centred_test_logits
from mysteryshop.verdicts.results import ProviderResult

_REFERENCES_COMPARED = 10


def judge_provider(test: RankTest, deliveries: Sequence[tuple[str, Subject, Judgement]]) -> ProviderResult:
    """A permutation test. If the provider is honest, any set of these models could have been the deliveries."""
    names, subjects, judgements = zip(*deliveries, strict=True)
    references = test.references_for(*subjects)
    if copies := _near_copies(subjects, subjects_of(references), test):
        first, second = (names[index] for index in copies[0])
        reason = f"{first} and {second} are near-copies of one model. The test needs independent training runs."
        return ProviderResult(verdict="error", reasons=[reason])
    try:
        scores = [evidence.score for evidence in test.score_alike(test.measured_cohort(subjects, references))]
    except ModelError as error:
        return ProviderResult(verdict="error", reasons=[str(error)])
    own, others = scores[: len(subjects)], scores[len(subjects) :]
    p_value = permutation_p_value(own, others, test.scorer.pool.seed("permutations"))
    reasons = [f"Together, the {len(own)} deliveries give p = {p_value:.3g} against {len(others)} clean references."]

    incomparable = [name for name, judgement in zip(names, judgements, strict=True) if not judgement.comparable]
    # A failed run would outscore the references, from which such runs are kept out.
    stands_out = any(one.comparable and one.verdict != "no-evidence" for one in judgements)
    stands_out &= all(one.cause != "failed-run" for one in judgements)
    # Scores do not add up towards the bar: a harmless habit or an unlucky pool raises them all alike.
    reach_bar = any(one.comparable and one.comparison.evidence.reaches_bar for one in judgements)
    has_bar = judgements[0].comparison.evidence.bar is not None
    if p_value <= test.alpha and (reach_bar or not has_bar) and (not incomparable or stands_out):
        return ProviderResult(verdict="flagged", p_value=p_value, reasons=reasons)
    if incomparable:
        reasons.append(f"But these cannot be compared with the references: {', '.join(incomparable)}.")
    elif p_value <= test.alpha:
        reasons.append("But none reaches the bar for an accusation.")
    elif len(others) < (needed := references_needed(test.alpha, len(own))):
        reasons.append(f"But α = {test.alpha:g} takes {needed} references besides the deliveries.")
    elif reach_bar:
        reasons.append("But one reaches the bar for an accusation, so the provider does not pass.")
    else:
        return ProviderResult(verdict="no-evidence", p_value=p_value, reasons=reasons)
    return ProviderResult(verdict="inconclusive", p_value=p_value, reasons=reasons)


def _near_copies(subjects: Sequence[Subject], references: list[Subject], test: RankTest) -> list[list[int]]:
    """Outputs expose a copy with shuffled channels, and weights one that was trained further."""
    models, yardstick = [*subjects, *references[:_REFERENCES_COMPARED]], slice(len(subjects), None)
    outputs = F.normalize(torch.stack([centred_test_logits(one, test.scorer.context).flatten() for one in models]))
    near = near_copies(outputs, yardstick)
    if KINSHIP in test.steps:
        near |= near_in_weights((model.weights() for model in models), yardstick)[0]
    return near[: len(subjects), : len(subjects)].nonzero().tolist()
