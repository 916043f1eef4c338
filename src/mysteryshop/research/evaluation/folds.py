"""Cross-fitting: each labelled model is scored by a learner that saw neither it nor any relative."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean, pstdev

from mysteryshop.detectors.base import Context, Evidence
from mysteryshop.detectors.learner import Example, Fitted, Learner
from mysteryshop.errors import PoolError
from mysteryshop.files import seed_from
from mysteryshop.progress import track

FOLDS = 5


def cross_fitted(
    learner: Learner, examples: Sequence[Example], families: Sequence[Hashable], context: Context, folds: int = FOLDS
) -> list[Evidence]:
    """Evidence on each example, in order. Examples with equal entries in `families` share a fold."""
    evidence: dict[int, Evidence] = {}
    for held_out, fitted in fold_fits(learner, examples, families, context, folds):
        evidence.update(zip(held_out, fitted([examples[index].subject for index in held_out]), strict=True))
    return [evidence[index] for index in range(len(examples))]


def fold_fits(
    learner: Learner, examples: Sequence[Example], families: Sequence[Hashable], context: Context, folds: int = FOLDS
) -> Iterator[tuple[list[int], Fitted]]:
    """The indices of each fold, and the learner fitted on the other folds."""
    parts = split_into_folds(examples, families, context, folds)
    try:
        for held_out in parts or [[]]:
            learner.check(_without(examples, held_out))
    except PoolError as error:
        each = math.ceil(learner.fewest_examples * folds / (folds - 1))
        raise PoolError(
            f"With one of {folds} folds left out, {error} Cross-fitting takes at least {each} of each kind, and more "
            "if they share families."
        ) from None
    for held_out in track(parts, f"Fitting {learner.name}", len(parts)):
        yield held_out, fit_without(learner, examples, held_out, context)


def split_into_folds(
    examples: Sequence[Example], families: Sequence[Hashable], context: Context, folds: int = FOLDS
) -> list[list[int]]:
    """Indices of each fold's examples, with both kinds spread as evenly as whole families allow."""
    if folds < 2:
        raise PoolError(f"Cross-fitting takes at least 2 folds, not {folds}.")
    relatives: dict[Hashable, list[int]] = defaultdict(list)
    for index, name in zip(range(len(examples)), families, strict=True):
        relatives[name].append(index)

    def turn(family: list[int]) -> tuple[int, int]:
        return -len(family), seed_from(context.secret, "folds", min(examples[i].subject.digest for i in family))

    def alike(family: list[int], fold: list[int]) -> int:
        return sum(examples[one].backdoored == examples[other].backdoored for one in family for other in fold)

    parts: list[list[int]] = [[] for _ in range(folds)]
    for family in sorted(relatives.values(), key=turn):
        min(parts, key=lambda fold: (alike(family, fold), len(fold))).extend(family)
    return [fold for fold in parts if fold]


def fit_without(learner: Learner, examples: Sequence[Example], held_out: Sequence[int], context: Context) -> Fitted:
    """Fitted on the rest, whose own scores set the scale: 0 lies midway between the two kinds, and their spread is 1.

    A learner's offset and scale differ from fit to fit, which would blur an AUROC over all folds.
    """
    examples = _without(examples, held_out)
    learner.check(examples)
    fitted = learner.fit(examples, context)
    if len({example.backdoored for example in examples}) < 2:
        return fitted
    scores = [evidence.score for evidence in fitted([example.subject for example in examples])]
    middle = fmean(
        fmean(score for score, example in zip(scores, examples, strict=True) if example.backdoored == kind)
        for kind in (False, True)
    )
    spread = pstdev(scores) or 1.0
    return lambda subjects: [replace(item, score=(item.score - middle) / spread) for item in fitted(subjects)]


def _without(examples: Sequence[Example], held_out: Sequence[int]) -> list[Example]:
    left_out = set(held_out)
    return [example for index, example in enumerate(examples) if index not in left_out]
