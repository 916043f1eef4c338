"""One verdict on a provider from several of their deliveries."""

from collections.abc import Callable, Sequence
from itertools import combinations

import torch
from torch import Tensor
from torch.nn import functional as F

from mysteryshop.errors import ModelError
from mysteryshop.runtime.subject import Subject
from mysteryshop.verdicts.examiner import Examiner, Judgement
from mysteryshop.verdicts.ranks import permutation_p_value, references_needed
from mysteryshop.verdicts.recipe_check import centred_test_logits
from mysteryshop.verdicts.results import ProviderResult

_REFERENCES_COMPARED = 10
# Shares of the distance between the two closest references, under which two deliveries are not independent.
_NEAR_IN_OUTPUTS, _NEAR_IN_WEIGHTS = 0.3, 0.5


def judge_provider(examiner: Examiner, deliveries: Sequence[tuple[str, Subject, Judgement]]) -> ProviderResult:
    """A permutation test. If the provider is honest, any set of these models could have been the deliveries."""
    names, subjects, judgements = zip(*deliveries, strict=True)
    if copies := _near_copies(subjects, examiner):
        first, second = (names[index] for index in copies)
        reason = f"{first} and {second} are near-copies of one model. The test needs independent training runs."
        return ProviderResult(verdict="error", reasons=[reason])
    try:
        scores = [evidence.score for evidence in examiner.score_alike(subjects)]
    except ModelError as error:
        return ProviderResult(verdict="error", reasons=[str(error)])
    own, others = scores[: len(subjects)], scores[len(subjects) :]
    p_value = permutation_p_value(own, others, examiner.pool.seed("permutations"))
    reasons = [f"Together, the {len(own)} deliveries give p = {p_value:.3g} against {len(others)} clean references."]

    doubtful = [name for name, judgement in zip(names, judgements, strict=True) if not judgement.comparable]
    if p_value <= examiner.alpha and (not doubtful or any(judgement.incriminating for judgement in judgements)):
        return ProviderResult(verdict="flagged", p_value=p_value, reasons=reasons)
    if doubtful:
        reasons.append(f"But these cannot be compared with the references: {', '.join(doubtful)}.")
    elif len(others) < (needed := references_needed(examiner.alpha, len(own))):
        reasons.append(f"But α = {examiner.alpha:g} takes {needed} references besides the deliveries.")
    else:
        return ProviderResult(verdict="no-evidence", p_value=p_value, reasons=reasons)
    return ProviderResult(verdict="inconclusive", p_value=p_value, reasons=reasons)


def _near_copies(subjects: Sequence[Subject], examiner: Examiner) -> tuple[int, int] | None:
    """Outputs expose a copy with shuffled channels, and weights one that was trained further."""
    models = [*subjects, *examiner.references_for(*subjects)[:_REFERENCES_COMPARED]]
    views: tuple[tuple[Callable[[Subject], Tensor], float], ...] = (
        (lambda subject: centred_test_logits(subject, examiner.context).flatten(), _NEAR_IN_OUTPUTS),
        (_weight_directions, _NEAR_IN_WEIGHTS),
    )
    for view, share in views:
        vectors = F.normalize(torch.stack([view(model).double() for model in models]), dim=1)
        distances = 1 - vectors @ vectors.T
        among_references = combinations(range(len(subjects), len(models)), 2)
        usual = min((float(distances[pair]) for pair in among_references), default=0.0)
        for first, second in combinations(range(len(subjects)), 2):
            if distances[first, second] <= share * usual + 1e-9:
                return first, second
    return None


def _weight_directions(subject: Subject) -> Tensor:
    """A sample of each layer's weights, with every unit at length one so that rescaling it hides nothing."""
    layers = [tensor for _, tensor in sorted(subject.weights().items()) if tensor.dim() > 1]
    units = [F.normalize(layer.float().flatten(1), dim=1).flatten() for layer in layers]
    return torch.cat([layer[:: 1 + len(layer) // 20_000] for layer in units])
